"""A packed weight as the CPU reads it: a vector of rows at a time, as levels in bytes or as float32."""

import bitlathe.lang as T
from bitlathe.kernels.instructions.cpu import look_up_bytes, multiply_add, permute_floats, pick_by_sign
from bitlathe.kernels.matmul.cpu.vectors import FLOATS, LANES, WORDS, fold
from bitlathe.kernels.quant.packing import Tile, shift_right
from bitlathe.kernels.quant.scale_blocks import FLOAT_TYPES, ZERO_TYPES, widen

# The decoders, in the order of src/weights/cpu_decoding.hpp, and the widths that each can meet, the usual first.
INTEGER, SHORT, FLOATING, LISTED, FLOAT16, BFLOAT16 = 0, 1, 2, 3, 4, 5
LEVEL_KINDS = ((INTEGER, (4, 8, 2, 6, 5, 3, 1, 7)), (SHORT, (4, 3, 2, 1)))
FLOAT_KINDS = LEVEL_KINDS + ((FLOATING, (8, 6, 5, 7)), (FLOAT16, (16,)), (BFLOAT16, (16,)), (LISTED, (8, 7, 6, 5)))


def either(a, b):
    return a | b


class Decoding:
    """What a GPU's kernel has as constants. A CPU's are built ahead of time, for every scheme."""

    tables: T.Dense[T.int32, 2]  # each one's dtype, or -1, and its start in a scale block
    columns: T.Dense[T.int32, 1]
    byte_table: T.Dense[T.uint8, 1]
    bits: T.int32
    decoder: T.int32
    scale_block_size: T.int32
    span: T.int32
    exponent_bits: T.int32
    is_shifted: T.int32
    bias: T.float32
    unit: T.float32
    centre: T.float32


class Weight:
    """value = (decoded - bias - zero / unit) * unit * scale + offset. Integer sums come with `centre` taken off."""

    def __init__(self, w, decoding):
        self.packed, self.scale_blocks, self.global_scales = w.words, w.scale_blocks, w.global_scales
        self.values, self.byte_table = w.values, decoding.byte_table
        self.tables = [(decoding.tables[i, 0], decoding.tables[i, 1]) for i in range(3)]
        self.has_offsets, self.is_shifted = decoding.tables[2, 0] >= 0, decoding.is_shifted
        self.scale_block_size, self.span = decoding.scale_block_size, decoding.span
        self.exponent_bits, self.bias = decoding.exponent_bits, decoding.bias
        self.unit, self.centre = decoding.unit, decoding.centre
        self.bits, self.decoder = decoding.bits, decoding.decoder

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
    """One vector's share of a tile."""

    def __init__(self, weight, bits, row_tile, lane, k_tile):
        self.weight, self.tile = weight, Tile(bits)
        self.words, self.first, self.lane = weight.packed[row_tile], k_tile * self.tile.words, lane

    def word(self, plane, unit):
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
        return look_up_bytes(T.load(self.weight.byte_table[0], WORDS), codes) if decoder == SHORT else codes

    def floating(self, codes):
        """A subnormal is read as a normal number n of the lowest exponent, and then its value is 2 n - `least`."""
        bits, exponent_bits = self.tile.bits, self.weight.exponent_bits
        lowest = 128 - (1 << exponent_bits - 1) << 23
        normal = T.bitcast(((codes & (1 << bits - 1) - 1) << 24 + exponent_bits - bits) + lowest, FLOATS)
        least = T.bitcast(lowest + (1 << 23), T.float32)
        magnitude = T.bitcast(min(normal, multiply_add(normal, FLOATS(2), FLOATS(-least))), WORDS)
        return T.bitcast(magnitude | codes >> bits - 1 << 31, FLOATS)

    def decoded(self, column, decoder):
        codes = self.bits(column // 4, column % 4 * 8, 1)
        if decoder == INTEGER:
            return FLOATS(codes)
        if decoder == SHORT and LANES >= 8:
            found = [
                permute_floats(T.load(self.weight.values[i], FLOATS), codes)
                for i in range(0, 1 << self.tile.bits, LANES)
            ]
            return found[0] if len(found) == 1 else pick_by_sign(codes << 28, found[0], found[1])
        if decoder == FLOATING:
            return self.floating(codes)
        if decoder == BFLOAT16:
            return T.bitcast(codes << 16, FLOATS)
        if decoder == FLOAT16:
            return widen(T.bitcast(T.uint16[LANES](codes), T.float16[LANES]))
        return FLOATS([self.weight.values[code] for code in codes])


class Cursor:
    """Where the scale block of a step lies, and how many more columns it serves."""

    def __init__(self, weight, column, step):
        self.weight, self.step = weight, step
        span = T.uint32(weight.span)
        self.start = (
            T.int64(T.uint32(column) // span) * weight.scale_block_size,
            T.int32(span - T.uint32(column) % span),
        )

    def after(self, place, left):
        return (
            (place + self.weight.scale_block_size, self.weight.span) if left == self.step else (place, left - self.step)
        )


def read_entries(scale_blocks, first, lane, kind, dtypes, vectors, otherwise):
    """Tests for the usual types first, as this runs at each step."""
    found = [FLOATS(otherwise) for _ in range(vectors)]
    if len(dtypes) > 0:
        dtype = dtypes[0]
        if kind == dtype.number:
            places = [first + (lane + v * LANES) * dtype.size for v in range(vectors)]
            found = [widen(T.load(scale_blocks[place], dtype[LANES])) for place in places]
        else:
            found = read_entries(scale_blocks, first, lane, kind, dtypes[1:], vectors, otherwise)
    return found


class Rows:
    """Neighbouring vectors of one tile of rows. value = (decoded - zero) * scale * factor + shift."""

    def __init__(self, weight, first_vector, vectors):
        self.weight, self.vectors, (self.row_tile, self.lane) = weight, vectors, weight.vector(first_vector)
        self.scale_blocks, scaled = weight.scale_blocks[self.row_tile], len(weight.global_scales) > 0
        rows = [16 * self.row_tile + self.lane + v * LANES for v in range(vectors)]
        self.factors = [(T.load(weight.global_scales[i], FLOATS) if scaled else FLOATS(1)) * weight.unit for i in rows]

    def codes(self, bits, k_tile):
        return [Codes(self.weight, bits, self.row_tile, self.lane + v * LANES, k_tile) for v in range(self.vectors)]

    def entries(self, table, dtypes, otherwise, place):
        kind, start = self.weight.tables[table]
        return read_entries(self.scale_blocks, place + start, self.lane, kind, dtypes, self.vectors, otherwise)

    def scales(self, place):
        return self.entries(0, FLOAT_TYPES, 1, place)

    def zeros(self, place):
        """For codes that are decoded to floats, and what rounding takes from them."""
        given = self.entries(1, ZERO_TYPES, 0, place)
        zeros = [zero + self.weight.bias for zero in given]
        return zeros, [zero - self.weight.bias - own for zero, own in zip(zeros, given)]

    def rests(self, place):
        """What must be added to a level, once the centre is taken off."""
        factor, rest = FLOATS(-1 / self.weight.unit), FLOATS(self.weight.centre - self.weight.bias)
        return [multiply_add(zero, factor, rest) for zero in self.entries(1, ZERO_TYPES, 0, place)]

    def offsets(self, place):
        return self.entries(2, FLOAT_TYPES, 0, place)


class Tables:
    """A panel's scale blocks, widened, by vector and step. Levels have no zeros: those are in the shifts."""

    def __init__(self, weight, steps, step, vectors, for_levels):
        self.weight, self.step, self.for_levels = weight, step, for_levels
        self.scales, self.zeros, self.shifts = [T.local((vectors, steps), FLOATS) for _ in range(3)]

    def read(self, first_vector, rows, cursor, steps):
        place, left = cursor.start
        for i in range(steps):
            scales = [scale * factor for scale, factor in zip(rows.scales(place), rows.factors)]
            for v, scale in enumerate(scales):
                self.scales[first_vector + v, i] = scale
            if not self.for_levels or self.weight.is_shifted != 0:
                zeros, rests = (None, rows.rests(place)) if self.for_levels else rows.zeros(place)
                for v, offset in enumerate(rows.offsets(place)):
                    self.shifts[first_vector + v, i] = multiply_add(rests[v], scales[v], offset)
                    if not self.for_levels:
                        self.zeros[first_vector + v, i] = zeros[v]
            place, left = cursor.after(place, left)
