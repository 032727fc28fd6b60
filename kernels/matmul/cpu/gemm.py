"""y = x @ w.T on a CPU for many tokens: the panels of a packed weight."""

import bitlathe as bl
import bitlathe.lang as T
from bitlathe.kernels.instructions.amx import pair_order, round_to_pairs
from bitlathe.kernels.instructions.cpu import multiply_add, prefetch
from bitlathe.kernels.matmul.cpu.amx import ByteTiles, FloatTiles
from bitlathe.kernels.matmul.cpu.blocks import (
    FLOAT_COLUMNS,
    FLOAT_VECTORS,
    HAS_FEW_REGISTERS,
    TOKENS,
    Blocks,
    accumulate,
    multiply_floats,
    uses_tiles,
)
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
from bitlathe.kernels.matmul.epilogue import Epilogue
from bitlathe.kernels.quant.packing import source_column
from bitlathe.kernels.quant.scale_blocks import Scheme
from bitlathe.kernels.quant.weight import Packed


class Lookahead:
    """While one panel is multiplied, each step fetches a few lines of the next."""

    def __init__(self, panel, first_vector, first_column):
        weight, piece = panel.weight, T.int64(panel.weight.scheme.piece_words)
        tiles = [weight.vector(first_vector + v)[0] for v in range(0, panel.vectors, 16 // LANES)]
        self.rows, self.first = [weight.packed[tile] for tile in tiles], first_column // 32 * piece
        self.last = self.first + panel.columns // 32 * piece - 32
        place, _ = scale_block_of(weight.scheme, first_column)
        for tile in tiles:
            for byte in range(
                0, max(panel.columns // weight.scheme.block_span, 1) * weight.scheme.scale_block_size, 64
            ):
                prefetch(weight.scale_blocks[tile, place + byte])

    def fetch(self, turn):
        for row in self.rows:
            for line in (0, 16):
                prefetch(row[min(self.first + 32 * turn, self.last) + line])


class Levels:
    """A panel of bytes, for an int8 x. Each step's integer sums are scaled on their own."""

    def __init__(self, weight, form):
        self.weight, self.step, self.digits = weight, form.step, form.digits
        self.vectors, self.columns = level_vectors(form), 256 if uses_tiles(form.tokens) else 512
        self.is_signed = uses_tiles(form.tokens)  # tiles take the centre off the levels, not off the sums
        self.units = T.local((self.columns // 4, self.vectors, form.digits), WORDS)
        self.tables = Tables(weight, self.columns // form.step, form.step, self.vectors, True)

    def unpack(self, v, rows, first_column, columns, bits, decoder):
        lift = (128 - T.int32(self.weight.centre)) * 0x01010101
        codes_of = rows.tiles(bits, decoder, first_column // 32, columns // 32)
        for k in range(columns // 32):
            codes = codes_of(k)[0]
            for unit in T.unroll(8):
                for i, digit in enumerate(digits_of(codes.levels(unit, decoder), self.digits)):
                    self.units[8 * k + unit, v, i] = (digit + lift ^ -0x7F7F7F80) if self.is_signed else digit

    def fill(self, first_vector, first_column, columns):
        for v in range(self.vectors):
            rows = Rows(self.weight, first_vector + v, 1)
            self.tables.read(v, rows, first_column, columns // self.step)
            self.weight.dispatch(LEVEL_KINDS, self.unpack, v, rows, first_column, columns)

    def add_step(self, totals, x, x_scales, i, number):
        """The totals after step `i` of the panel, and step `number` of x."""
        firsts = [SCALES_PER_STEP * (TOKENS * number + token) for token in range(TOKENS)]
        dots = [[initial_accumulator(x_scales, first, self.digits) for _ in range(self.vectors)] for first in firsts]
        for unit in T.unroll(self.step // 4):
            line = self.units[i * (self.step // 4) + unit]
            levels = [[line[v, digit] for digit in range(self.digits)] for v in range(self.vectors)]
            dots = [
                [[add_dot(total, digit, quad) for total, digit in zip(a, b)] for a, b in zip(of_token, levels)]
                for token, of_token in enumerate(dots)
                for quad in [WORDS(T.load(x[(TOKENS * number + token) * self.step + 4 * unit], T.int32))]
            ]
        return [
            [multiply_add(total_of(dot), self.tables.scales[v, i] * factor, line[v]) for v, dot in enumerate(of_token)]
            for line, of_token, first in zip(totals, dots, firsts)
            for factor in [FLOATS(x_scales[first + SCALE])]
        ]

    def lookahead(self, first_vector, first_column):
        return Lookahead(self, first_vector, first_column)

    def multiply(self, accumulator, x, x_scales, first_column, columns, ahead, group):
        first, steps = first_column // self.step, columns // self.step
        totals = [[accumulator[token, v] for v in range(self.vectors)] for token in range(TOKENS)]
        for i in range(steps):
            if self.step == 32 or i % 2 == 0:
                ahead.fetch((group * steps + i) // (32 // self.step))
            totals = self.add_step(totals, x, x_scales, i, first + i)
        for token, line in enumerate(totals):
            for v, total in enumerate(line):
                accumulator[token, v] = total

        def shifts(i, _):
            x_sums = [x_scales[SCALES_PER_STEP * (TOKENS * (first + i) + token) + SUM] for token in range(TOKENS)]
            return x_sums, [self.tables.shifts[v, i] for v in range(self.vectors)]

        if self.weight.is_shifted != 0:
            accumulate(accumulator, steps, shifts)


def level_vectors(form):
    """With three, the integer sums and the totals both stay in 32 registers."""
    return (2 if HAS_FEW_REGISTERS else 4 if uses_tiles(form.tokens) else 3) // form.digits


class Floats:
    """A panel of the weights' values, in float32, or in pairs of bfloat16."""

    def __init__(self, weight, decoding, dtype):
        self.weight, self.decoding = weight, decoding
        self.in_pairs = dtype == T.bfloat16
        self.vectors, self.columns = float_vectors(dtype), 512 if self.in_pairs else FLOAT_COLUMNS
        self.values = T.local((self.columns * dtype.size // 4, self.vectors), WORDS if self.in_pairs else FLOATS)
        self.tables = Tables(weight, self.columns // 16, 16, self.vectors, False)

    def unpack(self, v, rows, first_column, columns, bits, decoder):
        tables = self.tables
        codes_of = rows.tiles(bits, decoder, first_column // 32, columns // 32)
        for k in range(columns // 32):
            codes = codes_of(k)[0]
            for half in T.unroll(2):
                zero, scale = tables.zeros[v, 2 * k + half], tables.scales[v, 2 * k + half]
                shift = tables.shifts[v, 2 * k + half]
                for at in T.unroll(16 * half, 16 * half + 16, 2):
                    even, odd = [multiply_add(codes.less_zero(at + i, decoder, zero), scale, shift) for i in range(2)]
                    if self.in_pairs:
                        self.values[16 * k + at // 2, v] = round_to_pairs(even, odd, pair_order())
                    else:
                        self.values[32 * k + at, v], self.values[32 * k + at + 1, v] = even, odd

    def fill(self, first_vector, first_column, columns):
        for v in range(self.vectors):
            rows = Rows(self.weight, first_vector + v, 1)
            self.tables.read(v, rows, first_column, columns // 16)
            self.weight.dispatch(FLOAT_KINDS, self.unpack, v, rows, first_column, columns)
        if not self.in_pairs:
            self.clear_padding(first_column, columns)

    def clear_padding(self, first_column, columns):
        """It ends a step, and what it decodes to may be beyond float32. Such a weight is never put in pairs."""
        for last in range(15, columns, 16):
            column = last
            while (
                column > last - 16 and source_column(self.decoding.columns, first_column + column, self.decoding.k) < 0
            ):
                for v in T.unroll(self.vectors):
                    self.values[column, v] = 0
                column -= 1

    def lookahead(self, first_vector, first_column):
        return Lookahead(self, first_vector, first_column)

    def multiply(self, accumulator, x, _, first_column, columns, ahead, group):
        multiply_floats(self.values, accumulator, x, first_column, columns, ahead, group)


def float_vectors(dtype):
    return 2 if dtype == T.bfloat16 else FLOAT_VECTORS


@bl.kernel
def gemm(
    x: T.Dense[T.any, 2],
    x_scales: T.Dense[T.float32, 2],
    w: Packed,
    scheme: Scheme,
    decoding: Decoding,
    epilogue: Epilogue,
    processors: T.int64,
    form: T.const,
):
    in_bytes = x.dtype == T.int8
    blocks = Blocks(epilogue, form.tokens, level_vectors(form) if in_bytes else float_vectors(x.dtype), processors)
    with blocks.grid() as (token_block, row_block):
        weight = Weight(w, scheme, decoding)
        panel = Levels(weight, form) if in_bytes else Floats(weight, decoding, x.dtype)
        multiplier = (ByteTiles(panel) if in_bytes else FloatTiles(panel.values)) if uses_tiles(form.tokens) else panel
        blocks.run(
            (token_block, row_block), panel, multiplier, x, x_scales, w.words.shape[1] // scheme.piece_words * 32
        )
        if uses_tiles(form.tokens):
            multiplier.tiles.release()
