"""An RMS norm of the residual stream, where it is not folded into the matmuls on either side."""

import bitlathe as bl
import bitlathe.lang as T
from bitlathe.kernels.instructions.ptx import dependent_launch_wait, launch_dependents


@bl.kernel
def rms_norm(
    residual: T.Dense[T.float32, 2],
    added: T.Dense[T.any, 2],
    added_weight: T.Dense[T.float32, 1],
    weight: T.Dense[T.float32, 1],
    rows: T.Dense[T.int32, 1],
    normed: T.Dense[T.any, 2],
    scale: T.float32,
    epsilon: T.float32,
    W: T.const,
):
    """residual = residual * scale + added; normed = norm(residual). With `added_weight`, `added` has a norm of its own.

    With `rows`, only those are normed, and the residual stays. A tile of W columns is a whole row on a GPU.
    """
    n = residual.shape[1]
    assert n <= W or not T.target.is_gpu
    with T.grid(len(normed), threads=256) as line:
        launch_dependents()
        dependent_launch_wait()
        row = rows[line] if len(rows) > 0 else line

        def tiles():
            return (0,) if T.target.is_gpu else range(0, n, W)

        def inverse_rms(read):
            squares = T.zeros(W, T.float32)
            for first in tiles():
                values = read(first)
                squares += values * values
            return T.rsqrt(T.sum(squares) / T.float32(n) + epsilon)

        def branch(first):
            return T.read(added[row, first], (W,), T.float32)

        added_factor = inverse_rms(branch) if len(added_weight) > 0 else 1.0

        def updated(first):
            weights = T.read(added_weight[first], (W,), fill=1)
            return T.read(residual[row, first], (W,)) * scale + branch(first) * added_factor * weights

        factor = inverse_rms(updated)
        for first in tiles():
            values = updated(first)
            T.copy(values * factor * T.read(weight[first], (W,)), normed[line, first])
            if len(rows) == 0:
                T.copy(values, residual[row, first])
