"""torch.ops.bitlathe: what autograd and torch.compile see.

An operator knows a weight by a number that no other weight ever has, so a graph never meets another in its place.
"""

from typing import Any

import torch
from bitlathe import _core
from bitlathe._arrays import borrow, dtype_name, stream_of
from bitlathe._eager import run_embedding, run_experts, run_matmul
from bitlathe._weight import Weight, numbered
from bitlathe.errors import InvalidType, InvalidValue
from torch import Tensor
from torch.autograd import forward_ad

_library = torch.library.Library("bitlathe", "DEF")


def define(schema: str, run: Any, fake: Any) -> None:
    name = schema.partition("(")[0]
    _library.define(schema, tags=torch.Tag.pt2_compliant_tag)
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"bitlathe::{name}", fake, lib=_library)


def dense(w: Weight, like: Tensor) -> Tensor:
    """A weight's values, with the dtype and the device of `like`."""
    dtype = like.dtype if like.is_cuda else torch.float32
    values = torch.empty(w.shape, dtype=dtype, device=like.device)  # under vmap, `like.new_empty` has no memory
    _core.dequantize_into(w._handle, borrow("out", values), stream_of(values))
    return values.to(like.dtype)


def _experts_transposed(gradient: Tensor, weight: int, k: int, expert_ids: Tensor) -> Tensor:
    values, result = dense(numbered(weight), gradient), gradient.new_empty((*expert_ids.shape, k))
    for expert in expert_ids.unique().tolist():
        result[expert_ids == expert] = gradient[expert_ids == expert] @ values[expert]
    return result


def _matmul(
    x: Tensor, weight: int, n: int, bias: Any, activations: Any, invariant: bool, dtype: Any, *rest: Any
) -> Any:
    return run_matmul(x, numbered(weight), bias, activations, invariant, None, dtype, None, *rest)


define(
    "matmul(Tensor x, SymInt weight, SymInt n, Tensor? bias, str? activations, bool batch_invariant,"
    " ScalarType? out_dtype, Tensor? residual=None, str? activation=None, bool gated=False) -> Tensor",
    _matmul,
    lambda x, weight, n, bias, activations, invariant, dtype, *_: x.new_empty((*x.shape[:-1], n), dtype=dtype),
)
define(
    "matmul_transposed(Tensor gradient, SymInt weight, SymInt k) -> Tensor",
    lambda gradient, weight, k: (gradient @ dense(numbered(weight), gradient)).to(gradient.dtype).contiguous(),
    lambda gradient, weight, k: gradient.new_empty((*gradient.shape[:-1], k)),
)
define(
    "experts(Tensor x, SymInt weight, SymInt n, Tensor expert_ids, Tensor? routing_weights, Tensor? bias,"
    " str? activations) -> Tensor",
    lambda x, weight, n, ids, factors, bias, activations: run_experts(
        x, numbered(weight), ids, factors, bias, activations
    ),
    lambda x, weight, n, ids, factors, *_: x.new_empty((*ids.shape[: 2 if factors is None else 1], n)),
)
define(
    "embedding(Tensor ids, SymInt weight, SymInt k, ScalarType dtype) -> Tensor",
    lambda ids, weight, k, dtype: run_embedding(ids, numbered(weight), dtype),
    lambda ids, weight, k, dtype: ids.new_empty((*ids.shape, k), dtype=dtype),
)
define(
    "experts_transposed(Tensor gradient, SymInt weight, SymInt k, Tensor expert_ids) -> Tensor",
    _experts_transposed,
    lambda gradient, weight, k, ids: gradient.new_empty((*ids.shape, k)),
)


def _refuse_gradient(gradient: Tensor, n: int) -> Tensor:
    raise InvalidValue("bl.matmul has no gradient through `activation` or `gated`; apply them in PyTorch")


# An operator, as a compiler traces the backward pass even where it never runs.
define(
    "refuse_gradient(Tensor gradient, SymInt n) -> Tensor",
    _refuse_gradient,
    lambda gradient, n: gradient.new_empty((*gradient.shape[:-1], n)),
)


def _keep(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, ctx.number, *_ = inputs
    ctx.shape, ctx.dtype = x.shape, x.dtype
    ctx.weight = numbered(ctx.number) if isinstance(ctx.number, int) else None  # it must live until the backward pass


def _keep_epilogue(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _keep(ctx, inputs, output)
    *_, activation, ctx.gated = inputs
    ctx.is_linear = activation in (None, "identity") and not ctx.gated


def _matmul_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    (wants_x, _, _, wants_bias, *_), of_x, of_bias = ctx.needs_input_grad, None, None
    of_product = gradient
    if (wants_x or wants_bias) and not ctx.is_linear:
        of_product = torch.ops.bitlathe.refuse_gradient(gradient, gradient.shape[-1] * (2 if ctx.gated else 1))
    if wants_x:
        of_x = torch.ops.bitlathe.matmul_transposed(of_product, ctx.number, ctx.shape[-1]).to(ctx.dtype)
    if wants_bias:
        of_bias = of_product.reshape(-1, of_product.shape[-1]).sum(0)
    gradients = of_x, None, None, of_bias, None, None, None, gradient, None, None
    return tuple(one if wanted else None for one, wanted in zip(gradients, ctx.needs_input_grad, strict=False))


def _keep_routes(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _keep(ctx, inputs, output)
    *_, ids, factors, bias, _ = inputs
    ctx.save_for_backward(ids, factors, bias)


def _experts_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    (ids, factors, bias), of_x, of_bias = ctx.saved_tensors, None, None
    wants_x, *_, wants_factors, wants_bias, _ = ctx.needs_input_grad
    if wants_factors:
        raise InvalidValue("the operator has no gradient for routing_weights; call bl.experts, which has")
    if factors is not None:
        gradient = (gradient[:, None] * factors[..., None]).to(gradient.dtype)
    if wants_x:
        of_x = torch.ops.bitlathe.experts_transposed(gradient, ctx.number, ctx.shape[-1], ids)
        of_x = of_x.sum(1) if len(ctx.shape) == 2 else of_x
    if wants_bias:
        of_bias = gradient.new_zeros(bias.shape).index_add(0, ids.flatten(), gradient.flatten(0, 1))
    return of_x, None, None, None, None, of_bias, None


torch.library.register_autograd("bitlathe::matmul", _matmul_backward, setup_context=_keep_epilogue, lib=_library)
torch.library.register_autograd("bitlathe::experts", _experts_backward, setup_context=_keep_routes, lib=_library)


def _number_of(w: Weight) -> int:
    """A graph that can be stored gets a random number, which means nothing to another process. torch.compile gets one
    that the next run repeats, so that its disk cache is hit: its guards tie a graph to the weight."""
    # Under PyTorch 2.11's Dynamo, is_exporting() is always true, and only its flag tells.
    is_exported = getattr(torch.compiler, "_is_exporting_flag", True) and torch.compiler.is_exporting()
    return w._number if torch.compiler.is_dynamo_compiling() and not is_exported else w._token


def _check_tensors(**arrays: Any) -> None:
    for name, array in arrays.items():
        if array is not None and not isinstance(array, Tensor):
            raise InvalidType(f"{name} must be a tensor where PyTorch follows x, not {type(array).__name__}")
        if array is not None and forward_ad._current_level >= 0 and forward_ad.unpack_dual(array).tangent is not None:
            raise InvalidValue(f"{name} has a tangent, but there are gradients only in reverse mode")


def _torch_dtype(dtype: Any) -> Any:
    found = dtype if isinstance(dtype, torch.dtype) else getattr(torch, dtype_name(dtype), None)
    if not isinstance(found, torch.dtype):
        raise InvalidType(f"out_dtype is {dtype!r}, which PyTorch does not have")
    return found


def traced_embedding(ids: Tensor, w: Weight, out_dtype: Any) -> Any:
    return torch.ops.bitlathe.embedding(ids, _number_of(w), w._shape[-1], _torch_dtype(out_dtype))


def traced_matmul(
    x: Tensor,
    w: Weight,
    bias: Any,
    activations: str | None,
    invariant: bool,
    out_dtype: Any,
    residual: Any = None,
    activation: str | None = None,
    gated: bool = False,
) -> Any:
    _check_tensors(x=x, bias=bias, residual=residual)
    out_dtype = None if out_dtype is None else _torch_dtype(out_dtype)
    n, options = w._shape[-2] // (2 if gated else 1), (activations, bool(invariant), out_dtype)
    return torch.ops.bitlathe.matmul(x, _number_of(w), n, bias, *options, residual, activation, bool(gated))


def traced_experts(x: Tensor, w: Weight, ids: Any, factors: Any, bias: Any, activations: str | None) -> Any:
    _check_tensors(x=x, expert_ids=ids, routing_weights=factors, bias=bias)
    if factors is None or not (factors.requires_grad and torch.is_grad_enabled()):
        return torch.ops.bitlathe.experts(x, _number_of(w), w._shape[-2], ids, factors, bias, activations)
    if factors.shape != ids.shape:
        raise InvalidValue(f"routing_weights has shape {list(factors.shape)} but must have {list(ids.shape)}")
    parts = torch.ops.bitlathe.experts(x, _number_of(w), w._shape[-2], ids, None, bias, activations)
    return (parts.float() * factors[..., None]).sum(1).to(x.dtype)


class _Overwritten(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, y: Any, *inputs: Any) -> Any:
        context.mark_dirty(y)
        return y

    @staticmethod
    def backward(context: Any, gradient: Any) -> Any:
        raise InvalidValue("bl.matmul has no gradient with `out`, or with an 8-bit x")


def note_result(y: Tensor, *inputs: Any) -> Any:
    """Keeps PyTorch from computing wrong gradients around a matmul that it did not see."""
    return _Overwritten.apply(y, *inputs)
