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
from bitlathe.kernels.tiles.windows import WeightWindow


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
        return WeightWindow(self, start)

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
            decoder = _PairDecoder(self, start, tile, fill)
            per_thread(decoder.decode, decoder.spread.axes, tile, *decoder.stage())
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


class _PairDecoder:
    """The packed tiles go through shared memory, and each lane decodes what tensor cores want of it."""

    def __init__(self, w, start, target, fill):
        self.w, self.start, self.dtype, self.fill = w, start, target.dtype, fill
        self.tile, (rows, columns) = Tile(w.scheme.bits), target.shape
        self.warps = max([count for count in divisors(T.block_size() // 32) if rows % (16 * count) == 0])
        self.row_tiles, self.k_tiles = rows // 16 // self.warps, columns // 128
        row_digits = [(8, 4), (2, 0), (self.warps, 32), (self.row_tiles, 0)]
        self.spread = Spread(target.shape, (row_digits, [(2, 0), (4, 1), (columns // 8, 0)]))

    def stage(self):
        """The words, and the scale blocks if there are any."""
        (row, column), (rows, columns), words = self.start, self.spread.shape, self.tile.words
        staged = [_staged(self.w.words, row, column // 128 * words, (rows, self.k_tiles * words))]
        size, span = self.w.scheme.scale_block_size, self.w.scheme.block_span
        if size == 0:
            return staged
        blocks = columns // span if span <= 128 else (columns - 128) // span + 2
        return staged + [_staged(self.w.scale_blocks, row, column // span * size, (rows, blocks * size))]

    def decode_row_tile(self, pairs, i, words, table):
        (row, column), scheme, span = self.start, self.w.scheme, self.w.scheme.block_span
        row_tile = i * self.warps + T.thread_index() // 32 % self.warps
        decoder = Decoder(scheme, self.dtype, self.w.values, False)
        factors = early_global_scales(scheme, self.w.global_scales, max(row // 16 + row_tile, 0), 1)[0]
        for j in T.unroll(self.k_tiles):
            first = j * 128 // span if span <= 128 else T.int32((column % span + 128 * j) // span)
            scales = TileScales(scheme, table[row_tile], first, T.int32(column // 128) + j, factors)
            parts = [[_Scaling(scheme, each, self.dtype) for each in scales.part(p)] for p in range(scales.parts)]
            packed = T.view(words[row_tile, j * self.tile.words], self.tile.words, T.uint32)
            codes = self.tile.load_words([packed], T.lane())
            for step in T.unroll(8):
                for k, pair in enumerate(T.bitcast(decoder.scaled_fragment(codes, step, parts), T.uint32[4])):
                    pairs[(2 * i + k % 2) * 16 * self.k_tiles + 2 * (8 * j + step) + k // 2] = pair

    def mend_edges(self, pairs):
        """Fills what lies outside the weight. If the window is not aligned, this decodes all of it anew."""
        w, start, dtype, (rows, columns) = self.w, self.start, self.dtype, self.spread.shape
        is_aligned = (start[0] % 16 == 0) & (start[1] % 128 == 0)

        def value(decoded, at):
            if _is_inside(w, start, at):
                decoded = decoded if is_aligned else dtype(w.at(*_moved(start, at)))
            else:
                decoded = dtype(self.fill)
            return decoded

        def mend(local, index):
            place = (local[0] * self.spread.counts[1] + local[1]) // 2
            halves = T.bitcast(pairs[place], dtype[2])
            mended = [value(half, (index[0], index[1] + i)) for i, half in enumerate(halves)]
            pairs[place] = T.bitcast(dtype[2](mended), T.uint32)

        if ~(is_aligned & _is_inside(w, start, (0, 0)) & _is_inside(w, start, (rows - 1, columns - 1))):
            self.spread.each(mend, 2)

    def decode(self, cells, *staged):
        pairs = T.local(len(cells) // 2, T.uint32)
        for i in T.unroll(self.row_tiles):
            self.decode_row_tile(pairs, i, staged[0], staged[-1])
        self.mend_edges(pairs)
        for i in unrolled(len(pairs)):
            cells[2 * i], cells[2 * i + 1] = T.bitcast(pairs[i], self.dtype[2])
