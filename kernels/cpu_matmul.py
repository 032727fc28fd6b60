"""y = x @ w.T on a CPU. A vector's lanes are rows of w, and x is broadcast to them.

At one token a core is short of loads in flight, not of arithmetic. So a block reads several tiles of rows by turns,
a span of each at a time, and prefetches ahead in each.
"""

import bitlathe as bl
import bitlathe.lang as T
from bitlathe.kernels.instructions.x86 import dot_byte_pairs, dot_bytes, dot_halves, multiply_add, prefetch
from bitlathe.kernels.packing import Tile
from bitlathe.kernels.records import Record

LANES = min(T.target.vector_size // 4, 16)
FLOATS, WORDS = T.float32[LANES], T.int32[LANES]
MAX_STREAMS = 8
PREFETCH_WORDS = 256


def dot_levels(levels, quads, bits):
    """The sum of levels * quads over the units and their bytes."""
    if T.target.has("avx512") or T.target.has("avxvnni") or not T.target.has("avx2"):
        sums = [WORDS(0), WORDS(0)]  # two chains hide the instruction's latency
        for level, quad in zip(levels, quads):
            sums = [sums[1], dot_bytes(sums[0], level, quad)]
        return sum(sums)
    if bits == 8:  # two such products would overflow 16 bits
        low, high = [[level >> shift & 0x0F0F0F0F for level in levels] for shift in (0, 4)]
        return dot_levels(low, quads, 4) + (dot_levels(high, quads, 4) << 4)
    halves = [T.bitcast(dot_byte_pairs(level, quad), T.int16[2 * LANES]) for level, quad in zip(levels, quads)]
    run = 128 >> bits  # how many of them a 16-bit sum can hold
    runs = [T.bitcast(sum(halves[first : first + run]), WORDS) for first in range(0, len(halves), run)]
    return sum(dot_halves(part, WORDS(0x00010001)) for part in runs)


def add_rounded(total, levels, zero, x, summary, first, bits):
    quads = [WORDS(T.load(x[first + 4 * unit], T.int32)) for unit in range(len(levels))]
    centred = multiply_add(-zero, FLOATS(summary[1]), FLOATS(dot_levels(levels, quads, bits)))
    return multiply_add(centred, FLOATS(summary[0]), total)


def add_exact(total, levels, zero, remainder, x, summary, first):
    sums = [FLOATS(0), -remainder * summary[2]]
    for unit, level in enumerate(levels):
        for byte in T.unroll(4):
            value = FLOATS(level >> 8 * byte & 255) - zero
            sums = [sums[1], multiply_add(value, FLOATS(x[first + 4 * unit + byte]), sums[0])]
    return total + sum(sums)


def read_levels(tile, packed, first, lane, units):
    words = [
        [T.load(packed[first + plane.address(word, lane)], T.uint32[LANES]) for word in range(plane.words)]
        for plane in tile.planes
    ]
    return [T.bitcast(tile.levels(words, unit), WORDS) for unit in units]


def span_sums(tile, packed, x, summaries, tokens, record, bias, lane, k_tiles, first_column, step):
    """For each token: the sum of (level - zero) * x and the sum of x, over one step of each of these tiles."""
    zero = record.zero + bias
    remainder = record.zero - (zero - bias)  # what that addition rounded away
    products, x_sums = [FLOATS(0) for _ in tokens], [0.0 for _ in tokens]
    for k_tile in k_tiles:
        for line in T.unroll(0, tile.bits * LANES, 16):
            prefetch(packed[k_tile * tile.words + lane * tile.bits + line + PREFETCH_WORDS])
        units = range(first_column // 4, (first_column + step) // 4)
        levels = read_levels(tile, packed, k_tile * tile.words, lane, units)
        first = k_tile * tile.columns + first_column
        own = [summaries[token, first // step] for token in tokens]
        products = [
            add_rounded(products[i], levels, zero, x[token], own[i], first, tile.bits)
            if x.dtype == T.int8
            else add_exact(products[i], levels, zero, remainder, x[token], own[i], first)
            for i, token in enumerate(tokens)
        ]
        x_sums = [x_sum + summary[2] for x_sum, summary in zip(x_sums, own)]
    return products, x_sums


@bl.kernel
def matmul(
    x: T.Dense[T.any, 2],
    summaries: T.Dense[T.float32, 3],
    packed: T.Dense[T.uint32, 2],
    records: T.Dense[T.uint8, 2],
    tables: T.Dense[T.int32, 2],
    global_scales: T.Dense[T.float32, 1],
    bias: T.Dense[T.float32, 1],
    y: T.Tensor[T.float32, 2],
    level_bias: T.float32,
    record_size: T.int64,
    span: T.int64,
    spans_per_record: T.int64,
    streams: T.int64,
    bits: T.const,
    step: T.const,
    block_tokens: T.const,
):
    """A span is `span` tiles that share a record; or, where the step is 16, one tile with two records."""
    tile = Tile(bits)
    m, n = y.shape
    row_tiles, k_tiles = packed.shape[0], packed.shape[1] // tile.words
    assert 1 <= streams <= MAX_STREAMS
    with T.grid(T.cdiv(m, block_tokens), T.cdiv(row_tiles, streams)) as (token_block, row_block):
        tokens = [min(T.int64(token_block) * block_tokens + i, m - 1) for i in range(block_tokens)]
        first_tile = row_block * streams
        vectors = min(streams, row_tiles - first_tile) * (16 // LANES)
        kinds = [(tables[i, 0], tables[i, 1]) for i in range(3)]
        sums = T.local((MAX_STREAMS * 16 // LANES, block_tokens), FLOATS)
        for vector in range(vectors):
            for i in T.unroll(block_tokens):
                sums[vector, i] = 0

        for position in range(T.cdiv(k_tiles, span)):
            own_tiles = range(position * span, min((position + 1) * span, k_tiles))
            first_record = position // spans_per_record * (tile.columns // step)
            for vector in range(vectors):
                row_tile, lane = first_tile + vector * LANES // 16, vector * LANES % 16
                for part in T.unroll(tile.columns // step):
                    record = Record(records[row_tile], (first_record + part) * record_size, kinds, lane, LANES)
                    scale = record.scale
                    if global_scales.shape[0] > 0:
                        scale *= T.load(global_scales[16 * row_tile + lane], FLOATS)
                    products, x_sums = span_sums(
                        tile, packed[row_tile], x, summaries, tokens, record, level_bias, lane, own_tiles, part * step, step
                    )
                    for i in T.unroll(block_tokens):
                        sums[vector, i] = multiply_add(products[i], scale, sums[vector, i])
                    if kinds[2][0] >= 0:
                        for i in T.unroll(block_tokens):
                            sums[vector, i] = multiply_add(record.offset, FLOATS(x_sums[i]), sums[vector, i])

        for i in range(min(block_tokens, m - tokens[0])):
            for row in range(16 * first_tile, min(16 * first_tile + vectors * LANES, n)):
                own = row - 16 * first_tile
                values = T.local(LANES, T.float32)
                T.store(values[0], sums[own // LANES, i])
                y[tokens[0] + i, row] = values[own % LANES] + bias[row] if bias.shape[0] > 0 else values[own % LANES]
