"""A packed weight's values, by the same float32 operations as the reference decoder's."""

import bitlathe as bl
import bitlathe.lang as T
from bitlathe.kernels.quant.packing import Tile
from bitlathe.kernels.quant.scale_blocks import FLOAT_TYPES, ZERO_TYPES, widen
from bitlathe.kernels.quant.scales import read_entry
from bitlathe.kernels.quant.weight import Packed

UNITS_TOGETHER = 4


def decoded(levels, values, scheme):
    lanes = len(levels)
    if scheme.decoder == "integer":
        return T.float32[lanes](T.int32[lanes](levels) - scheme.bias)
    if scheme.decoder == "wide":
        return widen(
            T.bitcast(T.uint16[lanes](levels), (T.float16 if scheme.exponent_bits == 5 else T.bfloat16)[lanes])
        )
    return T.float32[lanes]([values[level] for level in levels])


def value_of(level, values, scale_blocks, row, column, factor, scheme):
    start = column // scheme.span * scheme.scale_block_size
    scale = read_entry(scale_blocks, start, scheme.scales, row, FLOAT_TYPES, 1)
    zero = read_entry(scale_blocks, start + scheme.zeros_start, scheme.zeros, row, ZERO_TYPES, 0)
    offset = read_entry(scale_blocks, start + scheme.offsets_start, scheme.offsets, row, FLOAT_TYPES, 0)
    return (decoded(level, values, scheme) - zero) * scale * factor + offset


@bl.kernel
def dequantize(
    w: Packed,
    columns: T.Dense[T.int32, 1],
    out: T.Dense[T.any, 3],
    scheme: T.const,
):
    tile = Tile(scheme.bits)
    k_tiles, expert_tiles = len(columns) // tile.columns, T.cdiv(out.shape[1], tile.rows)
    with T.grid(len(w.words) * k_tiles, threads=tile.lanes * UNITS_TOGETHER) as block:
        row_tile, k_tile = block // k_tiles, T.int32(block % k_tiles)
        own, first_row = out[row_tile // expert_tiles], row_tile % expert_tiles * tile.rows
        lane = T.thread_index() % tile.lanes
        for unit in range(T.thread_index() // tile.lanes, tile.units, UNITS_TOGETHER):
            for byte, level in enumerate(tile.read_unit(w.words[row_tile], k_tile, lane, unit)):
                row, column = tile.layout(byte, unit, lane)
                place = k_tile * tile.columns + column
                if first_row + row < len(own) and columns[place] >= 0:
                    factor = w.global_scales[row_tile * tile.rows + row] if scheme.has_global else 1.0
                    value = value_of(level, w.values, w.scale_blocks[row_tile], row, place, factor, scheme)
                    own[first_row + row, columns[place]] = value
