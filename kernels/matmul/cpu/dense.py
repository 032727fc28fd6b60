"""y = x @ w.T on a CPU, for a w of plain float32."""

import bitlathe as bl
import bitlathe.lang as T
from bitlathe.kernels.instructions.cpu import prefetch
from bitlathe.kernels.matmul.cpu.blocks import FLOAT_COLUMNS, FLOAT_VECTORS, TOKENS, Blocks, multiply_floats
from bitlathe.kernels.matmul.cpu.vectors import FLOATS, LANES
from bitlathe.kernels.matmul.epilogue import Epilogue


class Lookahead:
    def __init__(self, w, first_row, first_column):
        self.w, self.first_row, self.first_column = w, first_row, first_column

    def fetch(self, turn):
        """One line of the next panel."""
        lines = FLOAT_COLUMNS // 16
        number = T.uint32(min(turn, FLOAT_VECTORS * LANES * lines - 1))
        prefetch(self.w[self.first_row + number // lines, self.first_column + number % lines * 16])


class Transposed:
    def __init__(self, w):
        self.w, self.vectors, self.columns = w, FLOAT_VECTORS, FLOAT_COLUMNS
        self.values = T.local((self.columns, self.vectors), FLOATS)

    def fill(self, first_vector, first_column, columns):
        n, k = self.w.shape
        for v in range(self.vectors):
            rows = [self.w[min((first_vector + v) * LANES + i, n - 1)] for i in range(LANES)]
            for column in range(min(columns, k - first_column)):
                self.values[column, v] = FLOATS([row[first_column + column] for row in rows])
            for column in range(k - first_column, columns):
                self.values[column, v] = 0

    def lookahead(self, first_vector, first_column):
        return Lookahead(self.w, first_vector * LANES, first_column)

    def multiply(self, accumulator, x, _, first_column, columns, ahead, group):
        multiply_floats(self.values, accumulator, x, first_column, columns, ahead, group)


@bl.kernel
def dense(x: T.Dense[T.float32, 2], w: T.Dense[T.float32, 2], epilogue: Epilogue, processors: T.int64):
    blocks = Blocks(epilogue, TOKENS, FLOAT_VECTORS, processors)
    with blocks.grid() as (token_block, row_block):
        panel = Transposed(w)
        blocks.run((token_block, row_block), panel, panel, x, x, T.cdiv(w.shape[1], 16) * 16)
