"""y = x @ w.T from sm_90 on. Later cards have no `wgmma`, and so run it only for few tokens.

Two producer threads fill a ring of stages by TMA. The consumer warps form a grid of `warps_n` x `warps_k`, and each
takes `row_tiles` x `warp_k_tiles` tiles of weights from every stage. A block does one job after another; or else a
cluster of `split` blocks shares one job's K. Where two blocks fit on a multiprocessor, the next kernel's fills its ring
while this one works.
"""

import bitlathe as bl
import bitlathe.lang as T
from bitlathe.kernels.instructions.hopper import (
    arrive_once,
    init_barrier,
    pin,
    publish_barriers,
    setmaxnreg,
    wait_for_phase,
)
from bitlathe.kernels.instructions.ptx import dependent_launch_wait, launch_dependents
from bitlathe.kernels.matmul.cuda.accumulators import new_accumulator
from bitlathe.kernels.matmul.cuda.fragments import Output
from bitlathe.kernels.matmul.cuda.gathered_row import GatheredRow
from bitlathe.kernels.matmul.cuda.shared_memory import has_table, stage_shape, tile_words
from bitlathe.kernels.matmul.cuda.split_k import JobEnd, new_split_k
from bitlathe.kernels.matmul.cuda.squares import square_totals
from bitlathe.kernels.matmul.cuda.tma_ring import Ring, Stage, TileScheduler, produce
from bitlathe.kernels.matmul.epilogue import Epilogue
from bitlathe.kernels.quant.decode import decoder_for
from bitlathe.kernels.quant.requantize import Requantizer
from bitlathe.kernels.quant.scales import early_global_scales, of_lane_rows
from bitlathe.kernels.quant.weight import Packed

SHORT_JOB = 300_000  # bytes of weights


def count_blocks(jobs, processors, plan):
    """Spare blocks fill up a nearly full wave. Otherwise some of the next kernel's would share a multiprocessor."""
    most = processors * (1 if plan.kernel == "gemv_tma" else plan.resident)
    blocks = jobs * plan.split if plan.split > 1 else min(jobs, most)
    fills = plan.split <= 2 and plan.resident > 1 and processors // 2 < blocks < processors
    return processors // plan.split * plan.split if fills else blocks


def late_launch(ring, scheduler, plan):
    """The step at which the next kernel may start, or -1 for at once. Its first loads hold up this one's x.

    Near the end of a long job some blocks would be gone, and two of the next kernel's would take the place of each.
    """
    if plan.kernel != "gemv_tma" or plan.split != 2:
        return -1
    is_short = plan.stages + 2 <= scheduler.end - scheduler.begin < SHORT_JOB // ring.weights_size
    return pin(scheduler.end - plan.stages - 2 if is_short else -1)


def wait_for_x(ring, scheduler, plan):
    """Gives the number of jobs. All that can be is done before the wait, as what follows is on the critical path."""
    if not scheduler.are_fixed:
        dependent_launch_wait()
    has_room = plan.warps_n < 8 or plan.resident == 1  # in the registers
    jobs = pin(T.int32(scheduler.count())) if has_room else scheduler.count()
    if ring.gathered is not None:
        ring.gathered.load_order()
    dependent_launch_wait()
    if ring.gathered is not None:
        ring.gathered.gather()
    return jobs


def consume(ring, scheduler, split_k, norm, launch_step, warp, w, epilogue, boost, plan):
    warp_n, warp_k = (warp % plan.warps_n, warp // plan.warps_n) if plan.warps_k > 1 else (warp, 0)
    warp_tile, scheme = warp_n * plan.row_tiles, ring.decoder.scheme
    stage = T.shared(stage_shape(plan), T.uint32[4])[warp] if plan.chunked else None
    (totals, totals_ready), jobs = norm, wait_for_x(ring, scheduler, plan)
    if totals is not None:
        totals.add_up(warp, plan)
        arrive_once(totals_ready[0])
    for job in range(jobs):
        first_tile, first_token, destination = scheduler.corner(job)
        destination.prefetch(plan.tokens)
        factors = early_global_scales(scheme, w.global_scales, first_tile + warp_tile, plan.row_tiles)
        int8_scales = of_lane_rows(
            w.int8_scales if scheme.requantized else None, first_tile + warp_tile, plan.row_tiles
        )
        accumulator = new_accumulator(ring, epilogue.y, boost, int8_scales, plan)
        output = Output(epilogue, w, scheme, destination, stage, totals)
        end = JobEnd(output, split_k, (first_tile, first_token), warp, scheduler.rank, plan)
        for step in range(scheduler.begin, scheduler.end):
            slot = ring.pipeline.take()
            if plan.split == 2 and step == launch_step:
                launch_dependents()
            accumulator.add(Stage(ring, slot, step, (warp_tile, warp_k * plan.warp_k_tiles), factors))
        fragments = accumulator.finish()
        if totals is not None:
            wait_for_phase(totals_ready[0], T.int32(0))
        end.store(fragments, ring, job)


def uses_setmaxnreg(plan):
    return plan.resident == 1 and plan.warps_n * plan.warps_k >= 8


def grid_of(blocks, plan):
    threads = 32 * plan.warps_n * plan.warps_k + (128 if uses_setmaxnreg(plan) else 64)
    return T.grid(blocks, threads=threads, cluster=plan.split, resident=plan.resident)


def steps_of(packed, scheme, plan):
    return T.cdiv(packed.shape[1], tile_words(scheme) * plan.warps_k * plan.warp_k_tiles)


def run_block(scheduler, x, w, epilogue, boost, scheme, plan, gathered=None):
    warps, moves_registers = plan.warps_n * plan.warps_k, uses_setmaxnreg(plan)
    keeps_few = x.dtype.size == 1 and plan.tokens > 64 and plan.warp_k_tiles == 2
    warp = T.shuffle(T.thread_index() // 32, 0)  # tells the compiler that a warp's lanes agree
    has_room = has_table(plan, scheme.bits, x.dtype.size)
    decoder = Requantizer(scheme, w.values) if scheme.requantized else decoder_for(scheme, x.dtype, w.values, has_room)
    split_k = new_split_k(scheduler.rank, epilogue.y, plan)
    ring = Ring(x, w, decoder, plan, gathered)
    totals = square_totals(epilogue, warps)
    totals_ready = None if totals is None else T.shared(1, T.uint64)
    launch_step = late_launch(ring, scheduler, plan)
    if launch_step < 0:
        launch_dependents()
    if T.thread_index() == 32 * warps:
        ring.set_up(warps)
        if split_k is not None:
            split_k.set_up()
        if totals is not None:
            init_barrier(totals_ready[0], T.int32(warps))
        publish_barriers()
    if decoder.table is not None:
        decoder.fill_table()
    if scheme.index_bits > 0:
        ring.tile.fill_table()
    T.cluster_arrive(relaxed=True)
    if plan.split > 1:
        T.barrier()
    T.cluster_wait()

    if warp >= warps:
        if moves_registers:
            setmaxnreg(False, warps, keeps_few)
        if T.thread_index() == 32 * warps:
            produce(ring, scheduler, is_x=False)
        if gathered is None and T.thread_index() == 32 * warps + 32:
            produce(ring, scheduler, is_x=True)
    else:
        if moves_registers:
            setmaxnreg(True, warps, keeps_few)
        consume(ring, scheduler, split_k, (totals, totals_ready), launch_step, warp, w, epilogue, boost, plan)
    dependent_launch_wait()  # only a wait that every thread passes lets a kernel start early


@bl.kernel
def matmul_tma(
    x: T.Dense[T.any, 2],
    w: Packed,
    epilogue: Epilogue,
    boost: T.float32,
    processors: T.int64,
    columns: T.Dense[T.int32, 1],
    scheme: T.const,
    plan: T.const,
):
    """`boost` is a power of two that brings scaled weights into the range of x's type. `columns` gathers x."""
    assert columns is None or (len(x) == 1 and max(x.shape[1], len(columns)) <= plan.longest_row)
    row_blocks, token_blocks = T.cdiv(w.words.shape[0], plan.warps_n * plan.row_tiles), T.cdiv(x.shape[0], plan.tokens)
    assert row_blocks * token_blocks < 2**28 and (token_blocks == 1 or plan.kernel != "gemv_tma")
    blocks = count_blocks(row_blocks * token_blocks, processors, plan)
    with grid_of(blocks, plan) as block:
        scheduler = TileScheduler(
            x.shape[0], row_blocks, token_blocks, steps_of(w.words, scheme, plan), blocks, block, plan
        )
        gathered = None if columns is None else GatheredRow(x, columns, scheduler, plan)
        run_block(scheduler, x, w, epilogue, boost, scheme, plan, gathered)
