"""How a warp multiplies a tile of 16 keys or values: of 16-bit floats, or of int8 codes with a scale for each token."""

import bitlathe.lang as T
from bitlathe.kernels.instructions.ptx import add_pairs, and_xor, ldmatrix, ldmatrix_transposed


def load_keys(tile, first):
    """Two runs of 16 bytes, of the first 8 tokens; then of the rest."""
    lane = T.lane()
    return ldmatrix(tile[lane % 8 + lane // 16 * 8, first + lane // 8 % 2 * (16 // tile.dtype.size)])


def load_values(tile, first):
    """The first 8 tokens and the rest, for a run of 16 bytes; then for the next."""
    return ldmatrix_transposed(tile[T.lane() % 16, first + T.lane() // 16 * (16 // tile.dtype.size)])


class FloatTiles:
    """An operand is MMA_B for 16 columns of keys and 8 tokens, or for 16 tokens and 8 columns of values."""

    def __init__(self, dtype):
        self.dtype, self.columns = dtype, 16  # that are loaded together

    def query_place(self, column):
        return column

    def keys(self, tile, first):
        """For each 16 columns, those of the first 8 tokens and of the rest."""
        b = load_keys(tile, first)
        return [[b[0:2], b[2:4]]]

    def values(self, tile, first):
        b = load_values(tile, first)
        return [b[0:2], b[2:4]]

    def store_sums(self, line, operand, sums):
        """A lane's two, from the product with that operand of values."""
        T.store(line[8 * operand + T.lane() % 4 * 2], sums)


def widened(word, first):
    """Bytes `first` and `first` + 2, exactly. With 0x64 above it, a code plus 128 is the float16 1152 + code."""
    biased = T.bitcast(and_xor(word >> 8 * first, T.uint32(0x00FF00FF), T.uint32(0x64806480)), T.float16[2])
    return T.bitcast(add_pairs(biased, T.float16[2](-1152)), T.uint32)


class Int8Tiles:
    """A lane's word has four codes, which become a pair of even and a pair of odd ones. That reorders the columns."""

    def __init__(self):
        self.dtype, self.columns = T.float16, 32

    def query_place(self, column):
        return column // 16 * 16 + column % 2 * 8 + column % 16 // 2

    def keys(self, tile, first):
        b = load_keys(tile, first)
        return [[T.uint32[2]([widened(b[2 * half + i], odd) for odd in (0, 1)]) for half in (0, 1)] for i in (0, 1)]

    def values(self, tile, first):
        b = load_values(tile, first)
        return [T.uint32[2]([widened(b[2 * i + half], odd) for half in (0, 1)]) for i in (0, 1) for odd in (0, 1)]

    def store_sums(self, line, operand, sums):
        for i in (0, 1):
            line[operand // 2 * 16 + T.lane() % 4 * 4 + 2 * i + operand % 2] = sums[i]
