"""Work that is the same for each column of a matrix. A GPU's thread takes one column, and a CPU a vector of them."""

import bitlathe.lang as T

LANES = 1 if T.target.is_gpu else min(T.target.vector_size // 4, 16)
FLOATS, WORDS = T.float32[LANES], T.int32[LANES]
THREADS = 64 if T.target.is_gpu else 1
IN_BLOCK = 64  # columns
PANEL = 32  # rows that a thread holds at once


def columns_of(block, end):
    """The first of each vector that this thread takes."""
    return range(
        block * IN_BLOCK + T.thread_index() * LANES, min((block + 1) * IN_BLOCK, T.int32(end)), THREADS * LANES
    )


def load(matrix, row, column):
    return T.load(matrix[row, column], FLOATS)
