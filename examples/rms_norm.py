"""Each row divided by its root mean square, and multiplied by a weight. A row is read once, into registers."""

import bitlathe as bl
import bitlathe.lang as T


@bl.kernel
def rms_norm(
    x: T.Tensor[T.any, 2], w: T.Tensor[T.any, 1], y: T.Tensor[T.any, 2], epsilon: T.float32, BN: T.const = 4096
) -> None:
    rows, N = x.shape
    assert N <= BN and w.shape == (N,) and y.shape == x.shape
    with T.grid(rows, threads=256) as row:
        values = T.read(x[row], (BN,), T.float32)
        scale = T.rsqrt(T.sum(values * values) / T.float32(N) + epsilon)
        T.copy(values * scale * T.read(w, (BN,), T.float32), y[row])


if __name__ == "__main__":
    import numpy as np
    from harness import check, launch, normal

    x, w, y = normal(5, 3000), normal(3000), np.empty((5, 3000), np.float16)
    launch(rms_norm, x, w, y, 1e-6)
    check("rms_norm", y, x / np.sqrt(np.mean(x.astype(np.float64) ** 2, axis=1, keepdims=True) + 1e-6) * w)
