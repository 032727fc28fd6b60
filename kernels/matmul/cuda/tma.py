"""y = x @ w.T on sm_90.

Two producer threads fill a ring of stages by TMA. The consumer warps form a grid of `warps_n` x `warps_k`, and each
takes `row_tiles` x `warp_k_tiles` tiles of weights from every stage. A block does one job after another; or else a
cluster of `split` blocks shares one job's K. Where two blocks fit on a multiprocessor, the next kernel's fills its ring
while this one works.
"""

import bitlathe as bl
import bitlathe.lang as T
from bitlathe.kernels.instructions.hopper import pin, publish_barriers, setmaxnreg, wait_for_phase
from bitlathe.kernels.instructions.ptx import dependent_launch_wait, launch_dependents
from bitlathe.kernels.matmul.cuda.accumulators import new_accumulator
from bitlathe.kernels.matmul.cuda.epilogue import Epilogue
from bitlathe.kernels.matmul.cuda.tma_ring import Ring, Stage, TileScheduler, produce
from bitlathe.kernels.matmul.cuda.tma_split_k import RingSplitK
from bitlathe.kernels.quant.decode import decoder_for
from bitlathe.kernels.quant.packing import Tile
from bitlathe.kernels.quant.scales import early_global_scales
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


def consume(ring, scheduler, split_k, launch_step, warp, global_scales, boost, block_epilogue, plan):
    warp_n, warp_k = (warp % plan.warps_n, warp // plan.warps_n) if plan.warps_k > 1 else (warp, 0)
    own_tile, slot, phase = warp_n * plan.row_tiles, 0, 0
    for turn in range(scheduler.count()):
        first_tile, first_token, destination = scheduler.corner(turn)
        factors = early_global_scales(ring.decoder.scheme, global_scales, first_tile + own_tile, plan.row_tiles)
        accumulator = new_accumulator(ring, block_epilogue.y, boost, plan)
        for step in range(scheduler.begin, scheduler.end):
            wait_for_phase(ring.full[slot], phase)
            if plan.split == 2 and step == launch_step:
                launch_dependents()
            accumulator.add(Stage(ring, slot, step, (own_tile, warp_k * plan.warp_k_tiles), factors))
            slot, phase = ring.following(slot, phase)

        fragments, epilogue = accumulator.finish(), block_epilogue.of(destination)
        if split_k is None:
            epilogue.store(fragments, first_tile + own_tile, first_token)
        else:
            box = split_k.free_box(ring, slot, phase, fragments[0][0].dtype, turn)
            split_k.leave(box, fragments, own_tile, warp_k)
            split_k.collect(box, epilogue, first_tile, first_token, warp * plan.split + scheduler.rank, turn)


def uses_setmaxnreg(plan):
    return plan.resident == 1 and plan.warps_n * plan.warps_k >= 8


def grid_of(blocks, plan):
    threads = 32 * plan.warps_n * plan.warps_k + (128 if uses_setmaxnreg(plan) else 64)
    return T.grid(blocks, threads=threads, cluster=plan.split, resident=plan.resident)


def steps_of(packed, scheme, plan):
    return T.cdiv(packed.shape[1], Tile(scheme.bits).words * plan.warps_k * plan.warp_k_tiles)


def run_block(scheduler, x, w, x_scales, bias, y, boost, scheme, plan):
    warps, moves_registers = plan.warps_n * plan.warps_k, uses_setmaxnreg(plan)
    keeps_few = x.dtype.size == 1 and plan.tokens > 64 and plan.warp_k_tiles == 2
    warp = T.shuffle(T.thread_index() // 32, 0)  # tells the compiler that a warp's lanes agree
    decoder = decoder_for(scheme, x.dtype, w.values, has_room=plan.kernel == "gemv_tma")
    split_k = RingSplitK(plan) if plan.split * plan.warps_k > 1 else None
    ring = Ring(x, w.words, w.scale_blocks, decoder, split_k.size if plan.split > 1 else 0, plan)
    launch_step = late_launch(ring, scheduler, plan)
    if launch_step < 0:
        launch_dependents()
    if T.thread_index() == 32 * warps:
        ring.set_up(warps)
        if split_k is not None:
            split_k.set_up()
        publish_barriers()
    if decoder.table is not None:
        decoder.fill_table()
    T.cluster_arrive(relaxed=True)
    if plan.split > 1:
        T.barrier()
    T.cluster_wait()

    if warp >= warps:
        if moves_registers:
            setmaxnreg(False, warps, keeps_few)
        if T.thread_index() == 32 * warps:
            if not scheduler.are_fixed:  # the weights themselves never change
                dependent_launch_wait()
            produce(ring, scheduler, is_x=False)
        if T.thread_index() == 32 * warps + 32:
            dependent_launch_wait()
            produce(ring, scheduler, is_x=True)
    else:
        if moves_registers:
            setmaxnreg(True, warps, keeps_few)
        dependent_launch_wait()
        stage = T.shared((warps, 2 if split_k is None else 1, 32), T.uint32[4])[warp] if plan.chunked else None
        epilogue = Epilogue(y, bias, x_scales, w.global_scales if scheme.late_global else None, None, stage)
        consume(ring, scheduler, split_k, launch_step, warp, w.global_scales, boost, epilogue, plan)
    dependent_launch_wait()  # only a wait that every thread passes lets a kernel start early


@bl.kernel
def matmul_tma(
    x: T.Dense[T.any, 2],
    w: Packed,
    x_scales: T.Dense[T.float32, 1],
    bias: T.Tensor[T.any, 1],
    y: T.Tensor[T.any, 2],
    boost: T.float32,
    processors: T.int64,
    scheme: T.const,
    plan: T.const,
):
    """`boost` is a power of two that brings scaled weights into the range of x's type."""
    row_blocks, token_blocks = T.cdiv(w.words.shape[0], plan.warps_n * plan.row_tiles), T.cdiv(x.shape[0], plan.tokens)
    assert row_blocks * token_blocks < 2**28 and (token_blocks == 1 or plan.kernel != "gemv_tma")
    blocks = count_blocks(row_blocks * token_blocks, processors, plan)
    with grid_of(blocks, plan) as block:
        scheduler = TileScheduler(
            x.shape[0], row_blocks, token_blocks, steps_of(w.words, scheme, plan), blocks, block, plan
        )
        run_block(scheduler, x, w, x_scales, bias, y, boost, scheme, plan)
