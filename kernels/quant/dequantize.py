"""A packed weight's values, by the same float32 operations as the reference decoder's."""

import bitlathe as bl
import bitlathe.lang as T
from bitlathe.kernels.quant.decode import upper_term
from bitlathe.kernels.quant.grids import level_at
from bitlathe.kernels.quant.packing import Tile, source_column
from bitlathe.kernels.quant.scale_blocks import Scheme, group_at, widen
from bitlathe.kernels.quant.weight import Packed

WIDTHS = (1, 2, 3, 4, 5, 6, 7, 8, 16)
THREADS = 128 if T.target.is_gpu else 1
RUN = 16  # columns that have one scale, and that a thread can take at once


def decoded(levels, values, scheme, bits, is_listed):
    lanes = len(levels)
    if bits == 16:
        halves = [widen(T.bitcast(T.uint16[lanes](levels), dtype[lanes])) for dtype in (T.float16, T.bfloat16)]
        return halves[0] if scheme.exponent_bits == 5 else halves[1]
    listed = T.float32[lanes]([values[level] for level in levels]) if is_listed else 0.0
    return listed if is_listed else T.float32[lanes](T.int32[lanes](levels) - scheme.bias)


def decoded_at(w, scheme, bits, row_tile, row, place):
    tile = Tile(bits)
    byte, unit, lane = tile.layout.inverse()(row, T.int32(place % tile.columns))
    level = T.uint32(0)
    if bits == 4 and scheme.index_bits > 0:
        level = level_at(scheme, w.points, w.words[row_tile], row, T.int32(place))
    else:
        level = tile.read_unit(w.words[row_tile], T.int32(place // tile.columns), lane, unit)(byte)
    return decoded(level, w.values, scheme, bits, len(w.values) > 0)


def global_scale_of(w, row):
    return w.global_scales[row] if len(w.global_scales) > 0 else 1.0


def store_run(line, start, values):
    chunk = 16 // line.dtype.size
    for i in T.unroll(0, len(values), chunk):
        T.store(line[start + i], line.dtype[chunk](values[i : i + chunk]))


def write_line(w, scheme, bits, columns, row_tile, row, is_there, span, run, line):
    """`span` is the block's first packed column and their count."""
    factor = global_scale_of(w, 16 * row_tile + row)
    end = min(span[0] + span[1], T.int32(w.words.shape[1] // scheme.piece_words) * 32)

    def value_at(place, scale, zero, offset):
        value = (decoded_at(w, scheme, bits, row_tile, row, place) - zero) * scale * factor + offset
        return value if is_there else T.nan

    for number in range(span[0] // run + T.thread_index(), end // run, THREADS):
        start = T.uint32(number) * run
        group = group_at(scheme, w.scale_blocks[row_tile], row, T.int32(start))
        values = [value_at(start | i, *group) for i in range(run)]
        if T.target.is_gpu and run > 1 and len(columns) == 0 and len(line) % run == 0:
            if start < len(line):
                store_run(line, start, values)
        else:
            for i, value in enumerate(values):
                column = source_column(columns, T.int32(start) + i, len(line))
                if column >= 0:
                    line[column] = value


@bl.kernel
def dequantize(
    w: Packed,
    scheme: Scheme,
    columns: T.Dense[T.int32, 1],
    ids: T.Tensor[T.any, 2],
    out: T.Dense[T.any, 2],
    rows: T.int64,
):
    """`out` has a line for each id, and a bad one gives NaN. With no ids it is a new array of each expert's `rows`.

    Few ids leave a GPU with threads to spare, so there each takes one column at a time.
    """
    run = 1 if T.target.is_gpu and ids is not None else RUN
    in_block = THREADS if run == 1 else 16384  # columns
    across = T.cdiv(max(len(columns), out.shape[1]), in_block)
    with T.grid(len(out) * across, threads=THREADS) as block:
        line = block // across
        wanted = line % rows if ids is None else T.int64(ids[line // ids.shape[1], line % ids.shape[1]])
        row = min(max(wanted, 0), rows - 1)
        row_tile = (line // rows * T.cdiv(rows, 16) if ids is None else 0) + row // 16
        for bits in WIDTHS:
            if scheme.bits == bits:
                span = (T.int32(block % across) * in_block, in_block)
                write_line(w, scheme, bits, columns, row_tile, T.int32(row % 16), row == wanted, span, run, out[line])


@bl.kernel
def dequantize_terms(
    w: Packed, first_row: T.int64, out: T.Dense[T.bfloat16, 3], scales: T.Tensor[T.float32, 2], scheme: T.const
):
    """Some rows in the order of their packed columns, as bfloat16 terms that add up to each value.

    With `scales` there is one term, the unscaled value. A row's scales go there, at even distances along K.
    """
    (rows, terms, k), in_block = out.shape, 128
    across = k // in_block
    with T.grid(T.cdiv(rows, 16) * across, threads=16 * in_block // RUN) as block:
        line = block // across * 16 + T.thread_index() // (in_block // RUN)
        start = T.uint32(block % across * in_block + T.thread_index() % (in_block // RUN) * RUN)
        row_tile, row = (first_row + line) // 16, T.int32((first_row + line) % 16)
        if line < rows:
            scale, zero, offset = group_at(scheme, w.scale_blocks[row_tile], row, T.int32(start))
            factor = global_scale_of(w, first_row + line)
            values = [decoded_at(w, scheme, scheme.bits, row_tile, row, start | i) - zero for i in range(RUN)]
            if scales is None:
                values = [value * scale * factor + offset for value in values]
                for term in range(terms):
                    cut = [upper_term(value) for value in values]
                    store_run(out[line, term], start, [upper for upper, _ in cut])
                    values = [rest for _, rest in cut]
            else:
                store_run(out[line, 0], start, values)
                step = T.uint32(k) // T.uint32(scales.shape[1])
                if start % step == 0:
                    scales[line, start // step] = scale * factor
