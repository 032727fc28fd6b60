"""How a CPU multiplies many tokens.

A panel is a few vectors of rows over a run of columns. It is decoded into the first-level cache, and then multiplied
with one group of tokens after another. A block has several panels, so that a run of x comes from the second-level
cache. Each sum takes the columns in order, so a row's bits depend on nothing else.
"""

import bitlathe.lang as T
from bitlathe.kernels.instructions.cpu import multiply_add
from bitlathe.kernels.matmul.cpu.vectors import FLOATS, LANES, store

TOKENS = 4  # in a group of the vector kernels
MAX_TOKENS = 256  # in a block
HAS_FEW_REGISTERS = not T.target.has("avx512") and not T.target.has("neon")
FLOAT_VECTORS, FLOAT_COLUMNS = 3 if HAS_FEW_REGISTERS else 4, 96 if LANES == 16 else 192


def uses_tiles(tokens):
    """Whether a group of so many is for AMX."""
    return tokens > TOKENS


def read_accumulator(accumulator):
    return [[accumulator[token, v] for v in range(accumulator.shape[1])] for token in range(TOKENS)]


def write_sums(accumulator, totals):
    for token, own in enumerate(totals):
        for v, total in enumerate(own):
            accumulator[token, v] = total


def add_outer(totals, weights, numbers):
    return [
        [multiply_add(weight, spread, total) for weight, total in zip(weights, own)]
        for own, number in zip(totals, numbers)
        for spread in [FLOATS(number)]
    ]


def multiply_floats(panel, accumulator, x, first_column, columns, ahead, group):
    totals, steps = read_accumulator(accumulator), columns // 16
    for i in range(steps):
        ahead.fetch(group * steps + i)
        for half in range(0, 16, 8):
            for column in T.unroll(8):
                weights = [panel[16 * i + half + column, v] for v in range(FLOAT_VECTORS)]
                own = TOKENS * (first_column + 16 * i) + half + column
                totals = add_outer(totals, weights, [x[own + 16 * token] for token in range(TOKENS)])
    write_sums(accumulator, totals)


class Blocks:
    """Cuts y so that a thread gets several blocks. Tiles use x up faster, so their blocks are taller."""

    def __init__(self, y, tokens, vectors, processors):
        self.y, self.tokens, self.vectors = y, tokens, vectors
        most_rows, for_each_thread = (256, 2) if uses_tiles(tokens) else (128, 8)
        self.most_panels, self.most_groups = most_rows // (vectors * LANES), MAX_TOKENS // tokens
        self.all_groups, self.all_panels = T.cdiv(y.shape[0], tokens), T.cdiv(y.shape[1], vectors * LANES)
        self.token_blocks = T.cdiv(self.all_groups, self.most_groups)
        share = self.all_panels * self.token_blocks // (for_each_thread * processors)
        self.panels, self.groups = min(max(share, 1), self.most_panels), T.cdiv(self.all_groups, self.token_blocks)

    def grid(self):
        return T.grid(self.token_blocks, T.cdiv(self.all_panels, self.panels))

    def run(self, block, panel, multiplier, x, x_scales, bias, k):
        first_group, first_panel = block[0] * self.groups, block[1] * self.panels
        panels, groups = min(self.panels, self.all_panels - first_panel), min(self.groups, len(x) - first_group)
        tokens, vectors, y = self.tokens, self.vectors, self.y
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
                    own = first_group + group
                    multiplier.multiply(
                        accumulator[p, group], x[own], x_scales[own], first_column, columns, ahead, group
                    )
        for token in range(min(tokens * groups, y.shape[0] - tokens * first_group)):
            for p in range(panels):
                for v in range(vectors):
                    total = accumulator[p, token // tokens, token % tokens, v]
                    store(y[tokens * first_group + token], bias, total, ((first_panel + p) * vectors + v) * LANES)
