"""How the parts of a layer work together on torch.distributed. Every process computes the same loss."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as distributed
from bitlathe.errors import InvalidValue
from torch import Tensor

Step = Callable[[Tensor], Tensor]


class _Exchange(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, values: Tensor, onward: Step, back: Step) -> Tensor:
        context.back = back
        return onward(values)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return context.back(gradient), None, None


def _same(values: Tensor) -> Tensor:
    return values.view_as(values)


class Place:
    """Which part of a layer this process has."""

    def __init__(self, axis: int, group: Any, whole: bool) -> None:
        if not distributed.is_available() or not distributed.is_initialized():
            raise InvalidValue("call torch.distributed.init_process_group before sharding a layer")
        self.by_rows, self.group, self.whole = axis in (0, -2), group, whole
        self.rank, self.world = distributed.get_rank(group), distributed.get_world_size(group)

    def __deepcopy__(self, memo: object) -> Place:
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if distributed.is_initialized() and (here := Place(0, self.group, self.whole)).part[1:] != self.part[1:]:
            raise InvalidValue(
                f"this is part {self.rank} of {self.world}, but the process is {here.rank} of {here.world}"
            )

    @property
    def part(self) -> list[int]:
        """The axis, the rank and the number of parts."""
        return [0 if self.by_rows else 1, self.rank, self.world]

    def _summed(self, values: Tensor) -> Tensor:
        total = values.clone(memory_format=torch.contiguous_format)
        distributed.all_reduce(total, group=self.group)
        return total

    def _gathered(self, values: Tensor) -> Tensor:
        parts = [values.new_empty(values.shape) for _ in range(self.world)]
        distributed.all_gather(parts, values.contiguous(), group=self.group)
        return torch.cat(parts, -1)

    def _own(self, values: Tensor) -> Tensor:
        if values.shape[-1] % self.world:
            raise InvalidValue(f"x has K = {values.shape[-1]}, which {self.world} processes cannot share")
        return values.chunk(self.world, -1)[self.rank]

    def run(self, multiply: Callable[[Tensor, Any], Tensor], x: Tensor, bias: Any) -> Any:
        if self.by_rows:
            y = multiply(_Exchange.apply(x, _same, self._summed), bias)
            return _Exchange.apply(y, self._gathered, self._own) if self.whole else y
        x = _Exchange.apply(x, self._own, self._gathered) if self.whole else x
        y = _Exchange.apply(multiply(x, None), self._summed, _same)
        return y if bias is None else (y + bias).to(y.dtype)
