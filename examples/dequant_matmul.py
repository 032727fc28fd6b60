"""y = x @ w.T for int4 weights with a scale for each group of columns.

It computes the transpose, so that the decoded weights go from registers straight to the tensor cores.
"""

from typing import TypeAlias

import bitlathe as bl
import bitlathe.lang as T

Matrix: TypeAlias = T.Tensor[T.float16, 2]


@bl.kernel
def dequant_matmul(x: Matrix, w: T.Tensor[T.int4, 2], scales: Matrix, y: Matrix, group: T.const = 128) -> None:
    (M, K), N, BM, BN = x.shape, w.shape[0], 64, 64
    assert w.shape == (N, K) and scales.shape == (N, T.cdiv(K, group)) and y.shape == (M, N)
    with T.grid(T.cdiv(N, BN), T.cdiv(M, BM), threads=128) as (n, m):
        tokens, codes = T.shared((BM, group), x.dtype), T.shared((BN, group), w.dtype)
        sums = T.zeros((BN, BM), T.float32)
        for k in T.pipelined(T.cdiv(K, group), stages=3):
            T.copy(x[m * BM, k * group], tokens)
            T.copy(w[n * BN, k * group], codes)
            weights = T.dequantize(codes, T.read(scales[n * BN, k], (BN, 1)), dtype=x.dtype)
            T.gemm(weights, tokens, sums, transpose_b=True)
        T.copy(T.transpose(sums), y[m * BM, n * BN])


if __name__ == "__main__":
    import numpy as np
    from harness import check, launch, normal, rng

    levels, scales = rng.integers(-8, 8, (72, 384)), normal(72, 3)
    packed = (levels[:, ::2] & 15 | levels[:, 1::2] << 4 & 240).astype(np.uint8)
    x, y = normal(70, 384), np.empty((70, 72), np.float16)
    launch(dequant_matmul, x, packed, scales, y)
    check("dequant_matmul", y, x @ (levels * np.repeat(scales, 128, axis=1)).T)
