"""Causal attention with grouped heads, on arrays [batch, heads, tokens, width]. The scores never reach memory."""

from typing import TypeAlias

import bitlathe as bl
import bitlathe.lang as T

Heads: TypeAlias = T.Tensor[T.any, 4]
LOG2_E = 1.4426950408889634


@bl.kernel
def flash_attention(
    q: Heads, k: Heads, v: Heads, out: Heads, D: T.const = 128, BM: T.const = 128, BN: T.const = 128
) -> None:
    batch, heads, tokens, _ = q.shape
    assert q.shape[3] == D and out.shape == q.shape and heads % k.shape[1] == 0
    assert k.shape == v.shape == (batch, k.shape[1], tokens, D)
    blocks, scale, BAND = T.cdiv(tokens, BM), LOG2_E / D**0.5, 8
    # The longest rows of a few heads start first. So the last blocks are short, and keys stay in the L2 cache.
    with T.grid(BAND, blocks, T.cdiv(batch * heads, BAND), threads=2 * BM) as (place, block, band):
        b, head = (band * BAND + place) // heads, (band * BAND + place) % heads
        if b < batch:
            first = T.int32(blocks - 1 - block) * BM
            shared_head = head // (heads // k.shape[1])
            queries, keys, values = T.shared((BM, D), q.dtype), T.shared((BN, D), q.dtype), T.shared((BN, D), q.dtype)
            T.copy(q[b, head, first, 0], queries)
            sums, total = T.zeros((BM, D), T.float32), T.zeros((BM, 1), T.float32)
            top = T.full((BM, 1), -T.inf, T.float32)
            for n in T.pipelined(T.cdiv(first + BM, BN), stages=2):
                T.copy(k[b, shared_head, n * BN, 0], keys)
                T.copy(v[b, shared_head, n * BN, 0], values)
                scores = T.zeros((BM, BN), T.float32)
                T.gemm(queries, keys, scores, transpose_b=True)
                if (n + 1) * BN > first:
                    rows, columns = T.indices((BM, BN))
                    scores = T.where(first + rows >= n * BN + columns, scores, -T.inf)
                new_top = max(top, T.max(scores, axis=1) * scale)
                weights = T.exp2(T.fma(scores, scale, -new_top))
                shrink, top = T.exp2(top - new_top), new_top
                total = total * shrink + T.sum(weights, axis=1)
                sums *= shrink
                T.gemm(T.cast(weights, q.dtype), values, sums)
            T.copy(sums * (1 / total), queries)
            T.copy(queries, out[b, head, first, 0])


if __name__ == "__main__":
    import numpy as np
    from harness import attention, check, launch, normal

    q, k, v = normal(1, 2, 200, 64), normal(1, 1, 200, 64), normal(1, 1, 200, 64)
    out = np.empty_like(q)
    launch(flash_attention, q, k, v, out, D=64, BN=32)
    check("flash_attention", out, attention(q, k, v, np.tri(200, dtype=bool)))
