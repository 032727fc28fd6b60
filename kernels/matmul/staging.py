"""The kernels that a matmul may need before it and after it."""

import bitlathe as bl
import bitlathe.lang as T
from bitlathe.kernels.instructions.ptx import dependent_launch_wait, launch_dependents, wait_for_copies
from bitlathe.kernels.matmul.cuda.gathered_row import gather_row, load_order, start_row
from bitlathe.kernels.matmul.epilogue import Epilogue, run_of
from bitlathe.kernels.quant.decode import upper_term
from bitlathe.kernels.quant.packing import source_column

THREADS = 256


def element_of(block, columns):
    per_row = T.cdiv(columns, THREADS)
    return block // per_row, block % per_row * THREADS + T.thread_index()


def next_term(value, defers_infinity):
    upper, rest = upper_term(value)
    is_deferred = defers_infinity and abs(value) == T.inf
    return 0.0 if is_deferred else upper, value if is_deferred else rest


@bl.kernel
def gather(x: T.Tensor[T.any, 2], columns: T.Dense[T.int32, 1], staged: T.Dense[T.any, 3], infinity_last: T.const):
    """Copies x into the order of the packed columns: as it is, or as bfloat16 terms that add up to it exactly.

    With `infinity_last` an infinity is the last term. That meets no lower term of a weight, which could be zero.
    """
    m, terms, k = staged.shape
    run = 1 if x.dtype == staged.dtype else 4  # columns for each thread
    with T.grid(m * T.cdiv(k // run, THREADS), threads=THREADS) as block:
        launch_dependents()
        token, number = element_of(block, k // run)
        column = number * run
        sources = [source_column(columns, min(column + i, k - 1), x.shape[1]) for i in range(run)]
        dependent_launch_wait()
        if column < k:
            values = [T.float32(x[token, source]) if source >= 0 else 0.0 for source in sources]
            if x.dtype == staged.dtype:
                staged[token, 0, column] = values[0]
            else:
                for term in range(terms):
                    cut = [next_term(value, infinity_last and term < terms - 1) for value in values]
                    T.store(staged[token, term, column], staged.dtype[run]([upper for upper, _ in cut]))
                    values = [rest for _, rest in cut]


@bl.kernel
def gather_in_shared(
    x: T.Dense[T.any, 2], columns: T.Dense[T.int32, 1], staged: T.Dense[T.any, 2], blocks: T.int32, longest: T.const
):
    """The same for many rows of 16 bits in aligned chunks. A block reads the order once, and then row after row."""
    assert max(x.shape[1], len(columns)) <= longest and len(columns) == staged.shape[1]
    threads = min(longest // 16, 1024)
    with T.grid(blocks, threads=threads) as block:
        launch_dependents()
        rows, order = T.shared((2, longest + 8), x.dtype), T.shared(longest, T.uint16)
        load_order(order, columns, 0, len(columns), threads, longest)
        if T.thread_index() < 2:
            rows[T.thread_index(), longest] = 0
        dependent_launch_wait()
        start_row(rows[0], x[block], threads)
        for turn in range(T.cdiv(T.int32(len(x)) - block, blocks)):
            token = block + turn * blocks
            wait_for_copies(0)
            T.barrier()
            if token + blocks < len(x):
                start_row(rows[1 - turn % 2], x[token + blocks], threads)
            gather_row(staged[token], rows[turn % 2], order, len(columns), threads)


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
