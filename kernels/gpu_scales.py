"""A row's record on a GPU, in the form value = (decoded - zero) * scale + shift."""

import bitlathe.lang as T
from bitlathe.kernels.instructions.ptx import multiply_add_pairs, multiply_pairs, round_pair
from bitlathe.kernels.records import Record


class Row:
    """The scale and the shift go on the sums. Only an integer has a `zero`, which is a level and so exact."""

    def __init__(self, scheme, records, start, row, global_scale):
        tables = ((scheme.scales, 0), (scheme.zeros, scheme.zeros_start), (scheme.offsets, scheme.offsets_start))
        given = Record(records, start, tables, row, 1)
        self.scale = given.scale * global_scale if scheme.has_global_scale else given.scale
        self.zero = given.zero + scheme.bias if scheme.decoder == "integer" else 0
        self.shift, self.shifted = given.offset, (scheme.float_zeros or scheme.offsets >= 0) and not scheme.term
        if scheme.float_zeros:  # the nearest level is subtracted, and the rest joins the offset
            self.zero = T.float32(T.int32(min(max(self.zero, 0), (1 << scheme.bits) - 1) + 0.5))
            self.shift -= (given.zero - (self.zero - scheme.bias)) * self.scale

    def finish(self, pair):
        return pair


class ScaledRow:
    """The scale and the shift go on the weights, which rounds them to 16 bits.

    A scale that has more bits than that is applied in two parts, so that it is not itself rounded.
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
