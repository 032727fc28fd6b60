"""A model's product on a GPU: for each b, result[i, j] = the sum over k of left(b, i, k) * right(b, j, k).

A block starts while the kernel before it still runs, and fills its ring with constants until that has ended.
"""

import bitlathe.lang as T
from bitlathe.kernels.graph.functions import split
from bitlathe.kernels.graph.gpu_accumulator import TileAccumulator, TileEpilogue
from bitlathe.kernels.graph.gpu_operands import Stage, shared_bytes
from bitlathe.kernels.instructions.ptx import wait_for_copies
from bitlathe.kernels.tiles.pipeline import CopyPipeline, barrier
from bitlathe.kernels.tiles.primitives import is_constant, rolled, unrolled


class Factors:
    def __init__(self, sizes, tile, dtype, left, right):
        self.batches, self.rows, self.columns, self.k_extent = sizes
        (self.block_m, self.block_n, self.block_k), self.dtype = tile, dtype
        self.left, self.right = left, right
        self.down, self.across = T.cdiv(self.rows, self.block_m), T.cdiv(self.columns, self.block_n)
        self.shapes = [
            (self.block_m, self.block_k),
            (self.block_n, self.block_k) if right.k_is_last else (self.block_k, self.block_n),
        ]

    def fetch_left(self, tile, b, top, turn):
        self.left.fetch(tile, b, (top, turn * self.block_k), (self.rows, self.k_extent))

    def fetch_right(self, tile, b, start, turn):
        self.right.fetch(tile, b, (start, turn * self.block_k), (self.columns, self.k_extent))

    def zeros(self, rows_first=False):
        span = Stage(self.shapes, self.dtype).span(1)
        return TileAccumulator(
            (self.block_m, self.block_n, self.block_k), self.dtype, span, self.right.k_is_last, rows_first
        )


class Product:
    """The blocks of a cluster share a tile, and each takes `turns` steps of its K."""

    def __init__(self, factors, stages, cluster):
        self.factors, self.cluster = Factors(*factors), cluster
        self.blocks = self.factors.batches * self.factors.down * self.factors.across * cluster
        self.turns = T.cdiv(self.factors.k_extent, self.factors.block_k * cluster)
        self.refills = not is_constant(self.turns) or self.turns > stages
        self.stages, self.ahead = (stages, stages - 1) if self.refills else (self.turns, self.turns)

    def run(self, block, wait, width, result, store):
        factors, (tile, rank) = self.factors, split(block, self.cluster)
        (line, column), first = split(tile, factors.across), rank * self.turns if self.cluster > 1 else 0
        b, row = split(line, factors.down)
        top, start = row * factors.block_m, column * factors.block_n
        stage = Stage(factors.shapes, factors.dtype)
        epilogue = TileEpilogue(
            (factors.block_m, factors.block_n), (factors.rows, factors.columns), width, self.cluster
        )
        ring = shared_bytes(max(self.stages * stage.size, epilogue.size))
        pipeline = CopyPipeline(self.stages, self.ahead)

        def fetch(turn, slot, with_left, with_right):
            if with_left:
                factors.fetch_left(stage.tile(ring, 0, slot), b, top, first + turn)
            if with_right:
                factors.fetch_right(stage.tile(ring, 1, slot), b, start, first + turn)

        def fetch_rest(turn, slot):
            fetch(turn, slot, True, not factors.right.is_constant)

        def fetch_both(turn, slot):
            fetch(turn, slot, True, True)

        def meet():
            barrier(accumulator.is_async)

        def multiply(turn, slot, refill):
            accumulator.start(stage.tile(ring, 0, slot), stage.tile(ring, 1, slot))
            refill(self.refills and turn + self.ahead < self.turns)
            accumulator.wait()

        for turn in rolled(self.ahead):
            fetch(turn, turn, False, factors.right.is_constant)
        wait()
        # With its K known, a gather is left with little arithmetic.
        pipeline.fill(fetch_rest, unrolled if factors.left.is_gathered and not self.refills else rolled)
        has_room = epilogue.count <= 2 or not self.refills  # in registers, for the epilogue's loads to start now
        loaded, accumulator = epilogue.load(result, (b, top, start), rank) if has_room else None, factors.zeros()
        pipeline.run(self.turns, meet, fetch_both, multiply)
        wait_for_copies(0)
        epilogue.finish(accumulator, ring, (b, top, start), rank, loaded, result, store)
