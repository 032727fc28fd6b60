"""One new token of each sequence attends to a cache of int8 keys and values, which has a scale for each token.

The cache is split among blocks, so that a small batch fills the device. A second kernel joins their parts.
"""

from typing import TypeAlias

import bitlathe as bl
import bitlathe.lang as T

Cache: TypeAlias = T.Tensor[T.int8, 4]  # [batch, heads, tokens, width]
Scales: TypeAlias = T.Tensor[T.float32, 3]  # one for each token
Parts: TypeAlias = T.Tensor[T.float32, 5]  # [batch, heads, splits, queries of one head, width]


@bl.kernel
def attend(
    q: T.Tensor[T.float16, 4],
    k: Cache,
    k_scales: Scales,
    v: Cache,
    v_scales: Scales,
    lengths: T.Tensor[T.int32, 1],
    parts: Parts,
    log_totals: Parts,
    D: T.const = 64,
) -> None:
    (batch, heads, splits, group, _), G, BN = parts.shape, 16, 64
    assert q.shape == (batch, heads, group, D) and group <= G and parts.shape[4] == D and len(lengths) == batch
    assert k.shape == v.shape == (batch, heads, k.shape[2], D) and k_scales.shape == v_scales.shape == k.shape[:3]
    assert log_totals.shape == (batch, heads, splits, group, 1)
    with T.grid(splits, heads, batch, threads=128) as (split, head, b):
        length = lengths[b]
        assert 0 < length <= k.shape[2], "a sequence is empty, or longer than the cache"
        queries, keys, values = T.shared((G, D), q.dtype), T.shared((BN, D), k.dtype), T.shared((BN, D), v.dtype)
        T.copy(q[b, head], queries)
        sums, total, top = T.zeros((G, D), T.float32), T.zeros((G, 1), T.float32), T.full((G, 1), -T.inf, T.float32)
        steps = T.cdiv(length, BN)
        for n in T.pipelined(steps * split // splits, steps * (split + 1) // splits, stages=3):
            T.copy(k[b, head, n * BN, 0], keys)
            T.copy(v[b, head, n * BN, 0], values)
            scores = T.zeros((G, BN), T.float32)
            T.gemm(queries, T.cast(keys, q.dtype), scores, transpose_b=True)
            is_cached = n * BN + T.indices((G, BN))[1] < length
            scores = T.where(is_cached, scores * T.read(k_scales[b, head, n * BN], (1, BN)) / D**0.5, -T.inf)
            new_top = max(top, T.max(scores, axis=1))
            weights, shrink, top = T.exp(scores - new_top), T.exp(top - new_top), new_top
            total = total * shrink + T.sum(weights, axis=1)
            sums *= shrink
            weights = T.where(is_cached, weights * T.read(v_scales[b, head, n * BN], (1, BN)), 0)
            T.gemm(T.cast(weights, q.dtype), T.cast(values, q.dtype), sums)
        T.copy(T.where(total > 0, sums / total, 0), parts[b, head, split])
        T.copy(top + T.log(total), log_totals[b, head, split])


@bl.kernel
def join(parts: Parts, log_totals: Parts, out: T.Tensor[T.float16, 4], D: T.const = 64) -> None:
    (batch, heads, splits, group, _), G = parts.shape, 16
    assert out.shape == (batch, heads, group, D) and group <= G and log_totals.shape[:4] == parts.shape[:4]
    with T.grid(heads, batch, threads=128) as (head, b):
        top = T.full((G, 1), -T.inf, T.float32)
        for split in range(splits):
            top = max(top, T.read(log_totals[b, head, split], (G, 1)))
        sums, total = T.zeros((G, D), T.float32), T.zeros((G, 1), T.float32)
        for split in range(splits):
            share = T.exp(T.read(log_totals[b, head, split], (G, 1)) - top)
            sums += share * T.read(parts[b, head, split], (G, D))
            total += share
        T.copy(sums / total, out[b, head])


if __name__ == "__main__":
    import numpy as np
    from harness import attention, check, launch, normal, rng

    q, lengths = normal(2, 2, 4, 64), np.array([300, 70], np.int32)
    k, v = rng.integers(-128, 128, (2, 2, 2, 320, 64), np.int8)
    k_scales, v_scales = rng.uniform(0.005, 0.02, (2, 2, 2, 320)).astype(np.float32)
    parts, log_totals = np.empty((2, 2, 3, 4, 64), np.float32), np.empty((2, 2, 3, 4, 1), np.float32)
    out = np.empty_like(q)
    launch(attend, q, k, k_scales, v, v_scales, lengths, parts, log_totals)
    launch(join, parts, log_totals, out)
    cached = np.arange(320) < lengths[:, None, None, None]
    check("decode_attention", out, attention(q, k * k_scales[..., None], v * v_scales[..., None], cached))
