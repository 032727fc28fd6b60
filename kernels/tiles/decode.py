"""A thread's part of turning packed codes and bytes into 16-bit floats on CUDA, by the matmul's own decoders."""

import bitlathe.lang as T
from bitlathe.kernels.instructions.ptx import add_pairs, and_xor, multiply_pairs, permute_bytes
from bitlathe.kernels.quant.decode import Decoder
from bitlathe.kernels.tiles.formats import decode
from bitlathe.kernels.tiles.storage import product


class PlainScheme:
    """What a Decoder asks of a weight's scheme, for codes that come with no scales."""

    def __init__(self, bits, decoder, exponent_bits=0):
        self.bits, self.decoder, self.exponent_bits = bits, decoder, exponent_bits
        self.term, self.rounded_scales = None, False


def pairs_of_bytes(word, is_signed, dtype):
    """Of four integers. Under the byte 0x64, each is a float16 of 1024 + level."""
    levels, zero = word ^ (0x80808080 if is_signed else 0), 128 if is_signed else 0
    if dtype == T.float16:
        raised = [permute_bytes(levels, T.uint32(0x64), choices) for choices in (0x4140, 0x4342)]
        return [add_pairs(T.bitcast(pair, dtype[2]), dtype[2](-1024 - zero)) for pair in raised]
    decoder = Decoder(PlainScheme(8, "integer"), dtype, None, False)
    return [decoder.pair([[permute_bytes(levels, levels, 0x3120)]], 0, byte, zero) for byte in range(2)]


class Nibbles:
    """A byte has a pair of codes. `flip` turns a two's complement into a level, which counts up from `lowest`."""

    def __init__(self, format, dtype):
        self.format, self.dtype = format, dtype
        self.flip = 8 if not format.is_float and format.values[8] < format.values[0] else 0
        self.lowest = format.values[self.flip]
        kind = "integer" if not format.is_float else "floating" if format.exponent_bits > 0 else "table"
        values = [T.float32(value) for value in format.values]
        self.decoder = Decoder(PlainScheme(4, kind, format.exponent_bits), dtype, values, False)

    def in_place(self, word, byte):
        """A float16 can take the upper code where it lies: 64 + level, beside 1024 + level."""
        twice = permute_bytes(word, word, T.uint32(byte * 0x1111))
        raised = and_xor(twice, 0x00F0000F, 0x54006400 | self.flip * 0x00100001)
        return add_pairs(T.bitcast(raised, T.float16[2]), T.float16[2]((self.lowest - 1024, self.lowest - 64)))

    def pairs(self, words, places):
        """Of one byte from each of four words."""
        if self.dtype == T.float16 and not self.format.is_float:
            return [self.in_place(word, byte) for word, byte in zip(words, places)]
        halves = [permute_bytes(words[i], words[i + 1], T.uint32(places[i] + 16 * places[i + 1] + 64)) for i in (0, 2)]
        word = permute_bytes(halves[0], halves[1], 0x5410)
        unlike = (word >> 12 ^ word) & 0xF0F0  # the decoder wants a pair's codes 16 bits apart
        word ^= unlike ^ unlike << 12 ^ self.flip * 0x11111111
        return [self.decoder.pair([[word]], i // 2, i % 2, -self.lowest) for i in range(4)]


def decode_nibbles(name, codes, target, scales=None):
    """From 4-bit codes in shared memory to a fragment. `scales` has a few for each row."""
    spread, dtype, nibbles = target.spread, target.dtype, Nibbles(T.format(name), target.dtype)
    columns = spread.axes[1]
    is_whole = product([count for count, _ in columns]) == target.shape[1]
    is_operand = len(columns) == 3 and columns[:2] == [(2, 0), (4, 1)] and spread.counts[1] % 8 == 0

    def load(row, column, type):
        return T.load(codes.cells[codes.offset((row, column // 2))], type)

    def scale_of(local, column):
        groups = scales.shape[1]
        return [scales.cells[scales.offset((local[0], i))] for i in range(groups)][column * groups // target.shape[1]]

    def store(local, column, pairs):
        scale = None if scales is None else dtype[2](scale_of(local, column))
        target.store(local, None, dtype[8]([pair if scale is None else multiply_pairs(pair, scale) for pair in pairs]))

    def of_operand(local, index):
        """As tensor cores take them: each of four lanes has one byte of every word."""
        chunk = load(index[0], 4 * local[1], T.uint32[4])
        store(local, 4 * local[1], nibbles.pairs(chunk, [T.lane() % 4 for _ in range(4)]))

    def of_word(local, index):
        word = load(index[0], index[1], T.uint32)
        store(local, index[1], nibbles.pairs([word for _ in range(4)], (0, 1, 2, 3)))

    def of_code(local, index):
        code = T.int32(load(index[0], index[1], T.uint8)) >> index[1] % 2 * 4 & 15
        value = dtype(decode(code, nibbles.format))
        target.cells[target.offset(local)] = value if scales is None else value * scale_of(local, index[1])

    if is_whole and is_operand:
        spread.each(of_operand, 8)
    elif spread.run % 8 == 0:
        spread.each(of_word, 8)
    else:
        spread.each(of_code)
