"""Four accumulators for a consumer warp's main loop. Each has `add(stage)`, and then `finish()` for the fragments."""

import bitlathe.lang as T
from bitlathe.kernels.instructions.hopper import (
    commit_mmas,
    fence_mmas,
    pin,
    wait_for_mmas,
    wgmma,
    wgmma_bytes,
)
from bitlathe.kernels.instructions.ptx import multiply_add
from bitlathe.kernels.matmul.cuda.fragments import by_row
from bitlathe.kernels.matmul.cuda.mma import add_tile, read_accumulator, zero_accumulator


def zero_vectors(count, tokens, dtype=T.float32):
    accumulator = T.local(count, dtype[tokens // 2])
    for i in T.unroll(count):
        accumulator[i] = pin(accumulator.dtype(0))
    return accumulator


def fragments_of(vector):
    return [vector[j : j + 4] for j in range(0, len(vector), 4)]


def start_bytes(stage, i, k, rows, accumulator):
    """Starts to add a tile's 8-bit products to `accumulator`, or to nothing."""
    words, (x, _) = stage.words(i, k), stage.x(k, 0)
    weights = [pin(stage.ring.decoder.fragment(words, step, rows)) for step in range(4)]
    fence_mmas()
    for step, fragment in enumerate(weights):
        accumulator = wgmma_bytes(fragment, x[0, 0], step, accumulator, len(x))
    commit_mmas()
    return accumulator


class MmaAccumulator:
    """`mma`, for so few tokens that only memory matters."""

    def __init__(self, ring, y, plan):
        self.ring, self.plan, self.accumulator = ring, plan, zero_accumulator(plan, y)

    def add(self, stage):
        for k in T.unroll(self.plan.warp_k_tiles):
            words = [stage.words(i, k) for i in range(self.plan.row_tiles)]
            scales = [stage.scales(i, k) for i in range(self.plan.row_tiles)]
            x, column = stage.x(k, 0)
            add_tile(self.ring.decoder, words, scales, x, column, self.accumulator, self.plan)
        self.ring.pipeline.give_back()

    def finish(self):
        return read_accumulator(self.accumulator, self.plan)


class WgmmaAccumulator:
    """`wgmma` on weights that are scaled in registers, while the tensor cores work on those before."""

    def __init__(self, ring, boost, plan):
        self.ring, self.boost, self.plan = ring, boost, plan
        self.accumulator = zero_vectors(plan.row_tiles, plan.tokens)

    def add(self, stage):
        decoder, row_tiles = self.ring.decoder, self.plan.row_tiles
        together = max(4 // row_tiles, 1)  # steps
        for k in T.unroll(self.plan.warp_k_tiles):
            words = [stage.words(i, k) for i in range(row_tiles)]
            scales = [stage.scales(i, k).for_weights(decoder, self.boost) for i in range(row_tiles)]
            for first in T.unroll(0, 8, together):
                batch = [(i, step) for step in range(first, first + together) for i in range(row_tiles)]
                rows = [scales[i][step * len(scales[i]) // 8] for i, step in batch]
                weights = [pin(decoder.fragment(words[i], step, pair)) for (i, step), pair in zip(batch, rows)]
                fence_mmas()
                for (i, step), fragment in zip(batch, weights):
                    self.accumulator[i] = wgmma(fragment, stage.x(k, 16 * step)[0][0, 0], step % 4, self.accumulator[i])
                commit_mmas()
                wait_for_mmas(1)
                if k == 0 and first == 0:
                    self.ring.pipeline.give_back_previous()

    def finish(self):
        wait_for_mmas(0)
        self.ring.pipeline.give_back_last()
        factor = 1 / (self.boost * self.ring.decoder.excess)
        return [fragments_of(pin(self.accumulator[i]) * factor) for i in range(self.plan.row_tiles)]


class Int32Accumulator:
    """`wgmma` on int8, where a row has one scale: its sum stays an integer to the end."""

    def __init__(self, ring, y, plan):
        self.ring, self.plan, self.is_result = ring, plan, y.dtype == T.int32
        self.accumulator, self.scales = (
            zero_vectors(plan.row_tiles, plan.tokens, T.int32),
            zero_vectors(plan.row_tiles, 8),
        )

    def add(self, stage):
        for k in T.unroll(self.plan.warp_k_tiles):
            for i in T.unroll(self.plan.row_tiles):
                rows = stage.scales(i, k).part(0)
                self.scales[i] = by_row(rows[0].scale, rows[1].scale)
                self.accumulator[i] = start_bytes(stage, i, k, rows, self.accumulator[i])
                wait_for_mmas(1)
                if k + i == 0:
                    self.ring.pipeline.give_back_previous()

    def finish(self):
        wait_for_mmas(0)
        self.ring.pipeline.give_back_last()
        totals = [
            fragments_of(pin(self.accumulator[i]) // self.ring.decoder.excess) for i in range(len(self.accumulator))
        ]
        return (
            totals
            if self.is_result
            else [[T.float32[4](n) * self.scales[i] for n in row] for i, row in enumerate(totals)]
        )


class ScaledByteAccumulator:
    """`wgmma` on 8-bit operands. Each tile's sums are scaled while the tensor cores work on the next tile."""

    def __init__(self, ring, plan):
        self.ring, self.plan, self.accumulator = ring, plan, zero_vectors(plan.row_tiles, plan.tokens)

    def add_scaled(self, i, product, rows):
        before = self.accumulator[i]
        after = [multiply_add(T.float32(n), rows[e % 4 // 2].scale, before[e]) for e, n in enumerate(pin(product))]
        self.accumulator[i] = pin(self.accumulator.dtype(after))

    def add(self, stage):
        last = None
        for k in T.unroll(self.plan.warp_k_tiles):
            for i in T.unroll(self.plan.row_tiles):
                rows = stage.scales(i, k).part(0)
                product = start_bytes(stage, i, k, rows, None)
                if last is not None:
                    wait_for_mmas(1)
                    self.add_scaled(last[0], last[1], last[2])
                last = (i, product, rows)
        wait_for_mmas(0)  # ptxas serializes them all if one is in flight from one turn of a loop to the next
        self.ring.pipeline.give_back()
        self.add_scaled(last[0], last[1], last[2])

    def finish(self):
        return [fragments_of(self.accumulator[i] * (1 / self.ring.decoder.excess)) for i in range(self.plan.row_tiles)]


def new_accumulator(ring, y, boost, plan):
    if plan.kernel == "gemv_tma":
        return MmaAccumulator(ring, y, plan)
    if ring.x.dtype.size == 2:
        return WgmmaAccumulator(ring, boost, plan)
    return (
        Int32Accumulator(ring, y, plan)
        if ring.x.dtype == T.int8 and ring.decoder.scheme.short_sums
        else ScaledByteAccumulator(ring, plan)
    )
