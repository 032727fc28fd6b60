"""A kernel that is no matmul: rows and columns of a result, with reductions for each row and for each element.

A reduction is (term, combine, identity, count). Its term gets the row, the column, its own counter, and the values of
the reductions before it.
"""

import bitlathe.lang as T
from bitlathe.kernels.model.functions import Index


def in_pieces(begin, end, width, is_even, visit):
    """Calls visit(first, has), where has(position) says if that is before the end."""

    def always(position):
        return True

    def before_end(position):
        return position < end

    if T.target.is_gpu:
        for first in range(begin, end, width):
            visit(first, always if is_even is True else before_end)
        return
    rest = end - (end - begin) % width  # on a CPU, vectors come from loops with no guard
    for first in range(begin, rest, width):
        visit(first, always)
    if not is_even and rest < end:
        visit(rest, before_end)


def values_at(tiles, i, j):
    return [tile[i, j if tile.shape[1] > 1 else 0] for tile in tiles]


class Loops:
    def __init__(self, sizes, tile):
        """A block takes `block_rows` by `span`, a tile at a time."""
        (self.rows, self.columns, self.block_rows, self.span), self.tile = sizes, tile
        self.parts = T.cdiv(self.columns, self.span)
        self.blocks = T.cdiv(self.rows, self.block_rows) * self.parts

    def row(self, top, i):
        return min(top + Index(i), self.rows - 1) if self.tile[0] > 1 else top

    def of_rows(self, top, reductions, known):
        if not reductions:
            return known
        term, combine, identity, count = reductions[0]
        parts = T.full(self.tile, identity, identity.dtype)

        def add(first, has):
            for i, j in T.parallel(self.tile):
                if has(first + Index(j)):
                    parts[i, j] = combine(
                        parts[i, j], term(self.row(top, i), 0, first + Index(j), *values_at(known, i, j))
                    )

        in_pieces(Index(0), Index(count), self.tile[1], count % self.tile[1] == 0, add)
        return self.of_rows(top, reductions[1:], known + [T.reduce(parts, combine, identity, axis=1)])

    def of_elements(self, top, first, has, reductions, known):
        if not reductions:
            return known
        term, combine, identity, count = reductions[0]
        totals = T.full(self.tile, identity, identity.dtype)
        for k in range(Index(count)):
            for i, j in T.parallel(self.tile):
                if has(first + Index(j)):
                    totals[i, j] = combine(
                        totals[i, j], term(self.row(top, i), first + Index(j), k, *values_at(known, i, j))
                    )
        return self.of_elements(top, first, has, reductions[1:], known + [totals])

    def run_rows(self, top, left, for_rows, for_elements, result, store, dtype):
        statistics = self.of_rows(top, for_rows, [])

        def finish(first, has):
            known = self.of_elements(top, first, has, for_elements, statistics)
            values = T.fragment(self.tile, dtype)  # so that no load has to wait for a store
            for i, j in T.parallel(self.tile):
                if has(first + Index(j)):
                    values[i, j] = result(self.row(top, i), first + Index(j), *values_at(known, i, j))
            for i, j in T.parallel(self.tile):
                if has(first + Index(j)) & (top + Index(i) == self.row(top, i)):
                    store(top + Index(i), first + Index(j), values[i, j])

        in_pieces(left, min(left + self.span, self.columns), self.tile[1], self.columns % self.tile[1] == 0, finish)

    def run(self, block, for_rows, for_elements, result, store, dtype):
        first, left = Index(block) // self.parts * self.block_rows, Index(block) % self.parts * self.span
        for top in range(first, min(first + self.block_rows, self.rows), self.tile[0]):
            self.run_rows(top, left, for_rows, for_elements, result, store, dtype)
