"""Two products on a GPU, as in attention: the first makes scores, and weights made of those are the second's left.

A statistic of a row is (term, combine, identity). Rows of scores, of up to `span`, stay in registers if one tile holds
them. Longer ones are computed again for each statistic.
"""

import bitlathe.lang as T
from bitlathe.kernels.model.gpu_product import Product
from bitlathe.kernels.model.loops import values_at


class Scores:
    """Those of one block's rows."""

    def __init__(self, product, span, b, top, score):
        self.product, self.b, self.top, self.score = product, b, top, score
        self.kept = self.compute(0) if span <= product.breadth else None

    def mapped(self, function, start, tile, known, outside):
        values = T.full(tile.shape, outside, outside.dtype)
        for i, j in T.parallel(tile.shape):
            if (self.top + i < self.product.rows) & (start + j < self.product.columns):
                values[i, j] = function(self.b, self.top + i, start + j, tile[i, j], *values_at(known, i, j))
        return values

    def compute(self, start):
        return self.mapped(self.score, start, self.product.sums_at(self.b, self.top, start, 1), [], T.float32(0))

    def each(self, function, known, outside, visit):
        """Calls visit(turn, values) with the function's values for each tile of scores."""
        if self.kept is not None:
            visit(0, self.mapped(function, 0, self.kept, known, outside))
            return
        for turn in range(T.cdiv(self.product.columns, self.product.breadth)):
            start = turn * self.product.breadth
            visit(turn, self.mapped(function, start, self.compute(start), known, outside))

    def reduced(self, statistics, known):
        if not statistics:
            return known
        term, combine, identity = statistics[0]
        total = T.full((self.product.height, 1), identity, identity.dtype)

        def add(turn, terms):
            T.copy(T.map(combine, total, T.reduce(terms, combine, identity, axis=1)), total)

        self.each(term, known, identity, add)
        return self.reduced(statistics[1:], known + [total])


class Chain:
    threads = 128

    def __init__(self, first, second, span):
        self.first, self.second, self.span = Product(*first), Product(*second), span
        self.blocks = self.second.blocks

    def run(self, block, score, statistics, weight, result, store, dtype):
        second = self.second
        b, top = block // second.down, block % second.down * second.height
        scores = Scores(self.first, self.span, b, top, score)
        known, sums = scores.reduced(statistics, []), T.zeros((second.height, second.breadth), T.float32)

        def add(turn, weights):
            right = second.fetch(second.right, b, (0, second.breadth, second.columns), turn, second.k_is_last)
            T.gemm(T.cast(weights, second.dtype), right, sums, transpose_b=second.k_is_last)

        scores.each(weight, known, T.float32(0), add)
        second.finish(b, top, 0, sums, result, store)
