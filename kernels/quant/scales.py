"""A row's scale block on a GPU, in the form value = (decoded - zero) * scale + shift."""

import bitlathe.lang as T
from bitlathe.kernels.instructions.ptx import add_pairs, multiply_add_pairs, multiply_pairs, round_pair
from bitlathe.kernels.matmul.cuda.fragments import lane_rows
from bitlathe.kernels.quant.scale_blocks import FLOAT_TYPES, ZERO_TYPES, widen


def read_entry(scale_blocks, start, kind, row, dtypes, otherwise, lanes=1):
    found = [widen(T.load(scale_blocks[start + row * own.size], own[lanes])) for own in dtypes if own.number == kind]
    return found[0] if len(found) > 0 else T.float32[lanes](otherwise)


def is_two_sided(scheme):
    """One bit whose sums are shifted anyway is read as a sign, which is cheaper: level = sign / 2 + 1 / 2."""
    return scheme.decoder == "integer" and scheme.bits == 1 and (scheme.float_zeros or scheme.offsets >= 0)


class Row:
    """The scale and the shift go on the accumulator. Only an integer has a `zero`, which is exact."""

    def __init__(self, scheme, scale_blocks, start, row, global_scale):
        scale = read_entry(scale_blocks, start, scheme.scales, row, FLOAT_TYPES, 1)
        zero = read_entry(scale_blocks, start + scheme.zeros_start, scheme.zeros, row, ZERO_TYPES, 0)
        offset = read_entry(scale_blocks, start + scheme.offsets_start, scheme.offsets, row, FLOAT_TYPES, 0)
        self.scale = scale * global_scale if scheme.early_global else scale
        self.zero = zero + scheme.bias if scheme.decoder == "integer" else 0
        self.shift, self.shifted = offset, (scheme.float_zeros or scheme.offsets >= 0) and not scheme.term
        if is_two_sided(scheme):
            self.shift, self.scale = self.shift + (0.5 - self.zero) * self.scale, 0.5 * self.scale
        elif scheme.float_zeros:  # the nearest level is subtracted, and the rest joins the offset
            self.zero = T.float32(T.int32(min(max(self.zero, 0), (1 << scheme.bits) - 1) + 0.5))
            self.shift -= (zero - (self.zero - scheme.bias)) * self.scale

    def finish(self, pair):
        return pair


def two_parts(value, dtype):
    """Pairs of 16-bit floats that add up to a float32, nearly."""
    high = round_pair(value, value, dtype)
    rest = value - T.float32(high[0])
    return high, round_pair(rest, rest, dtype)


class ScaledRow:
    """The scale and the shift go on the weights, which rounds them to 16 bits.

    A shift, and a scale that has more bits than that, are applied in two parts. Rounding them would bias a whole group.
    """

    def __init__(self, decoder, row, boost):
        self.zero, self.is_short = row.zero, decoder.scheme.short_scales
        self.scale = two_parts(row.scale * boost, decoder.dtype)
        self.shift = two_parts(row.shift * boost, decoder.dtype) if row.shifted else None

    def finish(self, pair):
        high, low = self.scale
        if self.shift is None:
            return (
                multiply_pairs(pair, high)
                if self.is_short
                else multiply_add_pairs(pair, high, multiply_pairs(pair, low))
            )
        rest = self.shift[1] if self.is_short else multiply_add_pairs(pair, low, self.shift[1])
        return add_pairs(multiply_add_pairs(pair, high, self.shift[0]), rest)


class ScaleBlocks:
    """How scale blocks fall on tiles: a tile has `parts` of them, or `shared_by` tiles have one."""

    def __init__(self, scheme):
        self.scheme, self.size = scheme, scheme.scale_block_size
        self.parts, self.shared_by = max(128 // scheme.span, 1), max(scheme.span // 128, 1)

    def first_of(self, k_tile):
        return k_tile * self.parts // self.shared_by

    def most_in(self, tiles):
        return self.parts * (T.cdiv(tiles - 1, self.shared_by) + 1)

    def read(self, table, first, global_scales):
        """A lane's two rows of each of a tile's scale blocks."""
        starts = [(first + part) * self.size for part in range(self.parts)]
        return [
            [Row(self.scheme, table, at, row, own) for row, own in zip(lane_rows(), global_scales)] for at in starts
        ]


def early_global_scales(scheme, global_scales, first_tile, row_tiles):
    """Those of a lane's rows, by row tile, where they go on each scale. Late ones go on the result."""
    rows = [[16 * (first_tile + i) + row for row in lane_rows()] for i in range(row_tiles)]
    return [
        [global_scales[min(row, len(global_scales) - 1)] if scheme.early_global else None for row in own]
        for own in rows
    ]
