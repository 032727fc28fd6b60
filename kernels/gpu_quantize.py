"""x as 8-bit levels with a scale for each token, in the order of the packed columns."""

import bitlathe as bl
import bitlathe.lang as T
from bitlathe.kernels.instructions.ptx import launch_dependents, wait_for_predecessor
from bitlathe.kernels.packing import GPU_LAYOUT
from bitlathe.kernels.records import widen

THREADS = 256
ROUNDER = 1.5 * 2**23  # adding it leaves no bits for a fraction


def read_sixteen(x, columns, first, chunked):
    if not chunked:
        return T.float32[16]([widen(x[i]) if i >= 0 else 0.0 for j in range(16) for i in [columns[first + j]]])
    chunk = 16 // x.dtype.size
    starts = [first + i for i in range(0, 16, chunk)]
    return T.float32[16]([widen(T.load(x[i], x.dtype[chunk])) if i < len(x) else T.float32[chunk](0) for i in starts])


def largest_magnitude(x, columns, chunked):
    """Over the block. Magnitudes are compared as integers, where NaN is the greatest, so it reaches the scale."""
    largest = 0
    for first in range(16 * T.thread_index(), len(columns), 16 * THREADS):
        largest = max(largest, max(T.bitcast(read_sixteen(x, columns, first, chunked), T.int32[16]) & 0x7FFFFFFF))
    for distance in (1, 2, 4, 8, 16):
        largest = max(largest, T.shuffle(largest, T.lane() ^ distance))
    of_warps = T.shared(THREADS // 32, T.int32)
    if T.lane() == 0:
        of_warps[T.thread_index() // 32] = largest
    T.barrier()
    return T.bitcast(max(of_warps[i] for i in range(len(of_warps))), T.float32)


def nearest(values, levels):
    if levels == T.int8:
        return min(max(values, -127), 127) + ROUNDER - ROUNDER
    values = min(max(values, -448), 448)
    step = max(T.bitcast(T.bitcast(values, T.int32[16]) & 0x7F800000, T.float32[16]), 2**-6) * 0.125
    return values + step * ROUNDER - step * ROUNDER


@bl.kernel
def quantize(
    x: T.Tensor[T.any, 2],
    given_scales: T.Tensor[T.any, 1],
    columns: T.Dense[T.int32, 1],
    staged: T.Dense[T.any, 2],
    scales: T.Dense[T.float32, 1],
    levels: T.const,
    chunked: T.const,
):
    """An x of type `levels` is only copied. A 16-bit `staged` holds the levels exactly."""
    with T.grid(x.shape[0], threads=THREADS) as token:
        launch_dependents()
        wait_for_predecessor()
        if x.dtype == levels:
            scale = 1.0 if given_scales is None else widen(given_scales[token])
        else:
            scale = largest_magnitude(x[token], columns, chunked) / (127 if levels == T.int8 else 448)
        if T.thread_index() == 0:
            scales[token] = scale
        for first in range(16 * T.thread_index(), len(columns), 16 * THREADS):
            values = read_sixteen(x[token], columns, first, chunked)
            values = values if x.dtype == levels else nearest(values / (scale if scale > 0 else 1), levels)
            if staged.dtype == T.int8:  # an 8-bit operand takes a unit's four codes for neighbours, so x follows them
                whole = T.bitcast(values + ROUNDER, T.int32[16])
                order = [GPU_LAYOUT(byte, 0, lane)[1] for lane in range(4) for byte in range(4)]
                T.store(staged[token, first], T.int8[16]([whole[i] for i in order]))
            else:
                for i in (0, 8):
                    T.store(staged[token, first + i], staged.dtype[8](values[i : i + 8]))
