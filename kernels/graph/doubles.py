"""The exponential, the logarithm and the square root of a float64, to a few units in its last place."""

import bitlathe.lang as T
from bitlathe.kernels.instructions.math import LN_2, factorial, polynomial

LN_2_HIGH, LN_2_LOW = 0.693145751953125, 1.4286068203094173e-06  # the first has 16 bits, so its multiples are exact


def _power_of_two(exponent):
    return T.bitcast(exponent + 1023 << 52, T.float64)


def _split(x):
    """A positive number as one in [1, 2), and an exponent."""
    is_tiny = x < 2.0**-1000
    bits = T.bitcast(x * 2.0**100 if is_tiny else x, T.int64)
    return T.bitcast(bits & (1 << 52) - 1 | 1023 << 52, T.float64), (bits >> 52) - (1123 if is_tiny else 1023)


def exp(x):
    bounded = min(710.0, max(-746.0, x))
    whole = T.int64(bounded * (1 / LN_2) + 1100.5) - 1100
    rest = bounded - T.float64(whole) * LN_2_HIGH - T.float64(whole) * LN_2_LOW
    series = polynomial(rest, [1 / factorial(i) for i in range(14)])
    return series * _power_of_two(whole >> 1) * _power_of_two(whole - (whole >> 1))


def log(x):
    fraction, exponent = _split(x)
    fraction, exponent = (fraction * 0.5, exponent + 1) if fraction > 2**0.5 else (fraction, exponent)
    t, whole = (fraction - 1) / (fraction + 1), T.float64(exponent)
    result = whole * LN_2_HIGH + (t * polynomial(t * t, [2 / (2 * i + 1) for i in range(11)]) + whole * LN_2_LOW)
    return T.float64(-T.inf) if x == 0 else T.float64(T.nan) if x < 0 else result if x < T.inf else x


def sqrt(x):
    """By Newton's steps from float32's."""
    fraction, exponent = _split(x)
    square = fraction * T.float64((exponent & 1) + 1)
    root = T.float64(T.sqrt(T.float32(square)))
    for _ in T.unroll(2):
        root += (square - root * root) / (root + root)
    return T.float64(T.nan) if x < 0 else root * _power_of_two(exponent >> 1) if (x > 0) & (x < T.inf) else x
