"""A GPU's kernel that is no matmul: rows and columns of a result, with reductions for each row and for each element.

Threads take runs of neighbours. A function of a run does its loads, and gives a function of a lane and of the values of
the reductions before it. A reduction is (term, combine, identity, count, width): a row's has `count` runs of its own.
"""

import bitlathe.lang as T
from bitlathe.kernels.graph.functions import select, split, within
from bitlathe.kernels.graph.gpu_accumulator import fragment
from bitlathe.kernels.tiles.primitives import is_constant, unrolled
from bitlathe.kernels.tiles.reduce import reduce

MOST_HELD = 4  # runs
MOST_UNROLLED = 64  # terms


class ThreadRuns:
    """A thread's runs of a row. If they are few, their loads start at once."""

    def __init__(self, load, first, end, step, turns):
        self.load, self.first, self.end, self.step = load, first, end, step
        is_short = is_constant(turns) and turns <= MOST_HELD
        places = [within(first + i * step, end) for i in range(turns)] if is_short else []
        self.held = [(has, run, load(run)) for has, run in places]

    def each(self, visit):
        for has, run, loaded in self.held:
            visit(has, run, loaded)
        if not self.held:
            for run in range(self.first, self.end, self.step):
                visit(True, run, self.load(run))


class Loops:
    def __init__(self, sizes, tile, takes_whole_rows):
        """`sizes` counts rows and runs, and `tile` the threads along each."""
        (self.rows, self.runs), (self.block_m, self.lanes) = sizes, tile
        self.parts = 1 if takes_whole_rows else T.cdiv(self.runs, self.lanes)
        self.turns = T.cdiv(self.runs, self.lanes) if takes_whole_rows else 1
        self.blocks = T.cdiv(self.rows, self.block_m) * self.parts

    def terms_of(self, row, lane, reduction):
        def load(run):
            return reduction[0](row, 0, run)

        return ThreadRuns(load, lane, reduction[3], self.lanes, T.cdiv(reduction[3], self.lanes))

    def of_row(self, reductions, terms, known):
        if not reductions:
            return known
        (_, combine, identity, _, width), down = reductions[0], [(self.block_m, self.lanes)]
        partial = fragment((self.block_m, self.lanes), (down, [(self.lanes, 1)]), identity)
        total = fragment((self.block_m, 1), (down, []), identity)

        def add(has, run, term):
            for i in T.unroll(width):
                partial.cells[0] = combine(partial.cells[0], select(has, term(i, *known), identity))

        terms[0].each(add)
        reduce(partial, total, identity, combine)
        return self.of_row(reductions[1:], terms[1:], known + [total.cells[0]])

    def of_run(self, row, run, reductions, known):
        """`known` has a list for each lane."""
        if not reductions:
            return known
        term, combine, identity, count, width = reductions[0]
        totals = T.local(width, identity.dtype)
        for i in T.unroll(width):
            totals[i] = identity
        for k in (unrolled if is_constant(count) and count <= MOST_UNROLLED else range)(count):
            loaded = term(row, run, k)
            for i in T.unroll(width):
                totals[i] = combine(totals[i], loaded(i, *known[i]))
        return self.of_run(row, run, reductions[1:], [known[i] + [totals[i]] for i in range(width)])

    def run(self, block, wait, for_rows, for_elements, width, result, store):
        (line, part), (down, lane) = split(block, self.parts), split(T.thread_index(), self.lanes)
        has_row, row = within(line * self.block_m + down, self.rows)

        def load(run):
            return result(row, run)

        wait()
        terms = [self.terms_of(row, lane, reduction) for reduction in for_rows]
        results = ThreadRuns(load, part * self.lanes + lane, self.runs, self.lanes, self.turns)
        statistics = self.of_row(for_rows, terms, [])

        def finish(has, run, loaded):
            known = self.of_run(row, run, for_elements, [statistics for _ in range(width)])
            values = [loaded(i, *known[i]) for i in range(width)]
            if has_row & has:
                store(row, run, values)

        results.each(finish)
