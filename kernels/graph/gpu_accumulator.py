"""A product's accumulator in registers, and its epilogue: through shared memory, so that threads get whole runs.

result(b, i, run) does a run's loads and gives a function of a lane and its sum. store(b, i, run, values) writes a run.
"""

import bitlathe.kernels.tiles.gemm as gemm
import bitlathe.lang as T
from bitlathe.kernels.graph.functions import split, within
from bitlathe.kernels.tiles.primitives import rolled, unrolled
from bitlathe.kernels.tiles.split_k import SplitK
from bitlathe.kernels.tiles.storage import Fragment, Spread, product

REGISTERS = 255
PADDING = 8  # floats after each row, which puts the rows of an `mma` in different banks
TOGETHER = 8  # runs whose loads a thread has under way


def fragment(shape, axes, value):
    spread = Spread(shape, axes)
    tile = Fragment(T.local(product(spread.counts), value.dtype), spread)
    for i in unrolled(len(tile.cells)):
        tile.cells[i] = value
    return tile


class TileAccumulator:
    """`span` is the swizzle of the right operand. With `rows_first`, the rows are spread whatever the columns are."""

    def __init__(self, sizes, dtype, span, k_is_last, rows_first):
        (m, n, _), threads, self.k_is_last = sizes, T.block_size(), k_is_last
        block, total = (threads, REGISTERS), T.int32 if dtype == T.int8 else T.float32
        self.method, axes, _, _ = gemm.plan(sizes, dtype, total, True, span, k_is_last, 0, 0, block, rows_first)
        plain = [(threads // 16, 16), (16 * m // threads, 0)], [(16, 1), (n // 16, 0)]
        self.tile, self.is_async = fragment((m, n), axes or plain, total(0)), self.method == "wgmma"

    def start(self, left, right):
        gemm.multiply(self.method, left, right, self.tile, self.k_is_last, 0, True, REGISTERS)

    def wait(self):
        if self.is_async:
            gemm.finish(self.tile)


def box_size(rows: T.int32, columns: T.int32):
    """Bytes of the shared memory through which a tile leaves. The host asks too."""
    return 4 * rows * (columns + PADDING)


class TileEpilogue:
    """Where `ranks` blocks split K, each adds up all parts of some rows.

    Under a `softmax` the parts have different scales, so its statistics go with them, in the padding.
    """

    def __init__(self, shape, extents, width, ranks, softmax=None):
        self.extents, self.width, self.split_k, self.softmax = extents, width, SplitK(ranks), softmax
        self.rows, self.runs = shape[0] // ranks, shape[1] // width
        self.shape, self.size = (1, shape[0], shape[1] + PADDING), box_size(*shape)
        self.count = T.cdiv(self.rows * self.runs, T.block_size())
        self.together = min(self.count, TOGETHER)
        self.split_k.start()

    def load(self, result, corner, rank, first=0):
        """For each of the next runs: whether it is there, its places in the box and the result, and its loads."""

        def one(number):
            (row, run), b, (top, left) = split(number, self.runs), corner[0], corner[1:]
            has_row, i = within(top + rank * self.rows + row, self.extents[0])
            has_run, j = within(split(left, self.width)[0] + run, self.extents[1] // self.width)
            is_idle = self.rows * self.runs < T.block_size() and row >= self.rows
            return (
                has_row & has_run & (not is_idle),
                (0 if is_idle else rank * self.rows + row, run),
                (b, i, j),
                result(b, i, j),
            )

        return [one(T.thread_index() + (first + i) * T.block_size()) for i in range(self.together)]

    def leave(self, accumulator, memory):
        box, width = (
            T.view(memory[0], self.shape, accumulator.dtype),
            min(accumulator.spread.run & -accumulator.spread.run, 4),
        )

        def store(register, index):
            T.store(box[0, index[0], index[1]], accumulator.load(register, index, width))

        T.barrier() if self.split_k.ranks == 1 else self.split_k.wait_for_cluster()  # the operands were there
        accumulator.spread.each_once(store, width)
        if self.softmax is not None:
            self.softmax.leave(box, self.shape[2] - PADDING)
        self.split_k.wait_for_parts()
        return box

    def total(self, box, row, run, at):
        index, vector = (row, run * self.width), box.dtype[self.width]
        if self.softmax is None:
            return self.split_k.total(box, index, vector)
        statistics = self.split_k.parts(box, (row, self.shape[2] - PADDING), T.float32[2])
        return self.softmax.merged(*at[:2], self.split_k.parts(box, index, vector), statistics)

    def write(self, box, loaded, store):
        totals = [self.total(box, *place, at) if has else box.dtype[self.width](0) for has, place, at, _ in loaded]
        for (has, _, at, finish), of_run in zip(loaded, totals):
            values = [finish(lane, total) for lane, total in enumerate(of_run)]
            if has:
                store(*at, values)

    def finish(self, accumulator, memory, corner, rank, loaded, result, store):
        """`loaded` is what `load` gave, or None."""
        loaded = self.load(result, corner, rank) if loaded is None else loaded
        box = self.leave(accumulator.tile, memory)
        self.write(box, loaded, store)
        if self.count > self.together:
            for first in rolled(self.together, self.count, self.together):
                self.write(box, self.load(result, corner, rank, first), store)
        self.split_k.release()
        self.split_k.end()
