"""A model's product on a GPU: for each b, result[i, j] = the sum over o and k of left(b, i, o, k) * right(b, j, o, k).

An operand that is a matrix in memory comes as an array, so that its copies run ahead. Any other is gathered.
"""

import bitlathe.lang as T


def digits(number, extents):
    return digits(number // extents[-1], extents[:-1]) + [number % extents[-1]] if extents else []


class Product:
    def __init__(self, sizes, tile, dtype, left, right, k_is_last):
        self.batches, self.rows, self.columns, self.outer, self.inner = sizes
        (self.height, self.breadth, self.step), self.dtype = tile, dtype
        self.left, self.right, self.k_is_last = left, right, k_is_last
        self.down, self.across = T.cdiv(self.rows, self.height), T.cdiv(self.columns, self.breadth)
        self.blocks = self.batches * self.down * self.across
        self.threads = 256 if self.height * self.breadth > 128 * 64 else 128

    def fetch(self, operand, b, side, turn, k_is_last):
        """`side` is the first row or column, how many the tile has, and how many there are."""
        (start, count, extent), steps = side, T.cdiv(self.inner, self.step)
        tile = T.shared((count, self.step) if k_is_last else (self.step, count), self.dtype)
        if T.is_tensor(operand):
            corner = [start, turn * self.step] if k_is_last else [turn * self.step, start]
            T.copy(operand[digits(b, operand.shape[:-2]) + corner], tile)
            return tile
        for index in T.parallel(tile.shape):
            i, k = index if k_is_last else (index[1], index[0])
            k += turn % steps * self.step
            tile[index] = operand(b, start + i, turn // steps, k) if (start + i < extent) & (k < self.inner) else 0
        return tile

    def sums_at(self, b, top, start, stages):
        sums = T.zeros((self.height, self.breadth), T.float32)
        for turn in T.pipelined(self.outer * T.cdiv(self.inner, self.step), stages=stages):
            left = self.fetch(self.left, b, (top, self.height, self.rows), turn, True)
            right = self.fetch(self.right, b, (start, self.breadth, self.columns), turn, self.k_is_last)
            T.gemm(left, right, sums, transpose_b=self.k_is_last)
        return sums

    def finish(self, b, top, start, sums, result, store):
        for i, j in T.parallel(sums.shape):
            if (top + i < self.rows) & (start + j < self.columns):
                store(b, top + i, start + j, result(b, top + i, start + j, sums[i, j]))

    def run(self, block, result, store, dtype):
        b, top = block // self.across // self.down, block // self.across % self.down * self.height
        start = block % self.across * self.breadth
        self.finish(b, top, start, self.sums_at(b, top, start, 3), result, store)
