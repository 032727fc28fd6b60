"""How codes lie in memory, and the kernels that put them there.

A tile's layout says which codes each lane wants. Codes go in units of four, one in each byte of a word, and are cut
into planes of 8, 4, 2 and 1 bits. So no bit is wasted, no code straddles a word, and one mask serves four codes.
A word of the 2-bit plane, which holds the units a to d:

    byte 3     byte 2     byte 1     byte 0
    ddccbbaa   ddccbbaa   ddccbbaa   ddccbbaa
"""

import bitlathe as bl
import bitlathe.lang as T
from bitlathe.kernels.instructions.ptx import MMA_A
from bitlathe.kernels.instructions.units import UNIT

# Bytes 0 and 2 are neighbours along K, so that one mask leaves the two halves of an operand's register.
MMA_WORD = T.layout(element=8, byte=[4, 1], unit=[2]).repeat("lane", "lane", 32)
GPU_LAYOUT = MMA_A.compose(MMA_WORD).repeat("unit", "column", 8)

# A vector's lanes are rows, so one broadcast of x feeds them all and nothing is summed across lanes.
CPU_LAYOUT = T.layout(row=1, column=4, byte=[(0, 1), (0, 2)]).repeat("unit", "column", 8).repeat("lane", "row", 16)
SPREAD = 0x0001000100010001  # a 1 in each of four codes


def layout_for(unit):
    """Each lane has eight units of the matrix unit's rows, and bytes 0 and 2 are neighbours there too."""
    count, lanes = unit.rows.inputs
    word = T.layout(element=count, byte=[2, 1], unit=[step for step in (4, 8) if step < count])
    steps = unit.rows.compose(word.repeat("lane", "lane", lanes)).repeat("unit", "column", 32 // count)
    return steps.repeat("lane", "side", 16 // unit.m)


LAYOUT = GPU_LAYOUT if T.target.has("sm_80") else CPU_LAYOUT if UNIT is None else layout_for(UNIT)


def shift_right(value, distance):
    return value >> distance if distance >= 0 else value << -distance


def source_column(columns, place, k):
    """The one of K that a packed column holds, or -1. `columns` lists them only if they are reordered."""
    return columns[place] if len(columns) > 0 else T.int32(place) if place < k else -1


class Plane:
    """The `width` bits of each level that start at bit `low`."""

    def __init__(self, width, low, units, lanes, longest_run):
        self.width = width
        self.low = low
        self.lanes = lanes
        self.fields = 8 // width
        self.words = units // self.fields  # that each lane has
        self.run = min(self.words, longest_run)  # of a lane's words, side by side for one load
        self.start = lanes * units * low // 8
        self.mask = ((1 << width) - 1) * 0x01010101

    def address(self, word, lane):
        return self.start + (word // self.run * self.lanes + lane) * self.run + word % self.run

    def position(self, unit):
        """The word that holds a unit, and the first bit of its field."""
        return unit // self.fields, unit % self.fields * self.width


class Tile:
    def __init__(self, bits):
        self.bits = bits
        self.layout = LAYOUT
        self.rows, self.columns = self.layout.outputs
        _, self.units, self.lanes = self.layout.inputs
        self.words = self.lanes * self.units * bits // 8
        longest_run = 4 if T.target.has("warps") else 1
        cuts = (
            [(8, 0), (8, 8)] if bits == 16 else [(width, bits & -2 * width) for width in (8, 4, 2, 1) if bits & width]
        )
        self.planes = [Plane(width, low, self.units, self.lanes, longest_run) for width, low in cuts]

    def load_words(self, pieces, lane):
        """A lane's words of each plane, from a tile that lies in pieces of equal length."""
        length = self.words // len(pieces)
        return [
            [
                word
                for first in range(0, plane.words, plane.run)
                for piece in [plane.start // length]
                for word in T.load(pieces[piece][plane.address(first, lane) - piece * length], T.uint32[plane.run])
            ]
            for plane in self.planes
        ]

    def levels(self, words, unit, place=0):
        """A unit's four levels, one in each byte from bit `place` on, from the words of each plane."""
        result = 0
        for plane, of_plane in zip(self.planes, words):
            (word, bit), low = plane.position(unit), plane.low + place
            result |= of_plane[word] if plane.width == 8 else shift_right(of_plane[word], bit - low) & plane.mask << low
        return result

    def read_unit(self, words, k_tile, lane, unit):
        """A function that gives the level in each byte of a unit, from the words of a tile of rows."""
        fields = [
            (words[k_tile * self.words + plane.address(word, lane)] >> bit & plane.mask, plane.low)
            for plane in self.planes
            for word, bit in [plane.position(unit)]
        ]

        def level(byte):
            return sum((field >> 8 * byte & 255) << low for field, low in fields)

        return level


def grid_of_tiles(tile, codes, packed):
    assert len(packed) == T.cdiv(len(codes), tile.rows)
    return T.grid(packed.shape[1] // tile.words if T.target.is_gpu else 1, len(packed), threads=tile.lanes)


def k_tiles_of(block, tile, packed):
    """A CPU's block has a whole tile of rows."""
    return (block,) if T.target.is_gpu else range(T.int32(packed.shape[1] // tile.words))


def walk_tile(tile, codes, columns, row_tile, k_tile, lane, unit, byte):
    """Where a packed code lies among the plain ones, and whether it is one of them or padding."""
    row, column = tile.layout(byte, unit, lane)
    row, column = row_tile * tile.rows + row, source_column(columns, k_tile * tile.columns + column, codes.shape[1])
    return row, column, row < codes.shape[0] and column >= 0


def pack_row(tile, row, words, lane, flip):
    """On a CPU, where a lane is a row and its columns are all there in order, a unit's four codes are one load."""
    for plane in tile.planes:
        for word in T.unroll(plane.words):
            merged = T.uint32(0)
            for unit in T.unroll(word * plane.fields, (word + 1) * plane.fields):
                four = (T.load(row[4 * unit], T.uint64) ^ T.uint64(flip) * SPREAD) >> plane.low & 255 * SPREAD
                pairs = four | four >> 8
                merged |= (T.uint32(pairs & 0xFFFF | pairs >> 32 << 16) & plane.mask) << plane.position(unit)[1]
            words[plane.address(word, lane)] = merged


def pack_lane(tile, codes, columns, packed, row_tile, k_tile, lane, flip):
    for plane in tile.planes:
        for word in range(plane.words):
            merged = T.uint32(0)
            for unit in range(word * plane.fields, (word + 1) * plane.fields):
                for byte in T.unroll(4):
                    row, column, present = walk_tile(tile, codes, columns, row_tile, k_tile, lane, unit, byte)
                    level = codes[row, column] ^ flip if present else T.uint32(0)
                    merged |= (level >> plane.low & plane.mask & 255) << 8 * byte + plane.position(unit)[1]
            packed[row_tile, k_tile * tile.words + plane.address(word, lane)] = merged


@bl.kernel
def pack(
    codes: T.Dense[T.uint16, 2],
    columns: T.Dense[T.int32, 1],
    packed: T.Dense[T.uint32, 2],
    flip: T.uint32,
    bits: T.const,
):
    tile = Tile(bits)
    with grid_of_tiles(tile, codes, packed) as (block, row_tile):
        for k_tile in k_tiles_of(block, tile, packed):
            for lane in range(T.thread_index(), tile.lanes, T.block_size()):
                row, first = row_tile * tile.rows + lane, k_tile * tile.columns
                is_whole = len(columns) == 0 and row < len(codes) and first + tile.columns <= codes.shape[1]
                if not T.target.is_gpu and is_whole:
                    words = T.view(packed[row_tile, k_tile * tile.words], tile.words, T.uint32)
                    pack_row(tile, T.view(codes[row, first], tile.columns, T.uint16), words, lane, flip)
                else:
                    pack_lane(tile, codes, columns, packed, row_tile, k_tile, lane, flip)


@bl.kernel
def unpack(
    codes: T.Dense[T.uint16, 2],
    columns: T.Dense[T.int32, 1],
    packed: T.Dense[T.uint32, 2],
    flip: T.uint32,
    bits: T.const,
):
    tile = Tile(bits)
    with grid_of_tiles(tile, codes, packed) as (block, row_tile):
        for k_tile in k_tiles_of(block, tile, packed):
            for lane in range(T.thread_index(), tile.lanes, T.block_size()):
                for unit in range(tile.units):
                    level = tile.read_unit(packed[row_tile], k_tile, lane, unit)
                    for byte in T.unroll(4):
                        row, column, present = walk_tile(tile, codes, columns, row_tile, k_tile, lane, unit, byte)
                        if present:
                            codes[row, column] = level(byte) ^ flip
