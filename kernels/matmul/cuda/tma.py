"""y = x @ w.T on sm_90.

Two threads feed a ring of stages. The other warps form a grid of `warps_n` x `warps_k`, and each takes `row_tiles` x
`depth` tiles of weights from every stage. A block does one job after another; or else a cluster of `split` blocks
shares one job's K. Where two blocks fit on a multiprocessor, the next kernel's fills its ring while this one works.
"""

import bitlathe as bl
import bitlathe.lang as T
from bitlathe.kernels.instructions.hopper import lend_registers, pin, publish_barriers, wait_for_phase
from bitlathe.kernels.instructions.ptx import launch_dependents, wait_for_predecessor
from bitlathe.kernels.matmul.cuda.accumulators import new_sums
from bitlathe.kernels.matmul.cuda.epilogue import Output
from bitlathe.kernels.matmul.cuda.tma_ring import Jobs, Ring, Stage, feed
from bitlathe.kernels.matmul.cuda.tma_split_k import Parts
from bitlathe.kernels.quant.decode import decoder_for
from bitlathe.kernels.quant.packing import Tile
from bitlathe.kernels.quant.scales import early_global_scales

SHORT_JOB = 300_000  # bytes of weights


def count_blocks(jobs, processors, plan):
    """Spare blocks fill up a nearly full wave. Otherwise some of the next kernel's would share a multiprocessor."""
    most = processors * (1 if plan.kernel == "streaming" else plan.resident)
    blocks = jobs * plan.split if plan.split > 1 else min(jobs, most)
    fills = plan.split <= 2 and plan.resident > 1 and processors // 2 < blocks < processors
    return processors // plan.split * plan.split if fills else blocks


def late_launch(ring, jobs, plan):
    """The step at which the next kernel may start, or -1 for at once. Its first loads hold up this one's x.

    Near the end of a long job some blocks would be gone, and two of the next kernel's would take the place of each.
    """
    if plan.kernel != "streaming" or plan.split != 2:
        return -1
    is_short = plan.stages + 2 <= jobs.end - jobs.begin < SHORT_JOB // ring.weights_size
    return pin(jobs.end - plan.stages - 2 if is_short else -1)


def consume(ring, jobs, parts, launch_step, warp, global_scales, boost, whole, plan):
    warp_n, warp_k = (warp % plan.warps_n, warp // plan.warps_n) if plan.warps_k > 1 else (warp, 0)
    own_tile, slot, phase = warp_n * plan.row_tiles, 0, 0
    for turn in range(jobs.count()):
        first_tile, first_token, share = jobs.corner(turn)
        factors = early_global_scales(ring.decoder.scheme, global_scales, first_tile + own_tile, plan.row_tiles)
        sums = new_sums(ring, whole.y, boost, plan)
        for step in range(jobs.begin, jobs.end):
            wait_for_phase(ring.full[slot], phase)
            if plan.split == 2 and step == launch_step:
                launch_dependents()
            sums.add(Stage(ring, slot, step, (own_tile, warp_k * plan.depth), factors))
            slot, phase = ring.following(slot, phase)

        fragments, output = sums.finish(), whole.of(share)
        if parts is None:
            output.store(fragments, first_tile + own_tile, first_token)
        else:
            box = parts.free_box(ring, slot, phase, fragments[0][0].dtype, turn)
            parts.leave(box, fragments, own_tile, warp_k)
            parts.collect(box, output, first_tile, first_token, warp * plan.split + jobs.rank, turn)


def lends_registers(plan):
    return plan.resident == 1 and plan.warps_n * plan.warps_k >= 8


def grid_of(blocks, plan):
    threads = 32 * plan.warps_n * plan.warps_k + (128 if lends_registers(plan) else 64)
    return T.grid(blocks, threads=threads, cluster=plan.split, resident=plan.resident)


def steps_of(packed, scheme, plan):
    return T.cdiv(packed.shape[1], Tile(scheme.bits).words * plan.warps_k * plan.depth)


def run_block(jobs, x, packed, records, global_scales, values, x_scales, bias, y, boost, scheme, plan):
    warps, lends = plan.warps_n * plan.warps_k, lends_registers(plan)
    keeps_few = x.dtype.size == 1 and plan.tokens > 64 and plan.depth == 2
    warp = T.shuffle(T.thread_index() // 32, 0)  # tells the compiler that a warp's lanes agree
    decoder = decoder_for(scheme, x.dtype, values, has_room=plan.kernel == "streaming")
    parts = Parts(plan) if plan.split * plan.warps_k > 1 else None
    ring = Ring(x, packed, records, decoder, parts.size if plan.split > 1 else 0, plan)
    launch_step = late_launch(ring, jobs, plan)
    if launch_step < 0:
        launch_dependents()
    if T.thread_index() == 32 * warps:
        ring.set_up(warps)
        if parts is not None:
            parts.set_up()
        publish_barriers()
    if decoder.table is not None:
        decoder.fill_table()
    T.cluster_arrive(relaxed=True)
    if plan.split > 1:
        T.barrier()
    T.cluster_wait()

    if warp >= warps:
        if lends:
            lend_registers(False, warps, keeps_few)
        if T.thread_index() == 32 * warps:
            if not jobs.are_fixed:  # the weights themselves never change
                wait_for_predecessor()
            feed(ring, jobs, is_x=False)
        if T.thread_index() == 32 * warps + 32:
            wait_for_predecessor()
            feed(ring, jobs, is_x=True)
    else:
        if lends:
            lend_registers(True, warps, keeps_few)
        wait_for_predecessor()
        stage = T.shared((warps, 2 if parts is None else 1, 32), T.uint32[4])[warp] if plan.chunked else None
        output = Output(y, bias, x_scales, global_scales if scheme.late_global else None, None, stage)
        consume(ring, jobs, parts, launch_step, warp, global_scales, boost, output, plan)
    wait_for_predecessor()  # only a wait that every thread passes lets a kernel start early


@bl.kernel
def pipelined(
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
    """`boost` is a power of two that brings scaled weights into the range of x's type."""
    row_blocks, token_blocks = T.cdiv(packed.shape[0], plan.warps_n * plan.row_tiles), T.cdiv(x.shape[0], plan.tokens)
    assert row_blocks * token_blocks < 2**28 and (token_blocks == 1 or plan.kernel != "streaming")
    blocks = count_blocks(row_blocks * token_blocks, processors, plan)
    with grid_of(blocks, plan) as block:
        jobs = Jobs(x.shape[0], row_blocks, token_blocks, steps_of(packed, scheme, plan), blocks, block, plan)
        run_block(jobs, x, packed, records, global_scales, values, x_scales, bias, y, boost, scheme, plan)
