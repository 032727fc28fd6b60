"""A model's product on a CPU: for each b, result[i, j] = the sum over o and k of left(b, i, o, k) * right(b, j, o, k).

A block gathers some rows of `left` for a stretch of K, and multiplies them by panels of `right`. A constant one
is an array [batch, panels, K, width].
"""

import bitlathe.lang as T
from bitlathe.kernels.graph.functions import Index
from bitlathe.kernels.instructions.cpu import prefetch
from bitlathe.kernels.tiles.copy import converted
from bitlathe.kernels.tiles.outer_products import add_outer_products
from bitlathe.kernels.tiles.primitives import is_constant
from bitlathe.kernels.tiles.storage import CPU_LANES

Floats = T.float32[CPU_LANES]
MICRO_M = 6  # rows of the microkernel, whose accumulators stay in registers


def multiply(left, panel: T.place, accumulator, corner, shape, k_extent, ahead):
    """Accumulates at `corner`. Each step also asks for one line, from `ahead` elements past the panel's start."""
    (row, column), vectors = corner, shape[1] // CPU_LANES

    def load(i, j):
        return T.load(accumulator[row + i, column + j * CPU_LANES], Floats)

    def store(i, j, total):
        T.store(accumulator[row + i, column + j * CPU_LANES], total)

    def factors(k, _):
        prefetch(T.offset(panel, ahead + k * (64 // panel.dtype.size)))
        stored = [T.load(T.offset(panel, k * shape[1] + j * CPU_LANES), panel.dtype[CPU_LANES]) for j in range(vectors)]
        return [left[row + i, k] for i in range(shape[0])], [converted(vector, T.float32) for vector in stored]

    add_outer_products((shape[0], vectors), load, store, k_extent, factors)


class Product:
    def __init__(self, sizes, tile, left, right):
        """A stretch of K is up to `block_k` of one o, or else `together` whole ones."""
        self.batches, self.rows, self.columns, self.outer, self.inner = sizes
        self.block_m, self.block_n, self.width, self.block_k, self.together = tile
        self.left, self.right = left, right
        self.block_rows = T.cdiv(self.rows, T.cdiv(self.rows, self.block_m) * MICRO_M) * MICRO_M
        self.down, self.across = T.cdiv(self.rows, self.block_rows), T.cdiv(self.columns, self.block_n)
        self.blocks = self.batches * self.down * self.across
        self.room = T.cdiv(self.block_m, MICRO_M) * MICRO_M
        self.is_short = is_constant(self.inner) and self.inner < CPU_LANES

    def multiply_rows(self, left, panel: T.place, accumulator, column, rows, k_extent, ahead):
        """While it works on this panel, the next comes in from memory."""
        if self.block_m == 1:
            multiply(left, panel, accumulator, (0, column), (1, self.width), k_extent, ahead)
            return
        whole, lines = (rows + 1) // MICRO_M * MICRO_M, k_extent * (64 // panel.dtype.size)
        for row in range(0, whole, MICRO_M):
            skip = min(row // MICRO_M * lines, max(k_extent * self.width - lines, 0))
            multiply(left, panel, accumulator, (row, column), (MICRO_M, self.width), k_extent, ahead + skip)
        for row in range(whole, rows, 2):
            multiply(left, panel, accumulator, (row, column), (2, self.width), k_extent, ahead)

    def add_stretch(self, b, corner, size, read_left, accumulator, o, first):
        (top, start), (rows, columns) = corner, size
        count, length = min(self.together, self.outer - o), min(self.block_k, self.inner - first)
        left, k_extent = T.local((self.room, self.block_k), T.float32), count * length
        for i in range(rows + rows % 2 if self.block_m > 1 else rows):
            for run in range(count):
                for k in T.unroll(self.inner) if self.is_short else range(length):
                    left[i, run * length + k] = read_left(b, top + min(i, rows - 1), o + run, first + k)
        for column in range(0, columns, self.width):
            if T.is_tensor(self.right):
                panels, apart = T.cdiv(self.columns, self.width), self.outer * self.inner * self.width
                at = (b * panels + (start + column) // self.width) * apart + (o * self.inner + first) * self.width
                ahead = apart if column + self.width < columns else k_extent * self.width - column // self.width * apart
                self.multiply_rows(left, self.right[at], accumulator, column, rows, k_extent, ahead)
            else:
                panel = T.local((self.block_k, self.width), T.float32)
                for run in range(count):
                    for k in range(length):
                        T.store(panel[run * length + k, 0], T.float32[self.width](0))
                        for j in range(min(self.width, columns - column)):
                            panel[run * length + k, j] = self.right(b, start + column + j, o + run, first + k)
                self.multiply_rows(left, panel[0, 0], accumulator, column, rows, k_extent, 0)

    def run_tile(self, b, corner, read_left, result, store, dtype):
        top, start = corner
        rows, columns = min(self.block_rows, self.rows - top), min(self.block_n, self.columns - start)
        accumulator, values = T.local((self.room, self.block_n), T.float32), T.local(self.block_n, dtype)
        for i in range(min(rows + 1, self.room)):
            for j in range(0, self.block_n, CPU_LANES):
                T.store(accumulator[i, j], Floats(0))
        for o in range(0, Index(self.outer), self.together):
            for first in range(0, Index(self.inner), self.block_k):
                self.add_stretch(b, corner, (rows, columns), read_left, accumulator, o, first)
        for i in range(rows):
            for j in range(columns):
                values[j] = result(b, top + i, start + j, accumulator[i, j])
            for j in range(columns):
                store(b, top + i, start + j, values[j])

    def run(self, block, result, store, dtype):
        block = Index(block)
        corner = block % self.down * self.block_rows, block // self.down % self.across * self.block_n
        self.run_tile(block // self.down // self.across, corner, self.left, result, store, dtype)
