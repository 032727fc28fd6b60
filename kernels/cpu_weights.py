"""A packed weight as the CPU reads it: a vector of rows at a time, as levels in bytes or as float32."""

import bitlathe.lang as T
from bitlathe.kernels.cpu_vectors import FLOATS, LANES, WORDS
from bitlathe.kernels.instructions.cpu import look_up_bytes, multiply_add, permute_floats, pick_by_sign
from bitlathe.kernels.packing import Tile, shift_right
from bitlathe.kernels.records import FLOAT_TYPES, ZERO_TYPES, widen

# The decoders, in the order of src/ops/cpu_decoding.hpp, and the widths that each can meet.
INTEGER, SHORT, FLOATING, LISTED, FLOAT16, BFLOAT16 = 0, 1, 2, 3, 4, 5
WIDTHS = ((1, 2, 3, 4, 5, 6, 7, 8), (1, 2, 3, 4), (5, 6, 7, 8), (5, 6, 7, 8), (16,), (16,))


class Weight:
    """value = (decoded - bias - zero / unit) * unit * scale + offset. Integer sums come with `centre` taken off."""

    def __init__(self, packed, records, tables, global_scales, values, byte_table, numbers):
        self.packed, self.records, self.global_scales = packed, records, global_scales
        self.values, self.byte_table = values, byte_table
        self.tables = [(tables[i, 0], tables[i, 1]) for i in range(3)]
        self.record_size, self.span, self.exponent_bits, self.is_shifted = [T.int32(numbers[i]) for i in range(4)]
        self.bias, self.unit, self.centre = [T.float32(numbers[i]) for i in range(4, 7)]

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
        for field in fields[1:]:
            fields = [fields[0] | field]
        return T.bitcast(fields[0], WORDS)

    def levels(self, unit, looks_up):
        codes = self.bits(unit, 0, 0x01010101)
        return look_up_bytes(T.load(self.weight.byte_table[0], WORDS), codes) if looks_up else codes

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


class Tables:
    """The records of a run of steps, widened: value = (decoded - zero) * scale + shift.

    Levels have no zeros, as what the centre leaves of those is in the shifts. A table's type is asked once for a run.
    """

    def __init__(self, weight, steps, step, vectors, for_levels):
        self.weight, self.step, self.for_levels, self.places = weight, step, for_levels, T.local(steps, T.int64)
        self.scales, self.zeros, self.shifts = [T.local((vectors, steps), FLOATS) for _ in range(3)]

    def move_to(self, first_column, steps):
        span, size = T.uint32(self.weight.span), self.weight.record_size
        place, left = T.int64(T.uint32(first_column) // span) * size, span - T.uint32(first_column) % span
        for i in range(steps):
            self.places[i] = place
            place, left = (place + size, span) if left == self.step else (place, left - self.step)

    def read(self, first_slot, row_tile, lane, vectors, steps):
        """For `vectors` vectors of one tile of rows, from `lane` on."""
        weight, records, slots = self.weight, self.weight.records[row_tile], [first_slot + v for v in range(vectors)]

        def each_entry(table, dtypes, otherwise, visit):
            kind, start = weight.tables[table]
            if otherwise is not None and kind < 0:
                for i in range(steps):
                    for v, slot in enumerate(slots):
                        visit(v, slot, i, FLOATS(otherwise))
            for dtype in dtypes:
                if kind == dtype.number:
                    for i in range(steps):
                        first = self.places[i] + start + lane * dtype.size
                        for v, slot in enumerate(slots):
                            visit(v, slot, i, widen(T.load(records[first + v * LANES * dtype.size], dtype[LANES])))

        def set_scale(v, slot, i, scale):
            self.scales[slot, i] = scale * factors[v]

        def fold_zero(_, slot, i, zero):
            rest = multiply_add(zero, FLOATS(-1 / weight.unit), FLOATS(weight.centre - weight.bias))
            self.shifts[slot, i] = rest * self.scales[slot, i]

        def set_zero(_, slot, i, zero):
            self.zeros[slot, i] = zero + weight.bias
            self.shifts[slot, i] = (zero + weight.bias - weight.bias - zero) * self.scales[slot, i]  # what that rounded

        def add_offset(_, slot, i, offset):
            self.shifts[slot, i] += offset

        scaled, rows = len(weight.global_scales) > 0, [16 * row_tile + lane + v * LANES for v in range(vectors)]
        factors = [(T.load(weight.global_scales[row], FLOATS) if scaled else FLOATS(1)) * weight.unit for row in rows]
        each_entry(0, FLOAT_TYPES, 1, set_scale)
        if not self.for_levels or weight.is_shifted != 0:
            each_entry(1, ZERO_TYPES, 0, fold_zero if self.for_levels else set_zero)
            each_entry(2, FLOAT_TYPES, None, add_offset)
