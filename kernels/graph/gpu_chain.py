"""Two products on a GPU, as in attention, with the softmax between them taken online."""

import bitlathe.lang as T
from bitlathe.kernels.graph.functions import LOWEST, add, select, split, within
from bitlathe.kernels.graph.gpu_accumulator import TileEpilogue, fragment
from bitlathe.kernels.graph.gpu_operands import Stage, shared_bytes
from bitlathe.kernels.graph.gpu_product import Factors
from bitlathe.kernels.instructions.ptx import commit_copies, wait_for_copies
from bitlathe.kernels.tiles.copy import converted, copy
from bitlathe.kernels.tiles.pipeline import barrier
from bitlathe.kernels.tiles.primitives import rolled, unrolled
from bitlathe.kernels.tiles.reduce import reduce


def each_cell(tile, visit):
    """Calls visit(cell, the thread's row, the tile's index)."""

    def at(local, index):
        visit(tile.offset(local), local[0], index)

    tile.spread.each(at)


def as_operand(weights, shared, accumulator):
    """If each warp has whole rows, CUDA's tensor cores take them from the registers that they are in."""
    if accumulator.method in ("mma", "wgmma") and weights.spread.axes[1][-1][0] == 1:
        narrow = fragment(weights.shape, weights.spread.axes, shared.dtype(0))
        for i in unrolled(0, len(narrow.cells), 2):
            T.store(narrow.cells[i], converted(T.float32[2]([weights.cells[i], weights.cells[i + 1]]), shared.dtype))
        return narrow
    copy(weights, shared, weights.spread, 0, True)
    barrier(accumulator.is_async)
    return shared


class Softmax:
    """The peaks and the sums of a block's rows so far."""

    def __init__(self, spread):
        self.peaks, self.sums, self.part = [
            fragment((spread.shape[0], 1), (spread.axes[0], []), T.float32(start)) for start in (-T.inf, 0, 0)
        ]

    def weigh(self, scores, totals):
        """Turns scores into weights under the new peaks, and brings the totals of earlier ones under those."""
        decays, shifts = [T.local(len(self.peaks.cells), T.float32) for _ in range(2)]
        reduce(scores, self.part, T.float32(-T.inf), max)
        for i in unrolled(len(decays)):
            before, self.peaks.cells[i] = max(self.peaks.cells[i], LOWEST), max(self.part.cells[i], self.peaks.cells[i])
            shifts[i] = max(self.peaks.cells[i], LOWEST)
            decays[i] = T.exp(before - shifts[i])

        def weigh(cell, row, index):
            scores.cells[cell] = T.exp(scores.cells[cell] - shifts[row])

        def decay(cell, row, index):
            totals.cells[cell] *= decays[row]

        each_cell(scores, weigh)
        each_cell(totals, decay)
        reduce(scores, self.part, T.float32(0), add)
        for i in unrolled(len(decays)):
            self.sums.cells[i] = self.sums.cells[i] * decays[i] + self.part.cells[i]


class Chain:
    """The first product's `block_k` is its whole K, and the second's is a tile of scores."""

    def __init__(self, first, second):
        self.first, self.second = Factors(*first), Factors(*second)
        self.blocks = self.second.batches * self.second.down

    def scores(self, corner, tiles, score, outside):
        (b, top, turn), accumulator = corner, self.first.zeros(rows_first=True)
        accumulator.start(*tiles)
        accumulator.wait()

        def finish(is_whole):
            def of_cell(cell, row, index):
                j = turn * self.first.block_n + index[1]
                has, j = (True, j) if is_whole else within(j, self.first.columns)
                value = score(b, within(top + index[0], self.first.rows)[1], j, accumulator.tile.cells[cell])
                accumulator.tile.cells[cell] = select(has, value, T.float32(outside))

            each_cell(accumulator.tile, of_cell)

        if (turn + 1) * self.first.block_n <= self.first.columns:
            finish(True)
        else:
            finish(False)
        return accumulator.tile

    def run(self, block, wait, score, normalized, width, result, store):
        first, second = self.first, self.second
        b, row = split(block, second.down)
        top = row * second.block_m
        epilogue = TileEpilogue((second.block_m, second.block_n), (second.rows, second.columns), width, 1)
        held = Stage([first.shapes[0]], first.dtype), Stage([second.shapes[0]], second.dtype)
        ringed = Stage([first.shapes[1]], first.dtype), Stage([second.shapes[1]], second.dtype)
        sizes = [stage.size for stage in held] + [2 * stage.size for stage in ringed]
        memory = shared_bytes(max(sum(sizes), epilogue.size))
        parts = [T.view(memory[sum(sizes[:i])], size, T.uint8) for i, size in enumerate(sizes)]
        queries, weights = [stage.tile(part, 0) for stage, part in zip(held, parts[:2])]

        def tiles_of(turn):
            return [stage.tile(part, 0, turn % 2) for stage, part in zip(ringed, parts[2:])]

        def fetch(turn):
            keys, values = tiles_of(turn)
            first.fetch_right(keys, b, turn * first.block_n, 0)
            second.fetch_right(values, b, 0, turn)
            commit_copies()

        wait()
        first.fetch_left(queries, b, top, 0)
        fetch(0)
        accumulator = second.zeros(rows_first=True)
        totals, softmax = accumulator.tile, Softmax(accumulator.tile.spread)
        for turn in rolled(first.across):
            keys, values = tiles_of(turn)
            wait_for_copies(0)
            barrier(T.target.has("sm_90a"))
            if turn + 1 < first.across:
                fetch(turn + 1)
            scores = self.scores((b, top, turn), (queries, keys), score, 0 if normalized is None else -T.inf)
            if normalized is not None:
                assert scores.spread.axes[0] == totals.spread.axes[0], "both products must spread their rows alike"
                softmax.weigh(scores, totals)
            accumulator.start(as_operand(scores, weights, accumulator), values)
            accumulator.wait()

        def normalize(cell, row, index):
            statistics = softmax.peaks.cells[row], softmax.sums.cells[row]
            totals.cells[cell] = normalized(b, within(top + index[0], first.rows)[1], totals.cells[cell], *statistics)

        if normalized is not None:
            each_cell(totals, normalize)
        epilogue.finish(accumulator, memory, (b, top, 0), 0, None, result, store)
