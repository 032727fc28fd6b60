"""What a model's expressions call, beside the language's own functions."""

import bitlathe.kernels.graph.doubles as doubles
import bitlathe.lang as T
from bitlathe.kernels.instructions.math import ROUNDER, larger, polynomial, smaller
from bitlathe.kernels.instructions.ptx import dependent_launch_wait, launch_dependents
from bitlathe.kernels.tiles.copy import converted
from bitlathe.kernels.tiles.primitives import is_constant

LOWEST = -3.4028234663852886e38  # float32
ROUNDER_BITS = 0x4B400000
QUARTER_PI = 0.7853981633974483
Index, Count = (T.int32, T.uint32) if T.target.is_gpu else (T.int64, T.uint64)


def quotient(index, divisor):
    """Of numbers that are not negative, which needs no branch. A branch would keep it inside a CPU's vector loops."""
    return index // divisor if is_constant(index) and is_constant(divisor) else Index(Count(index) // Count(divisor))


def remainder(index, divisor):
    return index % divisor if is_constant(index) and is_constant(divisor) else Index(Count(index) % Count(divisor))


def split(index, divisor):
    return quotient(index, divisor), remainder(index, divisor)


def within(index, extent):
    """Whether it is, and the nearest that is. Loads need no guard then, and so can all be under way together."""
    return index < extent, min(index, extent - 1)


def in_order(block, blocks, cluster, backwards):
    """A GPU's kernels alternate their direction, so that each starts on what its predecessor left in the L2 cache."""
    return blocks - cluster - block + 2 * remainder(block, cluster) if backwards else block


def grid_size(blocks, least):
    """At least `least` blocks, but none if there is no work."""
    return max(blocks, least) if blocks > 0 else 0


def wait():
    """For the kernel before this one."""
    dependent_launch_wait()
    launch_dependents()


def go_on():
    launch_dependents()


def store_run(place: T.place, values):
    T.store(place, converted(values[0].dtype[len(values)](values), place.dtype))


def add(a, b):
    return a + b


def multiply(a, b):
    return a * b


def maximum(a, b):
    """NaN if either is."""
    return larger(a, b) if T.target.is_gpu and a.dtype == T.float32 else select((a > b) | (a != a), a, b)


def minimum(a, b):
    return smaller(a, b) if T.target.is_gpu and a.dtype == T.float32 else select((a < b) | (a != a), a, b)


def select(condition, a, b):
    """A C++ compiler would move a load under a choice, and then make no vectors of its loop."""
    if T.target.is_gpu or a.dtype not in (T.float32, T.uint8, T.int8):
        return a if condition else b
    bits = T.int32 if a.dtype == T.float32 else T.int8
    mask = bits(-T.int32(condition))
    return T.bitcast(T.bitcast(a, bits) & mask | T.bitcast(b, bits) & ~mask, a.dtype)


@T.instruction
def _truncated(x):
    """Of a float that an int32 holds."""
    T.cxx("(int){x}")
    return T.int32(x)


def narrowed(x, dtype, is_signed):
    """The cast. A C++ compiler makes branches of bounds on floats, so these are on its bits and on integers."""
    if T.target.is_gpu:
        return dtype(x)
    bits, least = T.bitcast(x, T.int32), -(1 << 8 * dtype.size - 1) if is_signed else 0
    small = T.bitcast(min(bits & 0x7FFFFFFF, T.bitcast(T.float32(1 << 16), T.int32)) | bits & -(1 << 31), T.float32)
    return dtype(min(max(_truncated(small) & -T.int32(x == x), least), least + (1 << 8 * dtype.size) - 1))


def _rounded_bits(steps, zero, dtype):
    """The bits of ROUNDER + n, where n is round(steps) within the codes' range less `zero`.

    0 10010110 1000..0 + n    the last bit is worth 1, so the sum rounds, and its bits are in the order of n
    """
    least = (-128 if dtype == T.int8 else 0) - zero
    return min(T.bitcast(max(steps, T.float32(least)) + ROUNDER, T.int32), ROUNDER_BITS + least + 255)


def quantized(steps, zero, dtype):
    """The byte round(steps) + zero, saturated. NaN gives the least."""
    return dtype(_rounded_bits(steps, zero, dtype) + zero)


def saturated(steps, zero, dtype):
    """That byte less its zero point, as a float."""
    return T.bitcast(_rounded_bits(steps, zero, dtype), T.float32) - ROUNDER


def power(base, exponent):
    """In float32. A negative base needs a whole exponent. A small whole one multiplies, so that 10^3 is 1000."""
    size = 1 if (exponent == 0) | (abs(base) == 1) else T.exp2(exponent * T.log2(abs(base)))
    is_whole, is_odd = T.floor(exponent) == exponent, T.floor(exponent / 2) * 2 + 1 == exponent
    product, square = T.float32(1), abs(base)
    for bit in (1, 2, 4, 8, 16):
        product, square = product * square if T.int32(exponent) & bit != 0 else product, square * square
    size = product if is_whole & (exponent >= 0) & (exponent < 32) else size
    flips = is_odd & (abs(exponent) < 2.0**24) & (T.bitcast(base, T.int32) < 0)
    return T.nan if (base < 0) & (base > -T.inf) & (not is_whole) else -size if flips else size


def exp(x):
    return doubles.exp(x) if x.dtype == T.float64 else T.exp(x)


def log(x):
    return doubles.log(x) if x.dtype == T.float64 else T.log(x)


def sqrt(x):
    return doubles.sqrt(x) if x.dtype == T.float64 else T.sqrt(x)


def fmod(a, b):
    """By long division, which is exact."""
    rest, unit = abs(a), abs(b)
    is_finite, step = (unit > 0) & (rest < T.inf), unit
    while is_finite & (step + step <= rest):
        step += step
    while is_finite & (rest >= unit):
        rest, step = rest - step if rest >= step else rest, step * 0.5
    return a.dtype(T.nan) if not is_finite else a if a == 0 else rest * -1 if a < 0 else rest


def atan(x):
    """Two identities bring the argument under tan(pi / 8), where the series is short."""
    size = abs(x)
    is_large, is_middling = size > 1 + 2**0.5, size > 2**0.5 - 1
    t = (-1 if is_large else size - 1 if is_middling else size) / (size if is_large else size + 1 if is_middling else 1)
    series = t * polynomial(t * t, [(-1) ** i / (2 * i + 1) for i in range(9)])
    angle = series + (2 * QUARTER_PI if is_large else QUARTER_PI if is_middling else 0.0)
    return T.bitcast(T.bitcast(angle, T.uint32) | T.bitcast(x, T.uint32) & 1 << 31, T.float32)


def checked(position, extent):
    """Another kernel reports one that is out of range. Here it only must not lead out of the tensor."""
    return Index(min(max(position + extent if position < 0 else position, 0), extent - 1))


def field(byte, shift, bits, dtype):
    code, sign = T.int32(byte) >> T.int32(shift) & (1 << bits) - 1, 1 << bits - 1 if dtype == T.int8 else 0
    return dtype((code ^ sign) - sign)
