"""y = x @ w.T on a CPU, one token at a time and straight from the packed words.

A core is then short of loads in flight, not of arithmetic. So a block reads several tiles of rows by turns, a run of
each at a time, and prefetches ahead in each.
"""

import bitlathe as bl
import bitlathe.lang as T
from bitlathe.kernels.cpu_vectors import (
    FLOATS,
    LANES,
    NOTES,
    SCALE,
    SUM,
    WORDS,
    add_dot,
    digits_of,
    first_sums,
    store,
    total_of,
)
from bitlathe.kernels.cpu_weights import SHORT, Codes, Tables, Weight
from bitlathe.kernels.instructions.cpu import multiply_add, prefetch

MAX_STREAMS = 4
VECTORS = 2 if LANES == 8 else 1  # that share each broadcast of x
HEIGHT = VECTORS * LANES
PREFETCH_WORDS = 32 * LANES
PREFETCH_RECORDS = 256  # bytes


def rounded_step(codes, x, notes, number, first_column, tables, i, form):
    """Each vector's sum over step `number` of x, which is step `i` of the tables, and the factor that it lacks."""
    sums = [first_sums(notes, NOTES * number, form.digits) for _ in codes]
    for unit in T.unroll(form.step // 4):
        quad = WORDS(T.load(x[form.step * number + 4 * unit], T.int32))
        levels = [digits_of(own.levels(first_column // 4 + unit, form.decoder == SHORT), form.digits) for own in codes]
        sums = [[add_dot(total, digit, quad) for total, digit in zip(own, parts)] for own, parts in zip(sums, levels)]
    return [(total_of(own), tables.scales[i, v] * notes[NOTES * number + SCALE]) for v, own in enumerate(sums)]


def exact_step(codes, x, _, number, first_column, tables, i, form):
    zeros = [tables.zeros[i, v] + tables.weight.bias for v in range(len(codes))]
    sums = [[FLOATS(0), FLOATS(0)] for _ in codes]  # two chains hide the latency
    for column in T.unroll(form.step):
        own_x = FLOATS(x[form.step * number + column])
        values = [own.decoded(first_column + column, form.decoder) - zero for own, zero in zip(codes, zeros)]
        sums = [[own[1], multiply_add(value, own_x, own[0])] for own, value in zip(sums, values)]
    return [(own[0] + own[1], tables.scales[i, v]) for v, own in enumerate(sums)]


def add_run(sums, weight, tables, first_vector, x, notes, first_tile, tiles, form):
    parts, add_step = 32 // form.step, rounded_step if x.dtype == T.int8 else exact_step
    row_tile, lane = weight.vector(first_vector)
    prefetch(weight.records[row_tile, tables.places[0] + PREFETCH_RECORDS])
    prefetch(weight.records[row_tile, tables.places[0] + PREFETCH_RECORDS + 64])
    for v in range(VECTORS):
        tables.read(v, row_tile, lane + v * LANES, tiles * parts, x.dtype == T.int8)
    totals = [sums[v] for v in range(VECTORS)]
    for k in range(tiles):
        codes = [Codes(weight, form.bits, row_tile, lane + v * LANES, first_tile + k) for v in range(VECTORS)]
        for line in T.unroll(0, form.bits * HEIGHT, 16):  # each strip fetches its share of a later tile
            prefetch(codes[0].words[codes[0].first + lane * form.bits + line + PREFETCH_WORDS])
        for part in T.unroll(parts):
            i = k * parts + part
            products = add_step(codes, x, notes, first_tile * parts + i, part * form.step, tables, i, form)
            totals = [multiply_add(product, factor, total) for (product, factor), total in zip(products, totals)]
    if weight.is_shifted != 0:
        for i in range(tiles * parts):
            x_sum = FLOATS(notes[NOTES * (first_tile * parts + i) + SUM])
            totals = [multiply_add(tables.shifts[i, v], x_sum, total) for v, total in enumerate(totals)]
    for v, total in enumerate(totals):
        sums[v] = total


@bl.kernel
def one_token(
    x: T.Dense[T.any, 2],
    notes: T.Dense[T.float32, 2],
    packed: T.Dense[T.uint32, 2],
    records: T.Dense[T.uint8, 2],
    kinds: T.Dense[T.int32, 2],
    global_scales: T.Dense[T.float32, 1],
    values: T.Dense[T.float32, 1],
    byte_table: T.Dense[T.uint8, 1],
    numbers: T.Dense[T.float64, 1],
    bias: T.Dense[T.float32, 1],
    y: T.Dense[T.float32, 2],
    processors: T.int64,
    form: T.const,
):
    row_tiles, k_tiles, run = packed.shape[0], packed.shape[1] // (16 * form.bits), 8 if form.bits <= 2 else 4
    streams = min(max(row_tiles // 2 // processors, 1), MAX_STREAMS)
    with T.grid(y.shape[0], T.cdiv(row_tiles, streams)) as (token, row_block):
        weight = Weight(packed, records, kinds, global_scales, values, byte_table, numbers)
        tables, first_row = Tables(weight, run * 32 // form.step, form.step, VECTORS), 16 * streams * row_block
        strips = min(16 * streams, 16 * row_tiles - first_row) // HEIGHT
        sums = T.local((MAX_STREAMS * 16 // HEIGHT, VECTORS), FLOATS)
        for i in range(strips * VECTORS):
            sums[i // VECTORS, i % VECTORS] = 0
        for word in range(0, PREFETCH_WORDS, 16):
            for row_tile in range(first_row // 16, min(first_row // 16 + streams, row_tiles)):
                prefetch(packed[row_tile, word])

        for first_tile in range(T.int64(0), k_tiles, run):
            tiles = min(run, k_tiles - first_tile)
            tables.move_to(32 * first_tile, tiles * (32 // form.step))
            for strip in range(strips):
                first_vector = first_row // LANES + strip * VECTORS
                add_run(sums[strip], weight, tables, first_vector, x[token], notes[token], first_tile, tiles, form)

        for i in range(strips * VECTORS):
            store(y[token], bias, sums[i // VECTORS, i % VECTORS], first_row + i * LANES)
