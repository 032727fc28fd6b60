"""A packed weight's values, by the same float32 operations as the reference decoder's."""

import bitlathe as bl
import bitlathe.lang as T
from bitlathe.kernels.quant.packing import Tile, source_column
from bitlathe.kernels.quant.scale_blocks import Scheme, group_at, widen
from bitlathe.kernels.quant.weight import Packed

WIDTHS = (1, 2, 3, 4, 5, 6, 7, 8, 16)
THREADS = 256 if T.target.is_gpu else 1
RUN = 1 if T.target.is_gpu else 16  # columns that have one scale, and that a thread takes at once
IN_BLOCK = 1024 if T.target.is_gpu else 16384  # columns


def decoded(levels, values, scheme, bits, is_listed):
    lanes = len(levels)
    if bits == 16:
        halves = [widen(T.bitcast(T.uint16[lanes](levels), dtype[lanes])) for dtype in (T.float16, T.bfloat16)]
        return halves[0] if scheme.exponent_bits == 5 else halves[1]
    listed = T.float32[lanes]([values[level] for level in levels]) if is_listed else 0.0
    return listed if is_listed else T.float32[lanes](T.int32[lanes](levels) - scheme.bias)


def write_line(w, scheme, bits, columns, row_tile, row, is_there, first, line):
    tile = Tile(bits)
    factor = w.global_scales[16 * row_tile + row] if len(w.global_scales) > 0 else 1.0
    end = min(first + IN_BLOCK, T.int32(w.words.shape[1] // tile.words) * tile.columns)
    for start in range(first + RUN * T.thread_index(), end, RUN * THREADS):
        scale, zero, offset = group_at(scheme, w.scale_blocks[row_tile], row, start)
        for place in [start + i for i in range(RUN)]:
            byte, unit, lane = tile.layout.inverse()(row, place % tile.columns)
            level = tile.read_unit(w.words[row_tile], place // tile.columns, lane, unit)(byte)
            value = (decoded(level, w.values, scheme, bits, len(w.values) > 0) - zero) * scale * factor + offset
            column = source_column(columns, place, len(line))
            if column >= 0:
                line[column] = value if is_there else T.nan


@bl.kernel
def dequantize(
    w: Packed,
    scheme: Scheme,
    columns: T.Dense[T.int32, 1],
    ids: T.Tensor[T.any, 2],
    out: T.Dense[T.any, 2],
    rows: T.int64,
):
    """`out` has a line for each id, or with none for each of the `rows` of each expert. A bad id gives NaN."""
    across = T.cdiv(max(len(columns), out.shape[1]), IN_BLOCK)
    with T.grid(len(out) * across, threads=THREADS) as block:
        line = block // across
        wanted = line % rows if ids is None else T.int64(ids[line // ids.shape[1], line % ids.shape[1]])
        row = min(max(wanted, 0), rows - 1)
        row_tile = (line // rows * T.cdiv(rows, 16) if ids is None else 0) + row // 16
        for bits in WIDTHS:
            if scheme.bits == bits:
                first = T.int32(block % across) * IN_BLOCK
                write_line(w, scheme, bits, columns, row_tile, T.int32(row % 16), row == wanted, first, out[line])
