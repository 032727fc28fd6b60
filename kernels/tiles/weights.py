"""T.Weight: a bl.Weight as a kernel's parameter. src/jit/weight_parameters.cpp has the host's side."""

import bitlathe.lang as T
from bitlathe.kernels.instructions.ptx import multiply_pairs, round_pair
from bitlathe.kernels.quant.decode import Decoder
from bitlathe.kernels.quant.dequantize import decoded_at, global_scale_of
from bitlathe.kernels.quant.packing import Tile
from bitlathe.kernels.quant.scale_blocks import group_at
from bitlathe.kernels.quant.scales import TileScales, early_global_scales
from bitlathe.kernels.tiles.gemm import divisors
from bitlathe.kernels.tiles.operations import _is_inside, _moved
from bitlathe.kernels.tiles.primitives import is_format, is_number, per_thread, unrolled
from bitlathe.kernels.tiles.storage import Spread
from bitlathe.kernels.tiles.windows import Decoded


class Weight:
    words: T.Dense[T.uint32, 2]  # these six as in quant/weight.py
    scale_blocks: T.Dense[T.uint8, 2]
    global_scales: T.Dense[T.float32, 1]
    int8_scales: T.Dense[T.float32, 1]
    values: T.Dense[T.float32, 1]
    points: T.Dense[T.uint32, 1]
    places: T.Dense[T.int32, 1]  # where each column is packed, if they are reordered
    rows: T.int64
    columns: T.int64
    scheme: T.const

    def __post_init__(self):
        self.shape, self.dtype = (self.rows, self.columns), T.float32

    def __len__(self):
        return self.rows

    def __getitem__(self, start):
        assert not is_number(start) and len(start) == 2, "a window on a weight starts at a row and a column"
        return Decoded(self, start)

    def at(self, row, column):
        """By the reference decoder's operations."""
        scheme, place = self.scheme, self.places[column] if self.scheme.reordered else T.int32(column)
        scale, zero, offset = group_at(scheme, self.scale_blocks[row // 16], T.int32(row % 16), place)
        level = decoded_at(self, scheme, scheme.bits, row // 16, T.int32(row % 16), place)
        return (level - zero) * scale * global_scale_of(self, row) + offset

    def tile_at(self, start, shape, dtype, fill):
        assert len(shape) == 2, ("a tile of a weight has two axes, not the shape", shape)
        tile = T.fragment(shape, T.float32 if is_format(dtype) else dtype)
        if _decodes_in_pairs(self.scheme, tile):
            _decode_pairs(self, start, tile, fill)
        else:
            for index in T.parallel(shape):
                tile[index] = self.at(*_moved(start, index)) if _is_inside(self, start, index) else fill
        return tile


def _decodes_in_pairs(scheme, tile):
    is_narrow = tile.dtype == T.bfloat16 or tile.dtype == T.float16 and scheme.fits_float16
    is_whole = tile.shape[0] % 16 == 0 and tile.shape[1] % 128 == 0 and T.block_size() % 32 == 0
    is_plain = scheme.bits <= 8 and scheme.index_bits == 0 and not scheme.reordered
    return T.target.has("sm_80") and is_narrow and is_whole and is_plain


class _Scaling:
    """Finishes a row's pairs with one rounding. Unless the operand's type holds the scale, that takes float32."""

    def __init__(self, scheme, row, dtype):
        is_one_level = scheme.sub_bits == 0 and not scheme.early_global and not row.shifted
        self.row, self.zero, self.dtype = row, row.zero, dtype
        self.in_pairs = is_one_level and scheme.scales in (-1, dtype.number, T.e4m3.number)

    def finish(self, pair):
        if self.in_pairs:
            return multiply_pairs(pair, round_pair(self.row.scale, self.row.scale, self.dtype))
        return round_pair(*[T.fma(half, self.row.scale, self.row.shift) for half in pair], self.dtype)


def _staged(packed, row, first, shape):
    held = T.shared((shape[0] // 16, shape[1]), packed.dtype)
    T.copy(packed[row // 16, first], held)
    return held


def _decode_pairs(w, start, target, fill):
    """The packed tiles go through shared memory, and each lane decodes what tensor cores want of it."""
    (row, column), (rows, columns), dtype, scheme = start, target.shape, target.dtype, w.scheme
    tile, span, k_tiles = Tile(scheme.bits), scheme.block_span, columns // 128
    warps = max([count for count in divisors(T.block_size() // 32) if rows % (16 * count) == 0])
    spread = Spread(
        target.shape, ([(8, 4), (2, 0), (warps, 32), (rows // 16 // warps, 0)], [(2, 0), (4, 1), (columns // 8, 0)])
    )
    staged = [_staged(w.words, row, column // 128 * tile.words, (rows, k_tiles * tile.words))]
    if scheme.scale_block_size > 0:
        size, blocks = scheme.scale_block_size, columns // span if span <= 128 else (columns - 128) // span + 2
        staged = staged + [_staged(w.scale_blocks, row, column // span * size, (rows, blocks * size))]

    def decode_row_tile(pairs, i, words, table):
        own = i * warps + T.thread_index() // 32 % warps
        decoder = Decoder(scheme, dtype, w.values, False)
        factors = early_global_scales(scheme, w.global_scales, max(row, 0) // 16 + own, 1)[0]
        for j in T.unroll(k_tiles):
            first = j * 128 // span if span <= 128 else T.int32((column % span + 128 * j) // span)
            scales = TileScales(scheme, table[own], first, T.int32(column // 128) + j, factors)
            parts = [[_Scaling(scheme, each, dtype) for each in scales.part(p)] for p in range(scales.parts)]
            codes = tile.load_words([T.view(words[own, j * tile.words], tile.words, T.uint32)], T.lane())
            for step in T.unroll(8):
                for k, pair in enumerate(T.bitcast(decoder.scaled_fragment(codes, step, parts), T.uint32[4])):
                    pairs[(2 * i + k % 2) * (columns // 8) + 2 * (8 * j + step) + k // 2] = pair

    def decode(cells, *shared):
        pairs, is_aligned = T.local(len(cells) // 2, T.uint32), (row % 16 == 0) & (column % 128 == 0)

        def mend(local, index):
            place = (local[0] * spread.counts[1] + local[1]) // 2
            halves = [
                (half if is_aligned else dtype(w.at(*_moved(start, at)))) if _is_inside(w, start, at) else dtype(fill)
                for i, half in enumerate(T.bitcast(pairs[place], dtype[2]))
                for at in [(index[0], index[1] + i)]
            ]
            pairs[place] = T.bitcast(dtype[2](halves), T.uint32)

        for i in T.unroll(rows // 16 // warps):
            decode_row_tile(pairs, i, shared[0], shared[-1])
        if ~(is_aligned & _is_inside(w, start, (0, 0)) & _is_inside(w, start, (rows - 1, columns - 1))):
            spread.each(mend, 2)
        for i in unrolled(len(pairs)):
            cells[2 * i], cells[2 * i + 1] = T.bitcast(pairs[i], dtype[2])

    per_thread(decode, spread.axes, target, *staged)
