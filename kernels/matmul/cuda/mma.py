"""One tile along K through `mma`. Weights are on its 16-row side and tokens on its 8; scales go on the accumulator."""

import bitlathe.lang as T
from bitlathe.kernels.instructions.ptx import (
    ldmatrix,
    mma,
    mma_integers,
    mma_tf32,
    multiply_add,
    permute_bytes,
    upper_tf32,
)
from bitlathe.kernels.matmul.cuda.fragments import HALVES, by_row
from bitlathe.kernels.quant.grids import takes_runs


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


def as_operands(loads, dtype):
    pairs = [words[i : i + 2] for words in loads for i in (0, 2)]
    return [T.bitcast(pair, dtype[4]) for pair in pairs] if dtype.size == 2 else pairs


class RowsOfX:
    """A tile of x that starts at `column` of a shared matrix. Rows of 128 are swizzled by the compiler."""

    def __init__(self, x, column=0):
        self.x, self.column = x, column

    def operands(self, token_tile, steps):
        """One for each step, which takes 32 bytes of a token."""
        x, (tokens, pitch), chunk = self.x, self.x.shape, 16 // self.x.dtype.size
        token, first = T.lane() % min(tokens, 8), self.column + T.lane() // 8 * chunk
        if pitch == 128:
            loads = [ldmatrix(x[8 * token_tile + token, first + 4 * chunk * i]) for i in range(steps // 2)]
        else:
            skips = [8 * token_tile * pitch + 4 * chunk * i for i in range(steps // 2)]
            loads = [ldmatrix(T.offset(x[token, first], skip)) for skip in skips]
        return as_operands(loads, x.dtype)


class BoxesOfX:
    """The same in two boxes of 64 columns, which TMA has swizzled."""

    def __init__(self, boxes):
        self.boxes = boxes

    def operands(self, token_tile, _):
        token, chunks = T.lane() % 8, (T.lane() // 8, T.lane() // 8 + 4)
        loads = [ldmatrix(box[8 * token_tile + token, 8 * (chunk ^ token)]) for box in self.boxes for chunk in chunks]
        return as_operands(loads, self.boxes[0].dtype)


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
    if x_sums is not None:
        accumulator[i, j] = scale_add(x_sums, by_row(first.shift, second.shift), accumulator[i, j])


def sums_of(decoder, operands, rows):
    return dot(decoder, [decoder.dtype[8](1) for _ in operands], operands) if rows[0].shifted else None


def add_by_quarters(decoder, words, scales, tile_of_x, accumulator):
    """One or two tokens leave `mma` six spare columns, so each quarter of the tile gets two of them.

    A lane then has the sums of one quarter, and needs only its scales. `read_accumulator` adds the quarters up.
    """
    lane, steps = T.lane(), 2 // scales[0].in_quarter
    x, column = tile_of_x.x, tile_of_x.column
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


def add_runs(decoder, runs, scales, tile_of_x, accumulator):
    """As `add_by_quarters`, where a lane has all the weights of its own quarter: a grid's runs, for each of its rows.

    So each `mma` takes some columns of every quarter, and x is zero wherever those meet another quarter's two columns.
    """
    x, lane, dtype = tile_of_x.x, T.lane(), decoder.dtype
    token, first, is_own = lane // 4 % len(x), tile_of_x.column + lane % 4 * 32, lane // 8 == lane % 4
    eights = [T.load(x[token, first + 8 * run], T.uint32[4]) if is_own else T.uint32[4](0) for run in range(4)]

    def product(of_tile, run, half, total):
        weights = T.uint32[4](
            [decoder.look_up(row[run], 128 << 8 * (2 * half + i)) for i in range(2) for row in of_tile]
        )
        pairs = T.uint32[2]([permute_bytes(eights[run][half], eights[run][half + 2], which) for which in HALVES])
        return mma(T.bitcast(weights, dtype[8]), T.bitcast(pairs, dtype[4]), total)

    for i, of_tile in enumerate(runs):
        for part in T.unroll(2):
            total = T.float32[4](0)
            for step in T.unroll(4):
                total = product(of_tile, 2 * part + step // 2, step % 2, total)
            add_part(accumulator, i, 0, total, None, scales[i].quarter(part % scales[i].in_quarter), 1)


def sums_of_quarters(dtype, operands, in_quarter):
    """A lane gets the sums of x for token lane // 4 and quarter lane % 4: one, or one for each half of the quarter.

    A quarter of x serves as the 16-row side of an `mma`, whose other side has ones in that quarter's two columns.
    """
    total, one = T.float32[4](0), T.bitcast(dtype[2](1), T.uint32)
    for quarter in T.unroll(4):
        ones = [one if T.lane() // 4 == 2 * quarter + half % in_quarter else T.uint32(0) for half in range(2)]
        total = mma(dtype[8](operands[2 * quarter : 2 * quarter + 2]), T.bitcast(T.uint32[2](ones), dtype[4]), total)
    return [total[i] + total[i + 2] for i in range(in_quarter)]


def in_two_terms(value):
    return T.bitcast(value, T.uint32), T.bitcast(value - upper_tf32(value), T.uint32)


def add_shifts(dtype, scales, operands, accumulator, j):
    """For small groups: shifts times sums of x are one more product, in which each lane brings its own quarter's."""
    for part, x_sum in enumerate(sums_of_quarters(dtype, operands, scales[0].in_quarter)):
        upper, lower = [T.uint32[2](term) for term in in_two_terms(x_sum)]
        for i, of_tile in enumerate(scales):
            first, second = [in_two_terms(row.shift) for row in of_tile.quarter(part)]
            shifts = T.uint32[4]((first[0], second[0], first[1], second[1]))
            accumulator[i, j] += mma_tf32(shifts, upper, mma_tf32(shifts, lower, T.float32[4](0)))


def add_tile(decoder, words, scales, x, accumulator, plan):
    """`words` and `scales` are by row tile."""
    if plan.by_quarters:
        add = add_runs if takes_runs(decoder.scheme, plan) else add_by_quarters
        add(decoder, words, scales, x, accumulator)
        return
    (row_tiles, token_tiles), parts = accumulator.shape, scales[0].parts
    is_subnormal, steps = scales[0].of_quarter is not None and decoder.has_subnormals(), decoder.steps // parts
    factors = (2.0**24, 2.0**20) if is_subnormal else (1, 1)
    rows = [[of_tile.part(part, factors) for part in range(parts)] for of_tile in scales]
    shifts_apart = rows[0][0][0].shifted and parts >= 4
    # A lone chain of `mma` would wait for each in turn.
    chains = 2 if row_tiles * token_tiles * parts == 1 and decoder.steps == 8 and not plan.batch_invariant else 1

    def fragment(i, step):
        if is_subnormal:
            return decoder.subnormal_fragment(words[i], step)
        return decoder.fragment(words[i], step, rows[i][step // steps])

    decoded = [[fragment(i, step) for step in range(decoder.steps)] for i in range(row_tiles)]
    for j in T.unroll(token_tiles):
        operands = x.operands(j, decoder.steps)
        for part in T.unroll(parts):
            begin, end, length = part * steps, (part + 1) * steps, steps // chains
            x_sums = None if shifts_apart else sums_of(decoder, operands[begin:end], rows[0][part])
            for i in T.unroll(row_tiles):
                runs = [(decoded[i][at : at + length], operands[at : at + length]) for at in range(begin, end, length)]
                dots = [dot(decoder, *run) for run in runs]
                add_part(accumulator, i, j, sum(dots[1:], dots[0]), x_sums, rows[i][part], decoder.excess)
        if shifts_apart:
            add_shifts(decoder.dtype, scales, operands, accumulator, j)
