"""A packed weight as the CPU reads it: a vector of rows at a time, as levels in bytes or as float32."""

import bitlathe.lang as T
from bitlathe.kernels.instructions.cpu import look_up_bytes, multiply_add, permute_floats, pick_by_sign
from bitlathe.kernels.instructions.math import ROUNDER
from bitlathe.kernels.matmul.cpu.vectors import FLOATS, LANES, WORDS, fold
from bitlathe.kernels.quant.grids import expand_pieces
from bitlathe.kernels.quant.packing import Tile, shift_right
from bitlathe.kernels.quant.scale_blocks import ScaleBlock, field_of, widen

# The decoders, in the order of src/weights/cpu_decoding.hpp, and the widths that each can meet, the usual first.
INTEGER, SHORT, FLOATING, LISTED, FLOAT16, BFLOAT16, GRID = 0, 1, 2, 3, 4, 5, 6
LEVEL_KINDS = ((INTEGER, (4, 8, 2, 6, 5, 3, 1, 7)), (SHORT, (4, 3, 2, 1)), (GRID, (4,)))
FLOAT_KINDS = LEVEL_KINDS + ((FLOATING, (8, 6, 5, 7)), (FLOAT16, (16,)), (BFLOAT16, (16,)), (LISTED, (8, 7, 6, 5)))


# The types of zeros and of offsets, and the bits of sub-scales: symmetric, GPTQ's, Q4_K's and Q6_K's.
USUAL_TABLES = ((-1, -1, 0), (T.uint8.number, -1, 0), (-1, T.float16.number, 6), (-1, -1, 8))


def specialize(scheme, cases, work):
    """Each case gets a copy of the work, from which the C++ compiler drops the questions about its tables."""
    if (
        len(cases) == 0
        or scheme.zeros == cases[0][0]
        and scheme.offsets == cases[0][1]
        and scheme.sub_bits == cases[0][2]
    ):
        work()
    else:
        specialize(scheme, cases[1:], work)


def either(a, b):
    return a | b


class Decoding:
    """How codes become floats or bytes, as src/weights/cpu_decoding.hpp has it, and which columns they are."""

    columns: T.Dense[T.int32, 1]
    byte_table: T.Dense[T.uint8, 1]
    k: T.int64
    decoder: T.int32
    is_shifted: T.int32
    bias: T.float32
    unit: T.float32
    centre: T.float32


class Weight:
    """value = (decoded - bias - zero / unit) * unit * scale + offset. Integer sums come with `centre` taken off."""

    def __init__(self, w, scheme, decoding):
        self.packed, self.scale_blocks, self.global_scales = w.words, w.scale_blocks, w.global_scales
        self.values, self.byte_table, self.scheme = w.values, decoding.byte_table, scheme
        self.points = w.points
        self.bits, self.decoder, self.is_shifted = scheme.bits, decoding.decoder, decoding.is_shifted
        self.bias, self.unit, self.centre = decoding.bias, decoding.unit, decoding.centre

    def dispatch(self, kinds, function, *arguments):
        """Calls the function with those, and then with the weight's width and decoder as constants."""

        def among(decoder, widths):
            if self.bits == widths[0]:
                function(*arguments, widths[0], decoder)
            elif len(widths) > 1:
                among(decoder, widths[1:])

        if self.decoder == kinds[0][0]:
            among(*kinds[0])
        elif len(kinds) > 1:
            self.dispatch(kinds[1:], function, *arguments)

    def vector(self, number):
        """Its row tile and first lane. Past the last tile, that one is read again."""
        return min(number // (16 // LANES), len(self.packed) - 1), number % (16 // LANES) * LANES


class Codes:
    """One vector's rows of a tile. Those of a grid are its expanded `runs`."""

    def __init__(self, weight, bits, row_tile, lane, k_tile, runs):
        self.weight, self.tile, self.words, self.lane = weight, Tile(bits), weight.packed[row_tile], lane
        self.first, self.runs = k_tile * (self.tile.words if runs is None else weight.scheme.piece_words), runs

    def word(self, plane, unit):
        if self.runs is not None:
            return self.runs[unit // 2]
        return T.load(self.words[self.first + plane.address(plane.position(unit)[0], self.lane)], T.uint32[LANES])

    def bits(self, unit, shift, mask):
        """A unit's codes, moved down by `shift`. `mask` is 1 in each byte that is wanted."""
        fields = [
            shift_right(self.word(plane, unit), plane.position(unit)[1] + shift - plane.low)
            & ((1 << plane.width) - 1 << plane.low) * mask
            for plane in self.tile.planes
        ]
        return T.bitcast(fold(fields, either), WORDS)

    def levels(self, unit, decoder):
        codes = self.bits(unit, 0, 0x01010101)
        return look_up_bytes(T.load(self.weight.byte_table[0], WORDS), codes) if decoder != INTEGER else codes

    def floating(self, codes):
        """A subnormal is read as a normal number n of the lowest exponent, and then its value is 2 n - `least`."""
        bits, exponent_bits = self.tile.bits, self.weight.scheme.exponent_bits
        lowest = 128 - (1 << exponent_bits - 1) << 23
        normal = T.bitcast(((codes & (1 << bits - 1) - 1) << 24 + exponent_bits - bits) + lowest, FLOATS)
        least = T.bitcast(lowest + (1 << 23), T.float32)
        magnitude = T.bitcast(min(normal, multiply_add(normal, FLOATS(2), FLOATS(-least))), WORDS)
        return T.bitcast(magnitude | codes >> bits - 1 << 31, FLOATS)

    def wide(self, column, decoder):
        """A unit's low bytes and its high ones make two words, each with two of its columns."""
        low, high = [self.word(plane, column // 4) for plane in self.tile.planes]
        low, high = (low, high << 8) if column % 2 == 0 else (low >> 8, high)
        both, is_upper = low & 0x00FF00FF | high & 0xFF00FF00, column % 4 >= 2
        if decoder == BFLOAT16:
            return T.bitcast(both & 0xFFFF0000 if is_upper else both << 16, FLOATS)
        return widen(T.bitcast(T.uint16[LANES](both >> 16 if is_upper else both), T.float16[LANES]))

    def decoded(self, column, decoder):
        if decoder in (FLOAT16, BFLOAT16):
            return self.wide(column, decoder)
        codes = self.bits(column // 4, column % 4 * 8, 1)
        if decoder == INTEGER:
            return FLOATS(codes)
        if decoder in (SHORT, GRID) and LANES >= 8:
            found = [
                permute_floats(T.load(self.weight.values[i], FLOATS), codes)
                for i in range(0, 1 << self.tile.bits, LANES)
            ]
            return found[0] if len(found) == 1 else pick_by_sign(codes << 28, found[0], found[1])
        if decoder == FLOATING:
            return self.floating(codes)
        return FLOATS([self.weight.values[code] for code in codes])

    def less_zero(self, column, decoder, zero):
        """An integer's `zero` is whole. With registers for its masks, a single plane needs no conversion."""
        if decoder != INTEGER or len(self.tile.planes) > 1 or not T.target.has("avx512"):
            return self.decoded(column, decoder) - zero
        plane = self.tile.planes[0]
        bit = plane.position(column // 4)[1] + column % 4 * 8
        return field_of(self.word(plane, column // 4) >> (bit & 16), bit & 15, plane.width, zero)


def scale_block_of(scheme, column):
    """A column's place: the byte at which its scale block starts, and which of that block's columns it is."""
    span = T.uint32(scheme.block_span)
    return T.int64(T.uint32(column) // span) * scheme.scale_block_size, T.int32(T.uint32(column) % span)


class Rows:
    """Neighbouring vectors of one tile of rows. value = (decoded - zero) * scale * factor + shift."""

    def __init__(self, weight, first_vector, vectors):
        self.weight, self.vectors, (self.row_tile, self.lane) = weight, vectors, weight.vector(first_vector)
        self.scale_blocks, scaled = weight.scale_blocks[self.row_tile], len(weight.global_scales) > 0
        rows = [16 * self.row_tile + self.lane + v * LANES for v in range(vectors)]
        self.factors = [(T.load(weight.global_scales[i], FLOATS) if scaled else FLOATS(1)) * weight.unit for i in rows]

    def tiles(self, bits, decoder, first, count):
        """A function that gives each vector's `Codes`, for one of up to 16 tiles, counted from the `first`."""
        weight, lanes = self.weight, [self.lane + v * LANES for v in range(self.vectors)]
        words = weight.packed[self.row_tile]
        expanded = [
            expand_pieces(weight.scheme, weight.points, words, first, count, lane, LANES) if decoder == GRID else None
            for lane in lanes
        ]

        def codes(i):
            return [
                Codes(weight, bits, self.row_tile, lane, first + i, None if runs is None else runs[i])
                for lane, runs in zip(lanes, expanded)
            ]

        return codes

    def blocks(self, scheme, start):
        return [
            ScaleBlock(scheme, self.scale_blocks, start, self.lane + v * LANES, LANES, factor)
            for v, factor in enumerate(self.factors)
        ]

    def entries(self, blocks, column, for_levels, spans=1):
        """For each span, the scale, the zero and the shift of each vector. Levels have their zero in the shift."""
        weight = self.weight

        def entry(scale, zero, shift):
            biased = FLOATS(weight.bias)
            if for_levels and weight.is_shifted != 0:  # what must be added to a level, once the centre is taken off
                rest = multiply_add(zero, FLOATS(-1 / weight.unit), FLOATS(weight.centre - weight.bias))
                shift = multiply_add(rest, scale, shift)
            elif not for_levels and blocks[0].scheme.zeros >= 0:  # the shift makes up for the rounding of this sum
                rounder = ROUNDER if weight.decoder == INTEGER else 0.0
                biased = biased + zero + rounder - rounder
                shift = multiply_add(biased - weight.bias - zero, scale, shift)
            return scale, biased, shift

        return zip(*[[entry(*group) for group in block.groups(column, spans)] for block in blocks])


def next_step(scheme, place, step):
    start, column = place
    return (start + scheme.scale_block_size, 0) if column + step == scheme.block_span else (start, column + step)


class Tables:
    """What `Rows.entries` gives, for a panel: by vector and step."""

    def __init__(self, weight, steps, step, vectors, for_levels):
        self.weight, self.step, self.for_levels = weight, step, for_levels
        self.scales, self.zeros, self.shifts = [T.local((vectors, steps), FLOATS) for _ in range(3)]

    def read(self, v, rows, first_column, steps):
        scheme = self.weight.scheme

        def read_all():
            place = scale_block_of(scheme, first_column)
            for i in range(steps):
                blocks = rows.blocks(scheme, place[0])
                self.scales[v, i], zero, shift = rows.entries(blocks, place[1], self.for_levels)[0][0]
                if not self.for_levels:
                    self.zeros[v, i] = zero
                if not self.for_levels or self.weight.is_shifted != 0:
                    self.shifts[v, i] = shift
                place = next_step(scheme, place, self.step)

        specialize(scheme, USUAL_TABLES, read_all)
