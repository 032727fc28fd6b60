"""One new token of each sequence attends to a cache of int8 keys and values, which has a scale for each token.

The cache is split among blocks, so that a small batch fills the device. A second kernel joins their parts.
"""

from typing import TypeAlias

import bitlathe as bl
import bitlathe.lang as T

Cache: TypeAlias = T.Tensor[T.int8, 4]  # [batch, heads, tokens, width]
Scales: TypeAlias = T.Tensor[T.float32, 3]  # one for each token
Parts: TypeAlias = T.Tensor[T.float32, 5]  # [batch, heads, splits, queries of one head, width]
LogTotals: TypeAlias = T.Tensor[T.float32, 4]  # the same without the width


@bl.kernel
def attend(
    q: T.Tensor[T.float16, 4],
    k: Cache,
    k_scales: Scales,
    v: Cache,
    v_scales: Scales,
    lengths: T.Tensor[T.int32, 1],
    parts: Parts,
    log_totals: LogTotals,
    D: T.const = 64,
    BN: T.const = 64,
    threads: T.const = 128,
    stages: T.const = 4,
) -> None:
    """The cache is each product's left side, so that it is widened in registers and the queries need few columns."""
    (batch, heads, splits, group, _), G = parts.shape, 8
    assert q.shape == (batch, heads, group, D) and group <= G and parts.shape[4] == D and len(lengths) == batch
    assert k.shape == v.shape == (batch, heads, k.shape[2], D) and k_scales.shape == v_scales.shape == k.shape[:3]
    assert log_totals.shape == parts.shape[:4]
    with T.grid(splits, heads, batch, threads=threads) as (split, head, b):
        T.wait_for_predecessor()
        length = lengths[b] * (lengths[b] <= k.shape[2])  # `join` asserts, as that would slow the products here
        queries, keys, values = T.shared((G, D), q.dtype), T.shared((BN, D), k.dtype), T.shared((BN, D), v.dtype)
        key_scales, value_scales = T.shared(BN, T.float32), T.shared(BN, T.float32)
        T.copy(q[b, head], queries)
        sums, total, top = T.zeros((D, G), T.float32), T.zeros((BN, G), T.float32), T.full((1, G), -T.inf, T.float32)
        steps = T.cdiv(length, BN)
        for n in T.pipelined(steps * split // splits, steps * (split + 1) // splits, stages=stages):
            T.copy(k[b, head, n * BN, 0], keys)
            T.copy(v[b, head, n * BN, 0], values)
            T.copy(k_scales[b, head, n * BN], key_scales)
            T.copy(v_scales[b, head, n * BN], value_scales)
            scores = T.zeros((BN, G), T.float32)
            T.gemm(T.cast(keys, q.dtype), queries, scores, transpose_b=True)
            is_cached = n * BN + T.indices((BN, 1))[0] < length
            scores = T.where(is_cached, scores * T.reshape(key_scales, (BN, 1)) * D**-0.5, -T.inf)
            new_top = max(top, T.max(scores, axis=0))
            weights, shrink, top = T.exp(scores - new_top), T.exp(top - new_top), new_top
            total = total * shrink + weights
            sums *= shrink
            weights = T.where(is_cached, weights * T.reshape(value_scales, (BN, 1)), 0)
            T.gemm(T.cast(values, q.dtype), T.cast(weights, q.dtype), sums, transpose_a=True)
        T.launch_dependents()
        whole = T.sum(total, axis=0)
        T.copy(T.transpose(T.where(whole > 0, sums / whole, 0)), parts[b, head, split])
        T.copy(top + T.log(whole), log_totals[b, head, split])


@bl.kernel
def join(parts: Parts, log_totals: LogTotals, out: T.Tensor[T.float16, 4], S: T.const = 32) -> None:
    (batch, heads, splits, group, width), BD = parts.shape, 64
    assert out.shape == (batch, heads, group, width) and splits <= S and log_totals.shape == parts.shape[:4]
    with T.grid(T.cdiv(width, BD), heads * group, batch, threads=128) as (d, row, b):
        T.wait_for_predecessor()
        head, query = row // group, row % group
        logs = T.read(log_totals[b, head, :, query], (S, 1), fill=-T.inf)
        values = T.read(parts[b, head, :, query, d * BD :], (S, BD))
        top = T.max(logs)
        assert top != -T.inf, "a sequence is empty, or longer than the cache"
        shares = T.exp(logs - top)
        T.copy(T.sum(shares * values, axis=0) / T.sum(shares), out[b, head, query, d * BD])


if __name__ == "__main__":
    import numpy as np
    from harness import attention, check, launch, normal, rng

    q, lengths = normal(2, 2, 4, 64), np.array([300, 70], np.int32)
    k, v = rng.integers(-128, 128, (2, 2, 2, 320, 64), np.int8)
    k_scales, v_scales = rng.uniform(0.005, 0.02, (2, 2, 2, 320)).astype(np.float32)
    parts, log_totals = np.empty((2, 2, 3, 4, 64), np.float32), np.empty((2, 2, 3, 4), np.float32)
    out = np.empty_like(q)
    launch(attend, q, k, k_scales, v, v_scales, lengths, parts, log_totals)
    launch(join, parts, log_totals, out)
    cached = np.arange(320) < lengths[:, None, None, None]
    check("decode_attention", out, attention(q, k * k_scales[..., None], v * v_scales[..., None], cached))
