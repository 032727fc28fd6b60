"""The ring of stages in shared memory that TMA keeps full, and the tile scheduler."""

import bitlathe.lang as T
from bitlathe.kernels.instructions.hopper import Boxes
from bitlathe.kernels.instructions.ptx import dependent_launch_wait
from bitlathe.kernels.matmul.cuda.fragments import DenseRows
from bitlathe.kernels.matmul.cuda.mma import BoxesOfX, RowsOfX
from bitlathe.kernels.matmul.cuda.shared_memory import RingLayout
from bitlathe.kernels.quant.grids import stored_tile
from bitlathe.kernels.quant.scales import TileScales, first_scale_block
from bitlathe.kernels.tiles.pipeline import TmaPipeline

BAND = 8  # blocks of tokens that run at one time, so that they and their weights stay in the L2 cache


class TileScheduler:
    """Which tiles of y, and which steps along K, a block has. A spare block repeats the last tile, unstored."""

    def __init__(self, m, row_blocks, token_blocks, steps, blocks, block, plan):
        self.row_blocks, self.token_blocks, self.plan = T.uint32(row_blocks), T.uint32(token_blocks), plan
        self.total, self.stride, self.rank = self.row_blocks * self.token_blocks, T.uint32(blocks), block % plan.split
        self.first = T.uint32(block // plan.split)
        self.are_fixed = True  # or the previous kernel decides them
        self.m, self.latest = T.int32(m), T.int32(max(m - plan.tokens, 0))
        unit = 2 // plan.warp_k_tiles if plan.batch_invariant and plan.split > 1 else 1  # all then cut K alike
        ends = [T.cdiv(T.int32(steps), unit) * part // plan.split * unit for part in (self.rank, self.rank + 1)]
        self.begin, self.end = ends[0], ends[1] if unit == 1 else min(ends[1], T.int32(steps))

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
        return first_tile, min(first_token, self.latest), DenseRows(first_token if job < self.total else self.m, self.m)


class Operand:
    """A matrix, and its strip of the ring's `memory`."""

    def __init__(self, matrix, strip, swizzled=False, once=False):
        self.dtype, self.strip, self.width = matrix.dtype, strip, strip.size // matrix.dtype.size
        self.boxes = Boxes(matrix, strip.rows, strip.size + strip.padding, swizzled, once)
        self.size, self.octets = strip.count * self.boxes.size, strip.size // 8

    def box(self, memory, slot, i):
        strip = self.strip
        shape = (strip.rows, (strip.size + strip.padding) // self.dtype.size)
        return T.view(memory[strip.start + (slot * strip.count + i) * strip.pitch], shape, self.dtype)

    def fetch(self, memory, slot, row, octet, barrier: T.place, stride=1):
        for i in T.unroll(self.strip.count):
            self.boxes.fetch(self.box(memory, slot, i)[0, 0], row, octet + i * stride * self.octets, barrier)

    def fetch_step(self, memory, slot, row, step, barrier: T.place):
        self.fetch(memory, slot, row, step * self.strip.count * self.octets, barrier)


class Ring:
    """A stage has `tiles` tiles along K: of x, of the weights' codes, and of their scale blocks.

    An x of many tokens goes round a pipeline of its own, half a tile at a time. Five halves then do for three stages.
    """

    def __init__(self, x, w, decoder, plan, gathered=None):
        layout = RingLayout(plan, decoder.scheme, x.dtype.size, plan.kernel == "gemv_tma")
        self.decoder, self.scheme, self.tiles = decoder, decoder.scheme, layout.tiles
        self.tile = stored_tile(decoder.scheme, w.points, plan)
        once = plan.tokens < 128  # then few other blocks want the same weights, and x should stay in the L2 cache
        self.gathered, self.is_swizzled = gathered, layout.is_swizzled
        self.x = Operand(x, layout.x, layout.is_swizzled) if gathered is None else None  # a gathered x needs no ring
        self.words = Operand(w.words, layout.words, once=once)
        self.scales = Operand(w.scale_blocks, layout.scales, once=once) if layout.scales.size else None
        self.weights_size = self.words.size + (self.scales.size if layout.scales.size else 0)
        self.memory, self.pipeline = T.shared(layout.size, T.uint8), TmaPipeline(plan.stages)
        self.x_in_halves = layout.x_in_halves
        self.x_pipeline = TmaPipeline(layout.x_slots) if self.x_in_halves else self.pipeline

    def set_up(self, warps):
        for operand in (self.words, self.scales, self.x):
            if operand is not None:
                operand.boxes.prepare()
        self.pipeline.set_up(1 if self.x_in_halves or self.x is None else 2, warps)
        if self.x_in_halves:
            self.x_pipeline.set_up(1, warps)
        if self.gathered is not None:
            self.gathered.set_up()

    def fetch_weights(self, first_tile, step):
        slot = self.pipeline.acquire(self.weights_size)
        self.words.fetch_step(self.memory, slot, first_tile, step, self.pipeline.full[slot])
        if self.scales is not None:
            octet = first_scale_block(self.scheme, step * self.tiles) * (self.scheme.scale_block_size // 8)
            self.scales.fetch(self.memory, slot, first_tile, octet, self.pipeline.full[slot])

    def fetch_x(self, first_token, step):
        turns = 2 if self.x_in_halves else 1
        for half in T.unroll(turns):
            slot, box = self.x_pipeline.acquire(self.x.size), step * self.x.strip.count * turns + half
            dependent_launch_wait()  # as late as can be; all but the first return at once
            self.x.fetch(self.memory, slot, first_token, box * self.x.octets, self.x_pipeline.full[slot], turns)


class Stage:
    """A warp's view of the stage in `slot`: its own row tiles, and its own tiles along K, each counted from 0."""

    def __init__(self, ring, slot, step, corner, global_scales):
        self.ring, self.slot, self.global_scales = ring, slot, global_scales
        self.first_k_tile, (self.row_tile, self.k_tile) = step * ring.tiles, corner

    def words(self, i, k):
        operand, size = self.ring.words, self.ring.tile.words
        piece = min(size, operand.width)  # a tile of 16-bit codes takes two boxes, one for each plane
        places = [T.uint32(self.k_tile + k) * size + first for first in range(0, size, piece)]
        boxes = [
            (operand.box(self.ring.memory, self.slot, T.int32(at // operand.width)), at % operand.width)
            for at in places
        ]
        pieces = [T.view(box[self.row_tile + i, at], piece, T.uint32) for box, at in boxes]
        return self.ring.tile.load_words(pieces, T.lane())

    def scales(self, i, k):
        ring, k_tile = self.ring, self.first_k_tile + self.k_tile + k
        table = None if ring.scales is None else ring.scales.box(ring.memory, self.slot, 0)[self.row_tile + i]
        if 128 * ring.tiles % ring.scheme.block_span == 0:  # each stage starts a scale block
            k_tile = self.k_tile + k
            return TileScales(ring.scheme, table, first_scale_block(ring.scheme, k_tile), k_tile, self.global_scales[i])
        first = first_scale_block(ring.scheme, k_tile) - first_scale_block(ring.scheme, self.first_k_tile)
        return TileScales(ring.scheme, table, first, k_tile, self.global_scales[i])

    def x(self, k, column, slot=None):
        """The box that has a tile's column, and the column's place in it. An x in halves has its own `slot`."""
        operand, place = self.ring.x, T.uint32(self.k_tile + k) * 128 + column
        number = self.k_tile if self.ring.x_in_halves else T.int32(place // operand.width)
        return operand.box(self.ring.memory, self.slot if slot is None else slot, number), T.int32(
            place % operand.width
        )

    def tile_of_x(self, k):
        """For `mma`."""
        if self.ring.gathered is not None:
            return self.ring.gathered.tile(self.first_k_tile + self.k_tile + k)
        return (
            BoxesOfX([self.x(k, column)[0] for column in (0, 64)]) if self.ring.is_swizzled else RowsOfX(*self.x(k, 0))
        )


def produce(ring, scheduler, is_x):
    """One thread fetches the weights, and another x. The weights themselves never change."""
    if not scheduler.are_fixed:
        dependent_launch_wait()
    for job in range(scheduler.count()):
        first_tile, first_token, _ = scheduler.corner(job)
        for step in range(scheduler.begin, scheduler.end):
            ring.fetch_x(first_token, step) if is_x else ring.fetch_weights(first_tile, step)
