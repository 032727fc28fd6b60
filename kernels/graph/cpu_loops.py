"""A CPU's kernel that is no matmul: rows and columns of a result, with reductions for each row and for each element.

A reduction is (term, combine, identity, count). Its term gets the row, the column, its own counter, and the values of
the reductions before it.
"""

import bitlathe.lang as T
from bitlathe.kernels.graph.functions import Index
from bitlathe.kernels.tiles.primitives import is_constant


def in_pieces(begin, end, width, is_even, visit):
    """Calls visit(first, has), where has(position) says if that is before the end."""

    def always(position):
        return True

    def before_end(position):
        return position < end

    rest = end - (end - begin) % width  # vectors come from loops with no guard
    for first in range(begin, rest, width):
        visit(first, always)
    if not is_even and rest < end:
        visit(rest, before_end)


def values_at(tiles, j):
    return [tile[j if len(tile) > 1 else 0] for tile in tiles]


class Loops:
    def __init__(self, sizes, width):
        """A block takes `block_rows` by `span`, and a row `width` at a time."""
        (self.rows, self.columns, self.block_rows, self.span), self.width = sizes, width
        self.parts = T.cdiv(self.columns, self.span)
        self.blocks = T.cdiv(self.rows, self.block_rows) * self.parts

    def of_row(self, row, reductions, known):
        if not reductions:
            return known
        term, combine, identity, count = reductions[0]
        parts = T.full(self.width, identity, identity.dtype)

        def add(first, has):
            for j in T.parallel(self.width):
                if has(first + Index(j)):
                    parts[j] = combine(parts[j], term(row, 0, first + Index(j), *values_at(known, j)))

        in_pieces(Index(0), Index(count), self.width, count % self.width == 0, add)
        return self.of_row(row, reductions[1:], known + [T.reduce(parts, combine, identity, axis=0)])

    def of_elements(self, row, first, has, width, reductions, known):
        if not reductions:
            return known
        term, combine, identity, count = reductions[0]
        totals = T.full(width, identity, identity.dtype)
        for k in range(Index(count)):
            for j in T.parallel(width):
                if has(first + Index(j)):
                    totals[j] = combine(totals[j], term(row, first + Index(j), k, *values_at(known, j)))
        return self.of_elements(row, first, has, width, reductions[1:], known + [totals])

    def run_row(self, row, left, for_rows, for_elements, result, store, dtype):
        statistics = self.of_row(row, for_rows, [])
        width = 1 if is_constant(self.columns) and self.columns == 1 else self.width

        def finish(first, has):
            known = self.of_elements(row, first, has, width, for_elements, statistics)
            values = T.fragment(width, dtype)  # so that no load has to wait for a store
            for j in T.parallel(width):
                if has(first + Index(j)):
                    values[j] = result(row, first + Index(j), *values_at(known, j))
            for j in T.parallel(width):
                if has(first + Index(j)):
                    store(row, first + Index(j), values[j])

        in_pieces(left, min(left + self.span, self.columns), width, self.columns % width == 0, finish)

    def run(self, block, for_rows, for_elements, result, store, dtype):
        first, left = Index(block) // self.parts * self.block_rows, Index(block) % self.parts * self.span
        for row in range(first, min(first + self.block_rows, self.rows)):
            self.run_row(row, left, for_rows, for_elements, result, store, dtype)
