"""T.sum and its like. A reduced axis stays, with one element; without an axis the result is a number."""

import bitlathe.lang as T
from bitlathe.kernels.instructions.math import larger, smaller
from bitlathe.kernels.tiles.operations import _in_registers, _need_dense, _need_tile, cast, full, indices, where
from bitlathe.kernels.tiles.primitives import dense_shape, emit_reduce, is_constant, is_format, kind_of, typed
from bitlathe.kernels.tiles.storage import row_major


def _need_axis(tile, axis):
    _need_tile(tile)
    rank = len(tile.shape)
    is_axis = axis is None or is_constant(axis) and typed(axis).dtype == T.int32
    assert is_axis, ("the axis is", axis, "; to compare element by element, use the builtins min and max")
    assert axis is None or axis in range(-rank, rank), ("a tile of shape", tile.shape, "has no axis", axis)


def reduce(tile, combine, identity, axis=None):
    """`combine` takes two numbers, and may be called in any order."""
    _need_axis(tile, axis)
    rank = len(tile.shape)
    if combine not in (_larger, _smaller):
        _need_dense(tile)
    tile = tile if kind_of(tile) == "fragment" else _in_registers(tile)
    result = T.fragment([1 if axis is None or i == axis % rank else n for i, n in enumerate(tile.shape)], tile.dtype)
    emit_reduce(tile, result, combine, identity)
    if axis is not None:
        dense_shape(result, [1 if i == axis % rank else n for i, n in enumerate(dense_shape(tile))])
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


def _positions(shape, axis):
    """Along that axis, or else in row-major order."""
    return row_major(shape, indices(shape)) if axis is None else indices(shape)[axis]


def _first_place_of(extreme, tile, axis):
    _need_axis(tile, axis)
    _need_dense(tile)
    tile = _widened(tile)
    is_found = (tile == extreme(tile, axis)) | (tile != tile)
    return min(where(is_found, _positions(tile.shape, axis), 2**31 - 1), axis)


def argmax(tile, axis=None):
    return _first_place_of(max, tile, axis)


def argmin(tile, axis=None):
    return _first_place_of(min, tile, axis)


def _flipped(bits):
    """Between a float's bits and an int32 that has the same order."""
    return bits ^ bits >> 31 & 0x7FFFFFFF


def _key(value, position):
    """The larger for a larger value, and among equal ones for an earlier. NaN is the largest, and -0 is 0."""
    if value.dtype == T.float32:
        value = _flipped(T.bitcast(value + 0.0, T.int32)) if value == value else 0x7FFFFFFF
    elif value.dtype == T.uint32:
        value = T.bitcast(value ^ 0x80000000, T.int32)
    return T.int64(value) << 32 | 0x7FFFFFFF - position


def topk(tile, k, axis=-1):
    """The k largest along an axis, in descending order, and their indices. Each takes one reduction."""
    _need_axis(tile, axis)
    assert axis is not None and is_constant(k), "T.topk needs an axis, and a k that is known while compiling"
    _need_dense(tile)
    tile, axis = _widened(tile), axis % len(tile.shape)
    assert tile.dtype.size == 4, ("T.topk takes numbers of up to 32 bits, not", tile.dtype)
    assert 0 < k <= tile.shape[axis], ("an axis of", tile.shape[axis], "elements has no top", k)
    keys, lowest = T.map(_key, tile, _positions(tile.shape, axis)), T.int64(-T.inf)
    shape = tile.shape[:axis] + [k] + tile.shape[axis + 1 :]
    chosen, last = full(shape, 0, T.int64), full(shape[:axis] + [1] + shape[axis + 1 :], T.inf, T.int64)
    for rank in range(k):
        last = max(where((keys < last) | (rank == 0), keys, lowest), axis)
        chosen = where(_positions(shape, axis) == rank, last, chosen)
    bits = cast(chosen >> 32, T.int32)
    restored = _flipped(bits) if tile.dtype.is_float else bits if tile.dtype == T.int32 else bits ^ -(2**31)
    return T.bitcast(restored, tile.dtype), 0x7FFFFFFF - cast(chosen & 0x7FFFFFFF, T.int32)
