"""Tensors without values, which go through vLLM's own code for naming, fusing and sharding float weights.

A `Source` stands for a quantized layer of the checkpoint, and a `Target` for a weight of the model. Each copy from a
view of one to a view of the other says which rows and columns belong where. Code that does more with them than that
gets floats, and so is right too.
"""

from __future__ import annotations

import logging
from typing import Any, NamedTuple

import torch
from bitlathe import _core
from bitlathe._weight import Weight
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten


class Window(NamedTuple):
    """Of a matrix, or of one expert of a stack."""

    expert: int
    first_row: int
    rows: int
    first_column: int
    columns: int


class Owner:
    def __init__(self, name: str, shape: tuple[int, ...], dtype: Any, device: Any) -> None:
        self.name, self.shape, self.dtype, self.device = name, shape, dtype, device

    def stand_in(self) -> Any:
        return StandIn(torch.empty(self.shape, dtype=self.dtype, device="meta"), self)

    def floats(self) -> Any:
        raise NotImplementedError


class StandIn(torch.Tensor):  # type: ignore[misc]
    """A view of its owner's values, with the layout of the meta tensor `like`."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    like: Any
    owner: Any

    def __new__(cls, like: Any, owner: Owner) -> Any:
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=owner.device
        )
        tensor.like, tensor.owner = like, owner
        return tensor

    def within(self, floats: Any) -> Any:
        return floats.as_strided(self.like.shape, self.like.stride(), self.like.storage_offset())

    def window(self) -> Window | None:
        *_, rows, columns = self.owner.shape
        if self.like.stride() != (columns, 1):
            return None
        row, column = divmod(self.like.storage_offset(), columns)
        (expert, row), (height, width) = divmod(row, rows), self.like.shape
        return Window(expert, row, height, column, width) if row + height <= rows else None

    @classmethod
    def __torch_dispatch__(cls, function: Any, _: Any, arguments: Any = (), named: Any = None) -> Any:
        named, first, rest = named or {}, arguments[0], arguments[1:]
        if isinstance(first, StandIn) and function.is_view and function is not aten.view.dtype:
            views = function(first.like, *rest, **named)
            return tree_map_only(torch.Tensor, lambda like: StandIn(like, first.owner), views)
        if function is aten._to_copy.default and named.get("device") == torch.device("meta"):
            return function(first.like, **named)
        if isinstance(first, StandIn) and isinstance(first.owner, Target) and first.owner.note(function, first, *rest):
            return first
        arguments, named = tree_map_only(StandIn, lambda view: view.within(view.owner.floats()), (arguments, named))
        return function(*arguments, **named)


class Source(Owner):
    def __init__(self, name: str, shape: tuple[int, ...], layer: object, dtype: Any) -> None:
        super().__init__(name, shape, dtype, torch.device("cpu"))
        self.layer, self._floats = layer, None

    def floats(self) -> Any:
        if self._floats is None:
            logging.getLogger("vllm.bitlathe").info("%s is dequantized, as the model wants it in floats", self.name)
            cuts = tuple(((self.layer, expert, 0, self.shape[-2], 0, self.shape[-1]),) for expert in experts_of(self))
            weight = Weight._holding(_core.assemble(cuts, len(self.shape) == 3, False, "cpu"))
            self._floats = torch.from_numpy(weight.dequantize()).to(self.dtype)
        return self._floats


class Target(Owner):
    """`pieces` has what was copied to each window: a view of a Source, or None for floats, which are in `buffer`."""

    def __init__(self, name: str, shape: tuple[int, ...], dtype: Any) -> None:
        super().__init__(name, shape, dtype, torch.empty(0).device)
        self.pieces: dict[Window, StandIn | None] = {}
        self.buffer: Any = None
        self.is_plain = False  # then `buffer` has all, and `pieces` nothing

    def _buffer(self) -> Any:
        if self.buffer is None:
            self.buffer = torch.zeros(self.shape, dtype=self.dtype, device=self.device)
        return self.buffer

    def floats_in(self, window: Window) -> Any:
        matrix = self._buffer().view(-1, *self.shape[-2:])[window.expert]
        return matrix[window.first_row : window.first_row + window.rows]

    def floats(self) -> Any:
        for window, piece in self.pieces.items():
            if piece is not None:
                self.floats_in(window).copy_(piece)
        self.pieces, self.is_plain = {}, True
        return self._buffer()

    def _is_free(self, view: StandIn) -> bool:
        """Whether it is whole rows that nothing was copied to."""
        if (new := view.window()) is None or new.columns != self.shape[-1]:
            return False
        return all(
            old.expert != new.expert or not -new.rows < new.first_row - old.first_row < old.rows for old in self.pieces
        )

    def note(self, function: Any, view: StandIn, given: Any = None, *_: Any) -> bool:
        """False if the operation needs the floats."""
        if self.is_plain:
            return False
        if function is aten.uniform_.default:  # the dummy loader's
            return True
        if function is aten.fill_.Scalar:  # zeros are padding
            return bool(given == 0) and (view.numel() == 0 or self._is_free(view))
        if function is not aten.copy_.default or view.shape != given.shape:
            return False
        if view.ndim == 3:
            for matrix, of_expert in zip(view, given, strict=True):
                matrix.copy_(of_expert)
        elif not self._is_free(view) or (window := view.window()) is None:
            return False
        elif isinstance(given, StandIn) and isinstance(given.owner, Source) and given.window() is not None:
            self.pieces[window] = given
        else:
            self.floats_in(window).copy_(given)
            self.pieces[window] = None
        return True


def experts_of(owner: Owner) -> range:
    return range(owner.shape[0] if len(owner.shape) == 3 else 1)
