"""The rows of x lie in groups of any sizes, and each group is multiplied by a matrix of its own, as experts do."""

from typing import TypeAlias

import bitlathe as bl
import bitlathe.lang as T

Matrix: TypeAlias = T.Tensor[T.float16, 2]


@bl.kernel
def grouped_matmul(
    x: Matrix,
    w: T.Tensor[T.float16, 3],
    ends: T.Tensor[T.int32, 1],
    y: Matrix,
    groups: T.const = 16,
    BM: T.const = 128,
    BN: T.const = 256,
    stages: T.const = 3,
) -> None:
    """w is [groups, N, K], and `ends` has the row after each group's last."""
    (M, K), N, BK = x.shape, w.shape[1], 64
    assert w.shape == (groups, N, K) and y.shape == (M, N) and len(ends) == groups
    with T.grid(T.cdiv(N, BN), T.cdiv(M, BM) + groups, threads=256) as (n, m):
        group, first, end, start, tiles_before = 0, 0, 0, 0, 0
        for each in T.unroll(groups):  # unrolled, a producer warp can follow it
            stop = ends[each]
            if m >= tiles_before:
                group, first, end = each, start + (m - tiles_before) * BM, stop
            start, tiles_before = stop, tiles_before + T.cdiv(stop - start, BM)
        if first >= end:
            return
        left, right, sums = T.shared((BM, BK), x.dtype), T.shared((BN, BK), w.dtype), T.zeros((BM, BN), T.float32)
        for k in T.pipelined(T.cdiv(K, BK), stages=stages):
            T.copy(x[first, k * BK], left)
            T.copy(w[group, n * BN, k * BK], right)
            T.gemm(left, right, sums, transpose_b=True)
        result = T.shared((BM, BN), y.dtype)
        T.copy(sums, result)
        if first + BM <= end:
            T.copy(result, y[first, n * BN])
        else:
            T.copy(result, y[first, n * BN], mask=first + T.indices((BM, 1))[0] < end)


if __name__ == "__main__":
    import numpy as np
    from harness import check, launch, normal

    x, w, ends, y = normal(150, 136), normal(4, 72, 136), np.array([70, 70, 73, 150], np.int32), normal(150, 72)
    launch(grouped_matmul, x, w, ends, y, groups=4, BM=64, BN=64)
    parts = zip(np.split(x.astype(np.float64), ends[:-1]), w, strict=True)
    check("grouped_matmul", y, np.concatenate([rows @ matrix.T for rows, matrix in parts]))
