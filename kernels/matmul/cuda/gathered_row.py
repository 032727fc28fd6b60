"""x in the order of a weight with act-order, by way of shared memory. Global memory then sees only whole chunks."""

import bitlathe.lang as T
from bitlathe.kernels.instructions.hopper import arrive_once, init_barrier, wait_for_phase
from bitlathe.kernels.instructions.ptx import commit_copies, copy_async, wait_for_copies
from bitlathe.kernels.matmul.cuda.mma import RowsOfX
from bitlathe.kernels.matmul.cuda.shared_memory import gathered_columns


def chunks_of(count, threads):
    return range(8 * T.thread_index(), T.int32(count), 8 * threads)


def load_order(order, columns, first, count, threads, zero):
    """Where so many packed columns lie in a row, as 16 bits. Padding gets the place of a `zero`."""
    for at in chunks_of(count, threads):
        starts = [first + at + i for i in (0, 4)]
        fours = [T.load(columns[i], T.int32[4]) if i < len(columns) else T.int32[4](-1) for i in starts]
        T.store(order[at], T.uint16[8]([i if i >= 0 else zero for four in fours for i in four]))


def start_row(row, x, threads):
    for at in chunks_of(len(x), threads):
        copy_async(row[at], x[at], 16)
    commit_copies()


def gather_row(target, row, order, count, threads):
    for at in chunks_of(count, threads):
        T.store(target[at], row.dtype[8]([row[T.int32(i)] for i in T.load(order[at], T.uint16[8])]))


class GatheredRow:
    """One token, of which each block of a matmul gathers its own part. `packed` has the order first, and then x."""

    def __init__(self, x, columns, scheduler, plan):
        self.x, self.columns, self.threads = x, columns, 32 * plan.warps_n * plan.warps_k
        self.row, self.packed = T.shared(plan.longest_row + 8, x.dtype), T.shared((1, gathered_columns(plan)), x.dtype)
        self.ready, in_step = T.shared(1, T.uint64), 128 * plan.warps_k * plan.warp_k_tiles
        self.first, self.count = scheduler.begin * in_step, (scheduler.end - scheduler.begin) * in_step

    def set_up(self):
        init_barrier(self.ready[0], T.int32(self.threads // 32))

    def meet(self, parity):
        arrive_once(self.ready[0])
        wait_for_phase(self.ready[0], T.int32(parity))

    def load_order(self):
        """This needs nothing of the kernel before."""
        zero = len(self.row) - 8
        if T.thread_index() == 0:
            self.row[zero] = 0
        load_order(self.packed[0], self.columns, self.first, self.count, self.threads, zero)

    def gather(self):
        start_row(self.row, self.x[0], self.threads)
        wait_for_copies(0)
        self.meet(0)
        gather_row(self.packed[0], self.row, self.packed[0], self.count, self.threads)
        self.meet(1)

    def tile(self, k_tile):
        return RowsOfX(self.packed, 128 * k_tile - self.first)
