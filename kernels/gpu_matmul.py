"""y = x @ w.T on tensor cores, computed as its transpose: weights on the 16-row side of `mma`, tokens on the 8 side.

A block's warps form a grid of `warps_n` x `warps_k`. Each takes `row_tiles` tiles of 16 rows, and every `warps_k`-th
tile along K. It keeps `stages` steps of its own weights in flight, and shares its x with the warps beside it.
"""

import bitlathe as bl
import bitlathe.lang as T
from bitlathe.kernels.gpu_decode import Decoder
from bitlathe.kernels.gpu_output import Exchange, Output, by_row, own_rows
from bitlathe.kernels.gpu_scales import Row
from bitlathe.kernels.instructions.ptx import (
    commit_copies,
    copy_async,
    launch_dependents,
    ldmatrix,
    mma,
    multiply_add,
    wait_for_copies,
    wait_for_predecessor,
)


def copy_run(target, source, start, count):
    """A warp starts to copy `count` elements of a one-dimensional tensor."""
    chunk = 16 // target.dtype.size
    for first in T.unroll(0, count, 32 * chunk):
        own = first + T.lane() * chunk
        if first + 32 * chunk <= count or own < count:
            copy_async(target[own], source[start + own], 16)


class Weights:
    """One warp's ring of weight tiles and their records."""

    def __init__(self, packed, records, global_scales, decoder, plan, first_tile):
        scheme = decoder.scheme
        self.packed, self.records, self.scheme = packed, records, scheme
        self.decoder, self.tile = decoder, decoder.tile
        self.k_tiles = T.int32(packed.shape[1]) // self.tile.words
        self.parts = max(self.tile.columns // scheme.span, 1)  # records for each tile
        # Past the last row tile, a warp repeats that one and stores nothing.
        self.row_tiles = [min(first_tile + i, T.int32(packed.shape[0]) - 1) for i in range(plan.row_tiles)]
        self.rows = own_rows()
        self.global_scales = [
            [global_scales[16 * row_tile + row] if scheme.has_global_scale else None for row in self.rows]
            for row_tile in self.row_tiles
        ]
        shape = (plan.warps_n * plan.warps_k, plan.stages, plan.row_tiles)
        self.words = T.shared(shape + (self.tile.words,), T.uint32)[T.thread_index() // 32]
        self.tables = T.shared(shape + (max(self.parts * scheme.record_size, 16),), T.uint8)[T.thread_index() // 32]

    def fetch(self, slot, k_tile):
        size = self.scheme.record_size
        first_record = k_tile * self.parts // max(self.scheme.span // self.tile.columns, 1)
        for i, row_tile in enumerate(self.row_tiles):
            copy_run(self.words[slot, i], self.packed[row_tile], k_tile * self.tile.words, self.tile.words)
            copy_run(self.tables[slot, i], self.records[row_tile], first_record * size, self.parts * size)

    def read_rows(self, slot, i, part):
        start = part * self.scheme.record_size
        scales = self.global_scales[i]
        return [Row(self.scheme, self.tables[slot, i], start, row, scale) for row, scale in zip(self.rows, scales)]


class Activations:
    """The ring of x tiles that the warps with one `warp_k` share."""

    def __init__(self, x, plan, first_token, warp_k):
        self.x, self.first_token, self.tokens = x, first_token, plan.tokens
        self.threads = 32 * plan.warps_n
        self.tiles = T.shared((plan.warps_k, plan.stages, plan.tokens, 128), x.dtype, swizzled=True)[warp_k]

    def fetch(self, slot, k_tile):
        m, k = T.int32(self.x.shape[0]), T.int32(self.x.shape[1])
        for first in T.unroll(0, 16 * self.tokens, self.threads):
            chunk = first + T.thread_index() % self.threads
            if first + self.threads <= 16 * self.tokens or chunk < 16 * self.tokens:
                token, column = self.first_token + chunk // 16, 128 * k_tile + chunk % 16 * 8
                wanted = 16 if token < m and column < k else 0
                source = self.x[min(token, m - 1)]
                copy_async(self.tiles[slot, chunk // 16, chunk % 16 * 8], source[min(column, k - 8)], wanted)

    def fragments(self, slot, token_tile):
        """The operand for each of a tile's eight steps, in the layout MMA_B."""
        token = (8 * token_tile + T.lane() % 8) % self.tokens
        loads = [ldmatrix(self.tiles[slot, token, 32 * i + T.lane() // 8 * 8]) for i in range(4)]
        return [T.bitcast(words[i : i + 2], self.x.dtype[4]) for words in loads for i in (0, 2)]


def dot(weights, activations):
    total = T.float32[4](0)
    for a, b in zip(weights, activations):
        total = mma(a, b, total)
    return total


def multiply(weights, activations, slot, sums):
    """Adds one tile along K. Scales go on the sums, not on the weights."""
    row_tiles, token_tiles = sums.shape
    dtype, steps = activations.x.dtype, 8 // weights.parts
    words = [weights.decoder.load_words([weights.words[slot, i]], T.lane()) for i in range(row_tiles)]
    rows = [[weights.read_rows(slot, i, part) for part in range(weights.parts)] for i in range(row_tiles)]
    decoded = [
        [weights.decoder.fragment(words[i], step, rows[i][step // steps]) for step in range(8)]
        for i in range(row_tiles)
    ]
    for j in T.unroll(token_tiles):
        fragments = activations.fragments(slot, j)
        for part in T.unroll(weights.parts):
            x = fragments[part * steps : (part + 1) * steps]
            shifted = rows[0][part][0].shifted
            x_sums = dot([dtype[8](1) for _ in x], x) if shifted else None
            for i in T.unroll(row_tiles):
                first, second = rows[i][part]
                product = dot(decoded[i][part * steps : (part + 1) * steps], x)
                sums[i, j] = scale_add(product, by_row(first.scale, second.scale), sums[i, j])
                if shifted:
                    sums[i, j] = scale_add(x_sums, by_row(first.shift, second.shift), sums[i, j])


def scale_add(a, b, c):
    if c.dtype == T.int32:  # nothing is scaled, and one tile's sum is exact in float32
        return c + T.int32[4](a)
    return T.float32[4]([multiply_add(a[i], b[i], c[i]) for i in range(4)])


def accumulate(weights, activations, y, plan, first, end, steps):
    """The sums over the tiles first, first + warps_k, ... below `end`. The whole block takes `steps` steps."""
    sums = T.local((plan.row_tiles, T.cdiv(plan.tokens, 8)), T.int32[4] if y.dtype == T.int32 else T.float32[4])
    for i in T.unroll(plan.row_tiles):
        for j in T.unroll(sums.shape[1]):
            sums[i, j] = 0

    def fetch(ring, slot, step):
        if first + step * plan.warps_k < end:
            ring.fetch(slot, first + step * plan.warps_k)

    ahead = plan.stages - 1
    for step in T.unroll(ahead):  # weights never change, so they need not wait for the previous kernel
        fetch(weights, step, step)
    launch_dependents()
    wait_for_predecessor()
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
        if first + step * plan.warps_k < end:
            multiply(weights, activations, slot, sums)
        slot, free = slot + 1 if slot < ahead else 0, slot
    return [[sums[i, j] for j in range(sums.shape[1])] for i in range(plan.row_tiles)]


@bl.kernel
def few_tokens(
    x: T.Dense[T.any, 2],
    packed: T.Dense[T.uint32, 2],
    records: T.Dense[T.uint8, 2],
    global_scales: T.Dense[T.float32, 1],
    values: T.Dense[T.float32, 1],
    x_scales: T.Dense[T.float32, 1],
    bias: T.Tensor[T.any, 1],
    y: T.Tensor[T.any, 2],
    scheme: T.const,
    plan: T.const,
):
    """For at most `plan.tokens` tokens. K is split over warps and over a cluster, so that every SM is reading."""
    assert x.shape[0] <= plan.tokens
    warps, block_tiles = plan.warps_n * plan.warps_k, plan.warps_n * plan.row_tiles
    with T.grid(T.cdiv(packed.shape[0], block_tiles) * plan.split, threads=32 * warps, cluster=plan.split) as block:
        if plan.split > 1:
            T.cluster_arrive()  # a block's shared memory can be written once it has started
        warp, rank, first_tile = T.thread_index() // 32, block % plan.split, block // plan.split * block_tiles
        warp_n, warp_k = warp % plan.warps_n, warp // plan.warps_n
        weights = Weights(
            packed, records, global_scales, Decoder(scheme, x.dtype, values), plan, first_tile + warp_n * plan.row_tiles
        )
        begin, end = [weights.k_tiles * part // plan.split for part in (rank, rank + 1)]
        activations = Activations(x, plan, 0, warp_k)
        sums = accumulate(weights, activations, y, plan, begin + warp_k, end, T.cdiv(end - begin, plan.warps_k))

        exchange = Exchange(block_tiles, len(sums[0]), plan.split, plan.split * plan.warps_k)
        inbox = T.shared(exchange.shape, sums[0][0].dtype[4])
        if plan.split > 1:
            T.cluster_wait()
        exchange.send(inbox, sums, warp_n * plan.row_tiles, rank * plan.warps_k + warp_k)
        T.cluster_arrive()
        T.cluster_wait()
        exchange.finish(inbox, Output(y, bias, x_scales), first_tile, 0, rank, warp, warps)


@bl.kernel
def many_tokens(
    x: T.Dense[T.any, 2],
    packed: T.Dense[T.uint32, 2],
    records: T.Dense[T.uint8, 2],
    global_scales: T.Dense[T.float32, 1],
    values: T.Dense[T.float32, 1],
    x_scales: T.Dense[T.float32, 1],
    bias: T.Tensor[T.any, 1],
    y: T.Tensor[T.any, 2],
    scheme: T.const,
    plan: T.const,
):
    """For any number of tokens. One warp sums all of K in order, so a row's bits depend on no other row."""
    assert plan.warps_k == 1 and plan.split == 1 and plan.tokens >= 8
    token_blocks, block_tiles = T.cdiv(x.shape[0], plan.tokens), plan.warps_n * plan.row_tiles
    with T.grid(T.cdiv(packed.shape[0], block_tiles) * token_blocks, threads=32 * plan.warps_n, resident=1) as block:
        first_token = T.int32(block % token_blocks) * plan.tokens
        first_tile = T.int32(block // token_blocks) * block_tiles + T.thread_index() // 32 * plan.row_tiles
        weights = Weights(packed, records, global_scales, Decoder(scheme, x.dtype, values), plan, first_tile)
        activations = Activations(x, plan, first_token, 0)
        sums = accumulate(weights, activations, y, plan, 0, weights.k_tiles, weights.k_tiles)
        Output(y, bias, x_scales).store(sums, first_tile, first_token)
