"""Scales as the tensor cores' kernels use them, in the form value = (decoded - zero) * scale + shift."""

import bitlathe.lang as T
from bitlathe.kernels.instructions.ptx import add_pairs, multiply_add_pairs, multiply_pairs, round_pair
from bitlathe.kernels.matmul.cuda.fragments import lane_rows
from bitlathe.kernels.quant.scale_blocks import ScaleBlock


def is_two_sided(scheme):
    """One bit whose sums are shifted anyway is read as a sign, which is cheaper: level = sign / 2 + 1 / 2."""
    return scheme.decoder == "integer" and scheme.bits == 1 and (scheme.float_zeros or scheme.offsets >= 0)


class Row:
    """The scale and the shift go on the accumulator. Only an integer has a `zero`, which is exact."""

    def __init__(self, scheme, group, global_scale):
        scale, zero, offset = group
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


class RoundedRow:
    """The same in one part each, for an engine, whose activations have no more bits than that either."""

    def __init__(self, zero, scale, shift=None):
        self.zero, self.scale, self.shift = zero, scale, shift

    def finish(self, pair):
        scale = pair.dtype[2](self.scale)
        return (
            multiply_pairs(pair, scale)
            if self.shift is None
            else multiply_add_pairs(pair, scale, pair.dtype[2](self.shift))
        )


def first_scale_block(scheme, k_tile):
    span = scheme.block_span
    return k_tile * (128 // span) if span <= 128 else k_tile // (span // 128)


class TileScales:
    """A lane's two rows for each of a tile's `parts`. The tile's scale blocks start at number `first` of `table`.

    The four lanes that have the same rows can each take a quarter of the tile. With two levels they always do, as
    reading those takes longer than passing them on.
    """

    def __init__(self, scheme, table, first, k_tile, global_scales):
        self.scheme, self.table, self.first, self.global_scales = scheme, table, first, global_scales
        self.parts = max(128 // scheme.span, 1)
        self.in_quarter, self.of_quarter = self.parts // 4, None
        if scheme.sub_bits > 0:
            column = k_tile % 2 * 128 + T.lane() % 4 * 32
            self.of_quarter = [block.groups(column, self.in_quarter) for block in self.blocks(0)]

    def blocks(self, number):
        start = (self.first + number) * self.scheme.scale_block_size
        return [ScaleBlock(self.scheme, self.table, start, row) for row in lane_rows()]

    def rows_of(self, groups):
        return [Row(self.scheme, group, factor) for group, factor in zip(groups, self.global_scales)]

    def part(self, number):
        if self.of_quarter is None:
            return self.rows_of([block.groups(0)[0] for block in self.blocks(number)])
        lane = T.lane() & 28 | number // self.in_quarter
        groups = [row[number % self.in_quarter] for row in self.of_quarter]
        has_offsets = self.scheme.offsets >= 0
        return self.rows_of([(T.shuffle(a, lane), b, T.shuffle(c, lane) if has_offsets else c) for a, b, c in groups])

    def for_weights(self, decoder, boost):
        """The rows of each part, with their scales as they go on the weights."""
        if not self.scheme.rounded_scales:
            return [[ScaledRow(decoder, row, boost) for row in self.part(part)] for part in range(self.parts)]
        quarter, dtype = [self.quarter(i) for i in range(self.in_quarter)], decoder.dtype
        zero, is_shifted = quarter[0][0].zero, quarter[0][0].shifted
        factors = (16 * boost, boost) if decoder.scales_subnormals() else (boost, boost)

        def words_of(rows):
            """Each goes to the other lanes with one shuffle."""
            scales = [row.scale * factor for row, factor in zip(rows, factors)]
            shifts = [row.shift * (boost * decoder.excess) for row in rows]
            pairs = zip(scales, shifts) if is_shifted else [scales]
            return [T.bitcast(round_pair(*pair, dtype), T.uint32) for pair in pairs]

        def rows_of(words, lane):
            pairs = [T.bitcast(T.shuffle(word, T.lane() & 28 | lane), dtype[2]) for word in words]
            return (
                [RoundedRow(zero, *pair) for pair in pairs] if is_shifted else [RoundedRow(zero, s) for s in pairs[0]]
            )

        words = [words_of(rows) for rows in quarter]
        return [rows_of(of_part, lane) for lane in range(4) for of_part in words]

    def zeros(self, number):
        """Rows for which only the zeros count."""
        return self.part(number) if self.of_quarter is None else self.quarter(0)

    def quarter(self, number):
        """That part of the lane's own quarter."""
        if self.of_quarter is None:
            return self.part(T.lane() % 4 * self.in_quarter + number)
        return self.rows_of([row[number] for row in self.of_quarter])


def early_global_scales(scheme, global_scales, first_tile, row_tiles):
    """Those of a lane's rows, by row tile, where they go on each scale. Late ones go on the result."""
    rows = [[16 * (first_tile + i) + row for row in lane_rows()] for i in range(row_tiles)]
    return [
        [global_scales[min(row, len(global_scales) - 1)] if scheme.early_global else None for row in pair]
        for pair in rows
    ]
