"""y = x @ w.T on tensor cores, computed as its transpose: weights on the 16-row side of `mma`, tokens on the 8 side.

A block's warps form a grid of `warps_n` x `warps_k`. Each takes `row_tiles` tiles of 16 rows, and every `warps_k`-th
tile along K. It keeps `stages` steps of its own weights in flight, and shares its x with the warps beside it.
"""

import bitlathe as bl
import bitlathe.lang as T
from bitlathe.kernels.instructions.ptx import copy_async, dependent_launch_wait, launch_dependents, wait_for_copies
from bitlathe.kernels.matmul.cuda.fragments import DenseRows, Output
from bitlathe.kernels.matmul.cuda.mma import RowsOfX, add_tile, read_accumulator, zero_accumulator
from bitlathe.kernels.matmul.cuda.shared_memory import CopyLayout, parts_shape, scale_bytes
from bitlathe.kernels.matmul.cuda.split_k import Collector
from bitlathe.kernels.matmul.cuda.squares import square_totals
from bitlathe.kernels.matmul.epilogue import Epilogue
from bitlathe.kernels.quant.decode import decoder_for
from bitlathe.kernels.quant.grids import stored_tile
from bitlathe.kernels.quant.scales import TileScales, early_global_scales, first_scale_block
from bitlathe.kernels.quant.weight import Packed
from bitlathe.kernels.tiles.pipeline import CopyPipeline
from bitlathe.kernels.tiles.split_k import SplitK


def copy_run(target, source, start, count):
    """A warp starts to copy `count` elements of a one-dimensional tensor."""
    chunk = 16 // target.dtype.size
    for first in T.unroll(0, count, 32 * chunk):
        place = first + T.lane() * chunk
        if first + 32 * chunk <= count or place < count:
            copy_async(target[place], source[start + place], 16)


class Weights:
    """One warp's ring of weight tiles and their scale blocks."""

    def __init__(self, w, decoder, layout, plan, first_tile):
        self.packed, self.tables, self.decoder = w.words, w.scale_blocks, decoder
        self.tile = stored_tile(decoder.scheme, w.points, plan)
        if decoder.scheme.index_bits > 0:
            self.tile.fill_table()
            T.barrier()
        self.scheme, self.k_tiles = decoder.scheme, T.int32(w.words.shape[1]) // self.tile.words
        # Past the last row tile, a warp repeats that one and stores nothing.
        self.row_tiles = [min(first_tile + i, T.int32(w.words.shape[0]) - 1) for i in range(plan.row_tiles)]
        self.global_scales = early_global_scales(decoder.scheme, w.global_scales, first_tile, plan.row_tiles)
        self.table_size = scale_bytes(decoder.scheme, 1)
        self.word_ring = T.shared(layout.words, T.uint32)[T.thread_index() // 32]
        self.table_ring = T.shared(layout.scales, T.uint8)[T.thread_index() // 32]

    def fetch(self, slot, k_tile):
        first_byte = first_scale_block(self.scheme, k_tile) * self.scheme.scale_block_size
        for i, row_tile in enumerate(self.row_tiles):
            copy_run(self.word_ring[slot, i], self.packed[row_tile], k_tile * self.tile.words, self.tile.words)
            copy_run(self.table_ring[slot, i], self.tables[row_tile], first_byte, self.table_size)

    def multiply(self, slot, k_tile, x, accumulator, plan):
        words = [self.tile.load_words([self.word_ring[slot, i]], T.lane()) for i in range(len(self.row_tiles))]
        tables = self.table_ring[slot]
        scales = [
            TileScales(self.scheme, tables[i], 0, k_tile, factors) for i, factors in enumerate(self.global_scales)
        ]
        add_tile(self.decoder, words, scales, RowsOfX(x), accumulator, plan)


class Activations:
    """The ring of x tiles that the warps with one `warp_k` share.

    A swizzle, or else spare bytes, put each row in other banks. The GEMV copies much x for each product, and is 10 to
    15% faster with the swizzle. The GEMM's largest shapes are 3% faster with spare bytes, whose addresses are cheaper.
    """

    def __init__(self, x, layout, plan, first_token, warp_k):
        threads, self.chunk, self.width = 32 * plan.warps_n, 16 // x.dtype.size, layout.x_columns
        in_row, thread = self.width // self.chunk, T.thread_index() % threads
        self.swizzled = layout.is_swizzled
        self.tiles = T.shared(layout.x, x.dtype, swizzled=self.swizzled)[warp_k]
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


def accumulate(x, w, y, scheme, plan, first_tile, first_token, rank=0):
    """A warp's fragments, over its tiles of part `rank` of K."""
    is_swizzled = plan.kernel == "gemv_cp_async" and plan.tokens >= 8 and x.dtype.size == 2
    layout = CopyLayout(plan, scheme, x.dtype.size, 64 if x.dtype == T.uint8 else 128, is_swizzled)
    warp_k = T.thread_index() // 32 // plan.warps_n if plan.warps_k > 1 else 0
    weights = Weights(w, decoder_for(scheme, x.dtype, w.values), layout, plan, first_tile)
    activations = Activations(x, layout, plan, first_token, warp_k)
    begin, end = [weights.k_tiles * part // plan.split for part in (rank, rank + 1)]
    first, accumulator, pipeline = begin + warp_k, zero_accumulator(plan, y), CopyPipeline(plan.stages)

    def fetch(ring, step, slot):
        if plan.kernel == "gemm_cp_async":  # with no branch around them, the copies go between the products
            ring.fetch(slot, min(first + step, end - 1))
        elif first + step * plan.warps_k < end:
            ring.fetch(slot, first + step * plan.warps_k)

    def fetch_x(step, slot):
        fetch(activations, step, slot)

    def fetch_both(step, slot):
        fetch(weights, step, slot)
        fetch(activations, step, slot)

    def multiply(step, slot, refill):
        refill()
        if plan.warps_k == 1 or first + step * plan.warps_k < end:
            weights.multiply(slot, first + step * plan.warps_k, activations.tiles[slot], accumulator, plan)

    for step in T.unroll(pipeline.ahead):  # weights never change, so they need not wait for the previous kernel
        fetch(weights, step, step)
    launch_dependents()
    dependent_launch_wait()
    pipeline.fill(fetch_x)
    pipeline.run(
        T.cdiv(end - begin, plan.warps_k), T.barrier if plan.warps_n > 1 else T.sync_warp, fetch_both, multiply
    )
    wait_for_copies(0)
    return read_accumulator(accumulator, plan)


def output_of(epilogue, w, scheme, destination, plan):
    totals = square_totals(epilogue, plan.warps_n * plan.warps_k)
    if totals is not None:
        totals.add_up(T.thread_index() // 32, plan)
        T.barrier()
    return Output(epilogue, w, scheme, destination, None, totals)


@bl.kernel
def gemv_cp_async(x: T.Dense[T.any, 2], w: Packed, epilogue: Epilogue, scheme: T.const, plan: T.const):
    """For at most `plan.tokens` tokens. K is split over warps and over a cluster, so that every SM is reading."""
    assert x.shape[0] <= plan.tokens
    warps, block_tiles = plan.warps_n * plan.warps_k, plan.warps_n * plan.row_tiles
    with T.grid(T.cdiv(w.words.shape[0], block_tiles) * plan.split, threads=32 * warps, cluster=plan.split) as block:
        split_k = SplitK(plan.split)
        split_k.start()
        warp, rank, first_tile = T.thread_index() // 32, block % plan.split, block // plan.split * block_tiles
        fragments = accumulate(
            x, w, epilogue.y, scheme, plan, first_tile + warp % plan.warps_n * plan.row_tiles, 0, rank
        )
        split_k.wait_for_cluster()
        box = T.shared(parts_shape(plan), fragments[0][0].dtype[4])
        output = output_of(epilogue, w, scheme, DenseRows(None, T.int32(len(x))), plan)
        Collector(output, (first_tile, 0), warp, rank, plan).reduce(split_k, box, fragments)


@bl.kernel
def gemm_cp_async(x: T.Dense[T.any, 2], w: Packed, epilogue: Epilogue, scheme: T.const, plan: T.const):
    """For any number of tokens. A warp sums K in order, so with no split a row's bits depend on no other row.

    With one, y has the tokens once for each part of K, and `add_parts` follows.
    """
    assert plan.warps_k == 1 and plan.tokens >= 8 and len(epilogue.y) == plan.split * len(x)
    token_blocks, block_tiles = T.cdiv(len(x), plan.tokens), plan.warps_n * plan.row_tiles
    blocks = T.cdiv(len(w.words), block_tiles) * token_blocks * plan.split
    with T.grid(blocks, threads=32 * plan.warps_n, resident=1) as block:
        part, job, across = block % plan.split, T.uint32(block // plan.split), T.uint32(token_blocks)
        first_token, tokens = T.int32(job % across) * plan.tokens, T.int32(len(x))
        first_tile = T.int32(job // across) * block_tiles + T.thread_index() // 32 * plan.row_tiles
        fragments = accumulate(x, w, epilogue.y, scheme, plan, first_tile, first_token, part)
        output = output_of(epilogue, w, scheme, DenseRows(None, tokens, part * tokens), plan)
        output.store(fragments, first_tile, first_token)
