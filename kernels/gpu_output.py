"""From fragments of sums, each 16 rows x 8 tokens in the layout MMA_C, to y."""

import bitlathe.lang as T
from bitlathe.kernels.instructions.hopper import store_transposed
from bitlathe.kernels.instructions.ptx import MMA_C, round_pair


def by_row(first, second):
    return T.float32[4]((first, first, second, second))


def own_rows():
    """The two rows of a tile that a lane has."""
    return [MMA_C(element, T.lane())[0] for element in (0, 2)]


def bias_of(bias, row_tile):
    if bias is None:
        return None
    first, second = [T.float32(bias[min(16 * row_tile + row, bias.shape[0] - 1)]) for row in own_rows()]
    return by_row(first, second)


def store(y, fragment, added, row_tile, first_token):
    """For any y."""
    fragment = fragment if added is None else fragment + added
    for element in T.unroll(4):
        row, token = MMA_C(element, T.lane())
        row, token = 16 * row_tile + row, first_token + token
        if row < y.shape[1] and token < y.shape[0]:
            y[token, row] = fragment[element]


def store_in_chunks(y, fragments, added, first_tile, first_token, stage):
    """For a y of 16-bit floats whose rows are whole, aligned chunks of 16 bytes.

    Two fragments at a time are transposed through `stage`, so that each lane has a chunk: 8 rows of one token. They
    are neighbours along the rows if that can be, which makes the runs in y longer.
    """
    row_tiles, token_tiles, lane = len(fragments), len(fragments[0]), T.lane()
    down, across = (1, 0) if row_tiles % 2 == 0 else (0, 1)
    corners = [(i, j) for j in range(0, token_tiles, 1 + across) for i in range(0, row_tiles, 1 + down)]
    token, quarter = lane // 4, lane % 4
    for first in T.unroll(0, len(corners), len(stage)):
        batch = corners[first : first + len(stage)]
        T.sync_warp()
        for slot, (i, j) in enumerate(batch):
            both = [(i, j), (i + down, min(j + across, token_tiles - 1))]
            sums = [fragments[r][t] if added[r] is None else fragments[r][t] + added[r] for r, t in both]
            pairs = [T.bitcast(round_pair(own[e], own[e + 1], y.dtype), T.uint32) for own in sums for e in (0, 2)]
            store_transposed(stage[slot, lane % 8 * 4 + (lane // 8 ^ lane % 8 // 2)], T.uint32[4](pairs))
        T.sync_warp()
        for slot, (i, j) in enumerate(batch):
            chunk = stage[slot, token * 4 + (quarter ^ token // 2)]
            row = 16 * (first_tile + i + quarter // 2 * down) + quarter % 2 * 8
            token_tile = j + quarter // 2 * across
            own_token = first_token + 8 * token_tile + token
            if row < y.shape[1] and own_token < y.shape[0] and token_tile < token_tiles:
                T.store(y[own_token, row], chunk)


class Exchange:
    """Adds up the parts of a split K. Each fragment belongs to one block of the cluster, which adds in a fixed order."""

    def __init__(self, block_tiles, token_tiles, split, parts):
        self.token_tiles, self.fragments, self.split = token_tiles, block_tiles * token_tiles, split
        self.shape = (T.cdiv(self.fragments, split), parts, 32)

    def send(self, inbox, fragments, first_tile, part):
        for i, row in enumerate(fragments):
            for j, fragment in enumerate(row):
                number = (first_tile + i) * self.token_tiles + j
                T.peer(inbox, number % self.split)[number // self.split, part, T.lane()] = fragment

    def finish(self, inbox, y, bias, first_tile, first_token, rank, warp, warps):
        for number in range(warp * self.split + rank, self.fragments, warps * self.split):
            total = sum(inbox[number // self.split, part, T.lane()] for part in range(self.shape[1]))
            row_tile = first_tile + number // self.token_tiles
            store(y, total, bias_of(bias, row_tile), row_tile, first_token + number % self.token_tiles * 8)
