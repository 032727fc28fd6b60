"""T.exp and its like. Each takes a number or a tile, and gives float32."""

import bitlathe.kernels.instructions.math as math
import bitlathe.kernels.instructions.ptx as ptx
import bitlathe.lang as T
from bitlathe.kernels.tiles.primitives import is_constant, typed

_PI = 3.141592653589793


def _in_float32(function, *operands):
    def of_numbers(*numbers):
        for number in numbers:
            assert typed(number).dtype != T.float64, "this works in float32; cast a float64 first"
        return function(*[T.float32(number) for number in numbers])

    return T.map(of_numbers, *operands)


def exp2(x):
    return _in_float32(math.exp2, x)


def log2(x):
    return _in_float32(math.log2, x)


def sqrt(x):
    return _in_float32(math.sqrt, x)


def rsqrt(x):
    return _in_float32(math.rsqrt, x)


def round(x):
    return _in_float32(math.nearest, x)


def fma(a, b, c):
    return _in_float32(ptx.multiply_add if T.target.is_gpu else _multiply_add, a, b, c)


def _multiply_add(a, b, c):
    return a * b + c


def _exp(x):
    return math.exp2(x * (1 / math.LN_2))


def exp(x):
    return _in_float32(_exp, x)


def log(x):
    return log2(x) * math.LN_2


def _floor(x):
    whole = math.nearest(x)
    return whole - 1 if whole > x else whole


def floor(x):
    return _in_float32(_floor, x)


def _sigmoid(x):
    return math.reciprocal(1 + _exp(-x))


def sigmoid(x):
    return _in_float32(_sigmoid, x)


def _fused(x, terms):
    return math.polynomial(x, [T.float32(term) for term in terms], math.fused_if_cheap)


def _tanh(x):
    series = x * math.polynomial(x * x, (1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835))
    return series if abs(x) < 0.25 else 1 - 2 * math.reciprocal(1 + _exp(2 * x))


def tanh(x):
    return _in_float32(_tanh, x)


def _erf(x):
    """Near 0 its own series; elsewhere formula 7.1.26 of Abramowitz and Stegun."""
    series = x * _fused(x * x, [2 / _PI**0.5 * (-1) ** i / math.factorial(i) / (2 * i + 1) for i in range(5)])
    t = math.reciprocal(1 + 0.3275911 * abs(x))
    rest = t * _fused(t, (0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)) * _exp(-x * x)
    return series if abs(x) < 0.375 else 1 - rest if x > 0 else rest - 1


def erf(x):
    return _in_float32(_erf, x)


def _sine(half_turns):
    """Whole half turns are taken off in float64, and their parity is the sign."""
    rounded = half_turns + 1.5 * 2.0**52
    angle = T.float32(_PI * (half_turns - (rounded - 1.5 * 2.0**52)))
    size = angle * _fused(angle * angle, [(-1) ** i / math.factorial(2 * i + 1) for i in range(7)])
    return T.bitcast(T.bitcast(size, T.uint32) ^ T.uint32(T.bitcast(rounded, T.uint64)) << 31, T.float32)


def _sin(x):
    return _sine(T.float64(x) * (1 / _PI))


def _cos(x):
    return _sine(T.float64(x) * (1 / _PI) + 0.5)


@T.instruction
def _wave(x, name):
    """Many of OpenCL's devices have no float64."""
    T.opencl("{name}({x})")
    return _sin(x) if name == "sin" else _cos(x)


def _wave_of(x, name, portable):
    def native(number):
        return _wave(number, name)

    return _in_float32(native if T.target.has("opencl") else portable, x)


def sin(x):
    return _wave_of(x, "sin", _sin)


def cos(x):
    return _wave_of(x, "cos", _cos)


def _whole_power(base, exponent):
    """By squaring. A negative exponent gives the whole part."""
    result, rest = base.dtype(1), T.uint64(abs(T.int64(exponent)))
    square = base if exponent >= 0 or abs(base) == 1 else 0
    while rest > 0:
        result, square, rest = result * square if rest & 1 else result, square * square, rest >> 1
    return result


def _real_power(base, exponent):
    size = 1.0 if abs(base) == 1 else math.exp2(exponent * math.log2(abs(base)))
    is_whole = math.nearest(exponent) == exponent
    is_odd = is_whole & (math.nearest(exponent / 2) * 2 != exponent)
    signed = -size if is_odd & (T.bitcast(base, T.int32) < 0) else size
    return 1.0 if exponent == 0 else T.nan if (-T.inf < base) & (base < 0) & ~is_whole else signed


def _power(base, exponent):
    """What `**` cannot do by a few products."""
    dtype = typed(base + exponent).dtype
    if not dtype.is_float:
        assert not is_constant(exponent) or exponent >= 0, "an integer has no negative powers; cast it to a float"
        return _whole_power(dtype(base), typed(exponent))
    if is_constant(exponent) and exponent in (0.5, -0.5) and dtype != T.float64:
        return sqrt(base) if exponent > 0 else rsqrt(base)
    counts = [count for count in range(-8, 9) if is_constant(exponent) and exponent == count]
    if counts:
        wide = base if dtype == T.float64 else T.float32(base)
        return wide ** counts[0] if exponent >= 0 else 1 / wide ** -counts[0]
    return _in_float32(_real_power, base, exponent)
