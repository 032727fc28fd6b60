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
    """The records of a run of steps, widened: value = (decoded - zero) * scale + shift. Reading a table's whole run
    at once asks for its type only once."""

    def __init__(self, weight, steps, step, vectors):
        self.weight, self.step, self.places = weight, step, T.local(steps, T.int64)
        self.scales, self.zeros, self.shifts = [T.local((steps, vectors), FLOATS) for _ in range(3)]

    def move_to(self, first_column, steps):
        for i in range(steps):
            record = T.uint32(first_column + i * self.step) // T.uint32(self.weight.span)
            self.places[i] = T.int64(record) * self.weight.record_size

    def read_table(self, into, table, dtypes, otherwise, factor, slot, row_tile, lane, steps):
        (kind, start), records = self.weight.tables[table], self.weight.records[row_tile]
        if kind < 0:
            for i in range(steps):
                into[i, slot] = factor * otherwise
        for dtype in dtypes:
            if kind == dtype.number:
                for i in range(steps):
                    numbers = T.load(records[self.places[i] + start + lane * dtype.size], dtype[LANES])
                    into[i, slot] = widen(numbers) * factor

    def read(self, slot, row_tile, lane, steps, for_levels):
        """With `for_levels` there are no zeros: what the centre leaves of them is in the shifts."""
        weight = self.weight
        scaled = len(weight.global_scales) > 0
        factor = T.load(weight.global_scales[16 * row_tile + lane], FLOATS) if scaled else FLOATS(1)
        self.read_table(self.scales, 0, FLOAT_TYPES, 1, factor * weight.unit, slot, row_tile, lane, steps)
        if weight.is_shifted != 0 or not for_levels:
            self.read_table(self.zeros, 1, ZERO_TYPES, 0, FLOATS(1 / weight.unit), slot, row_tile, lane, steps)
        if weight.is_shifted != 0:
            self.read_table(self.shifts, 2, FLOAT_TYPES, 0, FLOATS(1), slot, row_tile, lane, steps)
            for i in range(steps):
                zero = self.zeros[i, slot]
                taken = FLOATS(weight.centre) if for_levels else zero + weight.bias  # which may have been rounded
                self.shifts[i, slot] -= (zero - (taken - weight.bias)) * self.scales[i, slot]
