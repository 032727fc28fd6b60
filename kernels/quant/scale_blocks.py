"""A scale block holds what 16 rows need for one span of columns: 16 scales, then 16 zeros, then 16 offsets.

Each table keeps the type that it came in. Its kind is that type's number, or -1 if there is no such table. On a GPU
kinds are constants; a CPU's kernels are built ahead of time, so there they are arguments.
"""

import bitlathe.lang as T
from bitlathe.kernels.instructions.cpu import widen_float16, widen_integers
from bitlathe.kernels.instructions.ptx import e4m3_as_float16, e4m3_pair

FLOAT_TYPES = (T.float16, T.bfloat16, T.float32, T.e4m3, T.e8m0)
ZERO_TYPES = (T.uint8, T.int8, T.float16, T.float32)


def as_words(numbers):
    return T.int32[len(numbers)](numbers) if T.target.is_gpu else widen_integers(numbers)


def widen(numbers):
    """Any table's or activation's numbers as float32, exactly."""
    lanes = len(numbers)
    floats = T.float32[lanes]
    if numbers.dtype == T.float16 and not T.target.is_gpu:
        return widen_float16(numbers)
    if numbers.dtype == T.bfloat16:
        return T.bitcast(T.uint32[lanes](as_words(T.bitcast(numbers, T.uint16[lanes]))) << 16, floats)
    if numbers.dtype == T.e4m3:
        codes = T.bitcast(numbers, T.uint8[lanes])
        if lanes == 1 and T.target.has("sm_89"):
            return T.float32(e4m3_pair(T.uint16(codes))[0])
        return widen(e4m3_as_float16(codes)) * 256
    if numbers.dtype == T.e8m0:  # the code is the exponent, but 2^-127 is subnormal
        return T.bitcast(max(T.uint32[lanes](as_words(T.bitcast(numbers, T.uint8[lanes]))) << 23, 1 << 22), floats)
    return floats(as_words(numbers) if numbers.dtype.size == 1 else numbers)
