"""What the CPU's kernels share. A vector's lanes are rows of w, and x is broadcast to them."""

import bitlathe.lang as T
from bitlathe.kernels.instructions.cpu import (
    add_halves,
    dot_byte_pairs,
    dot_bytes,
    dot_halves,
    dot_signed_bytes,
    multiply_add,
)
from bitlathe.kernels.instructions.math import LN_2, ROUNDER, factorial, polynomial

EXP2_SERIES = [LN_2**i / factorial(i) for i in range(7)]
LANES = min(T.target.vector_size // 4, 16)
FLOATS, WORDS = T.float32[LANES], T.int32[LANES]
IN_HALVES = T.target.has("avx2") and not T.target.has("avxvnni") and not T.target.has("avx512")

# The activation scales that `prepare` gives each step of x.
# `START` is an int32: minus the weights' centre times the step's levels.
SCALE, START, SUM, SCALES_PER_STEP = 0, 1, 2, 3


def fold(items, combine):
    half = len(items) // 2
    return combine(fold(items[:half], combine), fold(items[half:], combine)) if half else items[0]


def add(a, b):
    return a + b


def fold_lanes(vector, combine):
    """Going through memory is how to ask the C++ compiler for a vector's halves."""
    half = len(vector) // 2
    if half == 0:
        return vector
    lanes = T.local(len(vector), vector.dtype)
    T.store(lanes[0], vector)
    return fold_lanes(combine(T.load(lanes[0], vector.dtype[half]), T.load(lanes[half], vector.dtype[half])), combine)


def fold_each(vectors, combine):
    """Lane i of the result is vector i folded. There are LANES of them, which then cost a few shuffles each."""

    def neighbours(a, b):
        both = [lane for vector in (a, b) for lane in vector]
        return combine(*[a.dtype[LANES]([both[2 * i + odd] for i in range(LANES)]) for odd in (0, 1)])

    return fold(vectors, neighbours)


def exp2_to_one(x):
    """For x of at most 0, which spares most of `T.exp2`'s work. It gives 0 below -125.5, and keeps a NaN."""
    bounded = max(FLOATS(-126), x)
    rounded = bounded + ROUNDER
    twice = polynomial(bounded - (rounded - ROUNDER), [FLOATS(2 * term) for term in EXP2_SERIES], multiply_add)
    return twice * T.bitcast(T.bitcast(rounded, WORDS) + 126 << 23, FLOATS)


def digits_of(levels, digits):
    """Bytes whose products would overflow go in two parts: the upper four bits, and then the lower."""
    return [levels] if digits == 1 else [levels >> 4 & 0x0F0F0F0F, levels & 0x0F0F0F0F]


def add_dot(accumulator, levels, quad):
    """Without VNNI a lane holds two sums of 16 bits. They may wrap on the way, as `START` brings them back."""
    if IN_HALVES:
        return add_halves(accumulator, dot_byte_pairs(levels, quad))
    return (dot_signed_bytes if T.target.has("neon") else dot_bytes)(accumulator, levels, quad)


def initial_accumulator(x_scales, first, digits):
    return [WORDS(T.load(x_scales[first + START], T.int32)), WORDS(0)][:digits]


def total_of(accumulator):
    """The sum over a step, from those of its digits."""
    places = [4 * (len(accumulator) - 1 - i) for i in range(len(accumulator))]
    parts = [
        dot_halves(part, WORDS(0x00010001 << at)) if IN_HALVES else part << at for part, at in zip(accumulator, places)
    ]
    return FLOATS(parts[0] + parts[1] if len(parts) == 2 else parts[0])
