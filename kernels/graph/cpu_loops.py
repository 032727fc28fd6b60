"""A CPU's kernel that is no matmul: rows and columns of a result, with reductions for each row and for each element.

A reduction is (term, combine, identity, count). A row's term gets the row and the reductions before it, and gives a
function of its counter. An element's gets the row, its counter and the row's reductions, and gives a function of the
column and the element's reductions before it. So does `result`, which has no counter.
"""

import bitlathe.lang as T
from bitlathe.kernels.graph.functions import Index
from bitlathe.kernels.tiles.primitives import is_constant

MOST_UNROLLED = 25  # terms, as of a window


def in_pieces(begin, end, width, visit):
    """Calls visit(first, length). The whole pieces have a loop of their own, whose length is known."""
    rest = end - (end - begin) % width
    for first in range(Index(begin), rest, width):
        visit(first, width)
    if rest < end:
        visit(Index(rest), end - rest)


class Loops:
    def __init__(self, sizes, width):
        """A block takes `block_rows` by `span`, and a row `width` at a time."""
        (self.rows, self.columns, self.block_rows, self.span), self.width = sizes, width
        self.parts = T.cdiv(self.columns, self.span)
        self.blocks = T.cdiv(self.rows, self.block_rows) * self.parts

    def of_row(self, row, reductions, known):
        if not reductions:
            return known
        (term, combine, identity, count), width = reductions[0], self.width
        parts, term_at = T.local(width, identity.dtype), term(row, *known)
        for j in range(Index(width)):
            parts[j] = identity

        def add(first, length):
            for j in range(Index(length)):
                parts[j] = combine(parts[j], term_at(first + j))

        in_pieces(0, count, width, add)
        for half in [width >> step for step in range(1, 7) if width >> step]:
            for j in range(Index(half)):
                parts[j] = combine(parts[j], parts[half + j])
        return self.of_row(row, reductions[1:], known + [identity.dtype(parts[0])])

    def of_elements(self, row, first, length, reductions, statistics, known):
        if not reductions:
            return known
        term, combine, identity, count = reductions[0]
        totals = T.local(self.width, identity.dtype)
        for j in range(Index(length)):
            totals[j] = identity
        for k in T.unroll(count) if is_constant(count) and count <= MOST_UNROLLED else range(Index(count)):
            term_at = term(row, k, *statistics)
            for j in range(Index(length)):
                totals[j] = combine(totals[j], term_at(first + j, *[tile[j] for tile in known]))
        return self.of_elements(row, first, length, reductions[1:], statistics, known + [totals])

    def run_row(self, row, left, for_rows, for_elements, result, store, dtype):
        statistics = self.of_row(row, for_rows, [])
        result_at = result(row, *statistics)

        def finish(first, length):
            known = self.of_elements(row, first, length, for_elements, statistics, [])
            values = T.local(self.width, dtype)  # so that no load has to wait for a store
            for j in range(Index(length)):
                values[j] = result_at(first + j, *[tile[j] for tile in known])
            for j in range(Index(length)):
                store(row, first + j, values[j])

        is_whole = is_constant(self.parts) and self.parts == 1
        in_pieces(*((0, self.columns) if is_whole else (left, min(left + self.span, self.columns))), self.width, finish)

    def run(self, block, for_rows, for_elements, result, store, dtype):
        first, left = Index(block) // self.parts * self.block_rows, Index(block) % self.parts * self.span
        for row in range(first, min(first + self.block_rows, self.rows)):
            self.run_row(row, left, for_rows, for_elements, result, store, dtype)
