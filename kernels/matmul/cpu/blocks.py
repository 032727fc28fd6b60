"""How a CPU multiplies many tokens.

A panel is a few vectors of rows over a run of columns. It is decoded into the first-level cache, and then multiplied
with one group of tokens after another. A block has several panels, so that a run of x comes from the second-level
cache. Each sum takes the columns in order, so a row's bits depend on nothing else.
"""

import bitlathe.lang as T
from bitlathe.kernels.matmul.cpu.vectors import FLOATS, LANES
from bitlathe.kernels.matmul.epilogue import SQUARED, Run
from bitlathe.kernels.tiles.outer_products import add_outer_products

TOKENS = 4  # in a group of the vector kernels
MAX_TOKENS = 256  # in a block
HAS_FEW_REGISTERS = not T.target.has("avx512") and not T.target.has("neon")
FLOAT_VECTORS, FLOAT_COLUMNS = 3 if HAS_FEW_REGISTERS else 4, 96 if LANES == 16 else 192


def uses_tiles(tokens):
    """Whether a group of so many is for AMX."""
    return tokens > TOKENS


def accumulate(accumulator, steps, factors, unrolled=1):
    def load(token, v):
        return accumulator[token, v]

    def store(token, v, total):
        accumulator[token, v] = total

    add_outer_products(accumulator.shape, load, store, steps, factors, unrolled)


def multiply_floats(panel, accumulator, x, first_column, columns, ahead, group):
    """x has 16 columns of each token in turn, and a step takes half of them."""

    def factors(step, k):
        if k == 0:
            ahead.fetch((group * (columns // 8) + step) >> 1)
        first = TOKENS * (first_column + 8 * (step & -2)) + 8 * (step & 1) + k
        return [x[first + 16 * token] for token in range(TOKENS)], [
            panel[8 * step + k, v] for v in range(FLOAT_VECTORS)
        ]

    accumulate(accumulator, columns // 8, factors, 8)


class Blocks:
    """Cuts y so that a thread gets several blocks. Tiles use x up faster, so their blocks are taller."""

    def __init__(self, epilogue, tokens, vectors, processors):
        self.epilogue, self.tokens, self.vectors = epilogue, tokens, vectors
        most_rows, for_each_thread = (256, 2) if uses_tiles(tokens) else (192, 6)
        together = T.cdiv(SQUARED, vectors * LANES & -(vectors * LANES))  # panels, which make whole sums of squares
        self.most_panels, self.most_groups = most_rows // (vectors * LANES * together) * together, MAX_TOKENS // tokens
        self.all_groups, self.all_panels = T.cdiv(len(epilogue.y), tokens), T.cdiv(epilogue.rows(), vectors * LANES)
        self.token_blocks = T.cdiv(self.all_groups, self.most_groups)
        wanted = self.all_panels * self.token_blocks // (for_each_thread * processors * together) * together
        self.panels, self.groups = (
            min(max(wanted, together), self.most_panels),
            T.cdiv(self.all_groups, self.token_blocks),
        )

    def grid(self):
        return T.grid(self.token_blocks, T.cdiv(self.all_panels, self.panels))

    def run(self, block, panel, multiplier, x, x_scales, k):
        first_group, first_panel = block[0] * self.groups, block[1] * self.panels
        panels, groups = min(self.panels, self.all_panels - first_panel), min(self.groups, len(x) - first_group)
        tokens, vectors, epilogue = self.tokens, self.vectors, self.epilogue
        accumulator = T.local((self.most_panels, self.most_groups, tokens, vectors), FLOATS)
        for p in range(panels):
            for token in range(tokens * groups):
                for v in T.unroll(vectors):
                    accumulator[p, token // tokens, token % tokens, v] = 0
        for first_column in range(T.int64(0), k, panel.columns):
            columns = min(panel.columns, k - first_column)
            for p in range(panels):
                panel.fill((first_panel + p) * vectors, first_column, columns)
                next_p, next_column = (p + 1, first_column) if p + 1 < panels else (T.int64(0), first_column + columns)
                ahead = panel.lookahead((first_panel + next_p) * vectors, next_column)
                for group in range(groups):
                    line = first_group + group
                    multiplier.multiply(
                        accumulator[p, group], x[line], x_scales[line], first_column, columns, ahead, group
                    )
        first_row, values = first_panel * vectors * LANES, T.local((self.most_panels * vectors + 1) * LANES, T.float32)
        rows = min(panels * vectors * LANES, epilogue.rows() - first_row)
        T.store(values[panels * vectors * LANES], FLOATS(0))
        for token in range(min(tokens * groups, len(epilogue.y) - tokens * first_group)):
            epilogue.prefetch(tokens * first_group + token + 4, first_row, rows)
            for p in range(panels):
                for v in T.unroll(vectors):
                    T.store(values[(p * vectors + v) * LANES], accumulator[p, token // tokens, token % tokens, v])
            epilogue.finish(Run(values, tokens * first_group + token, first_row, rows))
