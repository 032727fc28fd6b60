"""A thread's part of T.copy."""

import bitlathe.lang as T
from bitlathe.kernels.instructions.cpu import round_to_float16, widen_float16, widen_integers
from bitlathe.kernels.instructions.ptx import commit_copies, copy_async, wait_for_copies


def converted(values, dtype):
    lanes = len(values)
    if not T.target.is_gpu and lanes == min(T.target.vector_size // 4, 16):
        if (values.dtype, dtype) == (T.float16, T.float32):
            return widen_float16(values)
        if (values.dtype, dtype) == (T.float32, T.float16):
            return round_to_float16(values)
        if (values.dtype, dtype) == (T.bfloat16, T.float32):
            return T.bitcast(widen_integers(T.bitcast(values, T.uint16[lanes])) << 16, T.float32[lanes])
    return dtype[lanes](values)


def start_copy(source, target, spread):
    def start(own, index):
        is_there = source.has(index)
        place = T.offset(source.first, source.offset(index) if is_there else 0)
        copy_async(target.cells[target.offset(index)], place, T.int32(16 if is_there else 0))

    spread.each_once(start, source.widest)


def copy(source, target, spread, fill, fills_with_zero):
    width = min(spread.run & -spread.run, source.widest, target.widest)
    is_direct = (source.kind, target.kind, source.dtype, fills_with_zero) == ("global", "shared", target.dtype, True)
    if T.target.is_gpu and is_direct and width * source.dtype.size == 16:
        start_copy(source, target, spread)
        commit_copies()
        wait_for_copies(0)
        return

    def move(own, index):
        target.store(own, index, converted(source.load(own, index, width, fill), target.dtype))

    (spread.each if target.kind == "fragment" else spread.each_once)(move, width)
