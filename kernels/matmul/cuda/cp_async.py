"""y = x @ w.T on tensor cores, computed as its transpose: weights on the 16-row side of `mma`, tokens on the 8 side.

A block's warps form a grid of `warps_n` x `warps_k`. Each takes `row_tiles` tiles of 16 rows, and every `warps_k`-th
tile along K. It keeps `stages` steps of its own weights in flight, and shares its x with the warps beside it.
"""

import bitlathe as bl
import bitlathe.lang as T
from bitlathe.kernels.instructions.ptx import (
    commit_copies,
    copy_async,
    dependent_launch_wait,
    launch_dependents,
    wait_for_copies,
)
from bitlathe.kernels.matmul.cuda.epilogue import ClusterSplitK, DenseRows, Epilogue
from bitlathe.kernels.matmul.cuda.mma import add_tile, read_accumulator, zero_accumulator
from bitlathe.kernels.quant.decode import decoder_for
from bitlathe.kernels.quant.scales import ScaleBlocks, early_global_scales
from bitlathe.kernels.quant.weight import Packed


def copy_run(target, source, start, count):
    """A warp starts to copy `count` elements of a one-dimensional tensor."""
    chunk = 16 // target.dtype.size
    for first in T.unroll(0, count, 32 * chunk):
        own = first + T.lane() * chunk
        if first + 32 * chunk <= count or own < count:
            copy_async(target[own], source[start + own], 16)


class Weights:
    """One warp's ring of weight tiles and their scale blocks."""

    def __init__(self, w, decoder, plan, first_tile):
        self.packed, self.tables, self.decoder, self.tile = w.words, w.scale_blocks, decoder, decoder.tile
        self.scale_blocks, self.k_tiles = ScaleBlocks(decoder.scheme), T.int32(w.words.shape[1]) // self.tile.words
        # Past the last row tile, a warp repeats that one and stores nothing.
        self.row_tiles = [min(first_tile + i, T.int32(w.words.shape[0]) - 1) for i in range(plan.row_tiles)]
        self.global_scales = early_global_scales(decoder.scheme, w.global_scales, first_tile, plan.row_tiles)
        self.table_size = self.scale_blocks.parts * self.scale_blocks.size
        shape = (plan.warps_n * plan.warps_k, plan.stages, plan.row_tiles)
        self.word_ring = T.shared(shape + (self.tile.words,), T.uint32)[T.thread_index() // 32]
        self.table_ring = T.shared(shape + (max(self.table_size, 16),), T.uint8)[T.thread_index() // 32]

    def fetch(self, slot, k_tile):
        first_byte = self.scale_blocks.first_of(k_tile) * self.scale_blocks.size
        for i, row_tile in enumerate(self.row_tiles):
            copy_run(self.word_ring[slot, i], self.packed[row_tile], k_tile * self.tile.words, self.tile.words)
            copy_run(self.table_ring[slot, i], self.tables[row_tile], first_byte, self.table_size)

    def multiply(self, slot, x, accumulator):
        words = [self.tile.load_words([self.word_ring[slot, i]], T.lane()) for i in range(len(self.row_tiles))]
        rows = [self.scale_blocks.read(self.table_ring[slot, i], 0, own) for i, own in enumerate(self.global_scales)]
        add_tile(self.decoder, words, rows, x, 0, accumulator)


class Activations:
    """The ring of x tiles that the warps with one `warp_k` share.

    A swizzle, or else spare bytes, put each row in other banks. The GEMV copies much x for each product, and is 10 to
    15% faster with the swizzle. The GEMM's largest shapes are 3% faster with spare bytes, whose addresses are cheaper.
    """

    def __init__(self, x, plan, first_token, warp_k):
        threads, self.chunk, self.width = 32 * plan.warps_n, 16 // x.dtype.size, 64 if x.dtype == T.uint8 else 128
        in_row, thread = self.width // self.chunk, T.thread_index() % threads
        self.swizzled = plan.kernel == "gemv_cp_async" and plan.tokens >= 8 and x.dtype.size == 2
        shape = (plan.warps_k, plan.stages, plan.tokens, self.width + (0 if self.swizzled else self.chunk))
        self.tiles = T.shared(shape, x.dtype, swizzled=self.swizzled)[warp_k]
        self.k, self.row, self.place = T.int32(x.shape[1]), thread // in_row, thread % in_row * self.chunk
        self.stride = threads // in_row  # in rows, from one of a thread's chunks to the next
        # Rows past the last token repeat it, and their results are not stored.
        tokens = [first_token + self.row + first for first in range(0, plan.tokens, self.stride)]
        self.sources = [x[min(token, T.int32(len(x)) - 1)] for token in tokens]

    def fetch(self, slot, k_tile):
        (_, tokens, length), column = self.tiles.shape, self.width * k_tile + self.place
        for i, source in enumerate(self.sources):
            if (i + 1) * self.stride <= tokens or self.row + i * self.stride < tokens:
                first, size = min(column, self.k - self.chunk), 16 if column < self.k else 0
                if self.swizzled:
                    copy_async(self.tiles[slot, self.row + i * self.stride, self.place], source[first], size)
                else:
                    target = T.offset(self.tiles[slot, self.row, self.place], i * self.stride * length)
                    copy_async(target, source[first], size)


def accumulate(weights, activations, y, plan, first, end, steps):
    """The sums over the tiles first, first + warps_k, ... below `end`. The whole block takes `steps` steps."""
    accumulator = zero_accumulator(plan, y)

    def fetch(ring, slot, step):
        if plan.kernel == "gemm_cp_async":  # with no branch around them, the copies go between the products
            ring.fetch(slot, min(first + step, end - 1))
        elif first + step * plan.warps_k < end:
            ring.fetch(slot, first + step * plan.warps_k)

    ahead = plan.stages - 1
    for step in T.unroll(ahead):  # weights never change, so they need not wait for the previous kernel
        fetch(weights, step, step)
    launch_dependents()
    dependent_launch_wait()
    for step in T.unroll(ahead):
        fetch(activations, step, step)
        commit_copies()

    slot, free = 0, ahead
    for step in range(steps):
        wait_for_copies(ahead - 1)
        T.barrier() if plan.warps_n > 1 else T.sync_warp()
        fetch(weights, free, step + ahead)
        fetch(activations, free, step + ahead)
        commit_copies()
        if plan.warps_k == 1 or first + step * plan.warps_k < end:
            weights.multiply(slot, activations.tiles[slot], accumulator)
        slot, free = slot + 1 if slot < ahead else 0, slot
    wait_for_copies(0)
    return read_accumulator(accumulator)


@bl.kernel
def gemv_cp_async(
    x: T.Dense[T.any, 2],
    w: Packed,
    x_scales: T.Dense[T.float32, 1],
    bias: T.Tensor[T.any, 1],
    y: T.Tensor[T.any, 2],
    scheme: T.const,
    plan: T.const,
):
    """For at most `plan.tokens` tokens. K is split over warps and over a cluster, so that every SM is reading."""
    assert x.shape[0] <= plan.tokens
    warps, block_tiles = plan.warps_n * plan.warps_k, plan.warps_n * plan.row_tiles
    with T.grid(T.cdiv(w.words.shape[0], block_tiles) * plan.split, threads=32 * warps, cluster=plan.split) as block:
        if plan.split > 1:
            T.cluster_arrive()  # a block's shared memory can be written once it has started
        warp, rank, first_tile = T.thread_index() // 32, block % plan.split, block // plan.split * block_tiles
        warp_n, warp_k = warp % plan.warps_n, warp // plan.warps_n
        weights = Weights(
            w,
            decoder_for(scheme, x.dtype, w.values),
            plan,
            first_tile + warp_n * plan.row_tiles,
        )
        begin, end = [weights.k_tiles * part // plan.split for part in (rank, rank + 1)]
        activations = Activations(x, plan, 0, warp_k)
        accumulator = accumulate(weights, activations, y, plan, begin + warp_k, end, T.cdiv(end - begin, plan.warps_k))

        split_k = ClusterSplitK(plan)
        inbox = T.shared(split_k.shape, accumulator[0][0].dtype[4])
        if plan.split > 1:
            T.cluster_wait()
        split_k.send(inbox, accumulator, warp_n * plan.row_tiles, rank * plan.warps_k + warp_k)
        T.cluster_arrive()
        T.cluster_wait()
        epilogue = Epilogue(y, bias, x_scales, w.global_scales if scheme.late_global else None, DenseRows())
        split_k.finish(inbox, epilogue, first_tile, 0, rank, warp)


class SplitKRows:
    """The rows of y for one part of K. It stands in for epilogue.DenseRows."""

    def __init__(self, number, tokens):
        self.number, self.tokens, self.first_tile, self.poison = number, T.int32(tokens), 0, None

    def holds(self, token, _):
        return token < self.tokens

    def row_of(self, token):
        return self.number * self.tokens + token

    def bias_in(self, bias):
        return bias


@bl.kernel
def gemm_cp_async(
    x: T.Dense[T.any, 2],
    w: Packed,
    x_scales: T.Dense[T.float32, 1],
    bias: T.Tensor[T.any, 1],
    y: T.Tensor[T.any, 2],
    scheme: T.const,
    plan: T.const,
):
    """For any number of tokens. A warp sums K in order, so with no split a row's bits depend on no other row.

    With one, `y` has the tokens once for each part of K.
    """
    assert plan.warps_k == 1 and plan.tokens >= 8 and len(y) == plan.split * len(x)
    token_blocks, block_tiles = T.cdiv(len(x), plan.tokens), plan.warps_n * plan.row_tiles
    blocks = T.cdiv(len(w.words), block_tiles) * token_blocks * plan.split
    with T.grid(blocks, threads=32 * plan.warps_n, resident=1) as block:
        part, job, across = block % plan.split, T.uint32(block // plan.split), T.uint32(token_blocks)
        first_token = T.int32(job % across) * plan.tokens
        first_tile = T.int32(job // across) * block_tiles + T.thread_index() // 32 * plan.row_tiles
        weights = Weights(w, decoder_for(scheme, x.dtype, w.values), plan, first_tile)
        activations = Activations(x, plan, first_token, 0)
        begin, end = [weights.k_tiles * own // plan.split for own in (part, part + 1)]
        accumulator = accumulate(weights, activations, y, plan, begin, end, end - begin)
        epilogue = Epilogue(
            y, bias, x_scales, w.global_scales if scheme.late_global else None, SplitKRows(part, len(x))
        )
        epilogue.store(accumulator, first_tile, first_token)
