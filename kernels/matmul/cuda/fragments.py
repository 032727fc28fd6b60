"""A warp's part of the accumulator on its way through the epilogue. A fragment is 16 rows x 8 tokens, in MMA_C."""

import bitlathe.lang as T
from bitlathe.kernels.instructions.hopper import pin, store_transposed
from bitlathe.kernels.instructions.ptx import MMA_C, ldmatrix_transposed, permute_bytes, round_pair
from bitlathe.kernels.matmul.epilogue import SQUARED

HALVES = (0x5410, 0x7632)  # the lower ones of two words, and the upper


def by_row(first, second):
    return T.float32[4]((first, first, second, second))


def lane_rows():
    """The two rows of a tile that a lane has."""
    return [MMA_C(element, T.lane())[0] for element in (0, 2)]


def sum_over_rows(value):
    """Over the eight lanes that have the same tokens."""
    for distance in (4, 8, 16):
        value += T.shuffle(value, T.lane() ^ distance)
    return value


class DenseRows:
    """A block stores its tokens from `lowest` to `end`, in the lines of y that lie `shift` further on."""

    def __init__(self, lowest, end, shift=0):
        self.lowest, self.end, self.shift = lowest, end, shift
        self.expert, self.first_tile, self.poison = 0, 0, None

    def holds(self, token):
        return token < self.end and (self.lowest is None or token >= self.lowest)

    def line_of(self, token):
        return token + self.shift

    def prefetch(self, tokens):
        """Its lines need no lookup."""


class Fragments:
    """The epilogue's tile. `pairs[i][j]` is 8 rows x 8 tokens, of which a lane has two tokens of one row.

    Gating leaves the lanes' rows in the order 0, 4, 1, 5, 2, 6, 3, 7.
    """

    def __init__(self, output, pairs, first_row, first_token, ahead=None, is_gated=False):
        self.output, self.destination, self.pairs, self.ahead = output, output.destination, pairs, ahead
        self.first_row, self.first_token, self.is_gated = first_row, first_token, is_gated
        row = T.lane() // 8 + T.lane() // 4 % 2 * 4 if is_gated else T.lane() // 4
        self.rows = [first_row + 8 * i + row for i in range(len(pairs))]
        self.tokens = [[first_token + 8 * j + T.lane() % 4 * 2 + e for e in (0, 1)] for j in range(len(pairs[0]))]

    def holds(self, matrix, token, row):
        return row < T.int32(matrix.shape[1]) and self.destination.holds(token)

    def changed(self, function):
        """By function(value, i, j, e)."""
        pairs = [
            [[function(value, i, j, e) for e, value in enumerate(pair)] for j, pair in enumerate(line)]
            for i, line in enumerate(self.pairs)
        ]
        return Fragments(self.output, pairs, self.first_row, self.first_token, self.ahead, self.is_gated)

    def of_rows(self, line):
        return [line[min(row, T.int32(len(line)) - 1)] for row in self.rows]

    def of_matrix(self, matrix):
        def load(_, i, j, e):
            token, row = self.tokens[j][e], self.rows[i]
            return matrix[self.destination.line_of(token), row] if self.holds(matrix, token, row) else matrix.dtype(0)

        return self.changed(load).pairs

    def starts_in(self, matrix):
        """For each token, how many elements lie before its first row here; or -1 if that is not to be stored."""

        def start(token):
            place = self.destination.line_of(token) * matrix.strides[0] + self.rows[0] * matrix.strides[1]
            return place if self.holds(matrix, token, self.rows[0]) else -1

        return [[start(token) for token in both] for both in self.tokens]

    def total_of(self, squares, token):
        return self.output.square_totals.of(token)

    def scaled(self, factor_of, count):
        factors = [[factor_of(min(token, count - 1)) for token in both] for both in self.tokens]

        def scale(value, i, j, e):
            return value * factors[j][e]

        return self.changed(scale)

    def plus_bias(self, line):
        added = self.of_rows(line) if self.ahead is None else self.ahead.bias

        def add(value, i, j, e):
            return value + T.float32(added[i])

        return self.changed(add)

    def plus(self, matrix):
        are_many = len(self.pairs) * len(self.tokens) > 16  # for the registers, if each is loaded alone
        in_chunks = are_many and self.has_chunks() and matrix.dtype.size == 2 and not self.is_gated
        load = self.load_chunks if in_chunks else self.of_matrix  # all before any is waited for
        loaded = load(matrix) if self.ahead is None else self.ahead.residual

        def add(value, i, j, e):
            return value + T.float32(loaded[i][j][e])

        return self.changed(add)

    def mapped(self, function):
        def apply(value, i, j, e):
            return function(value)

        return self.changed(apply)

    def gated(self, function, of_up):
        """Neighbouring rows lie four lanes apart. The gate's lane takes the upper pair, and the other the lower."""
        has_gate = T.lane() // 4 % 2 == 0

        def product(upper, lower):
            other = T.shuffle(lower if has_gate else upper, T.lane() ^ 4)
            return function(upper if has_gate else other) * of_up(other if has_gate else lower)

        pairs = [
            [[product(a, b) for a, b in zip(upper, lower)] for upper, lower in zip(self.pairs[i], self.pairs[i + 1])]
            for i in range(0, len(self.pairs), 2)
        ]
        return Fragments(self.output, pairs, self.first_row // 2, self.first_token, self.ahead, True)

    def store(self, matrix, factors=None):
        if self.has_chunks() and factors is None:
            self.store_chunks(matrix)
            return
        target = Target(self, matrix, factors) if self.ahead is None else self.ahead.targets[factors is not None]
        for i, line in enumerate(self.pairs):
            is_held = i == 0 or self.rows[i] < T.int32(matrix.shape[1])
            for starts, pair in zip(target.starts, line):
                for start, value in zip(starts, pair):
                    if start >= 0 and is_held:
                        stored = matrix.dtype(value if factors is None else value * T.float32(target.factors[i]))
                        T.store(T.offset(matrix[0, 0], start + 8 * i * matrix.strides[1]), stored)

    def has_chunks(self):
        return self.output.stage is not None and len(self.pairs) * len(self.tokens) % 4 == 0

    def chunks(self):
        """Shared memory transposes four pairs at a time, so that each lane has a chunk: 8 rows of one token.

        This gives how many of the four lie along the rows, where each four start, and a lane's token for each j.
        """
        lane, down = T.lane(), max(n for n in (1, 2, 4) if len(self.pairs) % n == 0)
        corners = [(i, j) for j in range(0, len(self.tokens), 4 // down) for i in range(0, len(self.pairs), down)]
        tokens = [self.first_token + 8 * (j + lane % 4 // down) + lane // 4 for j in range(len(self.tokens))]
        return down, corners, tokens

    def load_chunks(self, matrix):
        stage, lane, (down, corners, tokens) = self.output.stage, T.lane(), self.chunks()

        def load(i, j):
            token, row = tokens[j], self.first_row + 8 * (i + lane % down)
            is_held = self.holds(matrix, token, row)
            return T.load(matrix[self.destination.line_of(token), row], T.uint32[4]) if is_held else T.uint32[4](0)

        def transposed(chunk):
            T.sync_warp()
            stage[0, lane ^ lane // 8] = chunk
            T.sync_warp()
            return ldmatrix_transposed(stage[0, lane % 8 * 4 + (lane // 8 ^ lane % 8 // 2)])

        batches = [corners[first : first + 8] for first in range(0, len(corners), 8)]
        fours = [transposed(chunk) for batch in batches for chunk in [load(i, j) for i, j in batch]]

        def pair(i, j):
            four = fours[j // (4 // down) * (len(self.pairs) // down) + i // down]
            return T.bitcast(four[j % (4 // down) * down + i % down], matrix.dtype[2])

        return [[pair(i, j) for j in range(len(self.tokens))] for i in range(len(self.pairs))]

    def store_chunks(self, y):
        stage, lane, (down, corners, tokens) = self.output.stage, T.lane(), self.chunks()
        lines = [self.destination.line_of(token) for token in tokens]  # all at once, as they may have to be loaded
        for first in T.unroll(0, len(corners), len(stage)):
            batch = corners[first : first + len(stage)]
            T.sync_warp()
            for slot, (i, j) in enumerate(batch):
                words = [
                    T.bitcast(round_pair(*self.pairs[i + n % down][j + n // down], y.dtype), T.uint32) for n in range(4)
                ]
                store_transposed(stage[slot, lane % 8 * 4 + (lane // 8 ^ lane % 8 // 2)], T.uint32[4](words))
            T.sync_warp()
            for slot, (i, j) in enumerate(batch):
                chunk, row = stage[slot, lane ^ lane // 8], self.first_row + 8 * (i + lane % down)
                if self.is_gated:
                    chunk = T.uint32[4](
                        [permute_bytes(chunk[n], chunk[n + 1], half) for half in HALVES for n in (0, 2)]
                    )
                if self.holds(y, tokens[j], row):
                    T.store(y[lines[j], row], chunk)

    def store_squares(self, squares):
        y = self.output.epilogue.y
        for row, line in zip(self.rows, self.pairs):
            for tokens, pair in zip(self.tokens, line):
                for token, value in zip(tokens, pair):
                    total = sum_over_rows(value * value if row < y.shape[1] else 0.0)
                    if T.lane() < 4 and self.holds(y, token, row):
                        squares[self.destination.line_of(token), row // SQUARED] = total


class Target:
    """Where a tile goes in a matrix, and what its rows are multiplied by."""

    def __init__(self, tile, matrix, factors, is_early=False):
        self.starts = [[pin(start) if is_early else start for start in both] for both in tile.starts_in(matrix)]
        self.factors = None if factors is None else tile.of_rows(factors)


class Lookahead:
    """What the epilogue loads and where it stores, found while x is still on its way.

    After the sums, that would be a chain of a hundred instructions and two trips to the L2 cache.
    """

    def __init__(self, tile, epilogue):
        self.bias = None if epilogue.bias is None else tile.of_rows(epilogue.bias[tile.destination.expert])
        if epilogue.gated:
            tile = Fragments(tile.output, tile.pairs[:1], tile.first_row // 2, tile.first_token, None, True)
        self.residual = None if epilogue.residual is None else tile.of_matrix(epilogue.residual)
        normed = None if epilogue.normed is None else Target(tile, epilogue.normed, epilogue.norm_weight[0], True)
        self.targets = (Target(tile, epilogue.y, None, True), normed)


class Output:
    """Takes a warp's fragments to the epilogue. With a `stage`, y and any residual lie in aligned chunks."""

    def __init__(self, epilogue, w, scheme, destination, stage=None, square_totals=None):
        self.epilogue, self.destination, self.stage, self.square_totals = epilogue, destination, stage, square_totals
        self.row_scales = w.global_scales if scheme.late_global else None

    def tile_of(self, fragments, first_tile, first_token, ahead=None):
        pairs = [[(fragment[e], fragment[e + 1]) for fragment in line] for line in fragments for e in (0, 2)]
        return Fragments(self, pairs, 16 * (first_tile - self.destination.first_tile), first_token, ahead)

    def look_ahead(self, token_tiles, first_tile, first_token):
        """For a `store` of one row tile."""
        zeros = [[T.float32[4](0) for _ in range(token_tiles)]]
        return Lookahead(self.tile_of(zeros, first_tile, first_token), self.epilogue)

    def store(self, fragments, first_tile, first_token, ahead=None):
        """`fragments` is by row tile and token tile."""
        if self.row_scales is not None:
            last = len(self.row_scales) - 1
            rows = [[16 * (first_tile + i) + row for row in lane_rows()] for i in range(len(fragments))]
            factors = [by_row(*[self.row_scales[min(row, last)] for row in both]) for both in rows]
            fragments = [[fragment * factor for fragment in line] for line, factor in zip(fragments, factors)]
        if self.destination.poison is not None:
            fragments = [[fragment + self.destination.poison for fragment in line] for line in fragments]
        self.epilogue.finish(self.tile_of(fragments, first_tile, first_token, ahead), self.destination.expert)
