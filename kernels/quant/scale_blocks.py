"""The reader of scales, for every kernel. value = (decoded - zero) * scale + offset.

A scale block holds what 16 rows need for `block_span` columns: 16 scales, then 16 zeros, then 16 offsets. Each table
keeps the type that it came in.

With two levels, each `span` of those columns multiplies the scale by a small whole number, and the offset by another.
A row's numbers follow one another in a stream of bits, and the rows' words lie side by side. For Q4_K:

    word 0 of row 0    ... mmmmmm ssssss mmmmmm ssssss     span 1, then span 0
    word 0 of row 1
"""

import bitlathe.lang as T
from bitlathe.kernels.instructions.cpu import widen_float16, widen_integers
from bitlathe.kernels.instructions.ptx import e4m3_as_float16, e4m3_pair, funnel_shift

FLOAT_TYPES = (T.float16, T.bfloat16, T.float32, T.e4m3, T.e8m0)
ZERO_TYPES = (T.uint8, T.int8, T.float16, T.float32)


def as_words(numbers):
    return T.int32[len(numbers)](numbers) if T.target.is_gpu else widen_integers(numbers)


def widen(numbers):
    """Any table's or activation's numbers as float32, exactly."""
    lanes = len(numbers)
    floats = T.float32[lanes]
    if numbers.dtype == T.float16 and not T.target.is_gpu:
        return widen_float16(numbers)
    if numbers.dtype == T.bfloat16:
        return T.bitcast(T.uint32[lanes](as_words(T.bitcast(numbers, T.uint16[lanes]))) << 16, floats)
    if numbers.dtype == T.e4m3:
        codes = T.bitcast(numbers, T.uint8[lanes])
        if lanes == 1 and T.target.has("sm_89"):
            return T.float32(e4m3_pair(T.uint16(codes))[0])
        return widen(e4m3_as_float16(codes)) * 256
    if numbers.dtype == T.e8m0:  # the code is the exponent, but 2^-127 is subnormal
        return T.bitcast(max(T.uint32[lanes](as_words(T.bitcast(numbers, T.uint8[lanes]))) << 23, 1 << 22), floats)
    return floats(as_words(numbers) if numbers.dtype.size == 1 else numbers)


class Scheme:
    """A GPU's kernel has these as constants. A CPU's is built ahead of time, for every scheme."""

    bits: T.int32
    bias: T.int32
    exponent_bits: T.int32
    span: T.int32
    block_span: T.int32
    scale_block_size: T.int32
    scales: T.int32  # each of these three is the number of a table's type, or -1 if there is none
    zeros: T.int32
    offsets: T.int32
    zeros_start: T.int32
    offsets_start: T.int32
    sub_bits: T.int32  # 0 with one level
    sub_bias: T.int32
    sub_start: T.int32
    piece_words: T.int32  # that 16 rows take for 32 columns
    index_bits: T.int32  # these three as in grids.py; 0 if the codes are stored
    point_length: T.int32
    sign_bit: T.int32


def field_of(words, place, bits, bias):
    """With all bits of the exponent set, one mask leaves a field and the exponent that makes its lowest bit worth 1."""
    mask, exponent = ((1 << bits) - 1) << place, 127 + 23 - place
    raised = T.bitcast((words | 0xFF << 23) & T.uint32(mask | exponent << 23), T.float32[len(words)])
    return raised - (T.float32[len(words)](bias) + (1 << 23 - place))


class ScaleBlock:
    """The one at byte `start` of `memory`, for `lanes` neighbouring rows. Their scales come times `factor`."""

    def __init__(self, scheme, memory, start, row, lanes=1, factor=None):
        self.scheme, self.memory, self.start, self.row, self.lanes = scheme, memory, start, row, lanes
        scale = self.entry(0, scheme.scales, FLOAT_TYPES, 1)
        self.scale = scale if factor is None else scale * factor
        self.zero = self.entry(scheme.zeros_start, scheme.zeros, ZERO_TYPES, 0)
        self.offset = self.entry(scheme.offsets_start, scheme.offsets, FLOAT_TYPES, 0)

    def entry(self, table, kind, dtypes, otherwise):
        """The usual types come first, as a CPU asks at each step."""
        found, dtype = T.float32[self.lanes](otherwise), dtypes[0]
        if kind == dtype.number:
            found = widen(T.load(self.memory[self.start + table + self.row * dtype.size], dtype[self.lanes]))
        elif len(dtypes) > 1 and kind >= 0:
            found = self.entry(table, kind, dtypes[1:], otherwise)
        return found

    def window(self, first, length):
        """The stream from bit `first` on, of which up to 32 bits are wanted."""

        def word_with(bit):
            place = self.start + self.scheme.sub_start + 64 * (bit >> 5) + 4 * self.row
            return T.load(self.memory[place], T.uint32[self.lanes])

        low = word_with(first)
        if length & length - 1 == 0:  # so it lies in one word
            bits = low >> T.uint32(first)
        else:
            bits = funnel_shift(low, word_with(first + length - 1), T.uint32(first))
        return bits

    def sub_scales(self, column, count):
        """With two levels: what multiplies the scale and the offset of `count` spans, from this column on."""
        scheme, has_offsets = self.scheme, self.scheme.offsets >= 0
        width = scheme.sub_bits * (2 if has_offsets else 1)
        bits = self.window((column >> 4 + (scheme.span >> 5)) * width, count * width)

        def number(place, bias):
            return field_of(bits >> (place & 16), place & 15, scheme.sub_bits, bias)

        of_offsets = [T.float32[self.lanes](1) for _ in range(count)]
        if has_offsets:
            of_offsets = [number(i * width + scheme.sub_bits, 0) for i in range(count)]
        return zip([number(i * width, scheme.sub_bias) for i in range(count)], of_offsets)

    def groups(self, column, count=1):
        """The scale, the zero and the offset of `count` spans, from this column of the block on."""
        found = [(self.scale, self.zero, self.offset) for _ in range(count)]
        if self.scheme.sub_bits > 0:
            found = [(self.scale * a, self.zero, self.offset * b) for a, b in self.sub_scales(column, count)]
        return found


def group_at(scheme, scale_blocks, row, column, lanes=1):
    """In the scale blocks of a whole row tile."""
    block = ScaleBlock(scheme, scale_blocks, column // scheme.block_span * scheme.scale_block_size, row, lanes)
    return block.groups(column % scheme.block_span)[0]
