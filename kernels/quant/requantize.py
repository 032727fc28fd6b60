"""Scaled weights, rounded again to int8 with one scale for each row. One int32 accumulator then runs over all of K.

They are scaled as float16, and adding 1536 leaves the nearest whole number, in two's complement, in the lower byte:

    0 11001 10 nnnnnnnn   =  1536 + n        0 11001 01 nnnnnnnn   =  1536 + n, for a negative n
"""

import bitlathe.lang as T
from bitlathe.kernels.instructions.ptx import permute_bytes
from bitlathe.kernels.quant.decode import Decoder
from bitlathe.kernels.quant.scaled_rows import ScaledRow, scaled_rows


class Requantizer:
    """As `Decoder`, for `wgmma` and an x of int8."""

    def __init__(self, scheme, values):
        self.halves = Decoder(scheme, T.float16, values, False)
        self.scheme, self.tile, self.table, self.steps, self.excess = scheme, self.halves.tile, None, 4, 1

    def scaled_rows(self, scales, boosts):
        parts = scaled_rows(scales, self.halves, boosts)
        return [[ScaledRow(row.zero, row.scale, row.shift + [T.float16[2](1536)]) for row in rows] for rows in parts]

    def scaled_fragment(self, words, step, parts):
        fragments = [T.bitcast(self.halves.scaled_fragment(words, 2 * step + i, parts), T.uint32[4]) for i in range(2)]
        return T.uint32[4]([permute_bytes(pairs[i], pairs[i + 2], 0x6240) for pairs in fragments for i in range(2)])
