"""The softmax of each row. A row is read once, into registers."""

import bitlathe as bl
import bitlathe.lang as T


@bl.kernel
def softmax(x: T.Tensor[T.any, 2], y: T.Tensor[T.any, 2], BN: T.const = 4096) -> None:
    assert x.shape[1] <= BN and y.shape == x.shape
    with T.grid(len(x), threads=256) as row:
        values = T.read(x[row], (BN,), T.float32, fill=-T.inf)
        weights = T.exp(values - T.max(values))
        T.copy(weights * (1 / T.sum(weights)), y[row])


if __name__ == "__main__":
    import numpy as np
    from harness import check, launch, normal

    x, y = normal(5, 1001, dtype=np.float32) * 30, np.empty((5, 1001), np.float32)
    launch(softmax, x, y, BN=1024)
    weights = np.exp(x.astype(np.float64))
    check("softmax", y, weights / weights.sum(axis=1, keepdims=True), 1e-5)
