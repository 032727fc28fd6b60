"""Attention on a CPU, for heads of any multiple of 16. Both its products are sums of outer products.

So a page of keys lies transposed, as [D, PAGE], and one of values as [PAGE, D].
"""

import bitlathe as bl
import bitlathe.lang as T
from bitlathe.kernels.attention.operands import (
    KEY,
    LOG2_E,
    NO_SCORE,
    PAGE,
    QUERY,
    VALUE,
    Places,
    Result,
    Rope,
    first_visible,
    int8_scale,
    rotated,
    split_range,
    with_sink,
)
from bitlathe.kernels.instructions.cpu import multiply_add, prefetch
from bitlathe.kernels.matmul.cpu.activations import narrowed
from bitlathe.kernels.matmul.cpu.vectors import FLOATS, LANES, add, exp2_to_one, fold, fold_lanes
from bitlathe.kernels.quant.scale_blocks import widen
from bitlathe.kernels.tiles.outer_products import add_outer_products

WIDEST = 512
LINES, VECTORS = 4, 4 if LANES == 16 else 2  # of sums in registers; a line is a query
IN_BLOCK = 32  # queries, which all meet a page while it is in the first-level cache
ROWS_TO_ROTATE = 8  # in a block


def vector_at(line, first):
    return widen(T.load(line[first], line.dtype[LANES]))


def copy_line(source, target, width):
    for i in range(0, width, LANES):
        T.store(target[i], narrowed(vector_at(source, i), target.dtype))


def round_for_cache(head, target, width, scales, place):
    if target.dtype == T.int8:
        largest, probe = FLOATS(0), FLOATS(0)
        for i in range(0, width, LANES):
            largest, probe = max(largest, abs(vector_at(head, i))), probe + vector_at(head, i) * 0
        scale = int8_scale(fold_lanes(largest, max) + fold_lanes(probe, add))  # `max` may drop a NaN
        scales[place] = scale
        for i in range(width):
            target[i] = T.round(head[i] * (1 / scale))
    else:
        copy_line(head, target, width)


def load_head(given, head, rope, kind):
    width = T.int32(len(given))
    copy_line(given, head, width)
    if rope.has_norm(kind):
        squares = FLOATS(0)
        for i in range(0, width, LANES):
            squares += vector_at(head, i) * vector_at(head, i)
        factor = rope.inverse_rms(fold_lanes(squares, add), width)
        for i in range(0, width, LANES):
            T.store(head[i], vector_at(head, i) * factor * vector_at(rope.norm_weights[kind], i))


def rotate_head(head, turns, pairs):
    for i in range(0, pairs - LANES + 1, LANES):
        both = rotated(*[vector_at(*at) for at in ((head, i), (head, pairs + i), (turns[0], i), (turns[1], i))])
        T.store(head[i], both[0])
        T.store(head[pairs + i], both[1])
    for i in range(pairs // LANES * LANES, pairs):
        head[i], head[pairs + i] = rotated(head[i], head[pairs + i], turns[0, i], turns[1, i])


@bl.kernel
def rotate(
    heads: T.Dense[T.float32, 3],
    keys: T.Dense[T.any, 4],
    values: T.Dense[T.any, 4],
    scales: T.Dense[T.float32, 4],
    places: Places,
    rope: Rope,
):
    """Queries are rotated in place. Keys and values go to the cache."""
    rows, all_heads, width = heads.shape
    key_heads, pairs = keys.shape[1], T.int32(rope.frequencies.shape[1])
    assert width <= WIDEST and width % 16 == 0
    with T.grid(T.cdiv(rows, ROWS_TO_ROTATE)) as block:
        turns, head = T.local((2, WIDEST // 2), T.float32), T.local(WIDEST, T.float32)
        rounded = T.local(WIDEST, keys.dtype)
        for row in range(block * ROWS_TO_ROTATE, min((block + 1) * ROWS_TO_ROTATE, rows)):
            position, first_key = places.position(row), all_heads - 2 * key_heads
            page, slot = places.page(row, position), position % PAGE
            for pair in range(pairs):
                turns[0, pair], turns[1, pair] = rope.turn(places, row, pair)
            for i in range(first_key):
                load_head(heads[row, i], head, rope, QUERY)
                rotate_head(head, turns, pairs)
                copy_line(head, heads[row, i], width)
            for i in range(key_heads):
                load_head(heads[row, first_key + i], head, rope, KEY)
                rotate_head(head, turns, pairs)
                round_for_cache(head, rounded, width, scales, (page, i, 0, slot))
                for column in range(width):
                    keys[page, i, column, slot] = rounded[column]
                load_head(heads[row, first_key + key_heads + i], head, rope, VALUE)
                round_for_cache(head, values[page, i, slot], width, scales, (page, i, 1, slot))


def add_products(sums, first, vectors, initial, numbers, matrix, begin, end, ahead):
    """sums[:, first:] = initial(line, place) + numbers[:, begin:end] @ matrix[begin:end, first:], so many vectors wide.

    Meanwhile the same part of the matrix `ahead` is fetched.
    """

    def load(line, v):
        return initial(line, first + v * LANES)

    def store(line, v, total):
        T.store(sums[line, first + v * LANES], total)

    def factors(step, _):
        k = T.int64(begin) + step
        for v in T.unroll(0, vectors * LANES, 64 // matrix.dtype.size):
            prefetch(T.offset(ahead[0, 0], k * matrix.strides[0] + first + v))
        row = [vector_at(matrix[k], first + v * LANES) for v in range(vectors)]
        return [numbers[line, k] for line in range(LINES)], row

    add_outer_products((LINES, vectors), load, store, T.int64(end - begin), factors)


def hide(scores, begin, end):
    """Sets the scores before `begin`, and from `end` on, to -inf."""
    if begin > 0 or end < PAGE:
        for i in range(PAGE):
            scores[i] = scores[i] if (i >= begin) & (i < end) else -T.inf


def weigh(scores, top, total):
    """Turns a query's scores into weights. Gives the factor for its earlier sums."""
    vectors = [vector_at(scores, i) for i in range(0, PAGE, LANES)]
    new_top = max(top[0], fold_lanes(fold(vectors, max), max))
    weights = [exp2_to_one(vector - new_top) for vector in vectors]
    for i, vector in enumerate(weights):
        T.store(scores[i * LANES], vector)
    shrink = exp2_to_one(FLOATS(top[0] - new_top))
    top[0], total[0] = new_top, multiply_add(total[0], shrink, fold(weights, add))
    return shrink[0]


class Queries:
    """A block's: each is a head of a row. They are in groups of LINES, and the last one fills up its group."""

    def __init__(self, width):
        self.width, groups = width, IN_BLOCK // LINES
        self.scaled, self.accumulator = [T.local((groups, LINES, WIDEST), T.float32) for _ in range(2)]
        self.positions = T.local((groups, LINES), T.int32)
        self.top, self.total = T.local((groups, LINES, 1), T.float32), T.local((groups, LINES, 1), FLOATS)

    def start(self, number, query, position, scale):
        at = (number // LINES, number % LINES)
        self.positions[at], self.top[at][0], self.total[at][0] = position, NO_SCORE, 0
        for i in range(0, self.width, LANES):
            T.store(self.scaled[at][i], vector_at(query, i) * scale)
            T.store(self.accumulator[at][i], FLOATS(0))

    def seen(self, group, start, window):
        """The part of the page at position `start` that some query of the group sees."""
        positions = self.positions[group]
        return max(first_visible(positions[0], window) - start, 0), min(positions[LINES - 1] + 1 - start, PAGE)

    def add_page(self, groups, keys, values, next_keys, scales, start, window):
        """The page has the positions from `start` on. Each stage takes all groups, which hides its latency."""
        scores, shrinks = T.local(self.positions.shape + (PAGE,), T.float32), T.local(self.positions.shape, T.float32)
        wide, whole = VECTORS * LANES, self.width // (VECTORS * LANES) * (VECTORS * LANES)

        def zero(line, place):
            return FLOATS(0)

        def rescale(line, half):
            if keys.dtype == T.int8:
                for i in T.unroll(0, PAGE, LANES):
                    T.store(line[i], vector_at(line, i) * vector_at(scales[half], i))

        def find_scores(group, begin, end):
            for first in range(begin // wide * wide, end, wide):
                add_products(scores[group], first, VECTORS, zero, self.scaled[group], keys, 0, self.width, values)

        def find_weights(group, begin, end):
            for line in range(LINES):
                at, position = (group, line), self.positions[group, line]
                rescale(scores[at], 0)
                hide(scores[at], first_visible(position, window) - start, position + 1 - start)
                shrinks[at] = weigh(scores[at], self.top[at], self.total[at])
                rescale(scores[at], 1)

        def add_values(group, begin, end):
            sums = self.accumulator[group]

            def earlier(line, place):
                return vector_at(sums[line], place) * shrinks[group, line]

            for first in range(0, whole, wide):
                add_products(sums, first, VECTORS, earlier, scores[group], values, begin, end, next_keys)
            for first in range(whole, self.width, 16):
                add_products(sums, first, 16 // LANES, earlier, scores[group], values, begin, end, next_keys)

        for stage in (find_scores, find_weights, add_values):
            for group in range(groups):
                begin, end = self.seen(group, start, window)
                if begin < end:
                    stage(group, begin, end)

    def finish(self, number, target, sink):
        """Gives log2 of the sum of its weights."""
        at = (number // LINES, number % LINES)
        factor, log_total = with_sink(self.top[at][0], fold_lanes(self.total[at][0], add), sink)
        for i in range(0, self.width, LANES):
            T.store(target[i], vector_at(self.accumulator[at], i) * factor)
        return log_total


@bl.kernel
def attend(
    heads: T.Dense[T.float32, 3],
    keys: T.Dense[T.any, 4],
    values: T.Dense[T.any, 4],
    scales: T.Dense[T.float32, 4],
    places: Places,
    tiles: T.Dense[T.int32, 2],
    result: Result,
    longest_tile: T.int32,
    window: T.int32,
    scale: T.float32,
):
    """A tile is the first row and the count of some neighbours in a sequence."""
    key_heads, width, splits = keys.shape[1], T.int32(heads.shape[2]), result.splits()
    G = T.int32(result.out.shape[1] // key_heads)
    with T.grid(splits * T.cdiv(longest_tile * G, IN_BLOCK), key_heads, len(tiles)) as (block, head, tile):
        first_row, split, first = tiles[tile, 0], block % splits, block // splits * IN_BLOCK
        count = min(tiles[tile, 1] * G - first, IN_BLOCK)

        def place_of(number):
            return first_row + (first + number) // G, head * G + (first + number) % G

        if count > 0:
            queries, groups = Queries(width), T.cdiv(count, LINES)
            for number in range(groups * LINES):
                row, query = place_of(min(number, count - 1))
                queries.start(number, heads[row, query], places.position(row), scale * LOG2_E)
            oldest, newest = first_visible(queries.positions[0, 0], window), queries.positions[groups - 1, LINES - 1]
            begin, end = split_range(oldest, newest + 1, split, splits, PAGE, 1)
            for step in range(begin, end):
                page, next_page = [places.page(first_row, at * PAGE) for at in (step, min(step + 1, end - 1))]
                matrices = (keys[page, head], values[page, head], keys[next_page, head], scales[page, head])
                queries.add_page(groups, *matrices, step * PAGE, window)
            for number in range(count):
                row, query = place_of(number)
                sink = result.sink(query, split)
                if splits == 1:
                    queries.finish(number, result.out[row, query], sink)
                else:
                    log_total = queries.finish(number, result.parts[row, query, split], sink)
                    result.log_totals[row, query, split] = log_total
