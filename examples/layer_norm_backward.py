"""The gradients of a layer norm. Blocks take the rows in turn. Each adds its part of dw and db at the end."""

from typing import TypeAlias

import bitlathe as bl
import bitlathe.lang as T

Rows: TypeAlias = T.Tensor[T.any, 2]
Line: TypeAlias = T.Tensor[T.float32, 1]


@bl.kernel
def layer_norm_backward(
    x: Rows,
    w: T.Tensor[T.any, 1],
    means: Line,
    inverse_deviations: Line,
    dy: Rows,
    dx: Rows,
    dw: Line,
    db: Line,
    BN: T.const = 4096,
    blocks: T.const = 264,
    threads: T.const = 256,
    stages: T.const = 3,
) -> None:
    """dw and db must hold zeros, or gradients to add to."""
    M, N = x.shape
    assert N <= BN and dy.shape == dx.shape == x.shape and w.shape == dw.shape == db.shape == (N,)
    assert means.shape == inverse_deviations.shape == (M,)
    with T.grid(blocks, threads=threads) as block:
        weight, of_w, of_b = T.read(w, BN, T.float32), T.zeros(BN, T.float32), T.zeros(BN, T.float32)
        inputs, gradients = T.shared(BN, x.dtype), T.shared(BN, dy.dtype)
        for turn in T.pipelined(T.cdiv(M - block, blocks), stages=stages):
            row = turn * blocks + block
            T.copy(x[row], inputs)
            T.copy(dy[row], gradients)
            inverse = inverse_deviations[row]
            normed, gradient = (T.cast(inputs, T.float32) - means[row]) * inverse, T.cast(gradients, T.float32)
            weighted = gradient * weight
            along, mean = T.sum(weighted * normed) / T.float32(N), T.sum(weighted) / T.float32(N)
            T.copy((weighted - normed * along - mean) * inverse, dx[row])
            of_w += gradient * normed
            of_b += gradient
        for total, part in (dw, of_w), (db, of_b):
            in_order = T.shared(BN, T.float32)  # from here, neighbouring threads add to neighbouring elements
            T.copy(part, in_order)
            T.atomic_add(total, in_order)


if __name__ == "__main__":
    import numpy as np
    from harness import check, launch, normal

    x, w, dy = normal(21, 500), normal(500), normal(21, 500)
    means, inverses = x.mean(axis=1, dtype=np.float32), 1 / x.std(axis=1, dtype=np.float32)
    dx, (dw, db) = np.empty_like(x), np.zeros((2, 500), np.float32)
    launch(layer_norm_backward, x, w, means, inverses, dy, dx, dw, db, BN=512, blocks=4, threads=128)
    normed, weighted = (x - means[:, None]) * inverses[:, None], dy * w.astype(np.float64)
    along, mean = (weighted * normed).mean(axis=1, keepdims=True), weighted.mean(axis=1, keepdims=True)
    expected = [*(weighted - normed * along - mean) * inverses[:, None], (dy * normed).sum(0), dy.sum(0, np.float32)]
    check("layer_norm_backward", np.vstack([dx, dw, db]), np.array(expected), 5e-4)
