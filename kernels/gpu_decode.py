"""From packed words to the operands of `mma`, exactly, in two instructions for each pair of weights.

A level is masked into the mantissa of a 16-bit float whose exponent makes the level's lowest bit worth 1:

    float16   0 10101 00 llll 0000   =  64 + level

Subtracting 64 + zero leaves level - zero. A level that already lies inside the mantissa needs no shift.
"""

import bitlathe.lang as T
from bitlathe.kernels.instructions.ptx import add_pairs, and_or, and_xor, multiply_add_pairs, multiply_pairs, round_pair
from bitlathe.kernels.packing import shift_right
from bitlathe.kernels.records import Record

BOTH = 0x00010001  # halves of a register


def load_words(tile, packed, lane):
    """A lane's words of each plane."""
    return [
        [
            word
            for first in range(0, plane.words, plane.run)
            for word in T.load(packed[plane.address(first, lane)], T.uint32[plane.run])
        ]
        for plane in tile.planes
    ]


def bfloat16_from_byte(byte, zero):
    """A bfloat16 holds seven bits of a level. The eighth picks between -256 and -128, which is added."""
    pair = T.bfloat16[2]
    low = T.bitcast(and_or(byte, 0x7F * BOTH, 0x4300 * BOTH), pair)
    top = T.bitcast(and_xor(byte, 0x80 * BOTH, 0xC380 * BOTH), pair)
    return add_pairs(add_pairs(low, top), pair(128 - zero))


def decode_pair(tile, words, unit, byte, zero, dtype):
    """level - zero for two neighbouring columns: bytes `byte` and `byte` + 2 of a unit."""
    mantissa, bias = (10, 15) if dtype == T.float16 else (7, 127)
    if tile.bits > mantissa:
        return bfloat16_from_byte(words[0][unit] >> 8 * byte, zero)
    widest = tile.planes[0]
    window = widest.width * ((mantissa - tile.bits) // widest.width + 1)
    place = (widest.position(unit)[1] + 8 * byte) % window
    pair = (bias + mantissa - place << mantissa) * BOTH
    for plane, own in zip(tile.planes, words):
        word, bit = plane.position(unit)
        moved = shift_right(own[word], bit + 8 * byte - place - plane.low)
        pair = and_or(moved, ((1 << plane.width) - 1 << place + plane.low) * BOTH, pair)
    return add_pairs(T.bitcast(pair, dtype[2]), dtype[2](-(1 << mantissa - place) - zero))


def decode_fragment(tile, words, step, rows, dtype):
    """The 16 x 16 weights of one step along K, in the layout MMA_A."""
    pairs = [rows[i].finish(decode_pair(tile, words, 2 * step + i, byte, rows[i].zero, dtype)) for byte in range(2) for i in range(2)]
    return T.bitcast(T.uint32[4]([T.bitcast(pair, T.uint32) for pair in pairs]), dtype[8])


class Row:
    """One row's record, in the form value = (level - zero) * scale + shift, where `zero` is a level."""

    def __init__(self, scheme, records, start, row, global_scale):
        tables = ((scheme.scales, 0), (scheme.zeros, scheme.zeros_start), (scheme.offsets, scheme.offsets_start))
        given = Record(records, start, tables, row, 1)
        self.scale = given.scale * global_scale if scheme.has_global_scale else given.scale
        self.zero = given.zero + scheme.bias
        self.shift, self.shifted = given.offset, scheme.float_zeros or scheme.offsets >= 0
        if scheme.float_zeros:  # the nearest level is subtracted exactly, and the rest joins the offset
            self.zero = T.float32(T.int32(min(max(self.zero, 0), (1 << scheme.bits) - 1) + 0.5))
            self.shift -= (given.zero - (self.zero - scheme.bias)) * self.scale

    def finish(self, pair):
        """The scale and the shift are left for the sums."""
        return pair


class ScaledRow:
    """A row whose scale and shift go on the weights, which rounds them to 16 bits.

    A scale that has more bits than that is applied in two parts, so that the product is still rounded only once.
    """

    def __init__(self, scheme, row, boost, dtype):
        scale, self.zero = row.scale * boost, row.zero
        self.high = round_pair(scale, scale, dtype)
        rest = scale - T.float32(self.high[0])
        self.low = None if scheme.short_scales else round_pair(rest, rest, dtype)
        self.shift = round_pair(row.shift * boost, row.shift * boost, dtype) if row.shifted else None

    def finish(self, pair):
        total = self.shift
        for part in (self.low, self.high):
            if part is not None:
                total = multiply_pairs(pair, part) if total is None else multiply_add_pairs(pair, part, total)
        return total
