"""The CPU's float32 micro-kernel: a few lines of a few vectors stay in registers, and each k adds an outer product."""

import bitlathe.lang as T
from bitlathe.kernels.instructions.cpu import multiply_add


class Line:
    """A line of the accumulator. It is updated before the next number is spread, as there are no registers for more."""

    def __init__(self, vectors):
        self.vector, self.count = vectors[0].dtype[len(vectors[0])], len(vectors)
        self.cells = T.local(self.count, self.vector)
        self.assign(vectors)

    def assign(self, vectors):
        for j, vector in enumerate(vectors):
            self.cells[j] = vector

    def add(self, number, vectors, add_product=multiply_add):
        spread = self.vector(number)
        self.assign([add_product(vector, spread, self.cells[j]) for j, vector in enumerate(vectors)])

    def totals(self):
        return [self.cells[j] for j in range(self.count)]


def add_outer_products(shape, load, store, steps, factors, unrolled=1):
    """load(i, j) and store(i, j, vector) reach the accumulator, which has `shape` lines and vectors.

    factors(step, k) gives a number for each line, and the vectors. Each step has `unrolled` values of k.
    """
    lines = [Line([load(i, j) for j in range(shape[1])]) for i in range(shape[0])]
    for step in range(steps):
        for k in T.unroll(unrolled):
            numbers, vectors = factors(step, k)
            for line, number in zip(lines, numbers):
                line.add(number, vectors)
    for i, line in enumerate(lines):
        for j, total in enumerate(line.totals()):
            store(i, j, total)
