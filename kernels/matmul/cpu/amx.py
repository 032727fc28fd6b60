"""Multiplies a decoded panel on AMX. An accumulator tile is 16 tokens by one vector of rows."""

import bitlathe.lang as T
from bitlathe.kernels.instructions.amx import ROWS, Tiles
from bitlathe.kernels.instructions.cpu import multiply_add
from bitlathe.kernels.matmul.cpu.vectors import FLOATS, SCALE, SCALES_PER_STEP, SUM, WORDS

X, W = 4, 6  # the first of the two registers for each


class ByteTiles:
    """The bits are those of the vector kernel. While one vector's steps are scaled, the next one's are summed."""

    def __init__(self, levels):
        self.levels, self.tiles = levels, Tiles(levels.step // 4)
        self.dots = T.local((levels.columns // levels.step + levels.vectors - 1, ROWS), WORDS)

    def dots_of(self, i, v):
        """A vector's step goes where the last vector's step before it was."""
        return self.dots[i + self.levels.vectors - 1 - v]

    def sum_step(self, x, first, i, v, turn):
        """Tile registers are not renamed, so steps take turns among them."""
        step, tiles = self.levels.step, self.tiles
        tiles.clear(turn)
        tiles.load(X + turn % 2, x[(first + i) * ROWS * step], step)
        tiles.load(W + turn % 2, self.levels.units[i * (step // 4), v, 0], 64 * self.levels.vectors)
        tiles.add_products(turn, X + turn % 2, W + turn % 2, T.int8)
        tiles.store(turn, self.dots_of(i, v)[0], 64)

    def multiply(self, accumulator, x, x_scales, first_column, columns, ahead, group):
        levels = self.levels
        first, steps = first_column // levels.step, columns // levels.step
        for start in range(0, steps, 4):
            for turn in T.unroll(4):
                if start + turn < steps:
                    ahead.fetch(group * steps + start + turn)
                    self.sum_step(x, first, start + turn, 0, turn)
        for v in range(levels.vectors):
            totals = [accumulator[token, v] for token in range(ROWS)]
            for start in range(0, steps, 4):
                for turn in T.unroll(4):
                    i = start + turn
                    if i < steps:
                        if v + 1 < levels.vectors:
                            self.sum_step(x, first, i, v + 1, turn)
                        dots, scale = self.dots_of(i, v), levels.tables.scales[v, i]
                        totals = [
                            multiply_add(FLOATS(dots[token]), scale * factor, totals[token])
                            for token, factor in enumerate(scales_of(x_scales, first + i, SCALE))
                        ]
            for i in range(steps if levels.weight.is_shifted != 0 else 0):
                shift = levels.tables.shifts[v, i]
                totals = [
                    multiply_add(shift, x_sum, t) for x_sum, t in zip(scales_of(x_scales, first + i, SUM), totals)
                ]
            for token, total in enumerate(totals):
                accumulator[token, v] = total


def scales_of(x_scales, step, which):
    return [FLOATS(x_scales[SCALES_PER_STEP * (ROWS * step + token) + which]) for token in range(ROWS)]


class FloatTiles:
    """Two by two accumulator tiles stay in their registers for the whole panel."""

    def __init__(self, pairs):
        self.pairs, self.tiles = pairs, Tiles(16)

    def multiply(self, accumulator, x, _, first_column, columns, ahead, group):
        tiles, steps = self.tiles, columns // 32
        for c in T.unroll(4):
            tiles.load(c, accumulator[c // 2 * ROWS, c % 2], 128)
        for i in range(steps):
            ahead.fetch(group * steps + i)
            for c in T.unroll(4):
                half, v = c // 2, c % 2
                if v == 0:
                    tiles.load(X + half, x[2 * ROWS * (first_column + 32 * i) + half * ROWS * 32], 64)
                if half == 0:
                    tiles.load(W + v, self.pairs[16 * i, v], 128)
                tiles.add_products(c, X + half, W + v, T.bfloat16)
        for c in T.unroll(4):
            tiles.store(c, accumulator[c // 2 * ROWS, c % 2], 128)
