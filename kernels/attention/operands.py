"""What every attention kernel takes. src/ops/attention.hpp has the host's side.

A step has a row for each new token, of any sequence. `heads[row]` has its queries, then its keys, then its values. Each
sequence has a list of pages in the cache, and its token at position p lies in the page at p // PAGE of that list.

An int8 cache has `scales`, [pages, key heads, 2, PAGE]: one for each key, and one for each value.
"""

import bitlathe.lang as T

PAGE = 128  # tokens
LOG2_E = 1.4426950408889634
NO_SCORE = -1e30  # where a running maximum starts: unlike -inf, it can be taken from itself
MOST_SPLITS = 32
QUERY, KEY, VALUE = 0, 1, 2


class Places:
    rows: T.Dense[T.int32, 2]  # of each: its token, position, first entry of `pages`, and line of Rope.frequencies
    pages: T.Dense[T.int32, 1]

    def position(self, row):
        """-1 for a row that only fills up the step."""
        return self.rows[row, 1]

    def first_page(self, row):
        return self.rows[row, 2]

    def are_neighbours(self, row, other):
        """Whether `other` is a row of the same sequence."""
        is_there = 0 <= other < len(self.rows)
        return is_there and self.position(other) >= 0 and self.first_page(other) == self.first_page(row)

    def page(self, row, position):
        return self.pages[self.first_page(row) + position // PAGE]


class Rope:
    """What happens to a query or a key: an RMS norm if there are weights for it, and then the rotation.

    Column i turns with column i + `frequencies.shape[1]`. The columns after those stay.
    """

    frequencies: T.Dense[T.float32, 2]  # LongRoPE has a second line, for long sequences
    norm_weights: T.Dense[T.float32, 2]  # for queries and for keys; with a third line, values have a norm too
    amplitude: T.float32
    epsilon: T.float32

    def turn(self, places, row, pair):
        angle = T.float32(places.position(row)) * self.frequencies[places.rows[row, 3], pair]
        return T.cos(angle) * self.amplitude, T.sin(angle) * self.amplitude

    def has_norm(self, kind=QUERY):
        return len(self.norm_weights) > kind

    def inverse_rms(self, squares, width):
        return T.rsqrt(squares / T.float32(width) + self.epsilon)


def rotated(first, second, cos, sin):
    return first * cos - second * sin, second * cos + first * sin


def int8_scale(largest):
    """It is never 0, and NaN stays."""
    return largest / 127 + 1e-30


def with_sink(top, total, sink):
    """A sink is the score of one more key, whose value is 0. It is -inf where there is none.

    Gives the factor that makes a mean of the weighted sums, and log2 of the sum of all weights.
    """
    new_top = max(top, sink * LOG2_E)
    shrink = T.exp2(top - new_top)
    whole = total * shrink + T.exp2(sink * LOG2_E - new_top)
    return shrink / whole, new_top + T.log2(whole)


class Result:
    """Attention goes to `out`. If a row's keys are split among blocks, each leaves a part for `join` instead."""

    out: T.Dense[T.any, 3]  # [rows, heads, width]
    parts: T.Dense[T.float32, 4]  # [rows, heads, splits, width]
    log_totals: T.Dense[T.float32, 3]  # log2 of each part's sum of weights
    sinks: T.Dense[T.float32, 2]  # [heads, 1]

    def sink(self, head, split):
        return self.sinks[head, 0] if split == 0 and len(self.sinks) > 0 else -T.inf

    def splits(self):
        return T.int32(max(self.parts.shape[2], 1))


def first_visible(position, window):
    return max(position + 1 - window, 0)


def split_range(begin, end, split, splits, step, least):
    """A block's part of the positions, in steps of `step`. Each has `least` or more, so the last may be empty."""
    first, last = begin // step, T.cdiv(end, step)
    length = max(T.cdiv(last - first, splits), least)
    return min(first + split * length, last), min(first + (split + 1) * length, last)
