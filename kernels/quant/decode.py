"""From packed words to the operands of matrix units: each kind of format has its cheapest way to two 16-bit floats.

A pair is two neighbouring columns, which are bytes `byte` and `byte` + 2 of a unit.
"""

import bitlathe.lang as T
from bitlathe.kernels.instructions.ptx import (
    add_pairs,
    and_or,
    and_xor,
    dot_bytes,
    multiply_pairs,
    permute_bytes,
    round_pair,
)
from bitlathe.kernels.matmul.cuda.shared_memory import table_lines
from bitlathe.kernels.quant.decode_narrow import NarrowDecoder
from bitlathe.kernels.quant.packing import Tile, shift_right
from bitlathe.kernels.quant.scaled_rows import scaled_rows
from bitlathe.kernels.quant.scales import is_two_sided

BOTH = 0x00010001  # halves of a register


def mantissa_and_bias(dtype):
    return (10, 15) if dtype == T.float16 else (7, 127)


def upper_term(value):
    """What a bfloat16 can hold of a float32, and the rest, which is exact."""
    upper = T.bitcast(T.bitcast(value, T.uint32) & 0xFFFF0000, T.float32)
    return upper, 0 if value == upper else value - upper


class Decoder:
    """A tile takes `steps` steps of the tensor cores, and an operand is `excess` times its weight."""

    def __init__(self, scheme, dtype, values, has_room):
        self.scheme, self.dtype, self.values, self.tile = scheme, dtype, values, Tile(scheme.bits)
        self.steps, self.excess, self.byte_tables = 8, 2.0**-20 if self.scales_subnormals() else 1, None
        is_shared = has_room and scheme.decoder == "table"
        self.table = T.shared(128 * table_lines(scheme.bits), T.uint8) if is_shared else None
        if scheme.decoder == "table" and scheme.bits <= 4 and self.table is None:
            listed = [values[code % (1 << scheme.bits)] for code in range(16)]
            pairs = [T.bitcast(self.rounded(listed[i], listed[i + 1]), T.uint32) for i in range(0, 16, 2)]
            # ptxas would keep what all lanes share in uniform registers, and copy it out for each use.
            zero = T.uint32(T.shuffle(T.lane(), T.lane()) ^ T.lane()) if T.target.has("sm_80") else 0
            self.byte_tables = [
                [permute_bytes(pairs[i], pairs[i + 1], which) | zero for i in range(0, 8, 2)]
                for which in (0x6420, 0x7531)
            ]

    def rounded(self, first, second):
        """For values that the operand's type cannot hold. A float32 x makes a pass for each of their terms."""
        if self.scheme.term is not None:
            for _ in T.unroll(self.scheme.term):
                first, second = upper_term(first)[1], upper_term(second)[1]
            first, second = upper_term(first)[0], upper_term(second)[0]
        return round_pair(first, second, self.dtype)

    def field(self, words, unit, byte, low, high, place, others):
        """`others`, with bits `low` to `high` - 1 of the pair's codes put into each half from bit `place` on."""
        for plane, of_plane in zip(self.tile.planes, words):
            first, end = max(low, plane.low), min(high, plane.low + plane.width)
            if first < end:
                word, bit = plane.position(unit)
                moved = shift_right(of_plane[word], bit + 8 * byte - plane.low + low - place)
                mask = ((1 << end - first) - 1 << place + first - low) * BOTH
                others = moved & mask if others is None else and_or(moved, mask, others)
        return others

    def integer(self, words, unit, byte, zero):
        """A level is masked into the mantissa of a float whose exponent makes the level's lowest bit worth 1:

            float16   0 10101 00 llll 0000   =  64 + level

        Subtracting 64 + zero leaves level - zero; with no zero, the caller does that. A level that already lies inside
        the mantissa needs no shift.
        """
        (mantissa, bias), bits, pair = mantissa_and_bias(self.dtype), self.tile.bits, self.dtype[2]
        if self.dtype == T.bfloat16 and not T.target.has("sm_80"):  # with no such pairs, float32s are cut short
            levels = self.tile.levels(words, unit) >> 8 * byte
            low, high = [T.bitcast(T.float32(levels >> bit & 255) - zero, T.uint32) for bit in (0, 16)]
            return T.bitcast(permute_bytes(low, high, 0x7632), pair)
        if bits > mantissa:  # a bfloat16 holds seven bits, and the eighth picks between -256 and -128
            low = self.field(words, unit, byte, 0, 7, 0, 0x4300 * BOTH)
            top = and_xor(words[0][unit] >> 8 * byte, 0x80 * BOTH, 0xC380 * BOTH)
            return add_pairs(add_pairs(T.bitcast(low, pair), T.bitcast(top, pair)), pair(128 - zero))
        widest = self.tile.planes[0]
        if self.dtype == T.bfloat16 and len(self.tile.planes) > 1:  # the planes are joined once for two pairs
            exponent = T.uint32(0x43 | T.lane() << 8)  # beside a constant, ptxas would copy the selector for each use
            raised = permute_bytes(self.tile.levels(words, unit), exponent, 0x4240 + 0x101 * byte)
            return add_pairs(T.bitcast(raised, pair), pair(-128 - zero))
        window = widest.width * ((mantissa - bits) // widest.width + 1)
        place = (widest.position(unit)[1] + 8 * byte) % window
        raised = self.field(words, unit, byte, 0, bits, place, (bias + mantissa - place << mantissa) * BOTH)
        raised = T.bitcast(raised, pair)
        return raised if zero is None else add_pairs(raised, pair(-(1 << mantissa - place) - zero))

    def sign(self, words, unit, byte):
        """The code flips the sign of -1."""
        (mantissa, bias), (word, bit) = mantissa_and_bias(self.dtype), self.tile.planes[0].position(unit)
        flipped = and_xor(words[0][word] << 15 - bit - 8 * byte, 0x8000 * BOTH, (0x8000 | bias << mantissa) * BOTH)
        return T.bitcast(flipped, self.dtype[2])

    def floating(self, words, unit, byte):
        """The fields go where the wider float has them, subnormals too, and a product makes up for its larger bias:

        e2m1 see m  ->  float16   s 000ee m000000000
        """
        (mantissa, bias), bits, exponent = mantissa_and_bias(self.dtype), self.tile.bits, self.scheme.exponent_bits
        magnitude = self.field(words, unit, byte, 0, bits - 1, mantissa + exponent + 1 - bits, None)
        pair = T.bitcast(self.field(words, unit, byte, bits - 1, bits, 15, magnitude), self.dtype[2])
        factor = 2.0 ** (bias + 1 - 2 ** (exponent - 1))
        return pair if factor == 1 else multiply_pairs(pair, self.dtype[2](factor))

    def nibbles(self, words, unit):
        """The codes of this unit and its partner along the rows, eight in a word."""
        first = unit // 2 * 2
        if self.tile.bits == 4:
            return words[0][unit // 2]
        return self.tile.levels(words, first) | self.tile.levels(words, first + 1) << 4

    def from_registers(self, words, unit, byte):
        """A byte permutation looks up four codes among eight bytes, and another picks by their top bits."""
        codes = self.nibbles(words, unit)
        in_order = permute_bytes(codes, codes, 0x3120)  # each half has (row, row + 8) of two columns
        index, choice = [
            word >> 16 * byte
            for word in (in_order & 0x7777 * BOTH, and_or(in_order >> 1, 0x4444 * BOTH, 0x3210 * BOTH))
        ]
        halves = []
        for table in self.byte_tables:
            found = [permute_bytes(table[i], table[i + 1], index) for i in (0, 2)]
            halves = halves + [permute_bytes(found[0], found[1], choice) if self.tile.bits == 4 else found[0]]
        return T.bitcast(permute_bytes(halves[0], halves[1], 0x7351 if unit % 2 else 0x6240), self.dtype[2])

    def fill_table(self):
        """The block's threads write each line: its one or two values, once for every bank."""
        for chunk in range(T.thread_index(), len(self.table) // 16, T.block_size()):
            line, codes = chunk // 8, 1 << self.tile.bits
            pair = self.rounded(self.values[line % codes], self.values[line // codes % codes])
            T.store(self.table[16 * chunk], T.uint32[4](T.bitcast(pair, T.uint32)))

    def look_up(self, codes, factors):
        """In the shared table. The bytes of `codes`, times those of `factors`, add up to the start of a line."""
        return T.load(self.table[dot_bytes(codes, T.uint32(factors), T.uint32(4 * T.lane()))], T.uint32)

    def from_shared(self, words, unit, byte):
        """Up to 4 bits, a line is a whole pair. Its codes must lie so high in their bytes that a factor fits in one."""
        bits = self.tile.bits
        if bits > 4:
            first, second = [self.look_up(self.tile.levels(words, unit), 128 << 8 * i) for i in (byte, byte + 2)]
            return T.bitcast(permute_bytes(first, second, 0x5410), self.dtype[2])
        stored_at = self.tile.planes[0].position(unit)[1]
        place = stored_at if bits <= stored_at <= 8 - bits else 4
        factors = (128 >> place) * (1 + (1 << bits + 16)) << 8 * byte
        return T.bitcast(self.look_up(self.tile.levels(words, unit, place), factors), self.dtype[2])

    def from_memory(self, words, unit, byte):
        codes = self.tile.levels(words, unit) >> 8 * byte
        return self.rounded(self.values[T.int32(codes & 255)], self.values[T.int32(codes >> 16 & 255)])

    def wide(self, words, unit, byte):
        stored = T.float16 if self.scheme.exponent_bits == 5 else T.bfloat16
        pair = T.bitcast(permute_bytes(words[0][unit], words[1][unit], 0x7351 if byte else 0x6240), stored[2])
        return pair if stored == self.dtype else self.rounded(T.float32(pair[0]), T.float32(pair[1]))

    def pair(self, words, unit, byte, zero):
        kind = "sign" if is_two_sided(self.scheme) else self.scheme.decoder
        if self.table is not None:
            return self.from_shared(words, unit, byte)
        if self.scales_subnormals():
            return T.bitcast(self.field(words, unit, byte, 0, 4, unit % 2 * 4, None), self.dtype[2])
        if kind == "integer":
            return self.integer(words, unit, byte, zero)
        if kind == "table":
            return (self.from_memory if self.byte_tables is None else self.from_registers)(words, unit, byte)
        return (self.sign if kind == "sign" else self.floating if kind == "floating" else self.wide)(words, unit, byte)

    def fragment(self, words, step, rows):
        """The 16 x 16 weights of one step along K, in the layout MMA_A."""
        pairs = [
            row.finish(self.pair(words, 2 * step + i, byte, row.zero))
            for byte in range(2)
            for i, row in enumerate(rows)
        ]
        return T.bitcast(T.uint32[4]([T.bitcast(pair, T.uint32) for pair in pairs]), self.dtype[8])

    def scaled_rows(self, scales, boosts):
        return scaled_rows(scales, self, boosts)

    def scaled_fragment(self, words, step, parts):
        """`parts` is what `scaled_rows` gave."""
        return self.fragment(words, step, parts[step * len(parts) // 8])

    def has_subnormals(self):
        """4 bits with no zero, as Q4_K has."""
        scheme = self.scheme
        is_unsigned = scheme.decoder == "integer" and scheme.bias == 0 and scheme.zeros < 0
        return self.dtype == T.float16 and scheme.bits == 4 and is_unsigned

    def scales_subnormals(self):
        """Whether a row's scale multiplies such numbers as `subnormal_fragment` has. That spares a subtraction."""
        return self.scheme.rounded_scales and not self.scheme.requantized and self.has_subnormals()

    def subnormal_fragment(self, words, step):
        """A mask alone makes a code a subnormal float16, which tensor cores multiply as they do any other:

        the first row    0 00000 000000 cccc    =  code * 2^-24
        the second       0 00000 00 cccc 0000   =  code * 2^-20
        """
        pairs = [self.field(words, 2 * step + i, byte, 0, 4, 4 * i, None) for byte in range(2) for i in range(2)]
        return T.bitcast(T.uint32[4](pairs), self.dtype[8])


def decoder_for(scheme, dtype, values, has_room=False):
    """`has_room` says that a codebook can go in shared memory."""
    return Decoder(scheme, dtype, values, has_room) if dtype.size == 2 else NarrowDecoder(scheme, dtype)
