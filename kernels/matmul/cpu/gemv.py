"""y = x @ w.T on a CPU, one token at a time and straight from the packed words.

A core is then short of loads in flight, not of arithmetic. So a block reads two streams of memory, a little of each
at a time, and prefetches ahead in both.
"""

import bitlathe as bl
import bitlathe.lang as T
from bitlathe.kernels.instructions.cpu import multiply_add, permute_floats, prefetch
from bitlathe.kernels.matmul.cpu.vectors import (
    FLOATS,
    LANES,
    SCALE,
    SCALES_PER_STEP,
    SUM,
    WORDS,
    add,
    add_dot,
    digits_of,
    fold,
    initial_accumulator,
    total_of,
)
from bitlathe.kernels.matmul.cpu.weights import (
    FLOAT_KINDS,
    GRID,
    INTEGER,
    LEVEL_KINDS,
    SHORT,
    Decoding,
    Rows,
    Weight,
    next_step,
    scale_block_of,
)
from bitlathe.kernels.matmul.epilogue import Epilogue, Run
from bitlathe.kernels.quant.scale_blocks import Scheme
from bitlathe.kernels.quant.weight import Packed

MAX_TILES = 32  # of rows, in a block
STREAMS = 2
VECTORS = 2 if LANES == 8 else 1  # that share each broadcast of x
STRIP = VECTORS * LANES  # rows
PREFETCH_WORDS = 48 * LANES

# GGUF's K-quants have code of their own: the decoder, the width, the span, the bits of a sub-scale, and any offsets.
K_QUANTS = (
    (INTEGER, 4, 32, 6, True),
    (INTEGER, 6, 16, 8, False),
    (INTEGER, 5, 32, 6, True),
    (INTEGER, 3, 16, 6, False),
    (INTEGER, 2, 16, 4, True),
    (SHORT, 4, 32, 6, False),
    (GRID, 4, 32, 6, False),
    (GRID, 4, 16, 6, False),
    (GRID, 4, 32, 4, False),
    (GRID, 4, 16, 4, False),
)
# So have the usual ones of `bitlathe quantize`, beside an int8 x. Its 4 bits are as IQ4_XS's.
CALIBRATED = (
    (SHORT, 3, 32, 5, False),
    (INTEGER, 5, 32, 6, False),
    (SHORT, 2, 32, 4, False),
    (INTEGER, 6, 32, 6, False),
)


class KQuant:
    """A `Scheme` with two levels, and with constants for what decides its code."""

    def __init__(self, scheme, span, sub_bits, has_offsets):
        self.span, self.sub_bits, self.sub_bias, self.sub_start = span, sub_bits, scheme.sub_bias, scheme.sub_start
        self.scales, self.zeros, self.offsets = T.float16.number, -1, T.float16.number if has_offsets else -1
        self.zeros_start, self.offsets_start = 0, scheme.offsets_start


def dispatch(weight, k_quants, kinds, function):
    """Calls function(a `KQuant` or None, width, decoder)."""
    if len(k_quants) == 0:
        weight.dispatch(kinds, function, None)
    else:
        (decoder, bits, span, sub_bits, has_offsets), scheme = k_quants[0], weight.scheme
        has_levels = scheme.span == span and scheme.sub_bits == sub_bits and (scheme.offsets >= 0) == has_offsets
        if weight.decoder == decoder and weight.bits == bits and has_levels:
            function(KQuant(scheme, span, sub_bits, has_offsets), bits, decoder)
        else:
            dispatch(weight, k_quants[1:], kinds, function)


def rounded_step(codes, _, x, x_scales, number, first_column, decoder, form):
    """Each vector's sum over step `number` of x, but for the weights' scales and shifts."""
    accumulator = [initial_accumulator(x_scales, SCALES_PER_STEP * number, form.digits) for _ in codes]
    for unit in T.unroll(form.step // 4):
        quad = WORDS(T.load(x[form.step * number + 4 * unit], T.int32))
        levels = [digits_of(vector.levels(first_column // 4 + unit, decoder), form.digits) for vector in codes]
        accumulator = [
            [add_dot(total, digit, quad) for total, digit in zip(*both)] for both in zip(accumulator, levels)
        ]
    return [total_of(totals) * x_scales[SCALES_PER_STEP * number + SCALE] for totals in accumulator]


def exact_step(codes, zeros, x, x_scales, number, first_column, decoder, form):
    chains = [[FLOATS(0), FLOATS(0)] for _ in codes]  # two hide the latency
    for column in T.unroll(form.step):
        spread = FLOATS(x[form.step * number + column])
        values = [vector.less_zero(first_column + column, decoder, zero) for vector, zero in zip(codes, zeros)]
        chains = [[second, multiply_add(value, spread, first)] for (first, second), value in zip(chains, values)]
    return [first + second for first, second in chains]


def looked_up_step(codes, _, x, x_scales, number, first_column, decoder, form):
    """For 2-bit integers. Each nibble picks the sum of its two products from a table that `tabulate` has made of x."""
    word = T.bitcast(codes[0].word(codes[0].tile.planes[0], first_column // 4), WORDS)
    sums = [permute_floats(T.load(x[LANES * (8 * number + i)], FLOATS), word >> 4 * i) for i in range(8)]
    return [fold(sums, add)]


def add_tiles(totals, rows, x, x_scales, tiles, place, ahead, form, k_quant, bits, decoder):
    """`tiles` is the first and their count. With a `k_quant`, they are one super-block."""
    weight, parts, in_bytes = rows.weight, 32 // form.step, x.dtype == T.int8 or form.tabulated
    start = place[0]
    super_blocks = None if k_quant is None else rows.blocks(k_quant, place[0])
    codes_of = rows.tiles(bits, decoder, *tiles)
    for i in range(tiles[1]):
        k = tiles[0] + i
        codes = codes_of(i)
        for line in T.unroll(0, bits * STRIP, 16):  # each strip fetches its part of a later tile
            prefetch(codes[0].words[codes[0].first + rows.lane * bits + line + PREFETCH_WORDS])
        if k_quant is None:
            for line in T.unroll(0, 64 * parts, 64):
                prefetch(rows.scale_blocks[place[0] + ahead + line])
        else:
            prefetch(rows.scale_blocks[start + ahead + i * (weight.scheme.scale_block_size // 8)])
            by_span = rows.entries(super_blocks, T.int32(i) * 32, in_bytes, 32 // k_quant.span)
        for part in T.unroll(parts):
            if k_quant is not None:
                entries = by_span[part * form.step // k_quant.span]
            elif part == 0 or weight.scheme.span == form.step:
                entries = rows.entries(rows.blocks(weight.scheme, place[0]), place[1], in_bytes)[0]
            (scales, zeros, shifts), number = zip(*entries), k * parts + part
            step = looked_up_step if form.tabulated else rounded_step if in_bytes else exact_step
            products = step(codes, zeros, x, x_scales, number, part * form.step, decoder, form)
            totals = [multiply_add(*operands) for operands in zip(products, scales, totals)]
            if weight.is_shifted != 0:
                x_sum = FLOATS(x_scales[SCALES_PER_STEP * number + SUM])
                totals = [multiply_add(shift, x_sum, total) for shift, total in zip(shifts, totals)]
            if k_quant is None:
                place = next_step(weight.scheme, place, form.step)
    return totals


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
    row_tiles, k_tiles = w.words.shape[0], w.words.shape[1] // scheme.piece_words
    in_block = min(max(row_tiles // 6 // processors, 1), MAX_TILES)
    # Scale blocks are fetched as many columns ahead as the words, and at least four lines.
    ahead = max(2 * PREFETCH_WORDS // scheme.bits // scheme.block_span * scheme.scale_block_size, 256)
    with T.grid(len(epilogue.y), T.cdiv(row_tiles, in_block)) as (token, row_block):
        weight, in_bytes = Weight(w, scheme, decoding), x.dtype == T.int8
        first_tile, end_tile = in_block * row_block, min(in_block * (row_block + 1), row_tiles)
        accumulator = T.local(MAX_TILES * 16 // LANES, FLOATS)
        for v in range((end_tile - first_tile) * (16 // LANES)):
            accumulator[v] = 0

        # Each stream has a run of neighbouring tiles, so that it goes on through memory from one to the next.
        run = T.cdiv(end_tile - first_tile, STREAMS)
        for word in range(0, PREFETCH_WORDS, 16):
            for row_tile in range(first_tile, end_tile, run):
                prefetch(w.words[row_tile, word])
        for byte in range(0, ahead, 64):
            for row_tile in range(first_tile, end_tile, run):
                prefetch(w.scale_blocks[row_tile, byte])

        def add_strips(k_quant, bits, decoder):
            turn = 8 if bits <= 8 else 4
            for start in range(first_tile, first_tile + run):
                for k in range(T.int64(0), k_tiles, turn):
                    place = scale_block_of(scheme, 32 * k)
                    for row_tile in range(start, end_tile, run):
                        for vector in range(row_tile * (16 // LANES), (row_tile + 1) * (16 // LANES), VECTORS):
                            rows, first = Rows(weight, vector, VECTORS), vector - first_tile * (16 // LANES)
                            totals = [accumulator[first + v] for v in range(VECTORS)]
                            tiles = (k, min(turn, k_tiles - k))
                            arguments = (x[token], x_scales[token], tiles, place, ahead, form, k_quant, bits, decoder)
                            for v, total in enumerate(add_tiles(totals, rows, *arguments)):
                                accumulator[first + v] = total

        k_quants = [kind for kind in K_QUANTS + CALIBRATED if kind[2] == form.step] if in_bytes else K_QUANTS
        kinds = LEVEL_KINDS if in_bytes else FLOAT_KINDS[:-1]
        if form.tabulated:
            k_quants, kinds = [kind for kind in K_QUANTS if kind[1] == 2], ((INTEGER, (2,)),)
        dispatch(weight, k_quants, kinds, add_strips)
        values, first_row = T.view(accumulator[0], 16 * MAX_TILES, T.float32), 16 * first_tile
        epilogue.finish(Run(values, token, first_row, min(16 * end_tile, epilogue.rows()) - first_row))
