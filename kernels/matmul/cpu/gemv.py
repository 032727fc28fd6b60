"""y = x @ w.T on a CPU, one token at a time and straight from the packed words.

A core is then short of loads in flight, not of arithmetic. So a block interleaves several tiles of rows, a run of
each at a time, and prefetches ahead in each.
"""

import bitlathe as bl
import bitlathe.lang as T
from bitlathe.kernels.instructions.cpu import multiply_add, prefetch
from bitlathe.kernels.matmul.cpu.vectors import (
    FLOATS,
    LANES,
    SCALE,
    SCALES_PER_STEP,
    SUM,
    WORDS,
    add_dot,
    digits_of,
    initial_accumulator,
    store,
    total_of,
)
from bitlathe.kernels.matmul.cpu.weights import SHORT, Cursor, Decoding, Rows, Weight
from bitlathe.kernels.quant.weight import Packed

MAX_STREAMS = 2 if LANES == 8 else 4
VECTORS = 2 if LANES == 8 else 1  # that share each broadcast of x
HEIGHT = VECTORS * LANES
PREFETCH_WORDS = 32 * LANES


def scale_blocks_ahead(weight, form):
    """How many bytes to prefetch ahead: as many columns as of the words, or four cache lines."""
    return max(2 * PREFETCH_WORDS // form.bits // weight.span * weight.scale_block_size, 256)


def rounded_step(rows, place, codes, x, x_scales, number, first_column, form):
    """Each vector's sum over step `number` of x, but for the weights' scales and offsets."""
    accumulator = [initial_accumulator(x_scales, SCALES_PER_STEP * number, form.digits) for _ in codes]
    for unit in T.unroll(form.step // 4):
        quad = WORDS(T.load(x[form.step * number + 4 * unit], T.int32))
        levels = [digits_of(own.levels(first_column // 4 + unit, form.decoder == SHORT), form.digits) for own in codes]
        accumulator = [
            [add_dot(total, digit, quad) for total, digit in zip(own, parts)] for own, parts in zip(accumulator, levels)
        ]
    products = [total_of(own) * x_scales[SCALES_PER_STEP * number + SCALE] for own in accumulator]
    if rows.weight.is_shifted != 0:
        products = add_multiples(products, rows.rests(place), x_scales[SCALES_PER_STEP * number + SUM])
    return products


def exact_step(rows, place, codes, x, x_scales, number, first_column, form):
    zeros, rests = rows.zeros(place)
    accumulator = [[FLOATS(0), FLOATS(0)] for _ in codes]  # two chains hide the latency
    for column in T.unroll(form.step):
        own_x = FLOATS(x[form.step * number + column])
        values = [own.decoded(first_column + column, form.decoder) - zero for own, zero in zip(codes, zeros)]
        accumulator = [[own[1], multiply_add(value, own_x, own[0])] for own, value in zip(accumulator, values)]
    products = [own[0] + own[1] for own in accumulator]
    if rows.weight.is_shifted != 0:
        products = add_multiples(products, rests, x_scales[SCALES_PER_STEP * number + SUM])
    return products


def add_multiples(totals, vectors, factor):
    return [multiply_add(vector, FLOATS(factor), total) for total, vector in zip(totals, vectors)]


def add_tiles(accumulator, rows, cursor, x, x_scales, tiles, ahead, form):
    """`accumulator` has a line for the products, which lack the rows' factors, and a line for the offsets."""
    parts, add_step = 32 // form.step, rounded_step if x.dtype == T.int8 else exact_step
    totals, (place, left) = [accumulator[0, v] for v in range(VECTORS)], cursor.start
    for k in tiles:
        codes = rows.codes(form.bits, k)
        for line in T.unroll(0, form.bits * HEIGHT, 16):  # each strip fetches its share of a later tile
            prefetch(codes[0].words[codes[0].first + rows.lane * form.bits + line + PREFETCH_WORDS])
        for part in T.unroll(parts):
            number = k * parts + part
            prefetch(rows.scale_blocks[place + ahead])
            if rows.weight.scale_block_size > 64:
                prefetch(rows.scale_blocks[place + ahead + 64])
            products = add_step(rows, place, codes, x, x_scales, number, part * form.step, form)
            totals = [multiply_add(a, b, total) for (a, b), total in zip(zip(products, rows.scales(place)), totals)]
            if rows.weight.has_offsets:
                for v, offset in enumerate(rows.offsets(place)):
                    accumulator[1, v] = multiply_add(
                        offset, FLOATS(x_scales[SCALES_PER_STEP * number + SUM]), accumulator[1, v]
                    )
            place, left = cursor.after(place, left)
    for v, total in enumerate(totals):
        accumulator[0, v] = total


@bl.kernel
def gemv(
    x: T.Dense[T.any, 2],
    x_scales: T.Dense[T.float32, 2],
    w: Packed,
    decoding: Decoding,
    bias: T.Dense[T.float32, 1],
    y: T.Dense[T.float32, 2],
    processors: T.int64,
    form: T.const,
):
    row_tiles, k_tiles = w.words.shape[0], w.words.shape[1] // (16 * form.bits)
    streams, turn = min(max(row_tiles // 2 // processors, 1), MAX_STREAMS), 8 if form.bits <= 2 else 4  # tiles
    with T.grid(y.shape[0], T.cdiv(row_tiles, streams)) as (token, row_block):
        weight = Weight(w, decoding)
        first_tile, end_tile = streams * row_block, min(streams * (row_block + 1), row_tiles)
        first_vector, strips = first_tile * (16 // LANES), (end_tile - first_tile) * (16 // HEIGHT)
        accumulator = T.local((MAX_STREAMS * 16 // HEIGHT, 2, VECTORS), FLOATS)
        for strip in range(strips):
            for i in T.unroll(2 * VECTORS):
                accumulator[strip, i % 2, i // 2] = 0
        for word in range(0, PREFETCH_WORDS, 16):
            for row_tile in range(first_tile, end_tile):
                prefetch(w.words[row_tile, word])
        ahead = scale_blocks_ahead(weight, form)
        for byte in range(0, ahead, 64):
            for row_tile in range(first_tile, end_tile):
                prefetch(w.scale_blocks[row_tile, byte])

        for k in range(T.int64(0), k_tiles, turn):
            cursor, tiles = Cursor(weight, 32 * k, form.step), range(k, min(k + turn, k_tiles))
            for strip in range(strips):
                rows = Rows(weight, first_vector + strip * VECTORS, VECTORS)
                add_tiles(accumulator[strip], rows, cursor, x[token], x_scales[token], tiles, ahead, form)

        for strip in range(strips):
            for v, factor in enumerate(Rows(weight, first_vector + strip * VECTORS, VECTORS).factors):
                total = multiply_add(accumulator[strip, 0, v], factor, accumulator[strip, 1, v])
                store(y[token], bias, total, (first_vector + strip * VECTORS + v) * LANES)
