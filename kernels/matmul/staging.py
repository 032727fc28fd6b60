"""The kernels that a matmul may need before it and after it."""

import bitlathe as bl
import bitlathe.lang as T
from bitlathe.kernels.instructions.ptx import (
    commit_copies,
    copy_async,
    dependent_launch_wait,
    launch_dependents,
    wait_for_copies,
)
from bitlathe.kernels.matmul.epilogue import Epilogue, run_of
from bitlathe.kernels.quant.decode import upper_term
from bitlathe.kernels.quant.packing import source_column

THREADS = 256


def element_of(block, columns):
    per_row = T.cdiv(columns, THREADS)
    return block // per_row, block % per_row * THREADS + T.thread_index()


@bl.kernel
def gather(x: T.Tensor[T.any, 2], columns: T.Dense[T.int32, 1], staged: T.Dense[T.any, 3]):
    """Copies x into the order of the packed columns: as it is, or as bfloat16 terms that add up to it exactly."""
    m, terms, k = staged.shape
    with T.grid(m * T.cdiv(k, THREADS), threads=THREADS) as block:
        launch_dependents()
        token, column = element_of(block, k)
        source = source_column(columns, min(column, k - 1), x.shape[1])
        dependent_launch_wait()
        if column < k:
            value = T.float32(x[token, source]) if source >= 0 else 0.0
            if x.dtype == staged.dtype:
                staged[token, 0, column] = value
            else:
                for term in range(terms):
                    staged[token, term, column], value = upper_term(value)


@bl.kernel
def gather_in_shared(x: T.Dense[T.any, 2], columns: T.Dense[T.int32, 1], staged: T.Dense[T.any, 2], longest: T.const):
    """The same for many rows of 16 bits in aligned chunks. Global memory then sees only whole chunks, in order."""
    assert x.shape[1] <= longest and len(columns) == staged.shape[1]
    with T.grid(len(x), threads=THREADS) as token:
        row = T.shared(longest, x.dtype)
        launch_dependents()
        dependent_launch_wait()
        for first in range(8 * T.thread_index(), T.int32(x.shape[1]), 8 * THREADS):
            copy_async(row[first], x[token, first], 16)
        commit_copies()
        wait_for_copies(0)
        T.barrier()
        for first in range(8 * T.thread_index(), T.int32(len(columns)), 8 * THREADS):
            sources = [source for at in (first, first + 4) for source in T.load(columns[at], T.int32[4])]
            T.store(staged[token, first], x.dtype[8]([row[at] if at >= 0 else x.dtype(0) for at in sources]))


@bl.kernel
def add_parts(parts: T.Dense[T.float32, 4], epilogue: Epilogue):
    """The split-K reduction through global memory. `parts` is [terms of w or parts of K, M, terms of x, N]."""
    (layers, m, terms, n), length = parts.shape, epilogue.run_length()

    def total_of(token, row):
        """The smallest come first; an infinity needs none."""
        total, largest = 0.0, parts[0, token, 0, row]
        for i in range(layers - 1, -1, -1):
            for j in range(terms - 1, -1, -1):
                total += parts[i, token, j, row]
        return total if abs(largest) < T.inf or terms == 1 else largest

    with T.grid(m * T.cdiv(T.cdiv(n, length), THREADS), threads=THREADS) as block:
        token, run = element_of(block, T.cdiv(n, length))
        if run * length < n:
            totals = [total_of(token, min(run * length + i, n - 1)) for i in range(length)]
            epilogue.finish(run_of(epilogue, totals, token, run * length))


@bl.kernel
def add_squares(squares: T.Tensor[T.float32, 2], totals: T.Dense[T.float32, 2]):
    """Once for each token, where each block's epilogue would take too long. `totals` has a sum and three zeros."""
    with T.grid(len(squares), threads=128) as token:
        total = T.zeros(128, T.float32)
        for first in range(0, squares.shape[1], 128):
            total += T.read(squares[token, first], (128,))
        T.copy(T.where(T.indices((4,))[0] == 0, T.sum(total), 0.0), totals[token, 0])
