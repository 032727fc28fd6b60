"""The ring of stages in shared memory that TMA keeps full, and the tile scheduler."""

import bitlathe.lang as T
from bitlathe.kernels.instructions.hopper import Boxes, arrive_expecting, arrive_once, init_barrier, wait_for_phase
from bitlathe.kernels.matmul.cuda.epilogue import DenseRows
from bitlathe.kernels.quant.scales import ScaleBlocks

BAND = 8  # blocks of tokens that run at one time, so that they and their weights stay in the L2 cache
WIDEST_BOX = 2048  # bytes


def round_up(size, unit):
    return T.cdiv(size, unit) * unit


class TileScheduler:
    """Which tiles of y, and which steps along K, a block has. A spare block repeats the last tile, unstored."""

    def __init__(self, m, row_blocks, token_blocks, steps, blocks, block, plan):
        self.row_blocks, self.token_blocks, self.plan = T.uint32(row_blocks), T.uint32(token_blocks), plan
        self.total, self.stride, self.rank = self.row_blocks * self.token_blocks, T.uint32(blocks), block % plan.split
        self.first = T.uint32(block // plan.split)
        self.are_fixed = True  # or the previous kernel decides them
        self.m, self.latest = T.int32(m), T.int32(max(m - plan.tokens, 0))
        self.begin, self.end = [T.int32(steps) * part // plan.split for part in (self.rank, self.rank + 1)]

    def count(self):
        rest = self.total - min(self.first, self.total - 1)
        return 1 if self.plan.split > 1 else T.int32(T.cdiv(rest, self.stride))

    def corner(self, turn):
        """The first row tile, the first token read, and those stored: the last tile moves back to end with x."""
        job = self.first + T.uint32(turn) * self.stride
        row_block, first_token = min(job, self.total - 1), 0
        if self.plan.kernel != "gemv_tma":
            band, rest = row_block // (BAND * self.row_blocks), row_block % (BAND * self.row_blocks)
            width = min(self.token_blocks - BAND * band, BAND)
            row_block, first_token = rest // width, T.int32(BAND * band + rest % width) * self.plan.tokens
        first_tile = T.int32(row_block) * self.plan.warps_n * self.plan.row_tiles
        return first_tile, min(first_token, self.latest), DenseRows(first_token if job < self.total else self.m)


class Strip:
    """One matrix's share of each stage: `count` boxes side by side, of `rows` x `width` elements and some padding."""

    def __init__(self, matrix, start, stages, count, rows, width, padding=0, swizzled=False, once=False):
        self.dtype, self.start, self.count, self.width = matrix.dtype, start, count, width
        self.shape, size = (rows, width + padding), (width + padding) * matrix.dtype.size
        self.boxes, self.pitch = Boxes(matrix, rows, size, swizzled, once), round_up(rows * size, 128)
        self.size, self.end = count * self.boxes.size, start + stages * count * self.pitch

    def box(self, memory, slot, i):
        return T.view(memory[self.start + (slot * self.count + i) * self.pitch], self.shape, self.dtype)

    def fetch(self, memory, slot, row, octet, barrier: T.place):
        for i in T.unroll(self.count):
            self.boxes.fetch(self.box(memory, slot, i)[0, 0], row, octet + i * self.octets(), barrier)

    def octets(self):
        return self.width * self.dtype.size // 8


class Ring:
    """A stage has `tiles` tiles along K. `full` says that it has landed, and `empty` that all are done with it."""

    def __init__(self, x, packed, scale_blocks, decoder, least_size, plan):
        self.decoder, self.scale_blocks, self.stages = decoder, ScaleBlocks(decoder.scheme), plan.stages
        self.tiles, block_tiles, words = (
            plan.warps_k * plan.warp_k_tiles,
            plan.warps_n * plan.row_tiles,
            decoder.tile.words,
        )
        if plan.kernel == "gemv_tma":  # a row's spare 16 bytes put the next row in other banks
            width = 128 * min(self.tiles, 4)
            self.x = Strip(x, 0, plan.stages, 128 * self.tiles // width, plan.tokens, width, padding=8)
        else:
            width = 128 // x.dtype.size
            self.x = Strip(x, 0, plan.stages, self.tiles * x.dtype.size, plan.tokens, width, swizzled=True)
        once = plan.tokens < 128  # then few other blocks want the same weights, and x should stay in the L2 cache
        width = max(n * words // 2 for n in (1, 2, 4, 8, 16) if 2 * n * words <= WIDEST_BOX and n <= 2 * self.tiles)
        self.words = Strip(packed, self.x.end, plan.stages, self.tiles * words // width, block_tiles, width, once=once)
        width = self.scale_blocks.most_in(self.tiles) * self.scale_blocks.size
        self.tables = (
            Strip(scale_blocks, self.words.end, plan.stages, 1, block_tiles, width, once=once) if width else None
        )
        self.weights_size = self.words.size + (self.tables.size if width else 0)
        self.memory = T.shared(round_up(max((self.tables if width else self.words).end, least_size), 1024), T.uint8)
        self.full, self.empty = T.shared(plan.stages, T.uint64), T.shared(plan.stages + 1, T.uint64)

    def set_up(self, warps):
        for strip in (self.words, self.tables, self.x):
            if strip is not None:
                strip.boxes.prepare()
        for slot in T.unroll(self.stages):
            init_barrier(self.full[slot], T.int32(2))
        for slot in T.unroll(self.stages + 1):
            init_barrier(self.empty[slot], T.int32(warps))

    def following(self, slot, phase):
        return (slot + 1, phase) if slot + 1 < self.stages else (0, phase ^ 1)

    def fetch_weights(self, slot, first_tile, step):
        arrive_expecting(self.full[slot], T.int32(self.weights_size))
        self.words.fetch(self.memory, slot, first_tile, step * self.words.count * self.words.octets(), self.full[slot])
        if self.tables is not None:
            octet = self.scale_blocks.first_of(step * self.tiles) * (self.scale_blocks.size // 8)
            self.tables.fetch(self.memory, slot, first_tile, octet, self.full[slot])

    def fetch_x(self, slot, first_token, step):
        arrive_expecting(self.full[slot], T.int32(self.x.size))
        self.x.fetch(self.memory, slot, first_token, step * self.x.count * self.x.octets(), self.full[slot])

    def wait_until_idle(self, slot, phase):
        """Until every warp is done with the stage before this one."""
        wait_for_phase(self.empty[slot - 1 if slot > 0 else self.stages - 1], phase if slot > 0 else phase ^ 1)

    def release(self, slot):
        """The slot after the last stands for none, which spares a branch."""
        arrive_once(self.empty[slot])


class Stage:
    """A warp's view of the stage in `slot`: its own row tiles, and its own tiles along K, each counted from 0."""

    def __init__(self, ring, slot, step, corner, global_scales):
        self.ring, self.slot, self.global_scales = ring, slot, global_scales
        self.first_k_tile, (self.row_tile, self.k_tile) = step * ring.tiles, corner

    def words(self, i, k):
        strip, size = self.ring.words, self.ring.decoder.tile.words
        piece = min(size, strip.width)  # a tile of 16-bit codes takes two boxes, one for each plane
        places = [T.uint32(self.k_tile + k) * size + first for first in range(0, size, piece)]
        boxes = [
            (strip.box(self.ring.memory, self.slot, T.int32(at // strip.width)), at % strip.width) for at in places
        ]
        pieces = [T.view(box[self.row_tile + i, at], piece, T.uint32) for box, at in boxes]
        return self.ring.decoder.tile.load_words(pieces, T.lane())

    def rows(self, i, k):
        ring, first_of = self.ring, self.ring.scale_blocks.first_of
        table = None if ring.tables is None else ring.tables.box(ring.memory, self.slot, 0)[self.row_tile + i]
        first = first_of(self.first_k_tile + self.k_tile + k) - first_of(self.first_k_tile)
        return ring.scale_blocks.read(table, first, self.global_scales[i])

    def x(self, k, column):
        """The box that has a tile's column, and the column's place in it."""
        strip, place = self.ring.x, T.uint32(self.k_tile + k) * 128 + column
        return strip.box(self.ring.memory, self.slot, T.int32(place // strip.width)), T.int32(place % strip.width)


def produce(ring, scheduler, is_x):
    """One thread fetches the weights, and another x."""
    slot, phase = 0, 1
    for turn in range(scheduler.count()):
        first_tile, first_token, _ = scheduler.corner(turn)
        for step in range(scheduler.begin, scheduler.end):
            wait_for_phase(ring.empty[slot], phase)
            ring.fetch_x(slot, first_token, step) if is_x else ring.fetch_weights(slot, first_tile, step)
            slot, phase = ring.following(slot, phase)
