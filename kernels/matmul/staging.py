"""For an x that the matmul kernels cannot read where it is, or whose type the tensor cores lack."""

import bitlathe as bl
import bitlathe.lang as T
from bitlathe.kernels.quant.decode import upper_term

THREADS = 256


def own_element(block, columns):
    per_row = T.cdiv(columns, THREADS)
    return block // per_row, block % per_row * THREADS + T.thread_index()


@bl.kernel
def gather(x: T.Tensor[T.any, 2], columns: T.Dense[T.int32, 1], staged: T.Dense[T.any, 3]):
    """Copies x into the order of the packed columns: as it is, or as bfloat16 terms that add up to it exactly."""
    m, terms, k = staged.shape
    with T.grid(m * T.cdiv(k, THREADS), threads=THREADS) as block:
        token, column = own_element(block, k)
        if column < k:
            value = T.float32(x[token, columns[column]]) if columns[column] >= 0 else 0.0
            if x.dtype == staged.dtype:
                staged[token, 0, column] = value
            else:
                for term in range(terms):
                    staged[token, term, column], value = upper_term(value)


@bl.kernel
def add_terms(parts: T.Dense[T.float32, 4], bias: T.Tensor[T.any, 1], y: T.Tensor[T.any, 2]):
    """`parts` is [terms of w or parts of K, M, terms of x, N]. The smallest come first; an infinity needs none."""
    m, n = y.shape
    with T.grid(m * T.cdiv(n, THREADS), threads=THREADS) as block:
        token, row = own_element(block, n)
        if row < n:
            total, first = 0.0, parts[0, token, 0, row]
            for i in range(parts.shape[0] - 1, -1, -1):
                for j in range(parts.shape[2] - 1, -1, -1):
                    total += parts[i, token, j, row]
            total = total if abs(first) < T.inf or parts.shape[2] == 1 else first
            y[token, row] = total if bias is None else total + T.float32(bias[row])
