"""Attention on any GPU, at the upper level: `rotate` fills the cache, and the other two read it.

The cache is [pages, key heads, PAGE, D].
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
from bitlathe.kernels.instructions.ptx import dependent_launch_wait, launch_dependents


@bl.kernel
def rotate(
    heads: T.Dense[T.any, 3],
    keys: T.Dense[T.any, 4],
    values: T.Dense[T.any, 4],
    scales: T.Tensor[T.float32, 4],
    places: Places,
    rope: Rope,
    shape: T.const,
):
    """Queries are rotated in place. Here the cache and its scales have PAGE for their second axis.

    A row that only fills up the step has no page, so its stores are clipped. Intel's OpenCL compiler drops a branch
    around the whole body.
    """
    queries, shared, D, pairs = shape.queries, shape.keys, shape.width, shape.pairs
    spans = [(0, pairs), (pairs, pairs), (2 * pairs, D - 2 * pairs)][: 2 if 2 * pairs == D else 3]
    with T.grid(len(heads), threads=128) as row:
        launch_dependents()
        dependent_launch_wait()
        position = places.position(row)
        page, slot = places.page(row, max(position, 0)) if position >= 0 else -1, position % PAGE
        turns = T.shared((2, pairs), T.float32)
        for pair in T.parallel(pairs):
            turns[0, pair], turns[1, pair] = rope.turn(places, row, pair)

        def prepared(first, count, kind):
            parts = [T.read(heads[row, first, start], (count, length), T.float32) for start, length in spans]
            if kind < shape.norms:
                factor = rope.inverse_rms(sum(T.sum(part * part, axis=1) for part in parts), D)
                for part, (start, length) in zip(parts, spans):
                    part *= factor * T.read(rope.norm_weights[kind, start], (1, length))
            if kind != VALUE:
                for head, pair in T.parallel(count, pairs):
                    both = rotated(parts[0][head, pair], parts[1][head, pair], turns[0, pair], turns[1, pair])
                    parts[0][head, pair], parts[1][head, pair] = both
            return parts

        def store(parts, target):
            for part, (start, _) in zip(parts, spans):
                T.copy(part, target[0, start])

        def store_in_cache(parts, cache, half):
            if cache.dtype == T.int8:
                tops = [T.max(abs(part), axis=1) for part in parts]
                scale = int8_scale(max(max(tops[0], tops[1]), tops[-1]) + 0 * sum(tops))  # `max` may drop a NaN
                T.copy(scale, scales[page, slot, 0, half])
                store([T.round(part * (1 / scale)) for part in parts], cache[page, slot])
            else:
                store(parts, cache[page, slot])

        store(prepared(0, queries, QUERY), heads[row])
        if shared > 0:
            store_in_cache(prepared(queries, shared, KEY), keys, 0)
            store_in_cache(prepared(queries + shared, shared, VALUE), values, 1)
            # Whole tiles of values are multiplied, so those past a sequence's end must be finite.
            for unused in range(slot + 1, 0 if places.are_neighbours(row, row + 1) else PAGE):
                T.copy(T.zeros((shared, D), values.dtype), values[page, unused, 0, 0])
                if values.dtype == T.int8:
                    T.copy(T.zeros((shared, 2), T.float32), scales[page, unused, 0, 0])


class Past:
    keys: T.Dense[T.any, 4]
    values: T.Dense[T.any, 4]
    scales: T.Dense[T.float32, 4]

    def decoded(self, tile, page, head, half, first, dtype):
        if tile.dtype != T.int8:
            return tile
        scales = T.transpose(T.read(self.scales[page, head, half, first % PAGE], (1, tile.shape[0])))
        decoded = T.shared(tile.shape, dtype)
        T.copy(T.cast(tile, T.float32) * scales, decoded)
        return decoded


def attend(queries, past, places, row, head, steps, positions, bounds, window, scale, plan):
    """The online softmax over `steps` of plan.keys positions. positions() are the queries', within `bounds`.

    Gives the weighted sums of the values, the sums of the weights, and log2 of the weights' unit.
    """
    (BM, D), BN, keys, values = queries.shape, plan.keys, past.keys, past.values
    key_tile, value_tile = T.shared((BN, D), keys.dtype), T.shared((BN, D), keys.dtype)
    accumulator, total = T.zeros((BM, D), T.float32), T.zeros((BM, 1), T.float32)
    top = T.full((BM, 1), NO_SCORE, T.float32)
    for step in T.pipelined(steps[0], steps[1], stages=plan.stages):
        first = step * BN
        page = places.page(row, first)
        T.copy(keys[page, head, first % PAGE, 0], key_tile)
        T.copy(values[page, head, first % PAGE, 0], value_tile)
        scores = T.zeros((BM, BN), T.float32)
        T.gemm(queries, past.decoded(key_tile, page, head, 0, first, queries.dtype), scores, transpose_b=True)
        if first + BN - 1 > bounds[0] or first <= bounds[1] - window:
            distances = positions() - first - T.indices((BM, BN))[1]
            scores = T.where((distances >= 0) & (distances < window), scores, -T.inf)
        new_top = max(top, T.max(scores, axis=1) * scale)
        weights = T.exp2(T.fma(scores, scale, -new_top))
        shrink, top = T.exp2(top - new_top), new_top
        total = total * shrink + T.sum(weights, axis=1)
        accumulator *= shrink
        T.gemm(
            T.cast(weights, queries.dtype), past.decoded(value_tile, page, head, 1, first, queries.dtype), accumulator
        )
    return accumulator, total, top


def store_rows(tile, count, matrix, first):
    for i, column in T.parallel(tile.shape):
        if i < count:
            matrix[first + i, column] = tile[i, column]


@bl.kernel
def prefill(
    q: T.Dense[T.any, 3],
    past: Past,
    places: Places,
    tiles: T.Dense[T.int32, 2],
    out: T.Dense[T.any, 3],
    sinks: T.Dense[T.float32, 2],
    longest_tile: T.int32,
    window: T.int32,
    scale: T.float32,
    plan: T.const,
):
    """`q` and `out` are [heads, rows, D]. A tile is the first row and the count of some neighbours in a sequence."""
    BM, BN, D = plan.queries, plan.keys, plan.width
    with T.grid(len(q), len(tiles), T.cdiv(longest_tile, BM), threads=plan.threads) as (head, tile, part):
        first, count = tiles[tile, 0] + part * BM, min(tiles[tile, 1] - part * BM, BM)
        if count > 0:
            lowest = places.position(first)

            def positions():
                return lowest + T.indices((BM, 1))[0]

            queries = T.shared((BM, D), q.dtype)
            T.copy(q[head, first, 0], queries)
            steps = (first_visible(lowest, window) // BN, T.cdiv(lowest + count, BN))
            key_head, bounds = head // T.int32(len(q) // past.keys.shape[1]), (lowest, lowest + count - 1)
            accumulator, total, top = attend(
                queries, past, places, first, key_head, steps, positions, bounds, window, scale * LOG2_E, plan
            )
            factors, _ = with_sink(top, total, sinks[head, 0] if len(sinks) > 0 else -T.inf)
            T.copy(accumulator * factors, queries)
            if count == BM:
                T.copy(queries, out[head, first, 0])
            else:
                store_rows(queries, count, out[head], first)


@bl.kernel
def decode(
    heads: T.Dense[T.any, 3],
    past: Past,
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
            key_head, bounds = group * G // T.int32(query_heads // past.keys.shape[1]), (position, position)
            accumulator, total, top = attend(
                queries, past, places, row, key_head, steps, positions, bounds, window, scale * LOG2_E, plan
            )
            sinks = T.read(result.sinks[group * G if split == 0 else query_heads, 0], (BM, 1), fill=-T.inf)
            factors, logs = with_sink(top, total, sinks)
            means = accumulator * factors
            if result.splits() == 1:
                store_rows(means, G, result.out[row], group * G)
            else:
                for i, column in T.parallel(BM, D):
                    if i < G:
                        result.parts[row, group * G + i, split, column] = means[i, column]
                for i, j in T.parallel(BM, 1):
                    if i < G:
                        result.log_totals[row, group * G + i, split] = logs[i, j]
