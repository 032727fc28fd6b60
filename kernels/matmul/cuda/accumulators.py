"""Four ways for a warp to sum a job's stages. Each has `add(stage)`, and then `finish()` for the fragments."""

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
from bitlathe.kernels.matmul.cuda.epilogue import by_row
from bitlathe.kernels.matmul.cuda.mma import add_tile, read_sums, zero_sums
from bitlathe.kernels.quant.scales import ScaledRow


def zero_vectors(count, tokens, dtype=T.float32):
    sums = T.local(count, dtype[tokens // 2])
    for i in T.unroll(count):
        sums[i] = pin(sums.dtype(0))
    return sums


def fragments_of(vector):
    return [vector[j : j + 4] for j in range(0, len(vector), 4)]


def start_bytes(stage, i, k, rows, sums):
    """Starts to add a tile's 8-bit products to `sums`, or to nothing."""
    words, (x, _) = stage.words(i, k), stage.x(k, 0)
    weights = [pin(stage.ring.decoder.fragment(words, step, rows)) for step in range(4)]
    fence_mmas()
    for step, fragment in enumerate(weights):
        sums = wgmma_bytes(fragment, x[0, 0], step, sums, len(x))
    commit_mmas()
    return sums


class WarpSums:
    """`mma`, for so few tokens that only memory matters."""

    def __init__(self, ring, y, plan):
        self.ring, self.plan, self.sums = ring, plan, zero_sums(plan, y)

    def add(self, stage):
        for k in T.unroll(self.plan.depth):
            words = [stage.words(i, k) for i in range(self.plan.row_tiles)]
            rows = [stage.rows(i, k) for i in range(self.plan.row_tiles)]
            x, column = stage.x(k, 0)
            add_tile(self.ring.decoder, words, rows, x, column, self.sums)
        self.ring.release(stage.slot)

    def finish(self):
        return read_sums(self.sums)


class GroupSums:
    """`wgmma` on weights that are scaled in registers, while the tensor cores work on those before."""

    def __init__(self, ring, boost, plan):
        self.ring, self.boost, self.plan = ring, boost, plan
        self.sums, self.in_use = zero_vectors(plan.row_tiles, plan.tokens), T.local(1, T.int32)
        self.in_use[0] = plan.stages  # the slot whose x the last products may still be reading

    def add(self, stage):
        decoder, row_tiles = self.ring.decoder, self.plan.row_tiles
        together = max(4 // row_tiles, 1)  # steps
        for k in T.unroll(self.plan.depth):
            words = [stage.words(i, k) for i in range(row_tiles)]
            scales = [
                [[ScaledRow(decoder, row, self.boost) for row in part] for part in stage.rows(i, k)]
                for i in range(row_tiles)
            ]
            for first in T.unroll(0, 8, together):
                batch = [(i, step) for step in range(first, first + together) for i in range(row_tiles)]
                rows = [scales[i][step * len(scales[i]) // 8] for i, step in batch]
                weights = [pin(decoder.fragment(words[i], step, own)) for (i, step), own in zip(batch, rows)]
                fence_mmas()
                for (i, step), fragment in zip(batch, weights):
                    self.sums[i] = wgmma(fragment, stage.x(k, 16 * step)[0][0, 0], step % 4, self.sums[i])
                commit_mmas()
                wait_for_mmas(1)
                if k == 0 and first == 0:
                    self.ring.release(self.in_use[0])
        self.in_use[0] = stage.slot

    def finish(self):
        wait_for_mmas(0)
        self.ring.release(self.in_use[0])
        return [fragments_of(pin(self.sums[i]) * (1 / self.boost)) for i in range(self.plan.row_tiles)]


class WholeSums:
    """`wgmma` on int8, where a row has one scale: its sum stays an integer to the end."""

    def __init__(self, ring, y, plan):
        self.ring, self.plan, self.is_result = ring, plan, y.dtype == T.int32
        self.sums, self.scales = zero_vectors(plan.row_tiles, plan.tokens, T.int32), zero_vectors(plan.row_tiles, 8)
        self.in_use = T.local(1, T.int32)
        self.in_use[0] = plan.stages

    def add(self, stage):
        for k in T.unroll(self.plan.depth):
            for i in T.unroll(self.plan.row_tiles):
                rows = stage.rows(i, k)[0]
                self.scales[i] = by_row(rows[0].scale, rows[1].scale)
                self.sums[i] = start_bytes(stage, i, k, rows, self.sums[i])
                wait_for_mmas(1)
                if k + i == 0:
                    self.ring.release(self.in_use[0])
        self.in_use[0] = stage.slot

    def finish(self):
        wait_for_mmas(0)
        self.ring.release(self.in_use[0])
        totals = [fragments_of(pin(self.sums[i]) // self.ring.decoder.excess) for i in range(len(self.sums))]
        return (
            totals
            if self.is_result
            else [[T.float32[4](n) * self.scales[i] for n in row] for i, row in enumerate(totals)]
        )


class ByteSums:
    """`wgmma` on 8-bit operands. Each tile's sums are scaled while the tensor cores work on the next tile."""

    def __init__(self, ring, plan):
        self.ring, self.plan, self.sums = ring, plan, zero_vectors(plan.row_tiles, plan.tokens)

    def add_scaled(self, i, product, rows):
        before = self.sums[i]
        after = [multiply_add(T.float32(n), rows[e % 4 // 2].scale, before[e]) for e, n in enumerate(pin(product))]
        self.sums[i] = pin(self.sums.dtype(after))

    def add(self, stage):
        last = None
        for k in T.unroll(self.plan.depth):
            for i in T.unroll(self.plan.row_tiles):
                rows = stage.rows(i, k)[0]
                product = start_bytes(stage, i, k, rows, None)
                if last is not None:
                    wait_for_mmas(1)
                    self.add_scaled(last[0], last[1], last[2])
                last = (i, product, rows)
        wait_for_mmas(0)  # ptxas serializes them all if one is in flight from one turn of a loop to the next
        self.ring.release(stage.slot)
        self.add_scaled(last[0], last[1], last[2])

    def finish(self):
        return [fragments_of(self.sums[i] * (1 / self.ring.decoder.excess)) for i in range(self.plan.row_tiles)]


def new_sums(ring, y, boost, plan):
    if plan.kernel == "streaming":
        return WarpSums(ring, y, plan)
    if ring.x.dtype.size == 2:
        return GroupSums(ring, boost, plan)
    return (
        WholeSums(ring, y, plan) if ring.x.dtype == T.int8 and ring.decoder.scheme.short_sums else ByteSums(ring, plan)
    )
