"""A step of Cholesky's factorization H = L @ L.T, on the upper triangle of [H, B]. It leaves inverse(L) @ B in B."""

import bitlathe as bl
import bitlathe.lang as T
from bitlathe.kernels.calibration.lanes import FLOATS, IN_BLOCK, LANES, PANEL, THREADS, columns_of, load

LEAST_PIVOT = 1e-30


def factor_corner(matrix):
    """L.T of the first PANEL rows and columns. Each block finds it for itself."""
    corner = T.shared((PANEL, PANEL), T.float32, swizzled=False)
    inverses = T.shared(PANEL, T.float32)
    for k in range(PANEL):
        for j in range(k + T.thread_index(), PANEL, THREADS):
            rest = matrix[k, j]
            for i in range(k):
                rest -= corner[i, k] * corner[i, j]
            corner[k, j] = rest
        T.barrier()
        inverse = T.rsqrt(max(corner[k, k], LEAST_PIVOT))
        T.barrier()
        for j in range(k + T.thread_index(), PANEL, THREADS):
            corner[k, j] *= inverse
            if j == k:
                inverses[k] = inverse
        T.barrier()
    return corner, inverses


@bl.kernel
def factor_panel(matrix: T.Dense[T.float32, 2], pivots: T.Dense[T.float32, 1]):
    """`matrix` starts on the diagonal. Its first PANEL rows become those of L.T, and its first columns those of L.

    L's diagonal goes to `pivots`, as other blocks still read H's.
    """
    with T.grid(T.cdiv(matrix.shape[1], IN_BLOCK), threads=THREADS) as block:
        corner, inverses = factor_corner(matrix)
        for k in range(T.thread_index(), PANEL if block == 0 else 0, THREADS):
            pivots[k] = 1 / inverses[k]
            for i in range(k):
                matrix[k, i] = corner[i, k]
        solved = T.local(PANEL, FLOATS)
        for column in columns_of(block, matrix.shape[1]):
            for k in range(PANEL if column >= PANEL else 0):
                rest = load(matrix, k, column)
                for i in range(k):
                    rest -= solved[i] * corner[i, k]
                solved[k] = rest * inverses[k]
                T.store(matrix[k, column], solved[k])
                if column < len(matrix):
                    for lane in T.unroll(LANES):
                        matrix[column + lane, k] = solved[k][lane] if LANES > 1 else solved[k]
