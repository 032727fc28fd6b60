"""The two ways to keep a main loop's copies ahead of it: `cp.async` from all threads, or TMA from a producer warp."""

import bitlathe.lang as T
from bitlathe.kernels.instructions.hopper import (
    arrive_expecting,
    arrive_once,
    init_barrier,
    publish_barriers,
    setmaxnreg,
    wait_for_phase,
)
from bitlathe.kernels.instructions.ptx import commit_copies, wait_for_copies
from bitlathe.kernels.instructions.swizzled import copy_block, publish_tiles
from bitlathe.kernels.tiles.primitives import rolled
from bitlathe.kernels.tiles.storage import product

FARTHEST = 2**30  # no extent is larger


def barrier(has_wgmma):
    if has_wgmma:
        publish_tiles()
    T.barrier()


class CopyPipeline:
    """`cp.async` into a ring of `stages` slots, `ahead` turns early. fetch(turn, slot) starts a turn's copies."""

    def __init__(self, stages, ahead=None):
        self.stages, self.ahead = stages, stages - 1 if ahead is None else ahead

    def fill(self, fetch, loop=T.unroll):
        for turn in loop(self.ahead):
            fetch(turn, turn)
            commit_copies()

    def run(self, turns, meet, fetch, body):
        """When the threads `meet`, this turn's tiles have landed, and the last turn's may be overwritten.

        body(turn, slot, refill) calls `refill` where the next copies are to start, and says whether there are any.
        """

        def refill_for(turn, free):
            def refill(is_wanted=True):
                if is_wanted:
                    fetch(turn + self.ahead, free)
                commit_copies()

            return refill

        slot, free = 0, self.stages - 1
        for turn in rolled(turns):
            wait_for_copies(self.ahead - 1)
            meet()
            body(turn, slot, refill_for(turn, free))
            slot, free = slot + 1 if slot < self.stages - 1 else 0, slot


class TmaPipeline:
    """TMA into a ring of slots. `full` says that one has landed, and `empty` that all consumer warps are done with it.

    Each thread counts slots and phases for itself. The slot after the last stands for none, which spares a branch.
    """

    def __init__(self, stages):
        self.stages, self.full, self.empty = stages, T.shared(stages, T.uint64), T.shared(stages + 1, T.uint64)
        self.now, self.phase, self.previous = [T.local(1, T.int32) for _ in range(3)]
        self.now[0], self.phase[0], self.previous[0] = 0, 0, stages

    def set_up(self, producers, warps):
        for slot in T.unroll(self.stages):
            init_barrier(self.full[slot], T.int32(producers))
        for slot in T.unroll(self.stages + 1):
            init_barrier(self.empty[slot], T.int32(warps))

    def slot(self):
        return self.now[0]

    def advance(self):
        slot, phase = self.now[0] + 1, self.phase[0]
        self.now[0], self.phase[0] = (slot, phase) if slot < self.stages else (0, phase ^ 1)

    def acquire(self, size):
        """A producer waits for the next slot, into which it then copies `size` bytes."""
        slot = self.now[0]
        wait_for_phase(self.empty[slot], self.phase[0] ^ 1)
        arrive_expecting(self.full[slot], T.int32(size))
        self.advance()
        return slot

    def take(self):
        wait_for_phase(self.full[self.now[0]], self.phase[0])
        return self.now[0]

    def give_back(self, was_loaded=False):
        """TMA does not wait for ordinary loads of its own accord."""
        if was_loaded:
            publish_tiles()
        arrive_once(self.empty[self.now[0]])
        self.advance()

    def give_back_previous(self):
        """For a consumer whose `wgmma` goes on reading a slot into the next turn."""
        arrive_once(self.empty[self.previous[0]])
        self.previous[0] = self.now[0]
        self.advance()

    def give_back_last(self):
        arrive_once(self.empty[self.previous[0]])
        self.previous[0] = self.stages

    def wait_until_idle(self):
        """Until every warp has given back the slot before this one."""
        slot, phase = self.now[0], self.phase[0]
        wait_for_phase(self.empty[slot - 1 if slot > 0 else self.stages - 1], phase if slot > 0 else phase ^ 1)


# What the compiler makes of T.pipelined.


def turns(begin, end, stages, start, body, has_wgmma):
    def fetch_first(turn, slot):
        if turn < end - begin:
            start(begin + turn, slot)

    def fetch(turn, slot):
        start(begin + turn, slot)

    def meet():
        barrier(has_wgmma)

    def work(turn, slot, refill):
        refill(end - begin - turn >= stages)
        body(begin + turn, slot)

    if start is None:
        for turn in rolled(begin, end):
            body(turn, 0)
    else:
        pipeline = CopyPipeline(stages)
        pipeline.fill(fetch_first)
        pipeline.run(end - begin, meet, fetch, work)


def run(begin, end, stages, start, body, finish, has_wgmma):
    """ptxas would serialize a trailing product if the loop's zero-trip path joined it before the wait."""
    if finish is None:
        turns(begin, end, stages, start, body, has_wgmma)
    elif begin < end:
        turns(begin, end, stages, start, body, has_wgmma)
        finish()


def box_of(tile):
    """The rows and the bytes of a row that TMA moves at once: at most 256 and 2048."""
    rows, size = product(tile.shape[:-1]), tile.shape[-1] * tile.dtype.size
    if tile.span > 0:
        return max([count for count in range(8, 257, 8) if rows % count == 0]), tile.span
    return (rows, size) if size <= 2048 else (1, max([part for part in range(128, 2049, 128) if size % part == 0]))


def ring_for_tile(stages):
    pipeline = TmaPipeline(stages)
    if T.thread_index() == 0:
        pipeline.set_up(1, T.block_size() // 32)
        publish_barriers()
    return pipeline


def fill(pipeline, window, tile, tensor_map: T.place):
    size, box = tile.dtype.size, box_of(tile)
    axes = [window.axes[-1 - i] if i < len(window.axes) else (0, 1, 0) for i in range(4)]
    starts, sizes, steps = [T.int64[4]([axis[i] for axis in axes]) for i in range(3)]
    slot = pipeline.acquire(len(tile.cells) * size)
    for column in T.unroll(0, tile.shape[-1], box[1] // size):
        for row in T.unroll(0, product(tile.shape[:-1]), box[0]):
            corner = ((starts[0] + column) * size // 8, starts[1] + row, starts[2], starts[3])
            corner = T.int32[4]([min(max(at, -FARTHEST), FARTHEST) for at in corner])
            target = T.offset(tile.cells[0], tile.unswizzled(row, column))
            copy_block(pipeline.full[slot], target, tensor_map, corner, window.first, sizes, steps, box + (tile.span,))


def split(produce, work, moves_registers):
    """Returns how many threads that adds. Only a whole warpgroup can lend its registers."""
    warps = T.block_size() // 32
    T.barrier()
    if T.shuffle(T.thread_index() // 32, 0) >= warps:
        if moves_registers:
            setmaxnreg(False, warps, False)
        if T.thread_index() == T.block_size():
            produce()
    else:
        if moves_registers:
            setmaxnreg(True, warps, False)
        work()
    return 128 if moves_registers else 32
