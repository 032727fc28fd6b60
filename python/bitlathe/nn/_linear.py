from __future__ import annotations

from typing import Any

import torch
from bitlathe import _core
from bitlathe._arrays import check_may_copy, is_watched, wants_gradient
from bitlathe._eager import run_matmul
from bitlathe._operators import dense, traced_matmul
from bitlathe._weight import Weight
from bitlathe.errors import InvalidType, InvalidValue
from bitlathe.nn._packed import Packed
from bitlathe.nn._parallel import Place
from bitlathe.nn._tensor import torch_device_of
from torch import Tensor


def as_parameter(bias: Any, shape: tuple[int, ...], weight: Weight) -> Any:
    if bias is None:
        return None
    if not isinstance(bias, Tensor) or not bias.is_floating_point():
        raise InvalidType(f"bias must be a tensor of floats or None, not {getattr(bias, 'dtype', type(bias).__name__)}")
    if bias.shape != shape:
        raise InvalidValue(f"bias has shape {list(bias.shape)} but must have {list(shape)}")
    if isinstance(bias, torch.nn.Parameter) and bias.device == torch_device_of(weight.device):
        return bias
    return torch.nn.Parameter(bias.detach().to(torch_device_of(weight.device)), bias.requires_grad)


class TransposedLinear(torch.nn.Linear):  # type: ignore[misc]
    """A layer in floats that stands where GPT-2 has a Conv1D, whose files hold the weight as [K, N]."""

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + "weight"] = destination[prefix + "weight"].T

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        turned = {key: value.T if key == prefix + "weight" else value for key, value in state.items()}
        super()._load_from_state_dict(turned, prefix, *rest)


class Product(torch.autograd.Function):  # type: ignore[misc]
    """A layer's call for eager autograd. The operator's way takes so much Python that a GPU would wait for it."""

    @staticmethod
    def forward(context: Any, x: Tensor, bias: Any, layer: Linear) -> Any:
        context.weight = layer.packed
        return layer._run(x, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        wants_x, wants_bias, _ = context.needs_input_grad
        of_x = gradient @ dense(context.weight, gradient) if wants_x else None
        return of_x, gradient.reshape(-1, gradient.shape[-1]).sum(0) if wants_bias else None, None


class Linear(Packed, torch.nn.Linear):  # type: ignore[misc]
    """x @ weight.T + bias. The weight is frozen; x and the bias get gradients."""

    replaces_conv1d = False

    def __init__(
        self, weight: Weight, bias: Any = None, activations: str | None = None, batch_invariant: bool = False
    ) -> None:
        super().__init__(weight, bias.dtype if isinstance(bias, Tensor) and bias.is_floating_point() else torch.float32)
        if len(weight.shape) != 2:
            raise InvalidValue(f"a Linear takes a weight [N, K], but this one has shape {list(weight.shape)}")
        _core.check_activations(activations)
        self.out_features, self.in_features = weight.shape
        self.activations, self.batch_invariant = activations, batch_invariant
        self.place: Place | None = None
        self.register_parameter("bias", as_parameter(bias, weight.shape[:1], weight))

    def _plain_class(self) -> Any:
        return TransposedLinear if self.replaces_conv1d else torch.nn.Linear

    def reset_parameters(self) -> None:
        """The weight is frozen."""

    def forward(self, input: Tensor) -> Any:
        bias = self._parameters["bias"]
        return self._multiply(input, bias) if self.place is None else self.place.run(self._multiply, input, bias)

    def _multiply(self, x: Tensor, bias: Any) -> Any:
        if not isinstance(x, Tensor):
            raise InvalidType(f"x must be a tensor, not {type(x).__name__}")
        if torch._C._is_any_autocast_enabled() and torch.is_autocast_enabled(x.device.type):
            if x.dtype != torch.get_autocast_dtype(x.device.type) and not torch.compiler.is_compiling():
                check_may_copy("x", "autocast would copy it")
            x = x.to(torch.get_autocast_dtype(x.device.type))
        if is_watched(x):
            return traced_matmul(x, self.packed, bias, self.activations, self.batch_invariant, None)
        return Product.apply(x, bias, self) if wants_gradient(x, bias) else self._run(x, bias)

    def _run(self, x: Tensor, bias: Any) -> Any:
        if not x.is_cuda or x.itemsize == 1 or x.is_neg() or _core.is_recording():
            return run_matmul(x, self.packed, bias, self.activations, self.batch_invariant, None, None, None)
        # The same with less Python, as a GPU can be done with a layer in a few microseconds.
        y, export = x.new_empty((*x.shape[:-1], self.out_features)), torch.to_dlpack
        added, stream = None if bias is None else export(bias), torch._C._cuda_getCurrentRawStream(x.get_device())
        options = self.activations, self.batch_invariant, stream, None, None, 0, None, False, None
        _core.matmul(export(x), self.packed._handle, export(y), added, *options)
        return y

    def shard(self, axis: int, group: Any = None, whole: bool = True) -> Linear:
        """This process's part of the layer, cut along the weight's rows (axis 0) or its columns (axis 1).

        If `whole`, the part takes and gives what this layer does. Otherwise a part by rows gives only its own columns
        of the result, and a part by columns takes only its own columns of x, so that the two can follow each other.
        """
        if self.place is not None:
            raise InvalidValue("this layer is a part already")
        place = Place(axis, group, whole)
        weight, bias = self.packed.shard(axis, place.rank, place.world), self.bias
        if bias is not None:
            part_bias = bias.chunk(place.world)[place.rank] if place.by_rows else bias
            bias = part_bias.detach().clone().requires_grad_(bias.requires_grad)
        part = Linear(weight, bias, self.activations, self.batch_invariant)
        part.place = place
        part.train(self.training)
        return part

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.place is not None:
            destination[prefix + "part"] = torch.tensor(self.place.part, device="cpu")

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        given, expected = state.pop(prefix + "part", None), None if self.place is None else self.place.part
        if given is not None and given.tolist() != expected:
            rest[-1].append(f"{prefix}part: the axis, rank and world are {given.tolist()}, but here {expected}")
        else:
            super()._load_from_state_dict(state, prefix, *rest)

    def extra_repr(self) -> str:
        name = self.packed.dtype.partition(":")[0]
        return f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}, {name}"
