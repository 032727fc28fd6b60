"""The grouped GEMM of a mixture of experts: the kernels of matmul/cuda, on cuda_routing.py's expert blocks.

A few pairs are not worth sorting. The kernel then gets `ids`, reads x in place, and makes each pair an expert block.
"""

import bitlathe as bl
import bitlathe.lang as T
from bitlathe.kernels.instructions.ptx import dependent_launch_wait, prefetch
from bitlathe.kernels.matmul.cuda.cp_async import accumulate
from bitlathe.kernels.matmul.cuda.fragments import Output
from bitlathe.kernels.matmul.cuda.tma import count_blocks, grid_of, run_block, steps_of
from bitlathe.kernels.matmul.epilogue import Epilogue
from bitlathe.kernels.moe.cuda_routing import expert_of
from bitlathe.kernels.quant.weight import Packed


class ExpertBlock:
    """Rows `first` to `end` of x, for one expert. It stands in for fragments.DenseRows."""

    def __init__(self, routes, number, is_stored):
        self.order, self.number = routes.order, number
        if routes.ids is None:
            expert, self.first, end, _ = T.load(routes.expert_blocks[number + 1, 0], T.int32[4])
        else:
            expert = expert_of(routes.ids, number, routes.experts)
            self.first = T.int32(number // routes.copies)
            end = self.first + 1
        self.end, self.expert = end if is_stored else 0, min(expert, routes.experts - 1)
        slot = max(routes.slots[self.expert], 0) if len(routes.slots) > 0 else self.expert
        self.first_tile, self.poison = slot * routes.expert_tiles, 0.0 if expert < routes.experts else T.nan

    def holds(self, token):
        return self.first <= token < self.end

    def line_of(self, token):
        return self.number if self.order is None else self.order[min(token, T.int32(len(self.order)) - 1)]

    def prefetch(self, tokens):
        if self.order is not None:
            prefetch(self.order[min(self.first + min(8 * T.lane(), tokens - 1), T.int32(len(self.order)) - 1)])


class Routing:
    """Either `ids`, or what `sort_pairs` makes of them. With cuda_cache.py's `slots`, the weights are its pool."""

    ids: T.Tensor[T.any, 2]
    order: T.Dense[T.int32, 1]
    expert_blocks: T.Dense[T.int32, 2]
    slots: T.Dense[T.int32, 1]


class Routes:
    def __init__(self, x, w, routing, epilogue, plan):
        self.ids, self.order, self.expert_blocks = routing.ids, routing.order, routing.expert_blocks
        self.slots, pairs = routing.slots, len(epilogue.y)
        self.expert_tiles, self.block_tiles = T.int32(T.cdiv(epilogue.rows(), 16)), plan.warps_n * plan.row_tiles
        self.experts = T.int32(len(self.slots) if len(self.slots) > 0 else len(w.words) // self.expert_tiles)
        self.copies = T.uint32(pairs // len(x))
        self.row_blocks = T.cdiv(self.expert_tiles, self.block_tiles)
        self.most_jobs = (len(self.expert_blocks) - 1 if self.ids is None else pairs) * self.row_blocks

    def count_jobs(self):
        return T.uint32(self.expert_blocks[0, 0] * self.row_blocks if self.ids is None else self.most_jobs)

    def prefetch_job(self, number):
        if self.ids is None:
            prefetch(self.expert_blocks[min(number, T.uint32(self.most_jobs) - 1) // T.uint32(self.row_blocks) + 1, 0])

    def job(self, number, is_stored):
        """Its first row tile and its expert block."""
        expert_block = ExpertBlock(self, number // T.uint32(self.row_blocks), is_stored)
        return expert_block.first_tile + T.int32(number % T.uint32(self.row_blocks)) * self.block_tiles, expert_block


class RoutedTileScheduler:
    """As tma_ring.TileScheduler, but only `begin` and `end` are known before the previous kernel is done."""

    def __init__(self, routes, m, steps, blocks, block, plan):
        self.routes, self.split, self.are_fixed = routes, plan.split, False
        self.first, self.stride, self.rank = T.uint32(block // plan.split), T.uint32(blocks), block % plan.split
        self.latest = T.int32(max(m - plan.tokens, 0))
        self.begin, self.end = [T.int32(steps) * part // plan.split for part in (self.rank, self.rank + 1)]

    def count(self):
        self.routes.prefetch_job(self.first)
        rest = self.routes.count_jobs() + self.stride - 1 - self.first
        return 1 if self.split > 1 else T.int32(rest // self.stride)

    def corner(self, turn):
        job, most = self.first + T.uint32(turn) * self.stride, T.uint32(self.routes.most_jobs)
        self.routes.prefetch_job(job + self.stride)
        first_tile, expert_block = self.routes.job(min(job, most - 1), job < most)
        return first_tile, min(expert_block.first, self.latest), expert_block


@bl.kernel
def experts_tma(
    x: T.Dense[T.any, 2],
    w: Packed,
    routing: Routing,
    epilogue: Epilogue,
    boost: T.float32,
    processors: T.int64,
    scheme: T.const,
    plan: T.const,
):
    routes = Routes(x, w, routing, epilogue, plan)
    assert routes.most_jobs < 2**28 and (plan.split == 1 or routing.ids is not None)
    blocks = count_blocks(routes.most_jobs, processors, plan)
    with grid_of(blocks, plan) as block:
        scheduler = RoutedTileScheduler(routes, len(x), steps_of(w.words, scheme, plan), blocks, block, plan)
        run_block(scheduler, x, w, epilogue, boost, scheme, plan)


@bl.kernel
def experts_cp_async(
    x: T.Dense[T.any, 2],
    w: Packed,
    routing: Routing,
    epilogue: Epilogue,
    scheme: T.const,
    plan: T.const,
):
    routes = Routes(x, w, routing, epilogue, plan)
    with T.grid(routes.most_jobs, threads=32 * plan.warps_n, resident=1) as block:
        dependent_launch_wait()
        if T.uint32(block) < routes.count_jobs():
            block_tile, expert_block = routes.job(T.uint32(block), True)
            first_tile = block_tile + T.thread_index() // 32 * plan.row_tiles
            fragments = accumulate(x, w, epilogue.y, scheme, plan, first_tile, expert_block.first)
            Output(epilogue, w, scheme, expert_block).store(fragments, first_tile, expert_block.first)
