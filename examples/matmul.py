"""c = a @ b in float16, with sums in float32."""

from typing import TypeAlias

import bitlathe as bl
import bitlathe.lang as T

Matrix: TypeAlias = T.Tensor[T.float16, 2]


@bl.kernel
def matmul(a: Matrix, b: Matrix, c: Matrix, BM: T.const = 128, BN: T.const = 256, stages: T.const = 3) -> None:
    (M, K), N, BK, BAND = a.shape, b.shape[1], 64, 8
    assert b.shape == (K, N) and c.shape == (M, N)
    # Blocks go down bands of rows, so that those which run together share their tiles in the L2 cache.
    with T.grid(BAND, T.cdiv(N, BN), T.cdiv(M, BAND * BM), threads=256) as (row, n, band):
        m = band * BAND + row
        if m * BM < M:
            left, right = T.shared((BM, BK), a.dtype), T.shared((BK, BN), b.dtype)
            sums = T.zeros((BM, BN), T.float32)
            for k in T.pipelined(T.cdiv(K, BK), stages=stages):
                T.copy(a[m * BM, k * BK], left)
                T.copy(b[k * BK, n * BN], right)
                T.gemm(left, right, sums)
            result = T.shared((BM, BN), c.dtype)  # it takes the place of `right`, and lets rows leave whole
            T.copy(sums, result)
            T.copy(result, c[m * BM, n * BN])


if __name__ == "__main__":
    import numpy as np
    from harness import check, launch, normal

    a, b, c = normal(150, 200), normal(200, 264), np.empty((150, 264), np.float16)
    launch(matmul, a, b, c, BN=128)
    check("matmul", c, a.astype(np.float64) @ b)
