"""Multi-head latent attention for one new token. All heads share one cache, whose latent part is keys and values both.

As in decode_attention.py, blocks take parts of the cache, and its `join` adds them up.
"""

from typing import TypeAlias

import bitlathe as bl
import bitlathe.lang as T

Rows: TypeAlias = T.Tensor[T.float16, 3]  # [batch, heads or tokens, latent + rotary]


@bl.kernel
def mla_decode(
    q: Rows,
    cache: Rows,
    lengths: T.Tensor[T.int32, 1],
    parts: T.Tensor[T.float32, 4],
    log_totals: T.Tensor[T.float32, 3],
    scale: T.float32,
    D: T.const = 512,
    R: T.const = 64,
    BH: T.const = 64,
    BN: T.const = 64,
) -> None:
    batch, splits, heads, _ = parts.shape
    assert q.shape == (batch, heads, D + R) and cache.shape == (batch, cache.shape[1], D + R) and len(lengths) == batch
    assert parts.shape[3] == D and log_totals.shape == parts.shape[:3]
    with T.grid(T.cdiv(heads, BH), splits, batch, threads=256) as (h, split, b):
        queries, rotary_queries = T.shared((BH, D), q.dtype), T.shared((BH, R), q.dtype)
        latent, rotary = T.shared((BN, D), q.dtype), T.shared((BN, R), q.dtype)
        T.copy(q[b, h * BH, 0], queries)
        T.copy(q[b, h * BH, D], rotary_queries)
        sums, top = T.zeros((BH, D), T.float32), T.full((BH, 1), -T.inf, T.float32)
        total, length = T.zeros((BH, BN), T.float32), lengths[b]
        steps = T.cdiv(length, BN)
        for n in T.pipelined(steps * split // splits, steps * (split + 1) // splits):
            T.copy(cache[b, n * BN, 0], latent)
            T.copy(cache[b, n * BN, D], rotary)
            scores = T.zeros((BH, BN), T.float32)
            T.gemm(queries, latent, scores, transpose_b=True)
            T.gemm(rotary_queries, rotary, scores, transpose_b=True)
            scores = T.where(n * BN + T.indices((1, BN))[1] < length, scores * scale, -T.inf)
            new_top = max(top, T.max(scores, axis=1))
            weights, shrink, top = T.exp(scores - new_top), T.exp(top - new_top), new_top
            total = total * shrink + weights
            sums *= shrink
            T.gemm(T.cast(weights, q.dtype), latent, sums)
        in_rows = T.shared((BH, BN), T.float32)  # from here the sum needs no further shared memory
        T.copy(total, in_rows)
        whole = T.sum(in_rows, axis=1)
        T.copy(sums * T.where(whole > 0, 1 / whole, 0), parts[b, split, h * BH, 0])
        T.copy(top + T.log(whole), log_totals[b, split, h * BH :])


if __name__ == "__main__":
    import numpy as np
    from decode_attention import join
    from harness import attention, check, launch, normal

    q, cache, lengths = normal(2, 20, 80), normal(2, 100, 80), np.array([100, 33], np.int32)
    parts, log_totals = np.empty((2, 1, 3, 20, 64), np.float32), np.empty((2, 1, 3, 20), np.float32)
    out = np.empty((2, 1, 20, 64), np.float16)
    launch(mla_decode, q, cache, lengths, parts[:, 0], log_totals[:, 0], 80**-0.5, D=64, R=16, BN=32)
    launch(join, parts, log_totals, out)
    cached = np.arange(100) < lengths[:, None, None, None]
    check("mla_decode", out, attention(q[:, None], cache[:, None], cache[:, None, :, :64], cached))
