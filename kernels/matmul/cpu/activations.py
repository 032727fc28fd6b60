"""x in the form that the CPU's matmuls read, and the other arrays to and from float32.

x is cut into steps of 16 or 32 columns, in the packed order, each with its scale and sums.
A group interleaves its tokens.
"""

import bitlathe as bl
import bitlathe.lang as T
from bitlathe.kernels.instructions.cpu import round_to_float16
from bitlathe.kernels.instructions.math import ROUNDER
from bitlathe.kernels.matmul.cpu.vectors import (
    FLOATS,
    IN_HALVES,
    LANES,
    SCALE,
    SCALES_PER_STEP,
    START,
    SUM,
    WORDS,
    add,
    fold,
    fold_each,
    fold_lanes,
)
from bitlathe.kernels.quant.packing import source_column
from bitlathe.kernels.quant.scale_blocks import widen

TOKENS_PER_BLOCK, STEPS_PER_BLOCK = 4, 256


def read_vector(x, columns, token, first, in_order):
    values = T.local(LANES, T.float32)
    if in_order and first + LANES <= x.shape[1]:
        T.store(values[0], widen(T.load(x[token, first], x.dtype[LANES])))
    else:
        for i in range(LANES):
            source = source_column(columns, first + i, x.shape[1])
            values[i] = x[token, source] if source >= 0 else 0
    return T.load(values[0], FLOATS)


def narrowed(values, dtype):
    if dtype != T.bfloat16:
        return round_to_float16(values) if dtype == T.float16 else dtype[LANES](values)
    bits = T.bitcast(values, T.uint32[LANES])
    is_nan = T.bitcast(0x7F800000 - T.bitcast(bits & 0x7FFFFFFF, WORDS) >> 31, T.uint32[LANES])
    return T.uint16[LANES](bits + 0x7FFF + (bits >> 16 & 1) >> 16 | is_nan)


def store_step(prepared, number, vectors):
    for i, values in enumerate(vectors):
        T.store(prepared[(number * len(vectors) + i) * LANES], narrowed(values, prepared.dtype))


def copy_steps(read, number_of, count, prepared, x_scales):
    for i in range(count):
        vectors = read(i)
        store_step(prepared, number_of(i), vectors)
        if len(x_scales) > 0:
            x_scales[SCALES_PER_STEP * number_of(i) + SUM] = fold_lanes(fold(vectors, add), add)


def round_steps(read, number_of, count, prepared, x_scales, centre):
    """At most LANES of them, whose scales and sums are found together."""
    partial, found = T.local(LANES, WORDS), T.local((SCALES_PER_STEP, LANES), T.float32)
    # Magnitudes are compared as integers, where NaN is the greatest: it reaches the scale, and so the whole row.
    for i in range(LANES):
        partial[i] = fold([T.bitcast(values, WORDS) & 0x7FFFFFFF for values in read(i)], max) if i < count else WORDS(0)
    scales = T.bitcast(fold_each([partial[i] for i in range(LANES)], max), FLOATS) / 127
    T.store(found[SCALE, 0], scales)
    for i in range(count):
        shifted = [values / (found[SCALE, i] if found[SCALE, i] > 0 else 1) + ROUNDER for values in read(i)]
        levels = [min(max(T.bitcast(value, WORDS) - T.bitcast(ROUNDER, T.int32), -127), 127) for value in shifted]
        store_step(prepared, number_of(i), levels)
        partial[i] = fold(levels, add)
    whole = fold_each([partial[i] for i in range(LANES)], add)
    starts = -centre * whole
    if IN_HALVES:
        is_lower = WORDS([-1 if i % 4 < 2 else 0 for i in range(LANES)])
        lower = fold_each([partial[i] & is_lower for i in range(LANES)], add)
        starts = -centre * lower & 0xFFFF | -centre * (whole - lower) << 16
    T.store(found[START, 0], starts)
    T.store(found[SUM, 0], scales * FLOATS(whole))
    for i in range(count):
        for which in T.unroll(SCALES_PER_STEP):
            T.store(x_scales[SCALES_PER_STEP * number_of(i) + which], T.load(found[which, i], T.int32))


@bl.kernel
def prepare(
    x: T.Tensor[T.any, 2],
    columns: T.Dense[T.int32, 1],
    prepared: T.Dense[T.any, 2],
    x_scales: T.Dense[T.float32, 2],
    first_token: T.int64,
    end_token: T.int64,
    group_size: T.int64,
    centre: T.int32,
    step: T.const,
):
    """`prepared` and `x_scales` have a row for each group. x's last token is repeated up to `end_token`."""
    steps = prepared.shape[1] // group_size // step
    tokens = end_token - first_token
    with T.grid(T.cdiv(tokens, TOKENS_PER_BLOCK), T.cdiv(steps, STEPS_PER_BLOCK)) as (token_block, step_block):
        first, in_order = T.int64(token_block) * TOKENS_PER_BLOCK, x.strides[1] == 1 and len(columns) == 0
        end = min((step_block + 1) * STEPS_PER_BLOCK, steps)

        def prepare_steps(token, start):
            group, member = (first_token + token) // group_size, (first_token + token) % group_size

            def read(i):
                source, column = min(token, len(x) - 1), (start + i) * step
                return [read_vector(x, columns, source, column + at, in_order) for at in range(0, step, LANES)]

            def number_of(i):
                return (start + i) * group_size + member

            arguments = (read, number_of, min(end - start, LANES), prepared[group], x_scales[group])
            if prepared.dtype == T.int8:
                round_steps(*arguments, centre)
            else:
                copy_steps(*arguments)

        for token in range(first, min(first + TOKENS_PER_BLOCK, tokens)):
            for start in range(step_block * STEPS_PER_BLOCK, end, LANES):
                prepare_steps(token, start)


@bl.kernel
def tabulate(prepared: T.Dense[T.float32, 2], tables: T.Dense[T.float32, 2], bias: T.float32):
    """For each nibble of a word of 2-bit codes: the sum of its two products, for each of its 16 values."""
    with T.grid(len(prepared)) as token:
        lower, upper = [FLOATS([i >> shift & 3 for i in range(LANES)]) - bias for shift in (0, 2)]
        for first in range(0, prepared.shape[1], 16):
            for nibble in T.unroll(8):
                column = first + nibble // 2 + nibble % 2 * 8
                table = lower * prepared[token, column] + upper * prepared[token, column + 4]
                T.store(tables[token, 8 * first + LANES * nibble], table)


@bl.kernel
def convert(source: T.Tensor[T.any, 2], target: T.Tensor[T.any, 2]):
    with T.grid(len(target)) as token:
        n = target.shape[1]
        in_vectors = n // LANES * LANES if source.strides[1] == 1 and target.strides[1] == 1 else 0
        for row in range(0, in_vectors, LANES):
            T.store(target[token, row], narrowed(widen(T.load(source[token, row], source.dtype[LANES])), target.dtype))
        for row in range(in_vectors, n):
            target[token, row] = source[token, row]
