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


def read_accumulator(accumulator):
    return [[accumulator[i, j] for j in range(accumulator.shape[1])] for i in range(accumulator.shape[0])]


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


def add_tile(decoder, words, rows, x, column, accumulator):
    """`words` is by row tile, and `rows` by row tile and scale block. The tile starts at `column` of the shared x."""
    row_tiles, token_tiles = accumulator.shape
    parts = len(rows[0])
    steps = decoder.steps // parts
    decoded = [
        [decoder.fragment(words[i], step, rows[i][step // steps]) for step in range(decoder.steps)]
        for i in range(row_tiles)
    ]
    for j in T.unroll(token_tiles):
        fragments = read_x(x, j, column, decoder.steps)
        for part in T.unroll(parts):
            own = fragments[part * steps : (part + 1) * steps]
            shifted = rows[0][part][0].shifted
            x_sums = dot(decoder, [x.dtype[8](1) for _ in own], own) if shifted else None
            for i in T.unroll(row_tiles):
                first, second = rows[i][part]
                product = dot(decoder, decoded[i][part * steps : (part + 1) * steps], own)
                accumulator[i, j] = scale_add(
                    product, by_row(first.scale, second.scale), accumulator[i, j], decoder.excess
                )
                if shifted:
                    accumulator[i, j] = scale_add(x_sums, by_row(first.shift, second.shift), accumulator[i, j])
