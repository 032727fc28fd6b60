"""How a CPU multiplies many tokens.

A panel is a few vectors of rows over a run of columns. It is decoded into the first-level cache, and then multiplied
with one group of tokens after another. A block has several panels, so that a run of x comes from the second-level
cache. Each sum takes the columns in order, so a row's bits depend on nothing else.
"""

import bitlathe.lang as T
from bitlathe.kernels.cpu_vectors import FLOATS, LANES, store
from bitlathe.kernels.instructions.cpu import multiply_add

TOKENS = 4  # in a group
MAX_GROUPS, MAX_ROWS = 64, 128  # in a block
HAS_FEW_REGISTERS = not T.target.has("avx512") and not T.target.has("neon")
FLOAT_VECTORS, FLOAT_COLUMNS = 3 if HAS_FEW_REGISTERS else 4, 96 if LANES == 16 else 192


def read_sums(sums):
    return [[sums[token, v] for v in range(sums.shape[1])] for token in range(TOKENS)]


def write_sums(sums, totals):
    for token, own in enumerate(totals):
        for v, total in enumerate(own):
            sums[token, v] = total


def add_outer(totals, weights, numbers):
    return [
        [multiply_add(weight, spread, total) for weight, total in zip(weights, own)]
        for own, number in zip(totals, numbers)
        for spread in [FLOATS(number)]
    ]


def multiply_floats(panel, sums, x, first_column, columns, ahead, group):
    totals, steps = read_sums(sums), columns // 16
    for i in range(steps):
        ahead.fetch(group * steps + i)
        for half in range(0, 16, 8):
            for column in T.unroll(8):
                weights = [panel[16 * i + half + column, v] for v in range(FLOAT_VECTORS)]
                own = TOKENS * (first_column + 16 * i) + half + column
                totals = add_outer(totals, weights, [x[own + 16 * token] for token in range(TOKENS)])
    write_sums(sums, totals)


def blocks_of(y, vectors, processors):
    """The panels and the groups of tokens that a block has. A thread should get several blocks."""
    all_groups, all_panels = T.cdiv(y.shape[0], TOKENS), T.cdiv(y.shape[1], vectors * LANES)
    token_blocks = T.cdiv(all_groups, MAX_GROUPS)
    panels = min(max(all_panels * token_blocks // (8 * processors), 1), MAX_ROWS // (vectors * LANES))
    return panels, T.cdiv(all_groups, token_blocks), token_blocks, T.cdiv(all_panels, panels)


def run_block(panel, x, notes, bias, y, k, first_panel, panels, first_group, groups):
    panels = min(panels, T.cdiv(y.shape[1], panel.vectors * LANES) - first_panel)
    groups = min(groups, len(x) - first_group)
    sums = T.local((MAX_ROWS // (panel.vectors * LANES), MAX_GROUPS, TOKENS, panel.vectors), FLOATS)
    for p in range(panels):
        for group in range(groups):
            write_sums(sums[p, group], [[FLOATS(0) for _ in range(panel.vectors)] for _ in range(TOKENS)])
    for first_column in range(T.int64(0), k, panel.columns):
        columns = min(panel.columns, k - first_column)
        for p in range(panels):
            panel.fill((first_panel + p) * panel.vectors, first_column, columns)
            next_p, next_column = (p + 1, first_column) if p + 1 < panels else (T.int64(0), first_column + columns)
            ahead = panel.lookahead((first_panel + next_p) * panel.vectors, next_column)
            for group in range(groups):
                own = first_group + group
                panel.multiply(sums[p, group], x[own], notes[own], first_column, columns, ahead, group)
    for token in range(min(TOKENS * groups, y.shape[0] - TOKENS * first_group)):
        for p in range(panels):
            for v in range(panel.vectors):
                first_row = ((first_panel + p) * panel.vectors + v) * LANES
                store(y[TOKENS * first_group + token], bias, sums[p, token // TOKENS, token % TOKENS, v], first_row)
