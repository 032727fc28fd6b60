"""c = a @ b.T in e4m3. `a` has a scale for each 128 columns of a row, and `b` one for each block of 128 x 128.

Each block's product is scaled and added in float32, which also spares it the tensor cores' short FP8 sums.
"""

from typing import TypeAlias

import bitlathe as bl
import bitlathe.lang as T

Scales: TypeAlias = T.Tensor[T.float32, 2]


@bl.kernel
def fp8_matmul(
    a: T.Tensor[T.e4m3, 2],
    a_scales: Scales,
    b: T.Tensor[T.e4m3, 2],
    b_scales: Scales,
    c: T.Tensor[T.float16, 2],
    BM: T.const = 128,
    BN: T.const = 128,
    panels: T.const = 2,
    stages: T.const = 3,
) -> None:
    """A block has `panels` of BN columns, which share its tile of `a`. Both scales may be None."""
    (M, K), N, BK, BAND, is_scaled = a.shape, len(b), 128, 8, a_scales is not None
    assert b.shape == (N, K) and c.shape == (M, N)
    if is_scaled:
        assert a_scales.shape == (M, T.cdiv(K, BK)) and b_scales.shape == (T.cdiv(N, BN), T.cdiv(K, BK))
    with T.grid(BAND, T.cdiv(N, panels * BN), T.cdiv(M, BAND * BM), threads=2 * BM) as (row, n, band):
        m = band * BAND + row
        if m * BM >= M:
            return
        left, rights = T.shared((BM, BK), a.dtype), [T.shared((BN, BK), b.dtype) for _ in range(panels)]
        table, totals = T.shared((BM, 8), T.float32), [T.zeros((BM, BN), T.float32) for _ in range(panels)]
        for k in T.pipelined(T.int32(T.cdiv(K, BK)), stages=stages):
            T.copy(a[m * BM, k * BK], left)
            if is_scaled:
                T.copy(a_scales[m * BM, k // 8 * 8], table)  # a single column could not run ahead
                of_a = T.read(table[0, k % 8], (BM, 1))
                of_b = [b_scales[min(n * panels + i, len(b_scales) - 1), k] for i in range(panels)]
            for i in T.unroll(panels):
                T.copy(b[(n * panels + i) * BN, k * BK], rights[i])
                part = T.zeros((BM, BN), T.float32) if is_scaled else totals[i]
                T.gemm(left, rights[i], part, transpose_b=True)
                if is_scaled:
                    T.copy(T.fma(part, of_a * of_b[i], totals[i]), totals[i])
        for i in T.unroll(panels):
            result = T.shared((BM, BN), c.dtype)
            T.copy(totals[i], result)
            T.copy(result, c[m * BM, (n * panels + i) * BN])


if __name__ == "__main__":
    import numpy as np
    from harness import check, device, launch, normal, rng
    from ml_dtypes import float8_e4m3fn

    a, b = normal(70, 384, dtype=float8_e4m3fn), normal(136, 384, dtype=float8_e4m3fn)
    a_scales, b_scales, c = rng.random((70, 3), np.float32), rng.random((2, 3), np.float32), normal(70, 136)
    panels = 2 if device().startswith(("cuda", "sim:sm")) else 1  # other GPUs have less shared memory
    launch(fp8_matmul, a, a_scales, b, b_scales, c, BM=64, panels=panels, stages=2)
    left, right = a_scales.repeat(128, axis=1), np.kron(b_scales, np.ones((128, 128)))[:136]
    check("fp8_matmul", c, (a.astype(np.float64) * left) @ (b.astype(np.float64) * right).T)
