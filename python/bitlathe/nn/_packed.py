from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

import torch
from bitlathe import _core
from bitlathe._arrays import borrow
from bitlathe._weight import Weight
from bitlathe.errors import Error, InvalidType
from bitlathe.nn._saving import mark_saved_folders


def torch_device_of(device: str) -> Any:
    return torch.device(device.replace("hip", "cuda") if device.startswith(("cuda", "hip")) else "cpu")


_copies: WeakValueDictionary[tuple[int, Any], Weight] = WeakValueDictionary()


def _moved(weight: Weight, device: Any) -> Weight:
    """Modules that share a weight, as tied layers do, also share its copy."""
    if (copy := _copies.get(key := (weight._number, device))) is None:
        copy = _copies[key] = weight.to(device)
    return copy


class Packed(torch.nn.Module):  # type: ignore[misc]
    """A module with a `weight` that follows `.to`, and whose plain arrays are in the `state_dict`."""

    def __init__(self, weight: Weight) -> None:
        super().__init__()
        if not isinstance(weight, Weight):
            raise InvalidType(f"weight must be a Weight, not {type(weight).__name__}; make one with bl.quantize")
        self.weight = weight
        mark_saved_folders()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        mark_saved_folders()

    def _apply(self, fn: Callable[[Any], Any], recurse: bool = True) -> Any:
        here = torch_device_of(self.weight.device)
        there = fn(torch.empty(0, dtype=torch.uint8, device=here)).device
        if there != here:
            self.weight = _moved(self.weight, there)
        return super()._apply(fn, recurse)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update({prefix + name: torch.from_dlpack(part) for name, part in self.weight._parts().items()})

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
                {name: borrow(name, part.cpu()) for name, part in parts.items()}, self.weight.device
            )
        except Error as error:
            errors.append(f"the weight {prefix.removesuffix('.')!r}: {error}")
            return
        if weight.shape == self.weight.shape:
            self.weight = weight
        else:
            errors.append(f"size mismatch for {prefix}codes: a weight of {weight.shape}, not of {self.weight.shape}")
