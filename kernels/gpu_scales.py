"""A row's record on a GPU, in the form value = (decoded - zero) * scale + shift."""

import bitlathe.lang as T
from bitlathe.kernels.gpu_output import own_rows
from bitlathe.kernels.instructions.ptx import multiply_add_pairs, multiply_pairs, round_pair
from bitlathe.kernels.records import Record


def is_two_sided(scheme):
    """One bit whose sums are shifted anyway is read as a sign, which is cheaper: level = sign / 2 + 1 / 2."""
    return scheme.decoder == "integer" and scheme.bits == 1 and (scheme.float_zeros or scheme.offsets >= 0)


class Row:
    """The scale and the shift go on the sums. Only an integer has a `zero`, which is a level and so exact."""

    def __init__(self, scheme, records, start, row, global_scale):
        tables = ((scheme.scales, 0), (scheme.zeros, scheme.zeros_start), (scheme.offsets, scheme.offsets_start))
        given = Record(records, start, tables, row, 1)
        self.scale = given.scale * global_scale if scheme.early_global else given.scale
        self.zero = given.zero + scheme.bias if scheme.decoder == "integer" else 0
        self.shift, self.shifted = given.offset, (scheme.float_zeros or scheme.offsets >= 0) and not scheme.term
        if is_two_sided(scheme):
            self.shift, self.scale = self.shift + (0.5 - self.zero) * self.scale, 0.5 * self.scale
        elif scheme.float_zeros:  # the nearest level is subtracted, and the rest joins the offset
            self.zero = T.float32(T.int32(min(max(self.zero, 0), (1 << scheme.bits) - 1) + 0.5))
            self.shift -= (given.zero - (self.zero - scheme.bias)) * self.scale

    def finish(self, pair):
        return pair


class ScaledRow:
    """The scale and the shift go on the weights, which rounds them to 16 bits.

    A scale that has more bits than that is applied in two parts, so that it is not itself rounded.
    """

    def __init__(self, decoder, row, boost):
        scheme, dtype = decoder.scheme, decoder.dtype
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


class Records:
    """How records fall on tiles: a tile has `parts` of them, or `shared_by` tiles have one."""

    def __init__(self, scheme):
        self.scheme, self.size = scheme, scheme.record_size
        self.parts, self.shared_by = max(128 // scheme.span, 1), max(scheme.span // 128, 1)

    def first_of(self, k_tile):
        return k_tile * self.parts // self.shared_by

    def most_in(self, tiles):
        return self.parts * (T.cdiv(tiles - 1, self.shared_by) + 1)

    def read(self, table, first, global_scales):
        """A lane's two rows of each of a tile's records."""
        starts = [(first + part) * self.size for part in range(self.parts)]
        return [[Row(self.scheme, table, at, row, own) for row, own in zip(own_rows(), global_scales)] for at in starts]


def early_global_scales(scheme, global_scales, first_tile, row_tiles):
    """Those of a lane's rows, by row tile, where they go on each scale. Late ones go on the result."""
    rows = [[16 * (first_tile + i) + row for row in own_rows()] for i in range(row_tiles)]
    return [
        [global_scales[min(row, len(global_scales) - 1)] if scheme.early_global else None for row in own]
        for own in rows
    ]
