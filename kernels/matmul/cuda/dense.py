"""A float32 x times a slab of weights that was dequantized into the workspace. Both come as bfloat16 terms.

Each term is under 2^-7 of the one before. So the product of terms i and j is left out where i + j > 2.
"""

import bitlathe as bl
import bitlathe.lang as T
from bitlathe.kernels.matmul.epilogue import Epilogue, run_of

TERMS = 3
BAND = 8  # blocks of tokens that run at one time, so that they and their weights stay in the L2 cache


def add_step(accumulator, x, w, scales, corner, step, plan):
    """Tensor cores round towards zero as they accumulate. So each step starts from zero, with its smallest products."""
    (row, token), steps = corner, x.shape[1] // (TERMS * plan.block_k)
    ws = [T.shared((plan.block_n, plan.block_k), w.dtype) for _ in range(TERMS if scales is None else 1)]
    xs = [T.shared((plan.block_m, plan.block_k), x.dtype) for _ in range(TERMS)]
    for term, tile in enumerate(ws):
        T.copy(w[row, (term * steps + step) * plan.block_k], tile)
    for term, tile in enumerate(xs):
        T.copy(x[token, (term * steps + step) * plan.block_k], tile)
    factors = 1.0 if scales is None else T.read(scales[row, step], (plan.block_n, 1))
    product = T.zeros(accumulator.shape, T.float32)
    for order in T.unroll(TERMS - 1, -1, -1):
        for i in T.unroll(min(order + 1, len(ws))):
            T.gemm(ws[i], xs[order - i], product, transpose_b=True)
    for i, j in T.parallel(accumulator.shape):
        accumulator[i, j] = T.fma(product[i, j], 1.0 if scales is None else factors[i, 0], accumulator[i, j])


def finish(epilogue, result, first_token, first_row):
    (block_m, block_n), length = result.shape, epilogue.run_length()
    for token, run in T.parallel(block_m, block_n // length):
        if first_token + token < len(epilogue.y) and first_row + run * length < epilogue.rows():
            values = [result[token, run * length + i] for i in range(length)]
            epilogue.finish(run_of(epilogue, values, first_token + token, first_row + run * length))


@bl.kernel
def gemm_dense(
    x: T.Dense[T.bfloat16, 2],
    w: T.Dense[T.bfloat16, 2],
    scales: T.Tensor[T.float32, 2],
    first_row: T.int64,
    parts: T.Dense[T.float32, 3],
    epilogue: Epilogue,
    plan: T.const,
):
    """A line of x or w has its terms one after another. With `scales`, one for each row and step, w has one term.

    w starts at `first_row` of the weight. K is split if there are `parts`, and `add_parts` then has the epilogue.
    """
    steps, split = T.int32(x.shape[1] // (TERMS * plan.block_k)), T.int32(max(len(parts), 1))
    band = min(T.cdiv(len(x), plan.block_m), BAND)
    bands, row_blocks = T.cdiv(len(x), band * plan.block_m), T.cdiv(len(w), plan.block_n)
    with T.grid(band * row_blocks * bands, split, threads=2 * plan.block_n) as (block, part):
        token = (block // (band * row_blocks) * band + block % band) * plan.block_m
        row = block // band % row_blocks * plan.block_n
        if token < len(x):
            accumulator = T.zeros((plan.block_n, plan.block_m), T.float32)
            for step in T.pipelined(steps * part // split, steps * (part + 1) // split, stages=plan.stages):
                add_step(accumulator, x, w, scales, (row, token), step, plan)
            result = T.shared((plan.block_m, plan.block_n), T.float32)
            T.copy(T.transpose(accumulator), result)
            if len(parts) > 0:
                T.copy(result, parts[part, token, first_row + row])
            else:
                finish(epilogue, result, token, first_row + row)
