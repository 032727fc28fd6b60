"""Rounding with error feedback. src/calibration/error_feedback.cpp has the method and the order of these kernels.

Matrices are transposed, to [K, N]: the N rows of a weight are independent, and so they are the lanes.
"""

import bitlathe as bl
import bitlathe.lang as T
from bitlathe.kernels.calibration.lanes import FLOATS, IN_BLOCK, LANES, PANEL, THREADS, WORDS, columns_of, load
from bitlathe.kernels.instructions.math import ROUNDER

TINY = 2.0**-120  # keeps the inverse of a scale of 0 finite
NO_OFFSETS, OFFSETS, ZERO_POINTS = 0, 1, 2


def masked(values, mask):
    return T.bitcast(T.bitcast(values, WORDS) & mask, FLOATS)


def below(a, b):
    """All bits are set where a < b."""
    return T.bitcast(a - b, WORDS) >> 31


def whole(values, lowest, highest):
    return min(max(values, FLOATS(lowest)), FLOATS(highest)) + ROUNDER - ROUNDER


class Columns:
    """Each block takes `span` of the columns from `first` on, for some of the rows."""

    weights: T.Dense[T.float32, 2]  # a column that has been rounded holds its error
    carried: T.Dense[T.float32, 2]  # what other columns ask of each; empty without feedback
    pivots: T.Dense[T.float32, 1]  # a column's error counts so many times
    first: T.int32
    end: T.int32
    span: T.int32

    def grid(self):
        pieces = T.cdiv(self.end - self.first, self.span)
        return T.grid(pieces, T.cdiv(self.weights.shape[1], IN_BLOCK), threads=THREADS)

    def piece(self, number):
        first = self.first + number * self.span
        return first, min(first + self.span, self.end)

    def rows(self, block):
        return columns_of(block, self.weights.shape[1])

    def target(self, k, row):
        value = load(self.weights, k, row)
        if len(self.carried) > 0:
            value += load(self.carried, k, row) * (1 / self.pivots[k])
        return value

    def extremes(self, first, end, row):
        low, high = FLOATS(0), FLOATS(0)
        for k in range(first, end):
            value = self.target(k, row)
            low, high = min(low, value), max(high, value)
        return low, high


class Levels:
    """A format's values, from the lowest. A weight is level * scale + offset."""

    values: T.Dense[T.float32, 1]
    are_whole: T.int32  # and consecutive
    shift: T.int32  # NO_OFFSETS, OFFSETS or ZERO_POINTS

    def nearest(self, x):
        """The level, and its place in `values`."""
        lowest, highest = self.values[0], self.values[len(self.values) - 1]
        level, place = FLOATS(lowest), WORDS(0)
        if self.are_whole != 0:
            level = whole(x, lowest, highest)
            place = T.bitcast(level - lowest + ROUNDER, WORDS) & 255
        else:
            for i in range(1, T.int32(len(self.values))):
                lower, upper = self.values[i - 1], self.values[i]
                is_past = below(FLOATS((lower + upper) / 2), x)
                level, place = level + masked(FLOATS(upper - lower), is_past), place - is_past
        return level, place

    def step(self, low, high):
        """The scale at which they reach these extremes."""
        reach = max(-self.values[0], self.values[len(self.values) - 1])
        return (max(high, -low) if self.shift == NO_OFFSETS else high - low) * (1 / reach)


class Ruler:
    """The numbers that a table can store: whole multiples of a unit, with so many bits after their leading one."""

    mantissa_bits: T.int32
    lowest: T.float32
    highest: T.float32

    def nearest(self, values, unit):
        dropped = T.int32(1) << 23 - self.mantissa_bits
        short = T.bitcast(T.bitcast(values / (unit + TINY), WORDS) + (dropped >> 1) & -dropped, FLOATS)
        return whole(short, self.lowest, self.highest) * unit


class Grids:
    """The scale and the offset of each group, as [2, groups, N]; and their units, for each super-block."""

    tables: T.Dense[T.float32, 3]
    units: T.Dense[T.float32, 3]
    group_size: T.int32
    super_block: T.int32

    def at(self, k, row):
        return [load(self.tables[i], k // self.group_size, row) for i in range(2)]

    def units_at(self, k, row):
        return [load(self.units[i], k // self.super_block, row) for i in range(2)]


@bl.kernel
def choose_units(columns: Columns, levels: Levels, grids: Grids, ruler: Ruler, finest: T.float32, share: T.float32):
    """A super-block's units are a `share` of its largest scale and offset, as multiples of `finest`."""
    with columns.grid() as (piece, block):
        first, end = columns.piece(piece)
        for row in columns.rows(block):
            scale, offset = FLOATS(0), FLOATS(0)
            for start in range(first, end, grids.group_size):
                low, high = columns.extremes(start, min(start + grids.group_size, end), row)
                scale, offset = max(scale, levels.step(low, high)), max(offset, -low)
            for i, largest in enumerate((scale, offset)):
                T.store(grids.units[i, first // grids.super_block, row], ruler.nearest(largest * share, FLOATS(finest)))


@bl.kernel
def choose_grids(columns: Columns, levels: Levels, grids: Grids, ruler: Ruler, candidates: T.Dense[T.float32, 2]):
    """Keeps the candidate with the least weighted error. Each multiplies a group's two extremes, and then its scale."""
    with columns.grid() as (piece, block):
        first, end = columns.piece(piece)
        for row in columns.rows(block):
            (low, high), units = columns.extremes(first, end, row), grids.units_at(first, row)
            least, best_scale, best_offset = FLOATS(T.inf), FLOATS(0), FLOATS(0)
            for i in range(len(candidates)):
                bottom, top = low * candidates[i, 0], high * candidates[i, 1]
                scale, offset = ruler.nearest(levels.step(bottom, top) * candidates[i, 2], units[0]), FLOATS(0)
                inverse = 1 / (scale + TINY)
                if levels.shift == OFFSETS:
                    offset = -ruler.nearest(-bottom, units[1])
                elif levels.shift == ZERO_POINTS:
                    offset = -levels.nearest(-bottom * inverse)[0] * scale
                total = FLOATS(0)
                for k in range(first, end):
                    rest = columns.target(k, row) - offset
                    error = (rest - levels.nearest(rest * inverse)[0] * scale) * columns.pivots[k]
                    total += error * error
                wins, least = below(total, least), min(total, least)
                best_scale = masked(scale, wins) + masked(best_scale, ~wins)
                best_offset = masked(offset, wins) + masked(best_offset, ~wins)
            for i, best in enumerate((best_scale, best_offset)):
                T.store(grids.tables[i, first // grids.group_size, row], best)


@bl.kernel
def round_panel(
    columns: Columns, levels: Levels, grids: Grids, factor: T.Dense[T.float32, 2], places: T.Dense[T.uint8, 2]
):
    """From the last column to the first. `factor` is the Hessian's L, or empty; `places` is [N, K]."""
    assert columns.span <= PANEL
    with columns.grid() as (piece, block):
        first, end = columns.piece(piece)
        errors = T.local(PANEL, FLOATS)
        for row in columns.rows(block):
            for k in range(end - 1, first - 1, -1):
                feedback = FLOATS(0)
                for j in range(k + 1, end if len(factor) > 0 else 0):
                    feedback += errors[j - first] * factor[j, k]
                scale, offset = grids.at(k, row)
                target = columns.target(k, row) + feedback * (1 / columns.pivots[k])
                level, place = levels.nearest((target - offset) / (scale + TINY))
                errors[k - first] = load(columns.weights, k, row) - (level * scale + offset)
                T.store(columns.weights[k, row], errors[k - first])
                for lane in T.unroll(LANES):
                    places[row + lane, k] = place[lane] if LANES > 1 else place
