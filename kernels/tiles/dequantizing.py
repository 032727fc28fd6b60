"""T.dequantize."""

import bitlathe.lang as T
from bitlathe.kernels.tiles.operations import _decodes_in_words, _in_registers, _need_tile, cast
from bitlathe.kernels.tiles.primitives import emit_decode

_MOST_GROUPS = 8  # of a row, whose scales each thread can keep


def dequantize(codes, scales, zeros=None, dtype=T.float16):
    """(codes - zeros) * scales, where each of those has one element for each equal part of each axis."""
    _need_tile(codes)
    for table in (scales,) if zeros is None else (scales, zeros):
        _need_tile(table)
        fits = len(table.shape) == len(codes.shape) and not sum([a % b for a, b in zip(codes.shape, table.shape)])
        assert fits, ("a tile of shape", codes.shape, "has no groups for a table of shape", table.shape)

    def of_group(table, index):
        return T.float32(table[[i // (whole // parts) for i, whole, parts in zip(index, codes.shape, table.shape)]])

    result = T.fragment(codes.shape, dtype)
    if _decodes_in_words(codes, result):
        rows, groups = scales.shape
        in_registers = rows == len(codes) and groups <= _MOST_GROUPS and codes.shape[1] % (32 * groups) == 0
        if zeros is None and scales.dtype == dtype and in_registers:
            emit_decode(codes.dtype, codes.bytes, result, _in_registers(scales))
            return result
        if not codes.dtype.is_float:
            codes = cast(codes, dtype)
    for index in T.parallel(codes.shape):
        level = T.float32(codes[index])
        result[index] = (level if zeros is None else level - of_group(zeros, index)) * of_group(scales, index)
    return result
