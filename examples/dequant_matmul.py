"""y = x @ w.T for int4 weights with a scale for each group of columns.

It computes the transpose, so that the decoded weights go from registers straight to the tensor cores. For few
tokens, `splits` blocks of a cluster each take a part of K, which needs sm_90.
"""

from typing import TypeAlias

import bitlathe as bl
import bitlathe.lang as T

Matrix: TypeAlias = T.Tensor[T.float16, 2]


@bl.kernel
def dequant_matmul(
    x: Matrix,
    w: T.Tensor[T.int4, 2],
    scales: Matrix,
    y: Matrix,
    BM: T.const = 64,
    BN: T.const = 64,
    BK: T.const = 128,
    splits: T.const = 1,
    stages: T.const = 3,
    group: T.const = 128,
) -> None:
    (M, K), N, G, steps = x.shape, len(w), BK // group, T.int32(T.cdiv(x.shape[1], BK))
    assert w.shape == (N, K) and scales.shape == (N, T.cdiv(K, group)) and y.shape == (M, N)
    assert BK in (group, 2 * group, 4 * group, 8 * group)
    blocks = splits, T.cdiv(N, BN), T.cdiv(M, BM)
    with T.grid(*blocks, threads=2 * BN, cluster=splits, resident=64 * splits // BN) as (split, n, m):
        T.wait_for_predecessor()
        tokens, codes, sums = T.shared((BM, BK), x.dtype), T.shared((BN, BK), w.dtype), T.zeros((BN, BM), T.float32)
        table = T.shared((BN, 16), scales.dtype)  # more scales than a step needs, as a short row cannot run ahead
        for k in T.pipelined(steps * split // splits, steps * (split + 1) // splits, stages=stages):
            T.copy(x[m * BM, k * BK], tokens)
            T.copy(w[n * BN, k * BK], codes)
            T.copy(scales[n * BN, k * G // 16 * 16], table)
            weights = T.dequantize(codes, T.read(table[0, k * G % 16], (BN, G)), dtype=x.dtype)
            T.gemm(weights, tokens, sums, transpose_b=True)
        T.launch_dependents()
        total = T.cluster_sum(sums)
        if split == 0:
            T.copy(T.transpose(total), y[m * BM, n * BN])


if __name__ == "__main__":
    import numpy as np
    from harness import check, device, launch, normal, rng

    levels, scales = rng.integers(-8, 8, (72, 384)), normal(72, 3)
    packed = (levels[:, ::2] & 15 | levels[:, 1::2] << 4 & 240).astype(np.uint8)
    x, y = normal(70, 384), np.empty((70, 72), np.float16)
    launch(dequant_matmul, x, packed, scales, y, splits=2 if device() == "sim:sm_90" else 1)
    check("dequant_matmul", y, x @ (levels * np.repeat(scales, 128, axis=1)).T)
