"""A number format of your own: three bits that stand for zero or a signed power of two. One kernel rounds to it, and
another multiplies by it."""

from typing import TypeAlias

import bitlathe as bl
import bitlathe.lang as T

VALUES = (0, 0.5, 1, 2, 4, -0.5, -1, -2)
POWERS = T.codebook(VALUES)
Matrix: TypeAlias = T.Tensor[T.float16, 2]
Packed: TypeAlias = T.Tensor[POWERS, 2]


@bl.kernel
def round_to_powers(w: Matrix, codes: Packed) -> None:
    assert codes.shape == w.shape
    with T.grid(T.cdiv(w.shape[0], 16), T.cdiv(w.shape[1], 128), threads=128) as (n, k):
        T.copy(T.read(w[n * 16, k * 128], (16, 128)), codes[n * 16, k * 128])


@bl.kernel
def multiply(x: Matrix, w: Packed, y: Matrix) -> None:
    (M, K), N = x.shape, w.shape[0]
    assert w.shape == (N, K) and y.shape == (M, N)
    with T.grid(T.cdiv(N, 64), T.cdiv(M, 16), threads=128) as (n, m):
        tokens, codes = T.shared((16, 128), x.dtype), T.shared((64, 128), w.dtype)
        sums = T.zeros((64, 16), T.float32)
        for k in T.pipelined(T.cdiv(K, 128)):
            T.copy(x[m * 16, k * 128], tokens)
            T.copy(w[n * 64, k * 128], codes)
            T.gemm(T.cast(codes, x.dtype), tokens, sums, transpose_b=True)
        T.copy(T.transpose(sums), y[m * 16, n * 64])


if __name__ == "__main__":
    import numpy as np
    from harness import check, launch, normal

    x, w, codes, y = normal(10, 256), normal(70, 256), np.empty((70, 96), np.uint8), np.empty((10, 70), np.float16)
    w[np.isin(np.abs(w), (0.25, 0.75, 1.5, 3))] = 0  # no ties
    launch(round_to_powers, w, codes)
    launch(multiply, x, codes, y)
    rounded = np.array(VALUES)[np.abs(w[..., None] - np.array(VALUES)).argmin(axis=2)]
    check("custom_format", y, x @ rounded.T)
