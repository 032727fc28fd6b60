"""x as levels of 8 or 4 bits, with a scale for each token, in the order of the packed columns."""

import bitlathe as bl
import bitlathe.lang as T
from bitlathe.kernels.instructions.math import ROUNDER
from bitlathe.kernels.instructions.ptx import dependent_launch_wait, launch_dependents, multiply_add, round_to_e4m3
from bitlathe.kernels.instructions.units import powers_below
from bitlathe.kernels.quant.packing import GPU_LAYOUT, source_column
from bitlathe.kernels.quant.scale_blocks import widen

THREADS = 256
LARGEST_E4M3 = 448


def read_sixteen(x, columns, first, chunked):
    if not chunked:
        sources = [source_column(columns, first + i, len(x)) for i in range(16)]
        return T.float32[16]([widen(x[i]) if i >= 0 else 0.0 for i in sources])
    chunk = 16 // x.dtype.size
    starts = [first + i for i in range(0, 16, chunk)]
    return T.float32[16]([widen(T.load(x[i], x.dtype[chunk])) if i < len(x) else T.float32[chunk](0) for i in starts])


def largest_magnitude(x, columns, chunked):
    """Over the block. Magnitudes are compared as integers, where NaN is the greatest, so it reaches the scale."""
    largest = 0
    for first in range(16 * T.thread_index(), max(len(columns), len(x)), 16 * THREADS):
        largest = max(largest, max(T.bitcast(read_sixteen(x, columns, first, chunked), T.int32[16]) & 0x7FFFFFFF))
    for distance in powers_below(T.target.warp_size):
        largest = max(largest, T.shuffle(largest, T.lane() ^ distance))
    of_warps = T.shared(THREADS // T.target.warp_size, T.int32)
    if T.lane() == 0:
        of_warps[T.thread_index() // T.target.warp_size] = largest
    T.barrier()
    return T.bitcast(max(of_warps[i] for i in range(len(of_warps))), T.float32)


def divided(values, divisor):
    """A product with the reciprocal, and one correction. A tiny divisor, which has none, is lifted first."""
    lift = 2.0**64 if divisor < 2.0**-64 else 1.0
    values, divisor = values * lift, divisor * lift if divisor > 0 else 1.0
    guesses = values * (1 / divisor)
    rests = [multiply_add(-guess, divisor, value) for guess, value in zip(guesses, values)]
    return T.float32[16]([multiply_add(rest, 1 / divisor, guess) for rest, guess in zip(rests, guesses)])


def nearest(values, limit):
    if limit != LARGEST_E4M3:
        return values + ROUNDER - ROUNDER
    step = max(T.bitcast(T.bitcast(values, T.int32[16]) & 0x7F800000, T.float32[16]), 2**-6) * 0.125
    return values + step * ROUNDER - step * ROUNDER


def as_bytes(values, limit):
    """A narrow operand takes a unit's four codes for neighbours, so x follows their order."""
    ordered = T.float32[16]([values[GPU_LAYOUT(byte, 0, lane)[1]] for lane in range(4) for byte in range(4)])
    if limit == LARGEST_E4M3:
        return T.bitcast(T.uint16[8]([round_to_e4m3(ordered[i], ordered[i + 1]) for i in range(0, 16, 2)]), T.uint32[4])
    return T.bitcast(T.int8[16](T.bitcast(ordered + ROUNDER, T.int32[16])), T.uint32[4])


@bl.kernel
def quantize(
    x: T.Tensor[T.any, 2],
    given_scales: T.Tensor[T.any, 1],
    columns: T.Dense[T.int32, 1],
    staged: T.Dense[T.any, 2],
    scales: T.Dense[T.float32, 1],
    limit: T.const,
    chunked: T.const,
):
    """A token's largest level is `limit`; an 8-bit x is only copied. A uint8 holds two columns that lie 16 apart."""
    with T.grid(x.shape[0], threads=THREADS) as token:
        launch_dependents()
        dependent_launch_wait()
        if x.dtype.size == 1:
            scale = 1.0 if given_scales is None else widen(given_scales[token])
            if x.dtype == T.e4m3:  # its NaN may read as 480
                scale = scale if largest_magnitude(x[token], columns, chunked) <= limit else T.nan
        else:
            scale = largest_magnitude(x[token], columns, chunked) / limit
        if T.thread_index() == 0:
            scales[token] = scale

        def read(first):
            values = read_sixteen(x[token], columns, first, chunked)
            return values if x.dtype.size == 1 else min(max(divided(values, scale), -limit), limit)

        for first in range(16 * T.thread_index(), staged.shape[1], 16 * THREADS):
            if staged.dtype == T.uint8:
                low, high = [as_bytes(read(2 * first + i), limit) & 0x0F0F0F0F for i in (0, 16)]
                T.store(staged[token, first], low | high << 4)
            elif staged.dtype.size == 1:
                T.store(staged[token, first], as_bytes(read(first), limit))
            else:
                levels = read(first) if x.dtype.size == 1 else nearest(read(first), limit)
                for i in (0, 8):
                    T.store(staged[token, first + i], staged.dtype[8](levels[i : i + 8]))
