"""Codes that are stored as the points of a grid, as in GGUF's IQ types. They are expanded to 4 bits, and then decoded.

A piece has 16 rows and 32 columns. Each of its parts has an entry for each row in turn:

    low bytes   a word for each four points
    signs       a word, if there are any: bit j of each nibble is for that code of run j, of eight columns
    high bits   none, a byte or two: the rest of each point's number

A point of eight with 9 bits has no high bits. Its signs are even, so that its ninth bit can take the last one's place.
A point is a word of nibbles: byte i has code i in its lower half, and code i + 4 in its upper.
"""

import bitlathe.lang as T
from bitlathe.kernels.instructions.cpu import permute_words
from bitlathe.kernels.instructions.ptx import and_or, permute_bytes
from bitlathe.kernels.quant.packing import Tile
from bitlathe.kernels.quant.scale_blocks import as_words

EACH_CODE = 0x11111111
LOWER, UPPER = 0x0F0F0F0F, 0xF0F0F0F0  # halves of the bytes


def signs_and_high_bits(scheme, memory, start, row, lanes):
    """`start` is where the low bytes end."""
    words = T.uint32[lanes]
    signs, highs = words(0), words(0)
    if scheme.sign_bit < 0:
        highs = words(as_words(T.load(T.view(memory[start], 16, T.uint16)[row], T.uint16[lanes])))
    else:
        signs = T.load(memory[start + row], words)
        if scheme.index_bits == 9 and scheme.point_length == 8:
            highs, signs = signs >> 28, signs & 0x0FFFFFFF
            parities = signs ^ signs << 16
            parities ^= parities << 8
            signs |= (parities ^ parities << 4) & 0xF0000000
        elif scheme.index_bits > 8:
            highs = words(as_words(T.load(T.view(memory[start + 16], 16, T.uint8)[row], T.uint8[lanes])))
    return signs, highs


class Piece:
    """`lanes` neighbouring rows of the one that starts at word `start` of `memory`."""

    def __init__(self, scheme, memory, start, row, lanes=1):
        self.scheme, self.memory, self.first, self.lanes = scheme, memory, start + row, lanes
        self.signs, self.highs = signs_and_high_bits(
            scheme, memory, start + (32 if scheme.point_length == 4 else 16), row, lanes
        )

    def index(self, number):
        low, high_bits = (
            T.load(self.memory[self.first + number // 4 * 16], T.uint32[self.lanes]),
            self.scheme.index_bits - 8,
        )
        return (
            low >> number % 4 * 8 & 255
            | (self.highs >> T.uint32(number * high_bits) & T.uint32((1 << high_bits) - 1)) << 8
        )


def runs_of(scheme, point, signs):
    """A piece's four runs of eight codes. point(number) looks up one of its points."""

    def magnitudes(run):
        return point(2 * run) | point(2 * run + 1) << 4 if scheme.point_length == 4 else point(run)

    return [magnitudes(run) | (signs >> run & EACH_CODE) << T.uint32(max(scheme.sign_bit, 0)) for run in range(4)]


def expand(scheme, points, memory, start, row):
    """The runs of one row of a piece."""
    piece = Piece(scheme, memory, start, row)

    def point(number):
        return points[T.int32(piece.index(number))]

    return runs_of(scheme, point, piece.signs)


def in_registers(points, indices):
    """Looks up 16 points of a grid of 256, by permutations."""
    words = T.uint32[16]
    found = [permute_words(T.load(points[i], words), T.load(points[i + 16], words), indices) for i in range(0, 256, 32)]
    for bit in (5, 6, 7):
        mask = T.bitcast(T.bitcast(indices, T.int32[16]) << 31 - bit >> 31, words)
        found = [found[i] ^ (found[i] ^ found[i + 1]) & mask for i in range(0, len(found), 2)]
    return found[0]


def expand_pieces(scheme, points, memory, first, count, row, lanes):
    """On a CPU: the runs of up to 16 pieces. Points are loaded one at a time, which is as fast as a gather.

    That is a pass of its own, as a vector cannot be loaded quickly from what was only just stored in parts.
    """
    words, in_piece = T.uint32[lanes], 8 if scheme.point_length == 4 else 4
    cells, signs, runs = T.local(16 * 8 * lanes, T.uint32), T.local(16, words), T.local((16, 4), words)
    for i in range(count):
        piece = Piece(scheme, memory, (first + i) * scheme.piece_words, row, lanes)
        signs[i] = piece.signs
        for number in T.unroll(8):
            if number < in_piece:
                T.store(cells[(i * in_piece + number) * lanes], piece.index(number))
    for start in range(T.int64(0), count * in_piece * lanes, 16):
        if T.target.has("avx512") and scheme.index_bits == 8:
            T.store(cells[start], in_registers(points, T.load(cells[start], T.uint32[16])))
        else:
            for i in T.unroll(16):
                cells[start + i] = points[T.int64(cells[start + i])]

    def join(i):
        def point(number):
            return T.load(cells[(i * in_piece + number) * lanes], words)

        for number, run in enumerate(runs_of(scheme, point, signs[i])):
            runs[i, number] = run

    for i in range(count):
        join(i)
    return runs


def level_at(scheme, points, memory, row, column):
    """One code. `memory` is the words of its 16 rows."""
    runs = expand(scheme, points, memory, column // 32 * scheme.piece_words, row)
    pair = [runs[i + 2] if column & 16 != 0 else runs[i] for i in (0, 1)]
    return (pair[1] if column & 8 != 0 else pair[0]) >> column % 4 * 8 + (column & 4) & 15


def transposed(words):
    """Among the four lanes that have the same rows: lane i gets word i of each."""
    for distance in (1, 2):
        is_upper, lower_ones = T.lane() & distance != 0, [i for i in range(4) if i & distance == 0]
        theirs = [T.shuffle(words[i] if is_upper else words[i + distance], T.lane() ^ distance) for i in lower_ones]
        words = [
            (words[i] if is_upper else other) if i & distance else (other if is_upper else words[i])
            for i in range(4)
            for other in [theirs[i // 2 if distance == 1 else i % 2]]
        ]
    return words


class GridTile:
    """As `Tile(4)` on CUDA. A lane expands one piece of its two rows, and shares it out, unless it `keeps_runs`."""

    def __init__(self, scheme, points, keeps_runs):
        self.keeps_runs = keeps_runs
        self.scheme, self.given, self.words = scheme, points, 4 * scheme.piece_words
        self.points = T.shared(1 << scheme.index_bits, T.uint32)

    def fill_table(self):
        for first in range(4 * T.thread_index(), len(self.points), 4 * T.block_size()):
            T.store(self.points[first], T.load(self.given[first], T.uint32[4]))

    def load_words(self, pieces, lane):
        piece = lane % 4 * self.scheme.piece_words
        first, second = [expand(self.scheme, self.points, pieces[0], piece, lane // 4 + row) for row in (0, 8)]
        if self.keeps_runs:
            return first, second
        halves = [(and_or(a, LOWER, b << 4 & UPPER), and_or(a >> 4, LOWER, b & UPPER)) for a, b in zip(first, second)]
        steps = [
            transposed([permute_bytes(a, b, which) for a, b in zip(*halves[i : i + 2]) for which in (0x5140, 0x7362)])
            for i in (0, 2)
        ]
        return [[step[source] for source in range(4) for step in steps]]


def takes_runs(scheme, plan):
    """Whether the matmul multiplies a lane's runs as they are."""
    return scheme.index_bits > 0 and plan.by_quarters and plan.kernel == "gemv_tma"


def stored_tile(scheme, points, plan):
    return GridTile(scheme, points, takes_runs(scheme, plan)) if scheme.index_bits > 0 else Tile(scheme.bits)
