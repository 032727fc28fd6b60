"""The CPU's float32 micro-kernel: a few lines of a few vectors stay in registers, and each k adds an outer product."""

import bitlathe.lang as T
from bitlathe.kernels.instructions.cpu import multiply_add


def add_outer_products(shape, load, store, steps, factors, unrolled=1):
    """load(i, j) and store(i, j, vector) reach the accumulator, which has `shape` lines and vectors.

    factors(step, k) gives a number for each line, and the vectors. Each step has `unrolled` values of k.
    """
    totals = [[load(i, j) for j in range(shape[1])] for i in range(shape[0])]
    for step in range(steps):
        for k in T.unroll(unrolled):
            numbers, vectors = factors(step, k)
            totals = [
                [multiply_add(vector, spread, total) for vector, total in zip(vectors, line)]
                for line, number in zip(totals, numbers)
                for spread in [T.float32[len(vectors[0])](number)]
            ]
    for i, line in enumerate(totals):
        for j, total in enumerate(line):
            store(i, j, total)
