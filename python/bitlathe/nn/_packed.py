from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import torch
from bitlathe import _core
from bitlathe._arrays import borrow
from bitlathe._weight import Weight
from bitlathe.errors import Error, InvalidType, InvalidValue
from bitlathe.nn._tensor import LayerWeight, LazyTensor, torch_device_of

_copies: WeakValueDictionary[tuple[int, Any], Weight] = WeakValueDictionary()


def _moved(weight: Weight, device: Any) -> Weight:
    """Modules that share a weight, as tied layers do, also share its copy."""
    if (copy := _copies.get(key := (weight._number, device))) is None:
        copy = _copies[key] = weight.to(device)
    return copy


class Packed(torch.nn.Module):  # type: ignore[misc]
    """A module with a `weight` that follows `.to`, and whose plain arrays are in the `state_dict`."""

    _is_hf_initialized = True  # or transformers would fill it at random when a model is built around it
    packed: Weight

    def __init__(self, weight: Weight, floats: Any = torch.float32) -> None:
        torch.nn.Module.__init__(self)
        if not isinstance(weight, Weight):
            raise InvalidType(f"weight must be a Weight, not {type(weight).__name__}; make one with bl.quantize")
        self._hold(LayerWeight(weight._values.packed if isinstance(weight, LayerWeight) else weight, floats))

    def _hold(self, weight: LayerWeight) -> None:
        if (earlier := vars(self).get("_weight")) is not None:
            earlier._values.layers.discard(self)
        self.__dict__.update(_weight=weight, packed=weight._values.packed, floats=weight._values.floats)
        weight._values.layers.add(self)

    def _become_plain(self, weight: Any) -> None:
        """In place, as others hold the module."""
        self._weight._values.layers.discard(self)
        del self._weight, self.packed
        self.__class__, self._is_hf_initialized = self._plain_class(), True
        self.register_parameter("weight", weight)

    def _plain_class(self) -> Any:
        raise InvalidValue("a stack of experts cannot be written")

    @property
    def weight(self) -> Any:
        return self.packed if torch.compiler.is_compiling() else self._weight

    @weight.setter
    def weight(self, value: Any) -> None:
        if isinstance(value, Weight):
            self._hold(value if isinstance(value, LayerWeight) else LayerWeight(value, self.floats))
        elif isinstance(value, torch.nn.Parameter) and not isinstance(value, LazyTensor):
            self._become_plain(value)
        else:
            raise InvalidType(f"weight must be a Weight or a Parameter, not {type(value).__name__}")

    def __setattr__(self, name: str, value: Any) -> None:
        """A Module would register a Parameter without asking the property."""
        (object.__setattr__ if name == "weight" else torch.nn.Module.__setattr__)(self, name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({name: value for name, value in state.items() if name not in ("weight", "_weight")})
        # The first release pickled a bare Weight.
        self._hold(state["_weight"] if "_weight" in state else LayerWeight(state["weight"], torch.float32))

    def _apply(self, fn: Callable[[Any], Any], recurse: bool = True) -> Any:
        here, packed = torch_device_of(self.packed.device), self.packed
        like = fn(torch.empty(0, dtype=self.floats, device=here))
        if (like.device, like.dtype) != (here, self.floats):
            moved = partial(_moved, packed, like.device) if like.device != here else lambda: packed
            self._hold(self._weight.converted(moved, like.device, like.dtype))
        return super()._apply(fn, recurse)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update({prefix + name: torch.from_dlpack(part) for name, part in self.packed._parts().items()})

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        *_, missing, _, errors = rest
        parts = {name: state[prefix + name] for name in _core.part_names() if prefix + name in state}
        others = {key: value for key, value in state.items() if key.removeprefix(prefix) not in parts}
        super()._load_from_state_dict(others, prefix, *rest)
        if not parts:
            missing.append(prefix + "codes")
            return
        try:
            weight = Weight._from_parts(
                {name: borrow(name, part.cpu()) for name, part in parts.items()}, self.packed.device
            )
        except Error as error:
            errors.append(f"the weight {prefix.removesuffix('.')!r}: {error}")
            return
        if weight.shape == self.packed.shape:
            self.weight = weight
        else:
            errors.append(f"size mismatch for {prefix}codes: a weight of {weight.shape}, not of {self.packed.shape}")


def has_packed_layers(model: Any) -> bool:
    return any(isinstance(module, Packed) for module in model.modules())
