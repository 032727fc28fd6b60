"""T.scan and T.cumsum. In shared memory, each thread totals a run, the totals are scanned, and then the runs."""

import bitlathe.lang as T
from bitlathe.kernels.tiles.operations import _need_dense, _value_type, cast, copy
from bitlathe.kernels.tiles.primitives import is_constant, typed, unrolled
from bitlathe.kernels.tiles.reductions import _add, _need_axis, _widened
from bitlathe.kernels.tiles.storage import product

_SHORTEST_RUN, _LONGEST_UNROLLED = 7, 33


def _at(index, axis, position):
    return index[:axis] + [position] + index[axis + 1 :]


def _flipped(tile, axis):
    result = T.fragment(tile.shape, _value_type(tile.dtype))
    for index in T.parallel(tile.shape):
        result[index] = tile[_at(index, axis, tile.shape[axis] - 1 - index[axis])]
    return result


def _scan_in_place(held, combine, axis):
    """A run is odd, so that threads meet in no bank."""
    shape, length = held[0].shape, held[0].shape[axis]
    run = min(max(T.cdiv(length, max(T.block_size() * length // product(shape), 1)), _SHORTEST_RUN) | 1, length)
    runs, loop = _at(shape, axis, T.cdiv(length, run)), unrolled if run <= _LONGEST_UNROLLED else range

    def load(tiles, index, position):
        return [tile[_at(index, axis, position)] for tile in tiles]

    def store(tiles, index, position, numbers):
        for tile, number in zip(tiles, numbers):
            tile[_at(index, axis, position)] = number

    totals = [T.shared(_at(shape, axis, runs[axis] - 1), tile.dtype) for tile in held if run < length]
    if totals:
        for index in T.parallel(totals[0].shape):
            total = load(held, index, index[axis] * run)
            for step in loop(1, run):
                total = combine(total, load(held, index, index[axis] * run + step))
            store(totals, index, index[axis], total)
        _scan_in_place(totals, combine, axis)
    for index in T.parallel(runs):
        first = index[axis] * run
        total = load(held, index, first)
        if len(totals) > 0 and first > 0:
            total = combine(load(totals, index, index[axis] - 1), total)
            store(held, index, first, total)
        for step in loop(1, run):
            if first + step < length:
                total = combine(total, load(held, index, first + step))
                store(held, index, first + step, total)


def scan(tiles, combine, axis=-1, reverse=False):
    """Inclusive, of a tile or a tuple of tiles. `combine(earlier, later)` must be associative."""
    assert not is_constant(combine), "T.scan takes the function before the axis"
    is_one = T.is_tensor(tiles)
    tiles = [tiles] if is_one else tiles
    for tile in tiles:
        _need_axis(tile, axis)
        _need_dense(tile)
        assert tile.shape == tiles[0].shape, ("the tiles' shapes differ:", tiles[0].shape, "and", tile.shape)
    assert axis is not None, "a scan needs an axis"
    shape, axis, dtypes = tiles[0].shape, axis % len(tiles[0].shape), [_value_type(tile.dtype) for tile in tiles]

    def combined(earlier, later):
        numbers = [combine(earlier[0], later[0])] if is_one else combine(earlier, later)
        assert len(numbers) == len(tiles), ("the function must give", len(tiles), "numbers, not", len(numbers))
        for number, dtype in zip(numbers, dtypes):
            given = typed(number).dtype
            fits = dtype.is_float >= given.is_float and (is_constant(number) or given.size <= dtype.size)
            assert fits, ("the function gives", given, "for a tile of", dtype, "; cast the tile first")
        return [dtype(number) for number, dtype in zip(numbers, dtypes)]

    held = [T.shared(shape, dtype) for dtype in dtypes]
    for tile, place in zip(tiles, held):
        copy(_flipped(tile, axis) if reverse else tile, place)
    _scan_in_place(held, combined, axis)
    results = [_flipped(tile, axis) if reverse else cast(tile, tile.dtype) for tile in held]
    return results[0] if is_one else results


def cumsum(tile, axis=-1, reverse=False):
    return scan(_widened(tile), _add, axis, reverse)
