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
    total_of,
)
from bitlathe.kernels.matmul.cpu.weights import FLOAT_KINDS, LEVEL_KINDS, Decoding, Rows, Tables, Weight, scale_block_of
from bitlathe.kernels.matmul.epilogue import Epilogue, Run
from bitlathe.kernels.quant.scale_blocks import Scheme
from bitlathe.kernels.quant.weight import Packed

MAX_STREAMS = 2 if LANES == 8 else 4
VECTORS = 2 if LANES == 8 else 1  # that share each broadcast of x
STRIP = VECTORS * LANES  # rows
PREFETCH_WORDS = 32 * LANES
LONGEST_TURN = 8  # tiles along K


def rounded_step(codes, tables, i, x, x_scales, number, first_column, decoder, form):
    """Each vector's sum over step `number` of x, which is step `i` of the tables, but for their scales and shifts."""
    accumulator = [initial_accumulator(x_scales, SCALES_PER_STEP * number, form.digits) for _ in codes]
    for unit in T.unroll(form.step // 4):
        quad = WORDS(T.load(x[form.step * number + 4 * unit], T.int32))
        levels = [digits_of(vector.levels(first_column // 4 + unit, decoder), form.digits) for vector in codes]
        accumulator = [
            [add_dot(total, digit, quad) for total, digit in zip(*both)] for both in zip(accumulator, levels)
        ]
    return [total_of(totals) * x_scales[SCALES_PER_STEP * number + SCALE] for totals in accumulator]


def exact_step(codes, tables, i, x, x_scales, number, first_column, decoder, form):
    zeros = [tables.zeros[v, i] for v in range(VECTORS)]
    chains = [[FLOATS(0), FLOATS(0)] for _ in codes]  # two hide the latency
    for column in T.unroll(form.step):
        spread = FLOATS(x[form.step * number + column])
        values = [vector.decoded(first_column + column, decoder) - zero for vector, zero in zip(codes, zeros)]
        chains = [[second, multiply_add(value, spread, first)] for (first, second), value in zip(chains, values)]
    return [first + second for first, second in chains]


def add_tiles(accumulator, rows, tables, x, x_scales, first, end, form, bits, decoder):
    parts, step = 32 // form.step, rounded_step if x.dtype == T.int8 else exact_step
    totals = [accumulator[v] for v in range(VECTORS)]
    for k in range(first, end):
        codes = rows.codes(bits, k)
        for line in T.unroll(0, bits * STRIP, 16):  # each strip fetches its part of a later tile
            prefetch(codes[0].words[codes[0].first + rows.lane * bits + line + PREFETCH_WORDS])
        for part in T.unroll(parts):
            i, number = (k - first) * parts + part, k * parts + part
            products = step(codes, tables, i, x, x_scales, number, part * form.step, decoder, form)
            totals = [multiply_add(products[v], tables.scales[v, i], totals[v]) for v in range(VECTORS)]
            if rows.weight.is_shifted != 0:
                x_sum = FLOATS(x_scales[SCALES_PER_STEP * number + SUM])
                totals = [multiply_add(tables.shifts[v, i], x_sum, totals[v]) for v in range(VECTORS)]
    for v, total in enumerate(totals):
        accumulator[v] = total


@bl.kernel
def gemv(
    x: T.Dense[T.any, 2],
    x_scales: T.Dense[T.float32, 2],
    w: Packed,
    scheme: Scheme,
    decoding: Decoding,
    epilogue: Epilogue,
    processors: T.int64,
    form: T.const,
):
    row_tiles, k_tiles = w.words.shape[0], w.words.shape[1] // (16 * scheme.bits)
    streams = min(max(row_tiles // 2 // processors, 1), MAX_STREAMS)
    turn = LONGEST_TURN if scheme.bits <= 2 else 4
    # Scale blocks are fetched as many columns ahead as the words, and at least four lines.
    ahead = max(2 * PREFETCH_WORDS // scheme.bits // scheme.block_span * scheme.scale_block_size, 256)
    with T.grid(len(epilogue.y), T.cdiv(row_tiles, streams)) as (token, row_block):
        weight, in_bytes = Weight(w, scheme, decoding), x.dtype == T.int8
        first_tile, end_tile = streams * row_block, min(streams * (row_block + 1), row_tiles)
        first_vector, strips = first_tile * (16 // LANES), (end_tile - first_tile) * (16 // STRIP)
        accumulator = T.local((MAX_STREAMS * 16 // STRIP, VECTORS), FLOATS)
        for i in range(len(accumulator) * VECTORS):
            accumulator[i // VECTORS, i % VECTORS] = 0
        for word in range(0, PREFETCH_WORDS, 16):
            for row_tile in range(first_tile, end_tile):
                prefetch(w.words[row_tile, word])

        tables, fetched = Tables(weight, LONGEST_TURN * 32 // form.step, form.step, VECTORS, in_bytes), T.int64(0)
        for k in range(T.int64(0), k_tiles, turn):
            start, end = scale_block_of(scheme, 32 * k), min(k + turn, k_tiles)
            while fetched < start[0] + ahead:
                for row_tile in range(first_tile, end_tile):
                    prefetch(w.scale_blocks[row_tile, fetched])
                fetched += 64
            for strip in range(strips):
                rows = Rows(weight, first_vector + strip * VECTORS, VECTORS)
                tables.read(0, rows, start, (end - k) * (32 // form.step))
                arguments = (accumulator[strip], rows, tables, x[token], x_scales[token], k, end, form)
                weight.dispatch(LEVEL_KINDS if in_bytes else FLOAT_KINDS[:-1], add_tiles, *arguments)

        values, first_row = T.view(accumulator[0, 0], 16 * MAX_STREAMS, T.float32), 16 * first_tile
        epilogue.finish(Run(values, token, first_row, min(16 * end_tile, epilogue.rows()) - first_row))
