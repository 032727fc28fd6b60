"""Two products on a GPU, as in attention: the first makes scores, and weights made of those are the second's left.

A statistic of a row is (term, combine, identity). Rows of scores, of up to `span`, stay in registers if one tile holds
them. Longer ones are computed again for each statistic.
"""

import bitlathe.lang as T
from bitlathe.kernels.graph.functions import select, split, within
from bitlathe.kernels.graph.gpu_accumulator import TileEpilogue, fragment
from bitlathe.kernels.graph.gpu_operands import Stage, shared_bytes
from bitlathe.kernels.graph.gpu_product import Factors
from bitlathe.kernels.instructions.ptx import commit_copies, dependent_launch_wait, launch_dependents, wait_for_copies
from bitlathe.kernels.tiles.copy import copy
from bitlathe.kernels.tiles.pipeline import barrier
from bitlathe.kernels.tiles.primitives import rolled, unrolled
from bitlathe.kernels.tiles.reduce import reduce


class Scores:
    """Those of one block's rows. fetch(turn, is_last) brings in what a tile of them needs."""

    def __init__(self, product, span, b, top, tiles, fetch, score):
        self.product, self.b, self.top, self.tiles, self.fetch, self.score = product, b, top, tiles, fetch, score
        self.spread = product.zeros().tile.spread
        self.kept = self.compute(0, True) if span <= product.block_n else None

    def mapped(self, function, turn, tile, known, outside):
        values = fragment(tile.shape, tile.spread.axes, outside)

        def visit(local, index):
            i = within(self.top + index[0], self.product.rows)[1]
            has, j = within(turn * self.product.block_n + index[1], self.product.columns)
            value = function(self.b, i, j, tile.cells[tile.offset(local)], *[row.cells[local[0]] for row in known])
            values.cells[tile.offset(local)] = select(has, value, outside)

        tile.spread.each(visit)
        return values

    def compute(self, turn, is_last):
        self.fetch(turn, is_last)
        accumulator = self.product.zeros()
        barrier(T.target.has("sm_90a"))
        accumulator.start(*self.tiles)
        accumulator.wait()
        return self.mapped(self.score, turn, accumulator.tile, [], T.float32(0))

    def each(self, function, known, outside, is_last, visit):
        """Calls `visit` with the function's values for each tile of scores."""
        if self.kept is not None:
            visit(self.mapped(function, 0, self.kept, known, outside))
            return
        for turn in rolled(self.product.across):
            visit(self.mapped(function, turn, self.compute(turn, is_last), known, outside))
            T.barrier()

    def reduced(self, statistics, known):
        if not statistics:
            return known
        term, combine, identity = statistics[0]
        total = fragment((self.product.block_m, 1), (self.spread.axes[0], []), identity)
        part = fragment(total.shape, total.spread.axes, identity)

        def add(terms):
            reduce(terms, part, identity, combine)
            for i in unrolled(len(total.cells)):
                total.cells[i] = combine(total.cells[i], part.cells[i])

        self.each(term, known, identity, False, add)
        return self.reduced(statistics[1:], known + [total])


class Chain:
    """The first product's `block_k` is its whole K, and the second's is a tile of scores."""

    def __init__(self, first, second, span):
        self.first, self.second, self.span = Factors(*first), Factors(*second), span
        self.blocks = self.second.batches * self.second.down

    def run(self, block, score, statistics, weight, width, result, store):
        first, second = self.first, self.second
        b, row = split(block, second.down)
        top = row * second.block_m
        epilogue = TileEpilogue((second.block_m, second.block_n), (second.rows, second.columns), width, 1)
        before, after = Stage(first.shapes, first.dtype), Stage(second.shapes, second.dtype)
        memory = shared_bytes(max(before.size + after.size, epilogue.size))
        queries, keys = [before.tile(memory, number) for number in (0, 1)]
        weights, values = [after.tile(T.view(memory[before.size], after.size, T.uint8), number) for number in (0, 1)]

        def fetch(turn, is_last):
            first.fetch_right(keys, b, turn * first.block_n, 0)
            if is_last:
                second.fetch_right(values, b, 0, turn)
            commit_copies()
            wait_for_copies(0)

        dependent_launch_wait()
        launch_dependents()
        first.fetch_left(queries, b, top, 0)
        scores = Scores(first, self.span, b, top, (queries, keys), fetch, score)
        known, accumulator = scores.reduced(statistics, []), second.zeros()

        def add(tile):
            copy(tile, weights, tile.spread, 0, True)
            barrier(accumulator.is_async)
            accumulator.start(weights, values)
            accumulator.wait()

        scores.each(weight, known, T.float32(0), True, add)
        epilogue.finish(accumulator, memory, (b, top, 0), 0, None, result, store)
