"""A thread's part of T.copy."""

import bitlathe.lang as T
from bitlathe.kernels.instructions.cpu import round_to_float16, widen_float16, widen_integers
from bitlathe.kernels.instructions.ptx import commit_copies, copy_async, round_pair, wait_for_copies, widen_byte_floats
from bitlathe.kernels.tiles.storage import CPU_LANES, product


def converted(values, dtype):
    lanes = len(values)
    if values.dtype == dtype:
        return values
    if not T.target.is_gpu and lanes == CPU_LANES:
        if (values.dtype, dtype) == (T.float16, T.float32):
            return widen_float16(values)
        if (values.dtype, dtype) == (T.float32, T.float16):
            return round_to_float16(values)
        if (values.dtype, dtype) == (T.bfloat16, T.float32):
            return T.bitcast(widen_integers(T.bitcast(values, T.uint16[lanes])) << 16, T.float32[lanes])
    if T.target.has("sm_80") and lanes > 1 and values.dtype == T.float32 and dtype in (T.float16, T.bfloat16):
        return dtype[lanes]([round_pair(values[i], values[i + 1], dtype) for i in range(0, lanes, 2)])
    is_half = dtype in (T.float16, T.bfloat16)
    if T.target.has("sm_80") and lanes > 1 and values.dtype in (T.int8, T.uint8) and is_half:
        from bitlathe.kernels.tiles.decode import pairs_of_bytes

        words = T.bitcast(values, T.uint32[lanes // 4]) if lanes > 2 else [T.uint32(T.bitcast(values, T.uint16))]
        pairs = [pair for word in words for pair in pairs_of_bytes(word, values.dtype == T.int8, dtype)]
        return dtype[lanes](pairs[: lanes // 2])
    if T.target.has("sm_89") and lanes > 1 and values.dtype == T.e4m3 and (is_half or dtype == T.float32):
        pairs = [widen_byte_floats(pair, "e4m3") for pair in T.bitcast(values, T.uint16[lanes // 2])]
        return T.float16[lanes](pairs) if dtype == T.float16 else converted(T.float32[lanes](pairs), dtype)
    return dtype[lanes](values)


def each_run(source, target, spread, width, move):
    """Calls move(source, target, local, index). Most windows touch no edge, and get a version with no guards."""

    def run(source, target, spread):
        def visit(local, index):
            move(source, target, local, index)

        (spread.each if target.kind == "fragment" else spread.each_once)(visit, width)

    kinds = source.kind, target.kind
    if "global" not in kinds or product(spread.counts) <= 2 * width:
        run(source, target, spread)
    elif (source if source.kind == "global" else target).is_inner():
        run(*[side.inner() if side.kind == "global" else side for side in (source, target)], spread)
    else:
        run(source, target, spread if "fragment" in kinds else spread.rolled())


def start_run(source, target, local, index):
    is_there = source.has(index)
    place = T.offset(source.first, source.offset(index) if is_there else 0)
    copy_async(target.cells[target.offset(index)], place, T.int32(16 if is_there else 0))


def start_copy(source, target, spread):
    each_run(source, target, spread, source.widest, start_run)


def copy(source, target, spread, fill, fills_with_zero):
    width = min(spread.run & -spread.run, source.widest, target.widest)
    is_direct = (source.kind, target.kind, source.dtype, fills_with_zero) == ("global", "shared", target.dtype, True)

    def move(source, target, local, index):
        values = converted(source.load(local, index, width), target.dtype)
        is_filled = fills_with_zero or source.kind != "global"
        target.store(local, index, values if is_filled else source.filled(index, values, fill))

    if T.target.has("sm_80") and is_direct and width * source.dtype.size == 16:
        start_copy(source, target, spread)
        commit_copies()
        wait_for_copies(0)
    else:
        each_run(source, target, spread, width, move)
