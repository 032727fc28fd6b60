"""The epilogue: from fragments of the accumulator, each 16 rows x 8 tokens in the layout MMA_C, to y."""

import bitlathe.lang as T
from bitlathe.kernels.instructions.hopper import store_transposed
from bitlathe.kernels.instructions.ptx import MMA_C, round_pair


def by_row(first, second):
    return T.float32[4]((first, first, second, second))


def own_rows():
    """The two rows of a tile that a lane has."""
    return [MMA_C(element, T.lane())[0] for element in (0, 2)]


def spread(numbers, first, axis):
    """A fragment of the numbers that belong to its rows (axis 0) or its tokens."""
    own = [T.float32(numbers[min(first + MMA_C(e, T.lane())[axis], len(numbers) - 1)]) for e in (0, 2 - axis)]
    return by_row(own[0], own[1]) if axis == 0 else T.float32[4](own + own)


class DenseRows:
    """Which of a block's tokens it stores, where in y they go, and what is added: here, all from `lowest` on."""

    def __init__(self, lowest=None):
        self.lowest, self.first_tile, self.poison = lowest, 0, None

    def holds(self, token, y):
        return token < len(y) and (self.lowest is None or token >= self.lowest)

    def row_of(self, token):
        return token

    def bias_in(self, bias):
        return bias


class Epilogue:
    """Its methods take fragments by row tile and token tile, and where the first of them lies."""

    def __init__(self, y, bias, x_scales, row_scales, destination, stage=None):
        """With a `stage`, y has 16-bit floats and its rows are whole, aligned chunks of 16 bytes."""
        self.y, self.bias, self.x_scales, self.row_scales = y, bias, x_scales, row_scales
        self.destination, self.stage = destination, stage

    def of(self, destination):
        return Epilogue(self.y, self.bias, self.x_scales, self.row_scales, destination, self.stage)

    def holds(self, token, row):
        return row < self.y.shape[1] and self.destination.holds(token, self.y)

    def finish(self, fragments, first_tile, first_token):
        if self.row_scales is not None:
            factors = [spread(self.row_scales, 16 * (first_tile + i), 0) for i in range(len(fragments))]
            fragments = [[fragment * own for fragment in row] for row, own in zip(fragments, factors)]
        if self.x_scales is not None:
            factors = [spread(self.x_scales, first_token + 8 * j, 1) for j in range(len(fragments[0]))]
            fragments = [[fragment * factor for fragment, factor in zip(row, factors)] for row in fragments]
        if self.bias is not None:
            bias, first = self.destination.bias_in(self.bias), first_tile - self.destination.first_tile
            added = [spread(bias, 16 * (first + i), 0) for i in range(len(fragments))]
            fragments = [[fragment + own for fragment in row] for row, own in zip(fragments, added)]
        if self.destination.poison is not None:
            fragments = [[fragment + self.destination.poison for fragment in row] for row in fragments]
        return fragments

    def store(self, fragments, first_tile, first_token):
        in_chunks = self.stage is not None and len(fragments) * len(fragments[0]) % 2 == 0
        method = self.store_chunks if in_chunks else self.store_elements
        method(self.finish(fragments, first_tile, first_token), first_tile - self.destination.first_tile, first_token)

    def store_elements(self, fragments, first_tile, first_token):
        for i, line in enumerate(fragments):
            for j, fragment in enumerate(line):
                for element in T.unroll(4):
                    row, token = MMA_C(element, T.lane())
                    row, token = 16 * (first_tile + i) + row, first_token + 8 * j + token
                    if self.holds(token, row):
                        self.y[self.destination.row_of(token), row] = fragment[element]

    def store_chunks(self, fragments, first_tile, first_token):
        """Two fragments at a time are transposed through `stage`, so that each lane has a chunk: 8 rows of one token.

        They are neighbours along the rows if that can be, which makes the runs in y longer.
        """
        y, stage, lane = self.y, self.stage, T.lane()
        down, across = (1, 0) if len(fragments) % 2 == 0 else (0, 1)
        corners = [(i, j) for j in range(0, len(fragments[0]), 1 + across) for i in range(0, len(fragments), 1 + down)]
        tokens = [first_token + 8 * (j + lane % 4 // 2 * across) + lane // 4 for j in range(len(fragments[0]))]
        places = [self.destination.row_of(token) for token in tokens]  # all at once, as they may have to be loaded
        for first in T.unroll(0, len(corners), len(stage)):
            batch = corners[first : first + len(stage)]
            T.sync_warp()
            for slot, (i, j) in enumerate(batch):
                both = (fragments[i][j], fragments[i + down][j + across])
                pairs = [T.bitcast(round_pair(own[e], own[e + 1], y.dtype), T.uint32) for own in both for e in (0, 2)]
                store_transposed(stage[slot, lane % 8 * 4 + (lane // 8 ^ lane % 8 // 2)], T.uint32[4](pairs))
            T.sync_warp()
            for slot, (i, j) in enumerate(batch):
                chunk, second = stage[slot, lane ^ lane // 8], lane % 4 // 2
                row = 16 * (first_tile + i + second * down) + lane % 2 * 8
                if self.holds(tokens[j], row):
                    T.store(y[places[j], row], chunk)


class ClusterSplitK:
    """A split-K reduction. Each fragment belongs to one block of the cluster, which adds in order."""

    def __init__(self, plan):
        self.token_tiles, self.split, self.warps = T.cdiv(plan.tokens, 8), plan.split, plan.warps_n * plan.warps_k
        self.fragments = plan.warps_n * plan.row_tiles * self.token_tiles
        self.shape = (T.cdiv(self.fragments, plan.split), plan.split * plan.warps_k, 32)  # of a block's inbox

    def addressed(self, fragments, first_tile):
        """Each fragment with its block, and its slot in that block's inbox."""
        return [
            (T.int32(number % self.split), T.int32(number // self.split), fragment)
            for i, row in enumerate(fragments)
            for j, fragment in enumerate(row)
            for number in [T.uint32(first_tile + i) * self.token_tiles + j]
        ]

    def send(self, inbox, fragments, first_tile, part):
        for owner, slot, fragment in self.addressed(fragments, first_tile):
            T.peer(inbox, owner)[slot, part, T.lane()] = fragment

    def finish(self, inbox, epilogue, first_tile, first_token, rank, warp):
        for first in T.unroll(0, self.shape[0], self.warps):
            number = T.uint32((first + warp) * self.split + rank)
            if number < self.fragments:
                total = sum(inbox[first + warp, part, T.lane()] for part in range(self.shape[1]))
                row_tile, token_tile = T.int32(number // self.token_tiles), T.int32(number % self.token_tiles)
                epilogue.store([[total]], first_tile + row_tile, first_token + 8 * token_tile)
