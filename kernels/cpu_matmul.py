"""y = x @ w.T on a CPU. A vector's lanes are rows of w, and x is broadcast to them.

At one token a core is short of loads in flight, not of arithmetic. So a block reads several tiles of rows by turns,
a span of each at a time, and prefetches ahead in each.
"""

import bitlathe as bl
import bitlathe.lang as T
from bitlathe.kernels.cpu_activations import FLOATS, LANES, WORDS
from bitlathe.kernels.instructions.x86 import dot_byte_pairs, dot_bytes, dot_halves, multiply_add, prefetch
from bitlathe.kernels.packing import Tile
from bitlathe.kernels.records import Record

MAX_STREAMS = 4
PREFETCH_WORDS = 32 * LANES
PREFETCH_RECORDS = 128  # bytes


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


class Rows:
    """A vector's rows over one span: value = (level - zero - remainder) * scale + offset."""

    def __init__(self, weight, row_tile, lane, record):
        given = Record(weight.records[row_tile], record * weight.record_size, weight.tables, lane, LANES)
        self.packed, self.lane = weight.packed[row_tile], lane
        self.zero = given.zero + weight.level_bias
        self.remainder = given.zero - (self.zero - weight.level_bias)  # what that addition rounded away
        scaled = weight.global_scales.shape[0] > 0
        self.scale = given.scale * T.load(weight.global_scales[16 * row_tile + lane], FLOATS) if scaled else given.scale
        self.offset = given.offset

    def levels(self, tile, k_tile, units):
        first = k_tile * tile.words
        words = [
            [T.load(self.packed[first + plane.address(i, self.lane)], T.uint32[LANES]) for i in range(plane.words)]
            for plane in tile.planes
        ]
        for line in T.unroll(0, tile.bits * LANES, 16):  # each vector fetches its share of a later tile
            prefetch(self.packed[first + self.lane * tile.bits + line + PREFETCH_WORDS])
        return [T.bitcast(tile.levels(words, unit), WORDS) for unit in units]


class Token:
    """One row of x, as `prepare` left it."""

    def __init__(self, x, summaries, step):
        self.x, self.summaries, self.step = x, summaries, step

    def add_rounded(self, total, levels, rows, position, bits):
        quads = [WORDS(T.load(self.x[position * self.step + 4 * unit], T.int32)) for unit in range(len(levels))]
        products = FLOATS(dot_levels(levels, quads, bits))
        centred = multiply_add(-rows.zero, FLOATS(self.summaries[position, 1]), products)
        return multiply_add(centred, FLOATS(self.summaries[position, 0]), total)

    def add_exact(self, total, levels, rows, position, bits):
        x_sum = self.summaries[position, 2]
        sums = [FLOATS(0), -rows.remainder * (x_sum if abs(x_sum) < T.inf else 0)]
        for column in T.unroll(self.step):
            value = FLOATS(levels[column // 4] >> column % 4 * 8 & 255) - rows.zero
            sums = [sums[1], multiply_add(value, FLOATS(self.x[position * self.step + column]), sums[0])]
        return total + sum(sums)

    def add_step(self, total, levels, rows, position, bits):
        """total + the sum of (level - zero) * x over one step."""
        return (self.add_rounded if self.x.dtype == T.int8 else self.add_exact)(total, levels, rows, position, bits)


class Weight:
    def __init__(self, packed, records, tables, global_scales, level_bias, record_size):
        self.packed, self.records, self.global_scales = packed, records, global_scales
        self.tables = [(tables[i, 0], tables[i, 1]) for i in range(3)]
        self.level_bias, self.record_size = level_bias, record_size


def add_span(sums, tile, vectors, tokens, k_tiles, part, has_offsets):
    """Adds step number `part` of each of these tiles, for which the vectors' rows have one record."""
    step = tokens[0].step
    units = range(part * step // 4, (part + 1) * step // 4)
    products = [[FLOATS(0) for _ in tokens] for _ in vectors]
    for k_tile in k_tiles:
        position = k_tile * (tile.columns // step) + part
        products = [
            [token.add_step(total, levels, rows, position, tile.bits) for total, token in zip(totals, tokens)]
            for totals, rows in zip(products, vectors)
            for levels in [rows.levels(tile, k_tile, units)]
        ]
    for i, rows in enumerate(vectors):
        for j in T.unroll(len(tokens)):
            sums[i, j] = multiply_add(products[i][j], rows.scale, sums[i, j])
    if has_offsets:
        for k_tile in k_tiles:
            for j, token in enumerate(tokens):
                x_sum = FLOATS(token.summaries[k_tile * (tile.columns // step) + part, 2])
                for i, rows in enumerate(vectors):
                    sums[i, j] = multiply_add(rows.offset, x_sum, sums[i, j])


def store(y, bias, sums, first_row):
    values = T.local(LANES, T.float32)
    T.store(values[0], sums)
    for i in range(min(LANES, y.shape[0] - first_row)):
        y[first_row + i] = values[i] + bias[first_row + i] if bias.shape[0] > 0 else values[i]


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
    m, row_tiles, k_tiles = y.shape[0], packed.shape[0], packed.shape[1] // tile.words
    together = 2 if LANES == 8 and block_tokens == 1 else 1  # vectors that share each broadcast of x
    height = together * LANES
    assert 1 <= streams <= MAX_STREAMS
    with T.grid(T.cdiv(m, block_tokens), T.cdiv(row_tiles, streams)) as (token_block, row_block):
        first_token, first_row = T.int64(token_block) * block_tokens, 16 * streams * row_block
        tokens = [Token(x[i], summaries[i], step) for j in range(block_tokens) for i in [min(first_token + j, m - 1)]]
        weight = Weight(packed, records, tables, global_scales, level_bias, record_size)
        strips = min(16 * streams, 16 * row_tiles - first_row) // height
        sums = T.local((MAX_STREAMS * 16 // height, together, block_tokens), FLOATS)
        for strip in range(strips):
            for i in T.unroll(together * block_tokens):
                sums[strip, i // block_tokens, i % block_tokens] = 0

        for word in range(0, PREFETCH_WORDS, 16):
            for row_tile in range(first_row // 16, min(first_row // 16 + streams, row_tiles)):
                prefetch(packed[row_tile, word])

        for position in range(T.cdiv(k_tiles, span)):
            own_tiles = range(position * span, min((position + 1) * span, k_tiles))
            first_record = position // spans_per_record * (tile.columns // step)
            for strip in range(strips):
                row_tile, lane = first_row // 16 + strip * height // 16, strip * height % 16
                prefetch(records[row_tile, first_record * record_size + PREFETCH_RECORDS])
                for part in T.unroll(tile.columns // step):
                    vectors = [Rows(weight, row_tile, lane + i * LANES, first_record + part) for i in range(together)]
                    add_span(sums[strip], tile, vectors, tokens, own_tiles, part, weight.tables[2][0] >= 0)

        for j in range(min(block_tokens, m - first_token)):
            for i in range(strips * together):
                store(y[first_token + j], bias, sums[i // together, i % together, j], first_row + i * LANES)
