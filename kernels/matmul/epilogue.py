"""How every matmul ends, on every device. src/ops/matmul/epilogue.hpp has the host's side.

    y = activation(accumulator * x_scale / rms + bias) + residual

An RMS norm between two matmuls needs no kernel. The first also writes `normed`, which is y times the norm's weight, and
sums of y's squares. The second takes `normed` for its x, and divides by the root mean square.

The epilogue works on a tile of the accumulator: a `Run`, or on CUDA the `Fragments` of cuda/fragments.py.
"""

import bitlathe.lang as T
from bitlathe.kernels.instructions.cpu import prefetch
from bitlathe.kernels.matmul.activation_functions import ACTIVATIONS

SQUARED = 8  # neighbours in y whose squares make one sum
LANES = 1 if T.target.is_gpu else min(T.target.vector_size // 4, 16)


def has(array):
    """A GPU's kernel is compiled for the arrays that it gets. A CPU's is built ahead of time, and gets empty ones."""
    return array is not None and (T.target.is_gpu or len(array) > 0)


class Epilogue:
    """Its arrays have a line for each token, but for `bias` and `norm_weight`. A CPU's are float32, and dense."""

    x_scales: T.Dense[T.float32, 1]
    x_squares: T.Dense[T.float32, 2]  # whole vectors of four
    bias: T.Tensor[T.any, 2]  # for each expert
    residual: T.Tensor[T.any, 2]
    y: T.Tensor[T.any, 2]
    norm_weight: T.Tensor[T.any, 2]  # one line
    normed: T.Tensor[T.any, 2]
    squares: T.Dense[T.float32, 2]
    inverse_k: T.float32
    epsilon: T.float32
    activation: T.int32  # its place in ACTIVATIONS
    gated: T.bool  # each even row of the weight goes through the activation, and is multiplied by the next

    def run_length(self):
        """How many neighbouring rows of the weight one thread must have."""
        return SQUARED if has(self.squares) else 2 if self.gated else 1

    def rows(self):
        """Of the weight."""
        return self.y.shape[1] * (2 if self.gated else 1)

    def prefetch(self, token, first_row, rows):
        """A CPU does not foresee short runs that lie a line of y apart."""
        shift, line = 1 if self.gated else 0, min(token, len(self.y) - 1)
        for i in range(first_row >> shift, first_row + rows >> shift, 16):
            prefetch(self.y[line, i])
            if has(self.residual):
                prefetch(self.residual[line, i])

    def apply(self, tile, expert=0):
        def x_scale(token):
            return self.x_scales[token]

        def inverse_rms(token):
            return T.rsqrt(tile.total_of(self.x_squares, token) * self.inverse_k + self.epsilon)

        if has(self.x_scales):
            tile = tile.scaled(x_scale, len(self.x_scales))
        if has(self.x_squares):
            tile = tile.scaled(inverse_rms, len(self.x_squares))
        if has(self.bias):
            tile = tile.plus_bias(self.bias[expert])
        for number, (_, function, of_up) in enumerate(ACTIVATIONS):
            if self.activation == number and self.gated:
                tile = tile.gated(function, of_up)
            elif self.activation == number and number > 0:
                tile = tile.mapped(function)
        if has(self.residual):
            tile = tile.plus(self.residual)
        return tile

    def finish(self, tile, expert=0):
        tile = self.apply(tile, expert)
        tile.store(self.y)
        if has(self.normed):
            tile.store(self.normed, self.norm_weight[0])
            tile.store_squares(self.squares)


class Run:
    """`count` neighbouring rows for one token, in a thread's local array. Each method changes it in place.

    A CPU's array has room for whole pairs of vectors.
    """

    def __init__(self, values, token, first, count):
        self.values, self.token, self.bounds = values, token, T.local(2, T.int32)
        self.bounds[0], self.bounds[1] = first, count

    def vectors(self):
        return T.unroll(len(self.values)) if T.target.is_gpu else range(0, self.bounds[1], LANES)

    def each(self, visit):
        """Calls visit(place in the run, row, lanes), for no row past its end."""
        first, count = self.bounds[0], self.bounds[1]
        for i in self.vectors():
            if i + LANES <= count:
                visit(i, first + i, LANES)
        if LANES > 1:
            for i in range(count // LANES * LANES, count):
                visit(i, first + i, 1)

    def load(self, i, lanes):
        return T.load(self.values[i], self.values.dtype[lanes])

    def total_of(self, squares, token):
        total = T.float32[4](0)
        for i in range(0, T.int32(squares.shape[1]), 4):
            total += T.load(squares[token, i], T.float32[4])
        return sum(total)

    def scaled(self, factor_of, _):
        factor = factor_of(self.token)
        for i in self.vectors():
            T.store(self.values[i], self.load(i, LANES) * factor)
        return self

    def plus_bias(self, line):
        def add(i, row, lanes):
            T.store(self.values[i], self.load(i, lanes) + T.float32[lanes](T.load(line[row], line.dtype[lanes])))

        self.each(add)
        return self

    def plus(self, matrix):
        return self.plus_bias(matrix[self.token])

    def mapped(self, function):
        for first in self.vectors():
            for i in range(LANES):  # of which a C++ compiler makes one vector
                self.values[first + i] = function(self.values[first + i])
        return self

    def gated(self, function, of_up):
        self.bounds[0], self.bounds[1] = self.bounds[0] // 2, self.bounds[1] // 2
        for first in T.unroll(len(self.values) // 2) if T.target.is_gpu else self.vectors():
            pairs = T.local(2 * LANES, T.float32)
            T.store(pairs[0], self.load(2 * first, LANES))
            T.store(pairs[LANES], self.load(2 * first + LANES, LANES))
            for i in range(LANES):
                self.values[first + i] = function(pairs[2 * i]) * of_up(pairs[2 * i + 1])
        return self

    def store(self, matrix, factors=None):
        def write(i, row, lanes):
            values = self.load(i, lanes)
            if factors is not None:
                values *= T.float32[lanes](T.load(factors[row], factors.dtype[lanes]))
            T.store(matrix[self.token, row], matrix.dtype[lanes](values))

        self.each(write)

    def store_squares(self, squares):
        first, count = self.bounds[0], self.bounds[1]
        for start in T.unroll(0, len(self.values), SQUARED) if T.target.is_gpu else range(0, count, SQUARED):
            values = [self.values[start + i] if start + i < count else 0.0 for i in range(SQUARED)]
            if start < count:
                squares[self.token, (first + start) // SQUARED] = sum(value * value for value in values)


def run_of(epilogue, values, token, first):
    """On a GPU: the values of the rows from `first` on, of which the last may lie past the weight's end."""
    cells = T.local(len(values), values[0].dtype)
    for i, value in enumerate(values):
        cells[i] = value
    return Run(cells, token, first, min(epilogue.rows() - first, len(values)))
