"""Two products on a CPU, as in attention: the first makes scores, and weights made of those are the second's left.

A block keeps whole rows of scores, of up to `span`. A statistic of a row is (term, combine, identity).
"""

import bitlathe.lang as T
from bitlathe.kernels.graph.cpu_loops import Loops
from bitlathe.kernels.graph.cpu_product import Product
from bitlathe.kernels.graph.functions import Index

PIECE = 64  # of a row, whose partial statistics stay in registers


class Chain:
    def __init__(self, first, second, span):
        self.first, self.second, self.span = Product(*first), Product(*second), span
        self.blocks = self.second.batches * self.second.down

    def run(self, block, score, statistics, weight, result, store, dtype):
        first, second = self.first, self.second
        b, top = Index(block) // second.down, Index(block) % second.down * second.block_rows
        scores = T.local((second.room, self.span), T.float32)

        def keep(b, i, j, value):
            scores[i - top, j] = value

        def along_row(term):
            def at(i, column, j, *known):
                return term(b, i, j, scores[i - top, j], *known)

            return at

        def weigh(i, j, *known):
            return weight(b, i, j, scores[i - top, j], *known)

        def replace(i, j, value):
            keep(b, i, j, value)

        def kept(b, i, o, k):
            return scores[i - top, k]

        for start in range(0, Index(first.columns), first.block_n):
            first.run_tile(b, (top, start), first.left, score, keep, T.float32)
        loops = Loops((first.rows, first.columns, 1, first.columns), min(self.span, PIECE))
        reductions = [(along_row(term), combine, identity, first.columns) for term, combine, identity in statistics]
        for i in range(top, min(top + second.block_rows, second.rows)):
            loops.run_row(i, Index(0), reductions, [], weigh, replace, T.float32)
        for start in range(0, Index(second.columns), second.block_n):
            second.run_tile(b, (top, start), kept, result, store, dtype)
