"""One tile along K through `mma`. Weights are on its 16-row side and tokens on its 8; scales go on the accumulator."""

import bitlathe.lang as T
from bitlathe.kernels.instructions.ptx import ldmatrix, mma, mma_integers, multiply_add
from bitlathe.kernels.matmul.cuda.fragments import by_row


def zero_accumulator(plan, y):
    """Fragments by row tile and token tile."""
    accumulator = T.local((plan.row_tiles, T.cdiv(plan.tokens, 8)), T.int32[4] if y.dtype == T.int32 else T.float32[4])
    for i in T.unroll(plan.row_tiles):
        for j in T.unroll(accumulator.shape[1]):
            accumulator[i, j] = 0
    return accumulator


def read_accumulator(accumulator, plan):
    def total(fragment):
        if plan.tokens == 1:  # the other elements are then never computed
            fragment = fragment.dtype[4]((fragment[0], 0, fragment[2], 0))
        for distance in (1, 2) if plan.by_quarters else ():
            others = [T.shuffle(fragment[e], T.lane() ^ distance) if e % 2 < plan.tokens else 0 for e in range(4)]
            fragment += fragment.dtype[4](others)
        return fragment

    return [[total(accumulator[i, j]) for j in range(accumulator.shape[1])] for i in range(accumulator.shape[0])]


def read_x(x, token_tile, column, steps):
    """The operand for each of a tile's steps, which take 32 bytes of a token. Rows of 128 are swizzled."""
    (tokens, pitch), chunk = x.shape, 16 // x.dtype.size
    token, first = T.lane() % min(tokens, 8), column + T.lane() // 8 * chunk
    if pitch == 128:
        loads = [ldmatrix(x[8 * token_tile + token, first + 4 * chunk * i]) for i in range(steps // 2)]
    else:
        loads = [ldmatrix(T.offset(x[token, first], 8 * token_tile * pitch + 4 * chunk * i)) for i in range(steps // 2)]
    pairs = [words[i : i + 2] for words in loads for i in (0, 2)]
    return [T.bitcast(pair, x.dtype[4]) for pair in pairs] if x.dtype.size == 2 else pairs


def dot(decoder, weights, activations):
    total = T.float32[4](0) if decoder.steps == 8 else T.int32[4](0)
    for a, b in zip(weights, activations):
        total = mma(a, b, total) if decoder.steps == 8 else mma_integers(a, b, total, 2 * decoder.steps)
    return total


def scale_add(product, scales, accumulator, excess=1):
    if accumulator.dtype == T.int32:  # nothing is scaled, and one tile's sum is exact in float32
        return accumulator + T.int32[4](product) // excess
    factors = scales if excess == 1 else scales * (1 / excess)
    return T.float32[4]([multiply_add(T.float32(product[i]), factors[i], accumulator[i]) for i in range(4)])


def add_part(accumulator, i, j, product, x_sums, rows, excess):
    first, second = rows
    accumulator[i, j] = scale_add(product, by_row(first.scale, second.scale), accumulator[i, j], excess)
    if first.shifted:
        accumulator[i, j] = scale_add(x_sums, by_row(first.shift, second.shift), accumulator[i, j])


def sums_of(decoder, operands, rows):
    return dot(decoder, [decoder.dtype[8](1) for _ in operands], operands) if rows[0].shifted else None


def add_by_quarters(decoder, words, scales, x, column, accumulator):
    """One or two tokens leave `mma` six spare columns, so each quarter of the tile gets two of them.

    A lane then has the sums of one quarter, and needs only its scales. `read_accumulator` adds the quarters up.
    """
    lane, steps = T.lane(), 2 // scales[0].in_quarter
    loaded = ldmatrix(x[lane % len(x), column + lane % 8 // 2 * 32 + lane // 8 * 8])
    factors = by_row(2.0**24, 2.0**20) if decoder.has_subnormals() else None

    def fragment(i, step):
        if factors is not None:
            return decoder.subnormal_fragment(words[i], step)
        return decoder.fragment(words[i], step, scales[i].zeros(step // steps))

    for first in T.unroll(0, 2, steps):
        operands = [T.bitcast(loaded[2 * step : 2 * step + 2], x.dtype[4]) for step in range(first, first + steps)]
        rows = [of_tile.quarter(first) for of_tile in scales]
        x_sums = sums_of(decoder, operands, rows[0])
        for i in T.unroll(len(scales)):
            products = [
                dot(decoder, [fragment(i, start + step) for step in range(steps)], operands)
                for start in range(first, 8, 2)
            ]
            even, odd = [products[n + 2] if lane & 2 != 0 else products[n] for n in (0, 1)]
            product = odd if lane & 1 != 0 else even
            add_part(accumulator, i, 0, product if factors is None else product * factors, x_sums, rows[i], 1)


def add_tile(decoder, words, scales, x, column, accumulator, plan):
    """`words` and `scales` are by row tile. The tile starts at `column` of the shared x."""
    if plan.by_quarters:
        add_by_quarters(decoder, words, scales, x, column, accumulator)
        return
    (row_tiles, token_tiles), parts = accumulator.shape, scales[0].parts
    rows, steps = [[of_tile.part(part) for part in range(parts)] for of_tile in scales], decoder.steps // parts
    decoded = [
        [decoder.fragment(words[i], step, rows[i][step // steps]) for step in range(decoder.steps)]
        for i in range(row_tiles)
    ]
    for j in T.unroll(token_tiles):
        fragments = read_x(x, j, column, decoder.steps)
        for part in T.unroll(parts):
            operands = fragments[part * steps : (part + 1) * steps]
            x_sums = sums_of(decoder, operands, rows[0][part])
            for i in T.unroll(row_tiles):
                product = dot(decoder, decoded[i][part * steps : (part + 1) * steps], operands)
                add_part(accumulator, i, j, product, x_sums, rows[i][part], decoder.excess)
