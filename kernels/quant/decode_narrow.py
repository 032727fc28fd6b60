"""From packed words to the operands of tensor cores that take int8, e4m3 or int4. A unit's codes keep their bytes."""

import bitlathe.lang as T
from bitlathe.kernels.instructions.ptx import and_or, and_xor, byte_distances
from bitlathe.kernels.quant.packing import Tile, shift_right

EACH = 0x01010101  # byte
SIGNS = 0x80 * EACH


class NarrowDecoder:
    """As `Decoder`, for an x of int8, of e4m3, or of uint8, which holds two int4."""

    def __init__(self, scheme, dtype):
        self.scheme, self.dtype, self.tile, self.table = scheme, dtype, Tile(scheme.bits), None
        self.steps, self.excess = 2 if dtype == T.uint8 else 4, 1
        self.is_centred = scheme.zeros < 0 and 2 * scheme.bias == 1 << scheme.bits
        if dtype == T.e4m3:
            self.excess = -(2.0**-9) if scheme.decoder == "integer" else 2.0 ** (2 ** (scheme.exponent_bits - 1) - 8)
        elif dtype == T.int8 and self.is_centred:
            self.excess = 256 >> scheme.bits

    def int8(self, words, unit, zero):
        """Two's complement at the top of a byte needs no sign extension."""
        if not self.is_centred:
            return self.tile.levels(words, unit) + T.uint32(128 - zero) * EACH ^ SIGNS
        result = SIGNS
        for plane, of_plane in zip(self.tile.planes, words):
            low, (word, bit) = 8 - self.tile.bits + plane.low, plane.position(unit)
            result = and_xor(shift_right(of_plane[word], bit - low), plane.mask << low, result)
        return result

    def e4m3(self, words, unit, zero):
        """An integer's distance from its zero is an e4m3 in steps of 2^-9. A float's fields move into place."""
        codes, bits = self.tile.levels(words, unit), self.tile.bits
        if self.scheme.decoder == "integer":
            zeros = T.uint32(zero) * EACH
            return and_or(codes + (SIGNS - zeros), SIGNS, byte_distances(codes, zeros))
        magnitudes = (codes & ((1 << bits - 1) - 1) * EACH) << self.scheme.exponent_bits + 4 - bits
        return codes if bits == 8 else and_or(codes << 8 - bits, SIGNS, magnitudes)

    def int4(self, words, unit, zero):
        """A byte has two columns that lie 16 apart."""
        first = unit // 2 * 4 + unit % 2
        low, high = [self.tile.levels(words, first + i) + T.uint32(16 - zero) * EACH & 15 * EACH for i in (0, 2)]
        return low | high << 4

    def fragment(self, words, step, rows):
        convert = self.int8 if self.dtype == T.int8 else self.e4m3 if self.dtype == T.e4m3 else self.int4
        return T.uint32[4]([convert(words, 4 * step + i, rows[i % 2].zero) for i in range(4)])
