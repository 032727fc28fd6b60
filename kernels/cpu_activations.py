"""x in the form that the CPU's matmul reads, and y back into the caller's type.

x is cut into steps of 16 or 32 columns, in the packed order. Each step gets three numbers: the scale of its int8
levels, the sum of those levels, and the sum of its values.
"""

import bitlathe as bl
import bitlathe.lang as T
from bitlathe.kernels.records import widen

STEPS_PER_BLOCK = 256
ROUNDER = 1.5 * 2**23  # adding it leaves the nearest whole number in a float32's low bits
LANES = min(T.target.vector_size // 4, 16)
FLOATS, WORDS = T.float32[LANES], T.int32[LANES]


def read_vector(x, columns, token, first, in_order):
    values = T.local(LANES, T.float32)
    if in_order and first + LANES <= x.shape[1]:
        T.store(values[0], widen(T.load(x[token, first], x.dtype[LANES])))
    else:
        for i in range(LANES):
            values[i] = x[token, columns[first + i]] if columns[first + i] >= 0 else 0
    return T.load(values[0], FLOATS)


def fold(items, combine):
    half = len(items) // 2
    return combine(fold(items[:half], combine), fold(items[half:], combine)) if half else items[0]


def fold_lanes(vector, combine):
    """Going through memory is how to ask the C++ compiler for a vector's halves."""
    half = len(vector) // 2
    if half == 0:
        return vector
    lanes = T.local(len(vector), vector.dtype)
    T.store(lanes[0], vector)
    return fold_lanes(combine(T.load(lanes[0], vector.dtype[half]), T.load(lanes[half], vector.dtype[half])), combine)


def add(a, b):
    return a + b


def total(vectors):
    return fold_lanes(fold(vectors, add), add)


def round_to_levels(vectors):
    # Magnitudes are compared as integers, where NaN is the greatest: it reaches the scale, and so the whole row.
    magnitudes = fold([T.bitcast(values, WORDS) & 0x7FFFFFFF for values in vectors], max)
    scale = T.bitcast(fold_lanes(magnitudes, max), T.float32) / 127
    shifted = [values / (scale if scale > 0 else 1) + ROUNDER for values in vectors]
    return scale, [min(max(T.bitcast(value, WORDS) - T.bitcast(ROUNDER, T.int32), -127), 127) for value in shifted]


@bl.kernel
def prepare(
    x: T.Tensor[T.any, 2],
    columns: T.Dense[T.int32, 1],
    prepared: T.Dense[T.any, 2],
    summaries: T.Dense[T.float32, 3],
    reordered: T.bool,
    step: T.const,
):
    m, steps, _ = summaries.shape
    blocks = T.cdiv(steps, STEPS_PER_BLOCK)
    with T.grid(m * blocks) as block:
        token, first = block // blocks, block % blocks * STEPS_PER_BLOCK
        for i in range(first, min(first + STEPS_PER_BLOCK, steps)):
            starts = [i * step + column for column in range(0, step, LANES)]
            vectors = [read_vector(x, columns, token, start, x.strides[1] == 1 and not reordered) for start in starts]
            summaries[token, i, 2] = total(vectors)
            if prepared.dtype == T.int8:
                summaries[token, i, 0], vectors = round_to_levels(vectors)
                summaries[token, i, 1] = total(vectors)
            for start, values in zip(starts, vectors):
                T.store(prepared[token, start], prepared.dtype[LANES](values))


@bl.kernel
def narrow(sums: T.Dense[T.float32, 2], y: T.Tensor[T.any, 2]):
    with T.grid(y.shape[0]) as token:
        for row in range(y.shape[1]):
            y[token, row] = sums[token, row]
