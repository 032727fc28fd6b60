"""Calls that run at once, unseen by PyTorch's autograd and compiler."""

from typing import Any

from bitlathe import _core
from bitlathe._arrays import (
    DeviceArray,
    as_kind_of,
    borrow,
    dtype_name,
    is_writable,
    result_like,
    stream_of,
    threads_of,
)
from bitlathe._weight import Weight
from bitlathe.errors import InvalidType, InvalidValue


def run_matmul(
    x: Any,
    w: Weight,
    bias: Any,
    activations: str | None,
    batch_invariant: bool,
    out: Any,
    out_dtype: Any,
    x_scales: Any,
    residual: Any = None,
    activation: str | None = None,
    gated: bool = False,
) -> Any:
    borrowed = borrow("x", x)
    if out is None and out_dtype is None and getattr(getattr(x, "dtype", None), "itemsize", 1) == 1:
        has_epilogue = gated or any(given is not None for given in (bias, x_scales, residual, activation))
        out_dtype = _core.result_dtype(borrowed, w._handle, has_epilogue)
    y = result_like(x, w._shape[-2] // 2 if gated else w._shape[-2], out_dtype) if out is None else out
    if out is not None and not is_writable(out):
        raise InvalidValue("out is read-only, or a view whose bytes are swapped, negated or unevenly spaced")
    if getattr(out, "requires_grad", False):
        raise InvalidValue("out requires a gradient, which bl.matmul cannot give it; detach it")
    written = borrow("out", y)
    if out is not None and out_dtype is not None and (has := _core.describe_array(written)[1]) != dtype_name(out_dtype):
        raise InvalidType(f"out is {has} but out_dtype is {dtype_name(out_dtype)}")
    added = None if bias is None else borrow("bias", bias)
    scales = None if x_scales is None else borrow("x_scales", x_scales)
    rest = None if residual is None else borrow("residual", residual)
    stream, threads = stream_of(x, y), threads_of(y)
    _core.matmul(
        borrowed,
        w._handle,
        written,
        added,
        activations,
        batch_invariant,
        stream,
        None,
        scales,
        threads,
        activation,
        gated,
        rest,
    )
    return as_kind_of(x, y) if out is None and isinstance(y, DeviceArray) else y


def run_experts(x: Any, w: Weight, expert_ids: Any, routing_weights: Any, bias: Any, activations: str | None) -> Any:
    borrowed, ids = borrow("x", x), borrow("expert_ids", expert_ids)
    leading = _core.describe_array(ids)[0][: 2 if routing_weights is None else 1]
    y = result_like(x, w._shape[-2], None, leading)
    factors = None if routing_weights is None else borrow("routing_weights", routing_weights)
    added = None if bias is None else borrow("bias", bias)
    stream = stream_of(x, expert_ids)
    _core.experts(borrowed, w._handle, ids, borrow("out", y), factors, added, activations, stream, None, threads_of(y))
    return as_kind_of(x, y) if isinstance(y, DeviceArray) else y


def run_embedding(ids: Any, w: Weight, dtype: Any) -> Any:
    borrowed = borrow("ids", ids)
    y = result_like(ids, w._shape[-1], dtype, _core.describe_array(borrowed)[0])
    _core.embedding(borrowed, w._handle, borrow("out", y), stream_of(ids), threads_of(y))
    return as_kind_of(ids, y) if isinstance(y, DeviceArray) else y
