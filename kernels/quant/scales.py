"""Scales as the tensor cores' kernels use them, in the form value = (decoded - zero) * scale + shift."""

import bitlathe.lang as T
from bitlathe.kernels.instructions.ptx import add_pairs, broadcast_half, multiply_add_pairs, multiply_pairs, round_pair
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


def terms_of(value, count, dtype):
    """Up to two numbers that nearly add up to a float32, once each is rounded to 16 bits."""
    return [value, value - T.float32(round_pair(value, value, dtype)[0])][:count]


class ScaledRow:
    """The scale and the shift go on the weights, which rounds them to 16 bits. Each is a list of terms, as pairs."""

    def __init__(self, zero, scale, shift):
        self.zero, self.scale, self.shift = zero, scale, shift

    def finish(self, pair):
        scale, shift = self.scale, self.shift
        if len(shift) == 0:
            last = multiply_pairs(pair, scale[-1])
            return last if len(scale) == 1 else multiply_add_pairs(pair, scale[0], last)
        first = multiply_add_pairs(pair, scale[0], shift[0])
        if len(shift) == 1:
            return first
        return add_pairs(first, shift[1] if len(scale) == 1 else multiply_add_pairs(pair, scale[1], shift[1]))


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
        """The rows of each part, with their scales as they go on the weights.

        A shift, and a scale of over 16 bits, have two terms, as rounding them would bias a whole group. An engine's
        activations have no more bits than that either, so there a K-quant has `rounded_scales`.
        """
        scheme, dtype, is_shared = self.scheme, decoder.dtype, self.of_quarter is not None
        loaded = (
            [self.quarter(i) for i in range(self.in_quarter)]
            if is_shared
            else [self.part(i) for i in range(self.parts)]
        )
        in_scale = 1 if scheme.rounded_scales or scheme.short_scales else 2
        in_shift = 0 if not loaded[0][0].shifted else 1 if scheme.rounded_scales else 2
        factors = (16 * boost, boost) if decoder.scales_subnormals() else (boost, boost)

        def terms(rows):
            return [
                term
                for row, factor in zip(rows, factors)
                for term in terms_of(row.scale * factor, in_scale, dtype)
                + terms_of(row.shift * (boost * decoder.excess), in_shift, dtype)
            ]

        def scaled(rows, pairs):
            halves = (pairs[: len(pairs) // 2], pairs[len(pairs) // 2 :])
            return [ScaledRow(row.zero, half[:in_scale], half[in_scale:]) for row, half in zip(rows, halves)]

        def from_lane(words, lane):
            both = [T.bitcast(T.shuffle(word, T.lane() & 28 | lane), dtype[2]) for word in words]
            return [broadcast_half(pair, which) for pair in both for which in (0, 1)]

        if not is_shared:
            return [scaled(rows, [round_pair(term, term, dtype) for term in terms(rows)]) for rows in loaded]
        words = [
            [T.bitcast(round_pair(line[i], line[i + 1], dtype), T.uint32) for i in range(0, len(line), 2)]
            for line in [terms(rows) for rows in loaded]
        ]
        return [scaled(rows, from_lane(of_part, lane)) for lane in range(4) for rows, of_part in zip(loaded, words)]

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
