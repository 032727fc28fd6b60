"""y = x @ w.T with `wgmma`, for the sizes at which arithmetic matters.

One thread feeds a ring of stages through the copy engine. Each of the other `warps_n` warps decodes `row_tiles` tiles
of weights into registers, scaled, while the tensor cores work on those before. A block takes one job after another;
or else a cluster of `split` blocks shares one job's K.
"""

import bitlathe as bl
import bitlathe.lang as T
from bitlathe.kernels.gpu_decode import Decoder
from bitlathe.kernels.gpu_output import Exchange, Output, own_rows
from bitlathe.kernels.gpu_scales import Row, ScaledRow
from bitlathe.kernels.instructions.hopper import (
    Boxes,
    arrive_expecting,
    arrive_unless,
    commit_mmas,
    fence_mmas,
    init_barrier,
    pin,
    prefetch_map,
    set_registers,
    wait_for_mmas,
    wait_for_phase,
    wgmma,
    wgmma_int8,
)
from bitlathe.kernels.instructions.ptx import launch_dependents, multiply_add, wait_for_predecessor

BAND = 8  # blocks of tokens that run at one time, so that they and their weights stay in the L2 cache


class Jobs:
    """The tiles of y, and which of them and what part of K a block has."""

    def __init__(self, m, row_blocks, token_blocks, k_tiles, blocks, block, plan):
        self.row_blocks, self.token_blocks, self.plan = T.uint32(row_blocks), T.uint32(token_blocks), plan
        self.first, self.stride, self.rank = T.uint32(block // plan.split), T.uint32(blocks), block % plan.split
        self.count = (
            1 if plan.split > 1 else T.int32(T.cdiv(self.row_blocks * self.token_blocks - self.first, self.stride))
        )
        self.latest = T.int32(max(m - plan.tokens, 0))
        self.begin, self.end = [T.int32(k_tiles) * part // plan.split for part in (self.rank, self.rank + 1)]

    def corner(self, turn):
        """The first row tile, the first token read, and the first stored: the last tile moves back to end with x."""
        job = self.first + T.uint32(turn) * self.stride
        band, rest = job // (BAND * self.row_blocks), job % (BAND * self.row_blocks)
        width = min(self.token_blocks - BAND * band, BAND)
        block_tiles = self.plan.warps_n * self.plan.row_tiles
        first_token = T.int32(BAND * band + rest % width) * self.plan.tokens
        return T.int32(rest // width) * block_tiles, min(first_token, self.latest), first_token


class Ring:
    """Stages of one tile along K. `full` says that a stage has landed, and `empty` that every warp is done with it."""

    def __init__(self, x, packed, records, decoder, warp, plan):
        scheme = decoder.scheme
        self.decoder, self.tile, self.scheme, self.stages = decoder, decoder.tile, scheme, plan.stages
        self.parts = max(self.tile.columns // scheme.span, 1)
        block_tiles, table_size = plan.warps_n * plan.row_tiles, self.parts * scheme.record_size
        self.x_boxes = Boxes(x, plan.tokens, 128, swizzled=True)
        self.box_words = min(self.tile.words, 512)  # a tile of 16-bit codes takes two boxes, one for each plane
        self.word_boxes = Boxes(packed, block_tiles, 4 * self.box_words)
        self.table_boxes = Boxes(records, block_tiles, table_size) if table_size else None
        x_stage = 128 * x.dtype.size * plan.tokens
        boxes = self.tile.words // self.box_words
        tables_size = self.table_boxes.size if table_size else 0
        self.stage_size = x.dtype.size * self.x_boxes.size + boxes * self.word_boxes.size + tables_size

        # One allocation, so that a split K's exchange can take it over. Each box starts on a line of 128 bytes.
        line_bytes = T.cdiv(max(block_tiles * table_size, 1), 128) * 128
        x_size, words_size = plan.stages * x_stage, plan.stages * block_tiles * 4 * self.tile.words
        exchanged = T.cdiv(block_tiles * plan.tokens // 8, plan.split) * plan.split * 512 if plan.split > 1 else 0
        size = max(x_size + words_size + plan.stages * line_bytes, exchanged)
        self.memory = T.shared(T.cdiv(size, 1024) * 1024, T.uint8)
        self.x = T.view(self.memory[0], (plan.stages, x.dtype.size, 128 * plan.tokens // x.dtype.size), x.dtype)
        self.words = T.view(self.memory[x_size], (plan.stages, boxes, block_tiles, self.box_words), T.uint32)
        self.tables = T.view(self.memory[x_size + words_size], (plan.stages, line_bytes), T.uint8)
        self.full, self.empty = T.shared(plan.stages, T.uint64), T.shared(plan.stages, T.uint64)
        self.turns = Turns(warp, plan.warps_n // 4) if x.dtype == T.int8 else None

    def set_up(self, warps):
        if self.turns is not None:
            self.turns.set_up()
        prefetch_map(self.x_boxes.map)
        for slot in T.unroll(self.stages):
            init_barrier(self.full[slot], T.int32(1))
            init_barrier(self.empty[slot], T.int32(warps))

    def following(self, slot, phase):
        return (slot + 1, phase) if slot + 1 < self.stages else (0, phase ^ 1)

    def fetch_weights(self, slot, first_tile, k_tile):
        arrive_expecting(self.full[slot], T.int32(self.stage_size))
        for box in T.unroll(self.words.shape[1]):
            octet = (k_tile * self.tile.words + box * self.box_words) // 2
            self.word_boxes.fetch(self.words[slot, box, 0, 0], first_tile, octet, self.full[slot])
        if self.table_boxes is not None:
            record = k_tile * self.parts // max(self.scheme.span // self.tile.columns, 1)
            octet = record * (self.scheme.record_size // 8)
            self.table_boxes.fetch(self.tables[slot, 0], first_tile, octet, self.full[slot])

    def fetch_x(self, slot, first_token, k_tile):
        boxes = self.x.shape[1]
        for box in T.unroll(boxes):
            self.x_boxes.fetch(self.x[slot, box, 0], first_token, 16 * (boxes * k_tile + box), self.full[slot])

    def read_words(self, slot, row_tile):
        return self.decoder.load_words([self.words[slot, i, row_tile] for i in range(self.words.shape[1])], T.lane())

    def read_rows(self, slot, row_tile, part, global_scales):
        start = (row_tile * self.parts + part) * self.scheme.record_size
        return [Row(self.scheme, self.tables[slot], start, row, own) for row, own in zip(own_rows(), global_scales)]

    def release(self, slot):
        """A slot of -1 is none."""
        T.sync_warp()
        arrive_unless(self.empty[max(slot, 0)], T.int32(0 if T.lane() == 0 and slot >= 0 else -1))


class Turns:
    """Warpgroups use the tensor cores one after another. Left alone they would all multiply, and then all scale."""

    def __init__(self, warp, groups):
        self.group, self.groups = warp // 4, groups
        self.barriers, self.phase = T.shared(groups, T.uint64), T.local(1, T.int32)
        self.phase[0] = self.group == 0

    def set_up(self):
        for group in T.unroll(self.groups):
            init_barrier(self.barriers[group], T.int32(4))

    def take(self):
        wait_for_phase(self.barriers[self.group], self.phase[0])
        self.phase[0] ^= 1

    def pass_on(self):
        arrive_unless(self.barriers[(self.group + 1) % self.groups], T.int32(0 if T.lane() == 0 else -1))


def produce(ring, jobs, early):
    """The weights of the first `early` stages are on their way already."""
    slot, phase = 0, 1
    for turn in range(jobs.count):
        first_tile, first_token, _ = jobs.corner(turn)
        for k_tile in range(jobs.begin, jobs.end):
            if turn > 0 or k_tile >= jobs.begin + early:
                wait_for_phase(ring.empty[slot], phase)
                ring.fetch_weights(slot, first_tile, k_tile)
            ring.fetch_x(slot, first_token, k_tile)
            slot, phase = ring.following(slot, phase)


def multiply(ring, slot, before, own_tile, factors, boost, sums, plan):
    """Starts one stage's products. Those of the stage `before` it end on the way, unless that is -1."""
    scheme, dtype, steps = ring.scheme, ring.x.dtype, 8 // ring.parts
    words = [ring.read_words(slot, own_tile + i) for i in range(plan.row_tiles)]

    def rows(i, part):
        return [ScaledRow(scheme, row, boost, dtype) for row in ring.read_rows(slot, own_tile + i, part, factors[i])]

    scales = [[rows(i, part) for part in range(ring.parts)] for i in range(plan.row_tiles)]
    together = 4 // plan.row_tiles  # steps, whose weights are decoded while those before them are multiplied
    for first in T.unroll(0, 8, together):
        batch = [(i, step) for step in range(first, first + together) for i in range(plan.row_tiles)]
        weights = [pin(ring.decoder.fragment(words[i], step, scales[i][step // steps])) for i, step in batch]
        fence_mmas()
        for (i, step), fragment in zip(batch, weights):
            sums[i] = wgmma(fragment, ring.x[slot, step // 4, 0], step % 4, sums[i])
        commit_mmas()
        wait_for_mmas(1)
        if first == 0:
            ring.release(before)


def multiply_int8(ring, slot, own_tile, factors, sums, plan):
    """One stage with int8 x. Scales go on each tile's integer sums, while the tensor cores serve another warpgroup."""
    for i in T.unroll(plan.row_tiles):
        words, rows = ring.read_words(slot, own_tile + i), ring.read_rows(slot, own_tile + i, 0, factors[i])
        weights, whole = [pin(ring.decoder.int8_fragment(words, step, rows)) for step in range(4)], None
        ring.turns.take()
        fence_mmas()
        for step, fragment in enumerate(weights):
            whole = wgmma_int8(fragment, ring.x[slot, 0, 0], step, whole, plan.tokens)
        commit_mmas()
        ring.turns.pass_on()
        wait_for_mmas(0)
        whole, before = pin(whole), sums[i]
        if i == plan.row_tiles - 1:
            ring.release(slot)
        sums[i] = sums.dtype(
            [multiply_add(T.float32(n), rows[e % 4 // 2].scale, before[e]) for e, n in enumerate(whole)]
        )


def accumulate(ring, position, jobs, global_scales, first_tile, own_tile, boost, plan):
    """One job's fragments, by row tile and token tile, and the ring's slot and phase after it."""
    factors = [
        [
            global_scales[min(16 * (first_tile + own_tile + i) + row, len(global_scales) - 1)]
            if ring.scheme.has_global_scale
            else None
            for row in own_rows()
        ]
        for i in range(plan.row_tiles)
    ]
    sums = T.local(plan.row_tiles, T.float32[plan.tokens // 2])
    for i in T.unroll(plan.row_tiles):
        sums[i] = pin(sums.dtype(0))
    (slot, phase), before = position, -1
    for _ in range(jobs.begin, jobs.end):
        wait_for_phase(ring.full[slot], phase)
        if ring.x.dtype == T.int8:
            multiply_int8(ring, slot, own_tile, factors, sums, plan)
        else:
            multiply(ring, slot, before, own_tile, factors, boost, sums, plan)
        before, (slot, phase) = slot, ring.following(slot, phase)
    if ring.x.dtype != T.int8:
        wait_for_mmas(0)
        ring.release(before)
    excess = ring.decoder.int8_factor if ring.x.dtype == T.int8 else boost
    totals = [pin(sums[i]) * (1 / excess) for i in range(plan.row_tiles)]
    return [[total[j : j + 4] for j in range(0, len(total), 4)] for total in totals], (slot, phase)


def meet():
    T.cluster_arrive()
    T.cluster_wait()


def consume(ring, jobs, warp, global_scales, boost, whole, plan):
    own_tile, position = warp * plan.row_tiles, (0, 0)
    for turn in range(jobs.count):
        first_tile, first_token, first_stored = jobs.corner(turn)
        output = whole.from_token(first_stored)
        fragments, position = accumulate(ring, position, jobs, global_scales, first_tile, own_tile, boost, plan)
        if plan.split > 1:
            exchange = Exchange(plan.warps_n * plan.row_tiles, plan.tokens // 8, plan.split, plan.split)
            inbox = T.view(ring.memory[0], exchange.shape, T.float32[4])
            meet()  # every block is done with its ring
            exchange.send(inbox, fragments, own_tile, jobs.rank)
            meet()
            exchange.finish(inbox, output, first_tile, first_token, jobs.rank, warp, plan.warps_n)
        elif plan.chunked:
            stage = T.shared((plan.warps_n, 2, 32), T.uint32[4])[warp]
            output.store_in_chunks(fragments, first_tile + own_tile, first_token, stage)
        else:
            output.store(fragments, first_tile + own_tile, first_token)


@bl.kernel
def warpgroups(
    x: T.Dense[T.any, 2],
    packed: T.Dense[T.uint32, 2],
    records: T.Dense[T.uint8, 2],
    global_scales: T.Dense[T.float32, 1],
    values: T.Dense[T.float32, 1],
    x_scales: T.Dense[T.float32, 1],
    bias: T.Tensor[T.any, 1],
    y: T.Tensor[T.any, 2],
    boost: T.float32,
    processors: T.int64,
    scheme: T.const,
    plan: T.const,
):
    """`boost` is a power of two that brings the weights into the range of x's type."""
    row_blocks, token_blocks = T.cdiv(packed.shape[0], plan.warps_n * plan.row_tiles), T.cdiv(x.shape[0], plan.tokens)
    assert row_blocks * token_blocks < 2**28
    job_count = row_blocks * token_blocks
    blocks = job_count * plan.split if plan.split > 1 else min(job_count, processors * plan.resident)
    lends = plan.resident == 1 and plan.warps_n == 8  # the producer is a warpgroup, so that it can give up registers
    threads = 32 * plan.warps_n + (128 if lends else 32)
    with T.grid(blocks, threads=threads, cluster=plan.split, resident=plan.resident) as block:
        warp = T.shuffle(T.thread_index() // 32, 0)  # tells the compiler that a warp's lanes agree
        ring = Ring(x, packed, records, Decoder(scheme, x.dtype, values), warp, plan)
        jobs = Jobs(x.shape[0], row_blocks, token_blocks, packed.shape[1] // ring.tile.words, blocks, block, plan)
        feeds, early = T.thread_index() == 32 * plan.warps_n, min(jobs.end - jobs.begin, plan.stages)
        if feeds:
            ring.set_up(plan.warps_n)
            for slot in range(early):  # weights never change, so they need not wait for the previous kernel
                ring.fetch_weights(slot, jobs.corner(0)[0], jobs.begin + slot)
        T.barrier()
        launch_dependents()
        wait_for_predecessor()
        if warp >= plan.warps_n:
            if lends:
                set_registers("dec", 24 if x.dtype == T.int8 else 40)
            if feeds:
                produce(ring, jobs, early)
            for _ in T.unroll(2 if plan.split > 1 else 0):
                meet()
        else:
            if lends:
                set_registers("inc", 240 if x.dtype == T.int8 else 232)
            consume(ring, jobs, warp, global_scales, boost, Output(y, bias, x_scales), plan)
