"""How a tile of a product's operand gets into shared memory, 16 bytes at a time. Past the edges lie zeros.

A side is a row of the left operand, or a column of the right. `fetch` takes the tile's first side and K.
"""

import bitlathe.lang as T
from bitlathe.kernels.graph.functions import split, within
from bitlathe.kernels.instructions.ptx import copy_async
from bitlathe.kernels.tiles.copy import converted
from bitlathe.kernels.tiles.storage import Shared

SWIZZLE_PERIOD = 1024


def each_chunk(tile, down_first, visit):
    """Calls visit(row, chunk) for each of this thread's chunks."""
    rows, chunks, threads = tile.shape[0], tile.shape[1] // tile.widest, T.block_size()
    inner, outer = (rows, chunks) if down_first else (chunks, rows)
    first, fixed = (0, T.thread_index()) if inner == threads else split(T.thread_index(), inner)
    for other in [first + i for i in range(0, outer, threads // inner)]:
        if outer * inner >= threads or other < outer:
            visit(fixed, other) if down_first else visit(other, fixed)


class Copied:
    """Its runs lie in memory as they are, along K or along the sides, so their copies do not hold up a thread.

    place(b, side, k) gives a run's offset, and has(b, side, k) whether it is there. Both count that axis in runs.
    """

    is_gathered = False

    def __init__(self, array, place, has, k_is_last, is_constant):
        self.array, self.place, self.has = array, place, has
        self.k_is_last, self.is_constant = k_is_last, is_constant

    def fetch(self, tile, b, corner, extents):
        (top, left), (rows, columns) = [pair if self.k_is_last else (pair[1], pair[0]) for pair in (corner, extents)]

        def start(row, chunk):
            has_row, i = within(top + row, rows)
            has_run, run = within(split(left, tile.widest)[0] + chunk, T.cdiv(columns, tile.widest))
            at = (b, i, run) if self.k_is_last else (b, run, i)
            size = T.int32(16 if has_row & has_run & self.has(*at) else 0)
            source = T.offset(self.array[0], self.place(*at))
            copy_async(tile.cells[tile.offset((row, chunk * tile.widest))], source, size)

        each_chunk(tile, False, start)


class Gathered:
    """Any other: load(b, side, run) has runs of `width` along K. Threads go along the sides if `down_first`."""

    is_gathered, is_constant, k_is_last = True, False, True

    def __init__(self, load, width, down_first):
        self.load, self.width, self.down_first = load, width, down_first

    def fetch(self, tile, b, corner, extents):
        def gather(row, chunk):
            side, first = within(corner[0] + row, extents[0])[1], split(corner[1], self.width)[0]
            count = tile.widest // self.width
            runs = [within(first + chunk * count + i, extents[1] // self.width) for i in range(count)]
            loaded = [(has, self.load(b, side, run)) for has, run in runs]
            values = [T.float32(at(lane)) if has else 0 for has, at in loaded for lane in range(self.width)]
            tile.store(None, (row, chunk * tile.widest), converted(T.float32[tile.widest](values), tile.dtype))

        each_chunk(tile, self.down_first, gather)


def shared_bytes(size):
    """Swizzles count from a whole period."""
    periods = T.cdiv(size, SWIZZLE_PERIOD)
    return T.view(T.shared((8 * periods, 128), T.uint8, swizzled=True)[0, 0], periods * SWIZZLE_PERIOD, T.uint8)


class Stage:
    """Swizzled tiles that lie one after another."""

    def __init__(self, shapes, dtype):
        self.shapes, self.dtype = shapes, dtype
        self.sizes = [T.cdiv(rows * columns * dtype.size, SWIZZLE_PERIOD) * SWIZZLE_PERIOD for rows, columns in shapes]
        self.size = sum(self.sizes)

    def span(self, number):
        return min(self.shapes[number][1] * self.dtype.size, 128)

    def tile(self, memory, number, slot=0):
        (rows, columns), start = self.shapes[number], slot * self.size + sum(self.sizes[:number])
        return Shared(T.view(memory[start], rows * columns, self.dtype), (rows, columns), self.span(number))
