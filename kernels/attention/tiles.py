"""Attention on any GPU, at the upper level: `rotate` fills the cache, and the other two read it.

The cache is [pages, key heads, PAGE, D].
"""

import bitlathe as bl
import bitlathe.lang as T
from bitlathe.kernels.attention.operands import (
    LOG2_E,
    NO_SCORE,
    PAGE,
    Places,
    Result,
    Rope,
    first_visible,
    rotated,
    split_range,
)
from bitlathe.kernels.instructions.ptx import dependent_launch_wait, launch_dependents


@bl.kernel
def rotate(
    heads: T.Dense[T.any, 3],
    keys: T.Dense[T.any, 4],
    values: T.Dense[T.any, 4],
    places: Places,
    rope: Rope,
    shape: T.const,
):
    """Queries are rotated in place. Here the cache has its axes in the order [pages, PAGE, key heads, D]."""
    queries, shared, D, pairs = shape.queries, shape.keys, shape.width, shape.pairs
    spans = [(0, pairs), (pairs, pairs), (2 * pairs, D - 2 * pairs)][: 2 if 2 * pairs == D else 3]
    with T.grid(len(heads), threads=128) as row:
        launch_dependents()
        dependent_launch_wait()
        position = places.position(row)
        if position >= 0:
            page, slot = places.page(row, position), position % PAGE
            turns = T.shared((2, pairs), T.float32)
            for pair in T.parallel(pairs):
                turns[0, pair], turns[1, pair] = rope.turn(places, row, pair)

            def finish(first, count, norm, target):
                parts = [T.read(heads[row, first, start], (count, length), T.float32) for start, length in spans]
                if rope.has_norm():
                    factor = rope.inverse_rms(sum(T.sum(part * part, axis=1) for part in parts), D)
                    for part, (start, length) in zip(parts, spans):
                        part *= factor * T.read(rope.norm_weights[norm, start], (1, length))
                for head, pair in T.parallel(count, pairs):
                    both = rotated(parts[0][head, pair], parts[1][head, pair], turns[0, pair], turns[1, pair])
                    parts[0][head, pair], parts[1][head, pair] = both
                for part, (start, _) in zip(parts, spans):
                    T.copy(part, target[0, start])

            T.copy(T.read(heads[row, queries + shared, 0], (shared, D)), values[page, slot, 0, 0])
            finish(queries, shared, 1, keys[page, slot])
            finish(0, queries, 0, heads[row])
            # Whole tiles of values are multiplied, so those past a sequence's end must be finite.
            if (
                row + 1 == len(heads)
                or places.position(row + 1) < 0
                or places.first_page(row + 1) != places.first_page(row)
            ):
                for unused in range(slot + 1, PAGE):
                    T.copy(T.zeros((shared, D), values.dtype), values[page, unused, 0, 0])


def attend(queries, keys, values, places, row, head, steps, positions, bounds, window, scale, plan):
    """The online softmax over `steps` of plan.keys positions. positions() are the queries', within `bounds`.

    Gives the weighted sums of the values, the sums of the weights, and log2 of the weights' unit.
    """
    (BM, D), BN = queries.shape, plan.keys
    key_tile, value_tile = T.shared((BN, D), keys.dtype), T.shared((BN, D), keys.dtype)
    accumulator, total = T.zeros((BM, D), T.float32), T.zeros((BM, 1), T.float32)
    top = T.full((BM, 1), NO_SCORE, T.float32)
    for step in T.pipelined(steps[0], steps[1], stages=plan.stages):
        first = step * BN
        page = places.page(row, first)
        T.copy(keys[page, head, first % PAGE, 0], key_tile)
        T.copy(values[page, head, first % PAGE, 0], value_tile)
        scores = T.zeros((BM, BN), T.float32)
        T.gemm(queries, key_tile, scores, transpose_b=True)
        if first + BN - 1 > bounds[0] or first <= bounds[1] - window:
            distances = positions() - first - T.indices((BM, BN))[1]
            scores = T.where((distances >= 0) & (distances < window), scores, -T.inf)
        new_top = max(top, T.max(scores, axis=1) * scale)
        weights = T.exp2(T.fma(scores, scale, -new_top))
        shrink, top = T.exp2(top - new_top), new_top
        total = total * shrink + T.sum(weights, axis=1)
        accumulator *= shrink
        T.gemm(T.cast(weights, keys.dtype), value_tile, accumulator)
    return accumulator, total, top


def store_rows(tile, count, matrix, first):
    for i, column in T.parallel(tile.shape):
        if i < count:
            matrix[first + i, column] = tile[i, column]


@bl.kernel
def prefill(
    q: T.Dense[T.any, 3],
    keys: T.Dense[T.any, 4],
    values: T.Dense[T.any, 4],
    places: Places,
    tiles: T.Dense[T.int32, 2],
    out: T.Dense[T.any, 3],
    window: T.int32,
    scale: T.float32,
    plan: T.const,
):
    """`q` and `out` are [heads, rows, D]. A tile is the first row and the count of some neighbours in a sequence."""
    BM, BN, D = plan.queries, plan.keys, plan.width
    with T.grid(len(q), len(tiles), threads=plan.threads) as (head, tile):
        first, count = tiles[tile, 0], tiles[tile, 1]
        if count > 0:
            lowest = places.position(first)

            def positions():
                return lowest + T.indices((BM, 1))[0]

            queries = T.shared((BM, D), q.dtype)
            T.copy(q[head, first, 0], queries)
            steps = (first_visible(lowest, window) // BN, T.cdiv(lowest + count, BN))
            key_head, bounds = head // T.int32(len(q) // keys.shape[1]), (lowest, lowest + count - 1)
            accumulator, total, _ = attend(
                queries, keys, values, places, first, key_head, steps, positions, bounds, window, scale * LOG2_E, plan
            )
            T.copy(accumulator * (1 / total), queries)
            if count == BM:
                T.copy(queries, out[head, first, 0])
            else:
                store_rows(queries, count, out[head], first)


@bl.kernel
def decode(
    heads: T.Dense[T.any, 3],
    keys: T.Dense[T.any, 4],
    values: T.Dense[T.any, 4],
    places: Places,
    result: Result,
    window: T.int32,
    scale: T.float32,
    plan: T.const,
):
    """Each row is of another sequence. A tile has `plan.group` of its queries, which share their keys."""
    BM, BN, D, G = plan.queries, plan.keys, plan.width, plan.group
    rows, query_heads, _ = result.out.shape
    with T.grid(result.splits(), query_heads // G, rows, threads=plan.threads) as (split, group, row):
        position = places.position(row)
        if position >= 0:

            def positions():
                return position

            queries = T.shared((BM, D), heads.dtype)
            T.copy(heads[row, group * G, 0], queries)
            steps = split_range(first_visible(position, window), position + 1, split, result.splits(), BN, 2)
            key_head, bounds = group * G // T.int32(query_heads // keys.shape[1]), (position, position)
            accumulator, total, top = attend(
                queries, keys, values, places, row, key_head, steps, positions, bounds, window, scale * LOG2_E, plan
            )
            means, logs = accumulator * (1 / total), top + T.log2(total)
            if result.splits() == 1:
                store_rows(means, G, result.out[row], group * G)
            else:
                for i, column in T.parallel(BM, D):
                    if i < G:
                        result.parts[row, group * G + i, split, column] = means[i, column]
                for i, j in T.parallel(BM, 1):
                    if i < G:
                        result.log_totals[row, group * G + i, split] = logs[i, j]
