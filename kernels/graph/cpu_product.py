"""A model's product on a CPU: for each b, result[i, j] = the sum over o and k of left(b, i, o, k) * right(b, j, o, k).

A lane holds a float, or `depth` codes that follow each other along K. A constant right operand is an array of panels,
[batch, panels, outer, steps, width, depth]. If the columns are fixed, the last panel ends with them, and so may repeat
some of the one before.
"""

import bitlathe.lang as T
from bitlathe.kernels.graph.functions import Index
from bitlathe.kernels.instructions.cpu import dot_bytes, dot_halves, dot_signed_bytes, multiply_add, prefetch
from bitlathe.kernels.tiles.copy import converted
from bitlathe.kernels.tiles.outer_products import Line
from bitlathe.kernels.tiles.primitives import is_constant
from bitlathe.kernels.tiles.storage import CPU_LANES

MICRO_M = 6  # rows of the microkernel, whose accumulators stay in registers


def add_pairs(right, left, total):
    return total + dot_halves(left, right)


def add_quads(right, left, total):
    return (dot_signed_bytes if T.target.has("neon") else dot_bytes)(total, left, right)


class InPlace:
    """A left operand whose runs lie in an array, from start(b, i, o, 0) on."""

    def __init__(self, array, start):
        self.array, self.start = array, start

    def stretch(self, product, b, top, rows, stretch):
        o, first = stretch[:2]

        def run_of(i, run):
            start = Index(self.start(b, top + min(i, rows - 1), o + run, 0)) + first * product.depth

            def at(step):
                return T.load(self.array[start + step * product.depth], product.lane)

            return at

        return run_of


class Gathered:
    """Any other, of which a block copies its rows."""

    def __init__(self, read, dtype):
        self.read, self.dtype = read, dtype

    def stretch(self, product, b, top, rows, stretch):
        (o, first, runs, steps), depth = stretch, product.depth
        held = T.local((product.block_m + MICRO_M, product.together, product.block_k * depth), self.dtype)
        is_short = is_constant(product.inner) and product.inner < CPU_LANES
        for i in range(rows):
            for run in range(runs):
                for k in (
                    T.unroll(product.inner) if is_short else range(min(steps * depth, product.inner - first * depth))
                ):
                    held[i, run, k] = self.read(b, top + i, o + run, first * depth + k)

        def run_of(i, run):
            def at(step):
                return T.load(held[min(i, rows - 1), run, step * depth], product.lane)

            return at

        return run_of


class Product:
    def __init__(self, sizes, tile, by_rows, left, right):
        """A stretch of K is up to `block_k` steps of one o, or else `together` whole ones."""
        self.batches, self.rows, self.columns, self.outer, self.inner = sizes
        self.block_m, self.block_n, self.width, self.block_k, self.together, self.depth = tile
        self.by_rows, self.left, self.right, self.steps = by_rows, left, right, T.cdiv(self.inner, self.depth)
        self.lane = T.float32 if self.depth == 1 else T.int32
        self.add_product = multiply_add if self.depth == 1 else add_pairs if self.depth == 2 else add_quads
        self.block_rows = T.cdiv(self.rows, T.cdiv(self.rows, self.block_m) * MICRO_M) * MICRO_M
        self.down, self.across = T.cdiv(self.rows, self.block_rows), T.cdiv(self.columns, self.block_n)
        self.blocks = self.batches * self.down * self.across

    def vector_at(self, place: T.place):
        if self.depth > 1:
            return T.load(place, T.int32[CPU_LANES])
        return converted(T.load(place, place.dtype[CPU_LANES]), T.float32)

    def multiply(self, left, panel: T.place, sums: T.place, row, rows, stretch, ahead):
        """Adds to `rows` of the sums. Each step also asks for a line, from `ahead` elements into the panel on."""
        (o, first, runs, steps), vector, line = stretch, self.lane[CPU_LANES], 64 // panel.dtype.size
        starts = range(0, self.width, CPU_LANES)
        lines = [Line([vector(0) for _ in starts]) for _ in range(rows)]
        if (o > 0) | (first > 0):
            for i, of_row in enumerate(lines):
                of_row.assign([T.load(T.offset(sums, i * self.width + j), vector) for j in starts])
        for run in range(runs):
            readers = [left(row + i, run) for i in range(rows)]
            for step in range(steps):
                at = run * steps + step
                prefetch(T.offset(panel, ahead + at * line))
                rights = [self.vector_at(T.offset(panel, (at * self.width + j) * self.depth)) for j in starts]
                for of_row, read in zip(lines, readers):
                    of_row.add(read(step), rights, self.add_product)
        for i, of_row in enumerate(lines):
            for j, total in zip(starts, of_row.totals()):
                T.store(T.offset(sums, i * self.width + j), total)

    def multiply_rows(self, left, panel: T.place, sums, rows, stretch, ahead, finish):
        """While it works on this panel, the next comes in from memory."""
        size = stretch[2] * stretch[3]
        lines = size * (64 // panel.dtype.size)
        for row in range(0, rows, MICRO_M):
            if self.block_m == 1:
                self.multiply(left, panel, sums[0, 0], 0, 1, stretch, ahead)
            elif self.block_m > 4 and rows - row > 4:
                skip = min(row // MICRO_M * lines, max(size * self.width * self.depth - lines, 0))
                self.multiply(left, panel, sums[row, 0], row, MICRO_M, stretch, ahead + skip)
            else:
                for pair in range(row, rows, 2):
                    self.multiply(left, panel, sums[pair, 0], pair, 2, stretch, ahead)
            if self.is_last(stretch):
                for i in range(row, min(row + MICRO_M, rows)):
                    finish(i)

    def gathered_panel(self, b, start, stretch):
        (o, first, runs, steps), depth = stretch, self.depth
        dtype = T.float32 if depth == 1 else T.int16 if depth == 2 else T.int8
        panel = T.local((self.together * self.block_k, self.width * depth), dtype)
        for run in range(runs):
            for step in range(steps):
                for j in range(0, self.width, CPU_LANES):
                    T.store(panel[run * steps + step, j * depth], self.lane[CPU_LANES](0))
            for k in range(min(steps * depth, self.inner - first * depth)):
                for j in range(min(self.width, self.columns - start)):
                    panel[run * steps + k // depth, j * depth + k % depth] = self.right(
                        b, start + j, o + run, first * depth + k
                    )
        return panel

    def columns_of(self, panel):
        """The first, and their count. A loop whose length is known becomes whole vectors."""
        if not is_constant(self.columns):
            return panel * self.width, min(self.width, self.columns - panel * self.width)
        count = min(self.width, self.columns)
        return panel * count if self.columns % count == 0 else min(panel * count, self.columns - count), count

    def add_panel(self, b, corner, rows, left, sums, stretch, onward, epilogue):
        """`onward` is the step to the block's next panel, which after its last is back to its first."""
        (top, panel), (o, first, runs, steps), (result, store, dtype) = corner, stretch, epilogue
        start, count = self.columns_of(panel)

        def finish(i):
            result_at, values = result(b, top + i), T.local(self.width, dtype)  # so that no load waits for a store
            for j in range(Index(count)):
                values[j] = result_at(start + j, sums[i, j])
            for j in range(Index(count)):
                store(b, top + i, start + j, values[j])

        if not T.is_tensor(self.right):
            self.multiply_rows(left, self.gathered_panel(b, start, stretch)[0, 0], sums, rows, stretch, 0, finish)
            return
        line = self.width * self.depth
        apart = self.outer * self.steps * line
        at = (b * T.cdiv(self.columns, self.width) + panel) * apart + (o * self.steps + first) * line
        ahead = apart if onward == 1 else runs * steps * line + (0 if self.is_last(stretch) else onward * apart)
        self.multiply_rows(left, self.right[at], sums, rows, stretch, ahead, finish)

    def is_last(self, stretch):
        o, first, runs, steps = stretch
        return (o + runs == self.outer) & (first + steps == self.steps)

    def run(self, block, result, store, dtype):
        """Threads take ranges of blocks. So they share out the rows if there are many, and else the weights."""
        block, wide = Index(block), self.batches * self.across
        down, along = (block // wide, block % wide) if self.by_rows else (block % self.down, block // self.down)
        b, top, start = along // self.across, down * self.block_rows, along % self.across * self.block_n
        rows, panels = (
            min(self.block_rows, self.rows - top),
            T.cdiv(min(self.block_n, self.columns - start), self.width),
        )
        sums = T.local((self.block_n // self.width, self.block_m + MICRO_M, self.width), self.lane)
        for o in range(0, Index(self.outer), self.together):
            for first in range(0, Index(self.steps), self.block_k):
                stretch = o, first, min(self.together, self.outer - o), min(self.block_k, self.steps - first)
                left = self.left.stretch(self, b, top, rows, stretch)
                for panel in range(panels):
                    corner, onward = (top, start // self.width + panel), 1 if panel + 1 < panels else -panel
                    self.add_panel(b, corner, rows, left, sums[panel], stretch, onward, (result, store, dtype))
