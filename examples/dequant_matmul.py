"""y = x @ w.T for a bl.Weight of any format.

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
    w: T.Weight,
    y: Matrix,
    BM: T.const = 64,
    BN: T.const = 64,
    BK: T.const = 128,
    splits: T.const = 1,
    stages: T.const = 3,
) -> None:
    (M, K), N, steps = x.shape, len(w), T.int32(T.cdiv(x.shape[1], BK))
    assert w.shape == (N, K) and y.shape == (M, N)
    blocks = splits, T.cdiv(N, BN), T.cdiv(M, BM)
    with T.grid(*blocks, threads=2 * BN, cluster=splits, resident=64 * splits // BN) as (split, n, m):
        T.wait_for_predecessor()
        tokens, sums = T.shared((BM, BK), x.dtype), T.zeros((BN, BM), T.float32)
        for k in T.pipelined(steps * split // splits, steps * (split + 1) // splits, stages=stages):
            T.copy(x[m * BM, k * BK], tokens)
            T.gemm(T.read(w[n * BN, k * BK], (BN, BK), x.dtype), tokens, sums, transpose_b=True)
        T.launch_dependents()
        total = T.cluster_sum(sums)
        if split == 0:
            T.copy(T.transpose(total), y[m * BM, n * BN])


if __name__ == "__main__":
    import numpy as np
    from harness import check, device, launch, normal

    w, x, y = bl.quantize(normal(72, 384), "int4"), normal(70, 384), np.empty((70, 72), np.float16)
    launch(dequant_matmul, x, w.to(device()), y, splits=2 if device() == "sim:sm_90" else 1)
    check("dequant_matmul", y, x @ w.dequantize().T)
