"""y = x.T. Each thread holds a small square, so both its reads and its writes are vectors."""

import bitlathe as bl
import bitlathe.lang as T


@bl.kernel
def transpose(x: T.Tensor[T.any, 2], y: T.Tensor[T.any, 2], BM: T.const = 32, BN: T.const = 32) -> None:
    M, N = x.shape
    assert y.shape == (N, M)
    with T.grid(T.cdiv(M, BM), T.cdiv(N, BN), threads=128) as (m, n):
        T.copy(T.transpose(T.read(x[m * BM, n * BN], (BM, BN))), y[n * BN, m * BM])


if __name__ == "__main__":
    import numpy as np
    from harness import check, launch, normal

    x, y = normal(200, 72), np.empty((72, 200), np.float16)
    launch(transpose, x, y)
    check("transpose", y, x.T, 0)
