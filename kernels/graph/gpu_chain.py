"""Two products on a GPU, as in attention, with the softmax between them taken online."""

import bitlathe.lang as T
from bitlathe.kernels.graph.functions import LOWEST, add, maximum, select, split, within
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


def stays_in_registers(accumulator):
    """If each warp has whole rows of scores, CUDA's tensor cores take them from the registers that they are in."""
    return accumulator.method in ("mma", "wgmma") and accumulator.tile.spread.axes[1][-1][0] == 1


def in_type(weights, dtype):
    narrow = fragment(weights.shape, weights.spread.axes, dtype(0))
    for i in unrolled(0, len(narrow.cells), 2):
        T.store(narrow.cells[i], converted(T.float32[2]([weights.cells[i], weights.cells[i + 1]]), dtype))
    return narrow


class Softmax:
    """The peaks and the sums of a block's rows so far. normalized(b, i, total, peak, sum) gives a result."""

    def __init__(self, spread, normalized):
        self.normalized = normalized
        self.peaks, self.sums, self.part = [
            fragment((spread.shape[0], 1), (spread.axes[0], []), T.float32(start)) for start in (-T.inf, 0, 0)
        ]

    def weigh(self, scores, totals):
        """Turns scores into weights under the new peaks, and brings the totals of earlier ones under those."""
        decays, shifts = [T.local(len(self.peaks.cells), T.float32) for _ in range(2)]
        reduce(scores, self.part, T.float32(-T.inf), maximum)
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

    def leave(self, box, column):
        def store(local, index):
            T.store(box[0, index[0], column], T.float32[2]([self.peaks.cells[local[0]], self.sums.cells[local[0]]]))

        self.peaks.spread.each_once(store)

    def merged(self, b, i, parts, statistics):
        """A run of results, from the totals and the statistics that each block has left for its keys."""
        peak = statistics[0][0]
        for other in statistics[1:]:
            peak = max(peak, other[0])
        decays = [T.exp(max(own[0], LOWEST) - max(peak, LOWEST)) for own in statistics]
        weights = sum([decay * own[1] for decay, own in zip(decays, statistics)])
        totals = sum([part * decay for decay, part in zip(decays, parts)])
        return T.float32[len(totals)]([self.normalized(b, i, total, peak, weights) for total in totals])


class Chain:
    """The first product's `block_k` is its whole K, and the second's is a tile of scores.

    The blocks of a cluster share their rows, and take those tiles in turn.
    """

    def __init__(self, first, second, cluster):
        self.first, self.second, self.cluster = Factors(*first), Factors(*second), cluster
        self.blocks = self.second.batches * self.second.down * cluster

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
        first, second, (tile, rank) = self.first, self.second, split(block, self.cluster)
        b, row = split(tile, second.down)
        top, accumulator = row * second.block_m, second.zeros(rows_first=True)
        softmax = None if normalized is None else Softmax(accumulator.tile.spread, normalized)
        shape = second.block_m, second.block_n
        epilogue = TileEpilogue(shape, (second.rows, second.columns), width, self.cluster, softmax)
        in_registers = accumulator.method != "fma" and stays_in_registers(first.zeros(rows_first=True))
        held = Stage([first.shapes[0]], first.dtype), Stage([second.shapes[0]], second.dtype)
        ringed = Stage([first.shapes[1]], first.dtype), Stage([second.shapes[1]], second.dtype)
        sizes = [held[0].size, 0 if in_registers else held[1].size] + [2 * stage.size for stage in ringed]
        memory = shared_bytes(max(sum(sizes), epilogue.size))

        def tile_of(stage, number, slot=0):
            return stage.tile(T.view(memory[sum(sizes[:number])], sizes[number], T.uint8), 0, slot)

        def tiles_of(turn):
            return [tile_of(stage, 2 + i, split(turn, self.cluster)[0] % 2) for i, stage in enumerate(ringed)]

        def fetch(turn):
            keys, values = tiles_of(turn)
            first.fetch_right(keys, b, turn * first.block_n, 0)
            second.fetch_right(values, b, 0, turn)
            commit_copies()

        def as_operand(weights):
            if in_registers:
                return in_type(weights, second.dtype)
            copy(weights, tile_of(held[1], 1), weights.spread, 0, True)
            barrier(accumulator.is_async)
            return tile_of(held[1], 1)

        queries = tile_of(held[0], 0)
        wait()
        first.fetch_left(queries, b, top, 0)
        fetch(rank)
        for turn in rolled(rank, first.across, self.cluster):
            keys, values = tiles_of(turn)
            wait_for_copies(0)
            barrier(T.target.has("sm_90a"))
            if turn + self.cluster < first.across:
                fetch(turn + self.cluster)
            scores = self.scores((b, top, turn), (queries, keys), score, 0 if softmax is None else -T.inf)
            if softmax is not None:
                assert scores.spread.axes[0] == softmax.peaks.spread.axes[0], "both products must spread rows alike"
                softmax.weigh(scores, accumulator.tile)
            accumulator.start(as_operand(scores), values)
            accumulator.wait()
        wait_for_copies(0)  # of a block that has had no turn
        epilogue.finish(accumulator, memory, (b, top, 0), rank, None, result, store)
