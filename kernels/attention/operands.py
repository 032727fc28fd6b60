"""What every attention kernel takes. src/ops/attention.hpp has the host's side.

A step has a row for each new token, of any sequence. `heads[row]` has its queries, then its keys, then its values. Each
sequence has a list of pages in the cache, and its token at position p lies in the page at p // PAGE of that list.
"""

import bitlathe.lang as T

PAGE = 128  # tokens
LOG2_E = 1.4426950408889634
NO_SCORE = -1e30  # where a running maximum starts: unlike -inf, it can be taken from itself
MOST_SPLITS = 32


class Places:
    rows: T.Dense[T.int32, 2]  # of each: its token, position, first entry of `pages`, and line of Rope.frequencies
    pages: T.Dense[T.int32, 1]

    def position(self, row):
        """-1 for a row that only fills up the step."""
        return self.rows[row, 1]

    def first_page(self, row):
        return self.rows[row, 2]

    def page(self, row, position):
        return self.pages[self.first_page(row) + position // PAGE]


class Rope:
    """What happens to a query or a key: an RMS norm if there are weights for it, and then the rotation.

    Column i turns with column i + `frequencies.shape[1]`. The columns after those stay.
    """

    frequencies: T.Dense[T.float32, 2]  # LongRoPE has a second line, for long sequences
    norm_weights: T.Dense[T.float32, 2]  # for queries and for keys
    amplitude: T.float32
    epsilon: T.float32

    def turn(self, places, row, pair):
        angle = T.float32(places.position(row)) * self.frequencies[places.rows[row, 3], pair]
        return T.cos(angle) * self.amplitude, T.sin(angle) * self.amplitude

    def has_norm(self):
        return len(self.norm_weights) > 0

    def inverse_rms(self, squares, width):
        return T.rsqrt(squares / T.float32(width) + self.epsilon)


def rotated(first, second, cos, sin):
    return first * cos - second * sin, second * cos + first * sin


class Result:
    """Attention goes to `out`. If a row's keys are split among blocks, each leaves a part for `join` instead."""

    out: T.Dense[T.any, 3]  # [rows, heads, width]
    parts: T.Dense[T.float32, 4]  # [rows, heads, splits, width]
    log_totals: T.Dense[T.float32, 3]  # log2 of each part's sum of weights

    def splits(self):
        return T.int32(max(self.parts.shape[2], 1))


def first_visible(position, window):
    return max(position + 1 - window, 0)


def split_range(begin, end, split, splits, step, least):
    """A block's part of the positions, in steps of `step`. Each has `least` or more, so the last may be empty."""
    first, last = begin // step, T.cdiv(end, step)
    length = max(T.cdiv(last - first, splits), least)
    return min(first + split * length, last), min(first + (split + 1) * length, last)
