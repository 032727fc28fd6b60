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
            add_tile(self.ring.decoder, words, scales, stage.tile_of_x(k), self.accumulator, self.plan)
        self.ring.pipeline.give_back()

    def finish(self):
        return read_accumulator(self.accumulator, self.plan)


class WgmmaAccumulator:
    """`wgmma` on weights that are scaled in registers, while the tensor cores work on those before.

    Each of a lane's rows is scaled by its one of `boosts` too, and the sums by its one of `inverses`.
    """

    def __init__(self, ring, boosts, inverses, plan):
        self.ring, self.boosts, self.inverses, self.plan = ring, boosts, inverses, plan
        self.in_bytes = ring.x.dtype == T.int8
        self.accumulator = zero_vectors(plan.row_tiles, plan.tokens, T.int32 if self.in_bytes else T.float32)

    def multiply(self, fragment, x, step, sums):
        return (
            wgmma_bytes(fragment, x[0, 0], step, sums, len(x))
            if self.in_bytes
            else wgmma(fragment, x[0, 0], step, sums)
        )

    def add(self, stage):
        ring, decoder, row_tiles = self.ring, self.ring.decoder, self.plan.row_tiles
        # Steps. A turn of the loop needs two batches, as the registers of the one in flight must stay as they are.
        together, x_slot = max(decoder.steps // 2 // row_tiles, 1), stage.slot
        for k in T.unroll(self.plan.warp_k_tiles):
            words = [stage.words(i, k) for i in range(row_tiles)]
            scales = [decoder.scaled_rows(stage.scales(i, k), self.boosts[i]) for i in range(row_tiles)]
            for first in T.unroll(0, decoder.steps, together):
                batch = [(i, step) for step in range(first, first + together) for i in range(row_tiles)]
                weights = [pin(decoder.scaled_fragment(words[i], step, scales[i])) for i, step in batch]
                starts_slot = first % 4 == 0 if ring.x_in_halves else k + first == 0
                if ring.x_in_halves and starts_slot:
                    x_slot = ring.x_pipeline.take()
                fence_mmas()
                for (i, step), fragment in zip(batch, weights):
                    x = stage.x(k, 128 // decoder.steps * step, x_slot)[0]
                    self.accumulator[i] = self.multiply(fragment, x, step % 4, self.accumulator[i])
                commit_mmas()
                wait_for_mmas(1)
                if starts_slot:
                    ring.x_pipeline.give_back_previous()
        if ring.x_in_halves:
            ring.pipeline.give_back()

    def finish(self):
        wait_for_mmas(0)
        self.ring.x_pipeline.give_back_last()
        return [
            [T.float32[4](fragment) * by_row(*inverses) for fragment in fragments_of(pin(self.accumulator[i]))]
            for i, inverses in enumerate(self.inverses)
        ]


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


def new_accumulator(ring, y, boost, int8_scales, plan):
    if plan.kernel == "gemv_tma":
        return MmaAccumulator(ring, y, plan)
    if ring.scheme.requantized:
        boosts = [[1 / scale if scale > 0 else 0.0 for scale in pair] for pair in int8_scales]
        return WgmmaAccumulator(ring, boosts, int8_scales, plan)
    if ring.x.dtype.size == 2:
        inverse, tiles = 1 / (boost * ring.decoder.excess), range(plan.row_tiles)
        return WgmmaAccumulator(ring, [(boost, boost) for _ in tiles], [(inverse, inverse) for _ in tiles], plan)
    return (
        Int32Accumulator(ring, y, plan)
        if ring.x.dtype == T.int8 and ring.decoder.scheme.short_sums
        else ScaledByteAccumulator(ring, plan)
    )
