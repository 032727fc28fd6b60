"""Scales as the tensor cores' kernels use them, in the form value = (decoded - zero) * scale + shift."""

import bitlathe.lang as T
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
            self.column = k_tile % 2 * 128 + T.lane() % 4 * 32  # of the lane's quarter, in its super-block
            self.of_quarter = [block.groups(self.column, self.in_quarter) for block in self.blocks(0)]

    def blocks(self, number):
        start = (self.first + number) * self.scheme.scale_block_size
        return [ScaleBlock(self.scheme, self.table, start, row) for row in lane_rows()]

    def rows_of(self, groups):
        return [Row(self.scheme, group, factor) for group, factor in zip(groups, self.global_scales)]

    def part(self, number, factors=(1, 1)):
        """With two levels, each row's scale can come times a factor."""
        if self.of_quarter is None:
            return self.rows_of([block.groups(0)[0] for block in self.blocks(number)])
        lane = T.lane() & 28 | number // self.in_quarter
        groups = [row[number % self.in_quarter] for row in self.of_quarter]
        has_offsets = self.scheme.offsets >= 0
        return self.rows_of(
            [
                (T.shuffle(a * factor, lane), b, T.shuffle(c, lane) if has_offsets else c)
                for (a, b, c), factor in zip(groups, factors)
            ]
        )

    def zeros(self, number):
        """Rows for which only the zeros count."""
        return self.part(number) if self.of_quarter is None else self.quarter(0)

    def quarter(self, number):
        """That part of the lane's own quarter."""
        if self.of_quarter is None:
            return self.part(T.lane() % 4 * self.in_quarter + number)
        return self.rows_of([row[number] for row in self.of_quarter])


def of_lane_rows(of_rows, first_tile, row_tiles):
    """A number for each of a lane's rows, by row tile."""
    rows = [[16 * (first_tile + i) + row for row in lane_rows()] for i in range(row_tiles)]
    return [[None if of_rows is None else of_rows[min(row, len(of_rows) - 1)] for row in pair] for pair in rows]


def early_global_scales(scheme, global_scales, first_tile, row_tiles):
    """Those that go on each scale. Late ones go on the result."""
    return of_lane_rows(global_scales if scheme.early_global else None, first_tile, row_tiles)
