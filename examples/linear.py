"""A linear layer with int8 weights in the tile language. Run it with: python examples/linear.py --device sim:sm_90"""

import bitlathe as bl
import bitlathe.lang as T


@bl.kernel
def linear(
    x: T.Tensor[T.float16, 2],
    w: T.Tensor[T.int8, 2],
    y: T.Tensor[T.float16, 2],
    BM: T.const = 64,
    BN: T.const = 64,
    BK: T.const = 32,
) -> None:
    M, K = x.shape
    N = w.shape[0]
    assert w.shape == (N, K) and y.shape == (M, N)  # checked at launch
    with T.grid(T.cdiv(M, BM), T.cdiv(N, BN), threads=128) as (m, n):
        xs = T.shared((BM, BK), x.dtype)
        ws = T.shared((BN, BK), w.dtype)
        acc = T.zeros((BM, BN), T.float32)
        for k in T.pipelined(T.cdiv(K, BK), stages=3):
            T.copy(x[m * BM, k * BK], xs)  # the tile that starts there; zeros past the edge
            T.copy(w[n * BN, k * BK], ws)
            T.gemm(xs, T.cast(ws, T.float16), acc, transpose_b=True)
        T.copy(acc, y[m * BM, n * BN])


if __name__ == "__main__":
    import numpy as np
    from harness import check, launch, normal, rng

    x, w, y = normal(70, 50), rng.integers(-128, 128, (90, 50), np.int8), np.empty((70, 90), np.float16)
    launch(linear, x, w, y)
    check("linear", y, x.astype(np.float64) @ w.T)
