"""Scales as `wgmma` uses them: on the weights, which rounds those to 16 bits. Each number is a pair of equal halves."""

import bitlathe.lang as T
from bitlathe.kernels.instructions.math import ROUNDER, reciprocal
from bitlathe.kernels.instructions.ptx import add_pairs, broadcast_half, multiply_add_pairs, multiply_pairs, round_pair

LARGEST_HALF = 65504.0


class ScaledRow:
    """The scale and the shift are lists of terms."""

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


class TwoLevelRow:
    """weight = (raised * sub_scale - whole) * scale + rest, where `raised` is a level plus a power of two.

    `whole` takes off that power, and as much of the offset as it can. So the bracket is exact, or for Q6_K rounded only
    in its top binade, and `rest` is so small that its own rounding does not count.
    """

    def __init__(self, scale, sub_scale, minus_whole, rest):
        self.zero, self.scale, self.sub_scale, self.minus_whole, self.rest = None, scale, sub_scale, minus_whole, rest

    def finish(self, raised):
        return multiply_add_pairs(multiply_add_pairs(raised, self.sub_scale, self.minus_whole), self.scale, self.rest)


def within(value, limit):
    return min(max(value, -limit), limit)


def terms_of(value, count, dtype):
    """Up to two numbers that nearly add up to a float32, once each is rounded to 16 bits."""
    return [value, value - T.float32(round_pair(value, value, dtype)[0])][:count]


def from_quarters(lines, dtype):
    """Each lane has a line of numbers for each part of its quarter. This gives every lane those of the whole tile."""
    words = [
        [T.bitcast(round_pair(line[i], line[i + 1], dtype), T.uint32) for i in range(0, len(line), 2)] for line in lines
    ]
    shuffled = [[T.shuffle(word, T.lane() & 28 | lane) for word in line] for lane in range(4) for line in words]
    return [[broadcast_half(T.bitcast(word, dtype[2]), half) for word in line for half in (0, 1)] for line in shuffled]


def two_level_rows(scales, boosts):
    """A sub-scale is divided by 8, so that `whole` stays a float16."""
    blocks, bias = scales.blocks(0), scales.scheme.bias
    uppers = [within(block.scale * 8 * boost, LARGEST_HALF) for block, boost in zip(blocks, boosts)]

    def numbers(row, of_scale, of_offset):
        zero, offset, steps = (bias + (1024 >> 4 * row)) / 8 * of_scale, -0.0, 0
        if scales.scheme.offsets >= 0:
            offset = blocks[row].offset * boosts[row] * of_offset
            steps = within(offset * reciprocal(uppers[row]), 8192) + ROUNDER - ROUNDER
        whole = T.float32(round_pair(zero - steps, zero - steps, T.float16)[0])
        return [of_scale * 0.125, -whole, T.fma(whole - zero, uppers[row], offset)]

    by_part = zip(*[block.sub_scales(scales.column, scales.in_quarter) for block in blocks])
    lines = from_quarters([numbers(0, *first) + numbers(1, *second) for first, second in by_part], T.float16)
    first, second = [round_pair(upper, upper, T.float16) for upper in uppers]
    return [[TwoLevelRow(first, *line[:3]), TwoLevelRow(second, *line[3:])] for line in lines]


def scaled_rows(scales, decoder, boosts):
    """A lane's two rows for each part of a tile, from its `TileScales`, and each times its one of `boosts`.

    A shift, and a scale of over 16 bits, have two terms, as rounding them would bias a whole group. An engine's
    activations have no more bits than that either, so there a K-quant has `rounded_scales`.
    """
    scheme, dtype, is_shared = scales.scheme, decoder.dtype, scales.of_quarter is not None
    is_raised_by_row = scheme.decoder == "integer" and 4 <= scheme.bits <= 6 and dtype == T.float16
    if is_shared and is_raised_by_row and not scheme.rounded_scales:
        return two_level_rows(scales, boosts)
    in_lane = range(scales.in_quarter if is_shared else scales.parts)
    loaded = [scales.quarter(i) if is_shared else scales.part(i) for i in in_lane]
    in_scale = 1 if scheme.rounded_scales or scheme.short_scales else 2
    in_shift = 0 if not loaded[0][0].shifted else 1 if scheme.rounded_scales else 2
    factors = (16 * boosts[0], boosts[1]) if decoder.scales_subnormals() else boosts

    def terms(row, factor, boost):
        scale = row.scale * factor
        if scheme.requantized:  # a group of zeros may have any scale
            scale = within(scale, LARGEST_HALF)
        return terms_of(scale, in_scale, dtype) + terms_of(row.shift * (boost * decoder.excess), in_shift, dtype)

    def scaled(rows, pairs):
        halves = (pairs[: len(pairs) // 2], pairs[len(pairs) // 2 :])
        return [ScaledRow(row.zero, half[:in_scale], half[in_scale:]) for row, half in zip(rows, halves)]

    lines = [[term for operands in zip(rows, factors, boosts) for term in terms(*operands)] for rows in loaded]
    if is_shared:
        return [scaled(loaded[i % len(loaded)], pairs) for i, pairs in enumerate(from_quarters(lines, dtype))]
    return [scaled(rows, [round_pair(term, term, dtype) for term in line]) for rows, line in zip(loaded, lines)]
