"""T.sum and its like. A reduced axis stays, with one element; without an axis the result is a number."""

import bitlathe.lang as T
from bitlathe.kernels.instructions.math import larger, smaller
from bitlathe.kernels.tiles.operations import _in_registers, _need_tile, cast
from bitlathe.kernels.tiles.primitives import emit_reduce, is_constant, is_format, kind_of, typed


def reduce(tile, combine, identity, axis=None):
    """`combine` takes two numbers, and may be called in any order."""
    _need_tile(tile)
    rank = len(tile.shape)
    is_axis = axis is None or is_constant(axis) and typed(axis).dtype == T.int32
    assert is_axis, ("the axis is", axis, "; to compare element by element, use the builtins min and max")
    assert axis is None or axis in range(-rank, rank), ("a tile of shape", tile.shape, "has no axis", axis)
    tile = tile if kind_of(tile) == "fragment" else _in_registers(tile)
    result = T.fragment([1 if axis is None or i == axis % rank else n for i, n in enumerate(tile.shape)], tile.dtype)
    emit_reduce(tile, result, combine, identity)
    return result[[0 for _ in tile.shape]] if axis is None else result


def _widened(tile):
    _need_tile(tile)
    if is_format(tile.dtype) or tile.dtype.size < 4:
        return cast(tile, T.float32 if tile.dtype.is_float else T.int32)
    return tile


def _add(a, b):
    return a + b


def _larger(a, b):
    return larger(a, b) if a.dtype == T.float32 else a if (a > b) | (a != a) else b


def _smaller(a, b):
    return smaller(a, b) if a.dtype == T.float32 else a if (a < b) | (a != a) else b


def sum(tile, axis=None):
    return reduce(_widened(tile), _add, 0, axis)


def max(tile, axis=None):
    tile = _widened(tile)
    return reduce(tile, _larger, tile.dtype(-T.inf), axis)


def min(tile, axis=None):
    tile = _widened(tile)
    return reduce(tile, _smaller, tile.dtype(T.inf), axis)
