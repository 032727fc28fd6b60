"""A layer's weight for code that takes it for a tensor, as PEFT and some models do."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any
from weakref import WeakSet, WeakValueDictionary

import torch
from bitlathe._operators import dense
from bitlathe._weight import Weight
from bitlathe.errors import InvalidValue
from torch.utils._pytree import tree_leaves, tree_map_only

Values = Callable[[bool], Any]  # is told whether they will be written


def torch_device_of(device: str) -> Any:
    return torch.device(device.replace("hip", "cuda") if device.startswith(("cuda", "hip")) else "cpu")


class LazyTensor(torch.Tensor):  # type: ignore[misc]
    """Its values are computed for each operation, so autograd keeps no copy of them. Its views are lazy too."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    _values: Values

    def __new__(cls, like: Any, device: Any, values: Values) -> Any:
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=device
        )
        tensor._like, tensor._device, tensor._values = like, device, values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, function: Any, _: Any, arguments: Any = (), named: Any = None) -> Any:
        named, first, rest = named or {}, arguments[0] if arguments else None, arguments[1:]
        if function.is_view and isinstance(first, LazyTensor):
            if isinstance(like := function(first._like, *rest, **named), torch.Tensor):
                return LazyTensor(like, first._device, lambda writes: function(first._values(writes), *rest, **named))
            return [
                LazyTensor(part, first._device, lambda writes, i=i: function(first._values(writes), *rest, **named)[i])  # type: ignore[misc]
                for i, part in enumerate(like)
            ]
        given = dict(zip((each.name for each in function._schema.arguments), arguments, strict=False)) | named
        targets = [given.get(each.name) for each in function._schema.arguments if each.is_write]
        written = set(map(id, tree_leaves(targets)))
        arguments, named = tree_map_only(LazyTensor, lambda lazy: lazy._values(id(lazy) in written), (arguments, named))
        return function(*arguments, **named)

    def numpy(self, **options: Any) -> Any:
        return self._values(False).numpy(**options)

    def tolist(self) -> Any:
        return self._values(False).tolist()


class LayerFormat:
    """It is the name of a format, as a Weight's `dtype` is, and to PyTorch the layer's type of floats."""

    is_floating_point, is_complex = True, False

    def __init__(self, name: str, floats: Any) -> None:
        self.name, self.floats = name, floats

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, arguments: Any = (), named: Any = None) -> Any:
        arguments, named = tree_map_only(cls, lambda own: own.floats, (arguments, named or {}))
        return function(*arguments, **named)

    def __eq__(self, other: object) -> bool:
        return other in (self.name, self.floats)

    def __hash__(self) -> int:
        return hash(self.name)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("name", ""), name)

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return repr(self.name)


class LayerDevice(str):
    """A Weight's `device`, which PyTorch takes as it is."""

    @property
    def type(self) -> str:
        return str(torch_device_of(self).type)

    @property
    def index(self) -> Any:
        return torch_device_of(self).index

    def __eq__(self, other: object) -> bool:
        return bool(torch_device_of(self) == other if isinstance(other, torch.device) else str(self) == other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__


class UnpackedParameter(torch.nn.Parameter):  # type: ignore[misc]
    """It may be given back its earlier `data`, which is lazy, and has no storage for a plain parameter to take."""

    @property
    def data(self) -> Any:
        return super().data

    @data.setter
    def data(self, values: Any) -> None:
        torch.Tensor.data.__set__(self, values._values(False) if isinstance(values, LazyTensor) else values)


class Contents:
    """Apart from the tensor, so that no cycle of references delays freeing the weight."""

    def __init__(self, packed: Weight, floats: Any) -> None:
        self.packed, self.floats = packed, floats
        self.layers: WeakSet[Any] = WeakSet()
        self.parameter: Any = None
        self.unpacked: Any = None

    def __call__(self, writes: bool) -> Any:
        return self.first_data(writes) if self.parameter is None else self.parameter.data

    def first_data(self, writes: bool) -> Any:
        """What `weight.data` was before any assignment to it."""
        if writes:
            self.unpack()
        return self.dequantized() if self.unpacked is None else self.unpacked

    def dequantized(self) -> Any:
        return dense(self.packed, torch.empty(0, dtype=self.floats, device=torch_device_of(self.packed.device)))

    def unpack(self) -> Any:
        """Rounding again would lose most of a small change, such as an adapter's. So the layers go back to floats."""
        if self.parameter is None:
            if any(getattr(layer, "place", None) is not None for layer in self.layers):
                raise InvalidValue("the weight of a shard cannot be written")
            with torch.inference_mode(False):
                self.unpacked = self.dequantized()
                self.parameter = UnpackedParameter(self.unpacked, requires_grad=False)
            for layer in list(self.layers):
                layer._become_plain(self.parameter)
        return self.parameter


@Weight.register
class LayerWeight(LazyTensor):
    """It has all that a Weight has, and is a frozen tensor too. Layers that hold the same one are tied."""

    _values: Contents

    def __new__(cls, packed: Weight, floats: Any) -> Any:
        like = torch.empty(packed.shape, dtype=floats, device="meta")
        with torch.inference_mode(False):
            weight = super().__new__(cls, like, torch_device_of(packed.device), Contents(packed, floats))
        weight._conversions = WeakValueDictionary()
        return weight

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_values"].packed, name)

    @property
    def dtype(self) -> LayerFormat:
        return LayerFormat(self._values.packed.dtype, self._values.floats)

    @property
    def device(self) -> LayerDevice:
        return LayerDevice(self._values.packed.device)

    @property
    def nbytes(self) -> int:
        return self._values.packed.nbytes

    @property
    def data(self) -> Any:
        if self._values.parameter is not None:
            return self._values.parameter.data
        return LazyTensor(self._like, self._device, self._values.first_data)

    @data.setter
    def data(self, values: Any) -> None:
        self._values.unpack().data = values

    @property
    def requires_grad(self) -> bool:
        return False

    @requires_grad.setter
    def requires_grad(self, is_trained: bool) -> None:
        self.requires_grad_(is_trained)

    def requires_grad_(self, mode: bool = True) -> Any:
        return self._values.unpack().requires_grad_() if mode else self

    def dequantize(self) -> Any:
        return self._values.packed.dequantize()

    def converted(self, packed: Callable[[], Weight], device: Any, floats: Any) -> Any:
        """Tied layers get the same result."""
        if (weight := self._conversions.get(key := (device, floats))) is None:
            weight = self._conversions[key] = LayerWeight(packed(), floats)
        return weight

    def to(self, *arguments: Any, **named: Any) -> Any:
        if len(arguments) + len(named) == 1 and isinstance(
            device := (*arguments, named.get("device"))[0], str | torch.device
        ):
            packed = self._values.packed.to(device)
            return self if packed.device == self.device else LayerWeight(packed, self._values.floats)
        return self.detach().to(*arguments, **named)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return LayerWeight, (self._values.packed, self._values.floats)

    def __deepcopy__(self, memo: Any) -> Any:
        return LayerWeight(self._values.packed, self._values.floats)

    def __repr__(self, **_: Any) -> str:
        return repr(self._values.packed)
