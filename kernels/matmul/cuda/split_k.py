"""How the fragments of a split K are left in shared memory, and which warp collects each."""

import bitlathe.lang as T
from bitlathe.kernels.matmul.cuda.shared_memory import parts_shape


def reduce_fragments(split_k, box, fragments, output, corner, warp, rank, plan, job=0):
    """`corner` is the block's first row tile and token. Each run of fragments has one warp of the cluster."""
    (_, count, places), token_tiles = parts_shape(plan), len(fragments[0])
    collectors, lanes = plan.warps_n * plan.warps_k * plan.split, places // 8
    place = T.lane() // 4 * lanes + T.lane() % lanes
    warp_n, warp_k = (warp % plan.warps_n, warp // plan.warps_n) if plan.warps_k > 1 else (warp, 0)
    if T.lane() % 4 < lanes:
        for i, line in enumerate(fragments):
            for j, fragment in enumerate(line):
                box[warp_k, (warp_n * plan.row_tiles + i) * token_tiles + j, place] = fragment
    split_k.wait_for_parts(job)

    run = max(n for n in (1, 2, 4, 8) if n <= T.cdiv(count, collectors) and token_tiles % n == 0)
    numbers = [T.uint32(i + (warp * plan.split + rank) * run) for i in range(0, count, collectors * run)]
    runs = [
        [split_k.total(box, (number + j, place), box.dtype) if number < count else box.dtype(0) for j in range(run)]
        for number in numbers
    ]
    split_k.release([total for totals in runs for total in totals])
    for number, totals in zip(numbers, runs):
        if number < count:
            row_tile, token_tile = T.int32(number // token_tiles), T.int32(number % token_tiles)
            output.store([totals], corner[0] + row_tile, corner[1] + 8 * token_tile)
    split_k.end()
