"""Counter-based random numbers, by Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011).

The seed is its key, and the counter the lower half of its counter. Each takes numbers or tiles.
"""

import bitlathe.lang as T
from bitlathe.kernels.tiles.math import _PI, cos, log, sqrt
from bitlathe.kernels.tiles.primitives import typed


def _halves(number):
    assert not typed(number).dtype.is_float, ("a seed and a counter are integers, not", number)
    wide = T.uint64(typed(number))
    return T.uint32(wide), T.uint32(wide >> 32)


def _philox(seed, counter):
    key, words = _halves(seed), _halves(counter) + (T.uint32(0), T.uint32(0))
    for _ in T.unroll(10):
        first, second = _halves(T.uint64(words[0]) * 0xD2511F53), _halves(T.uint64(words[2]) * 0xCD9E8D57)
        words = second[1] ^ words[1] ^ key[0], second[0], first[1] ^ words[3] ^ key[1], first[0]
        key = key[0] + 0x9E3779B9, key[1] + 0xBB67AE85
    return words


def _fraction(word):
    """The middle of one of 2^23 equal steps, so never 0 or 1."""
    return (T.float32(word >> 9) + 0.5) * 2.0**-23


def _bits(seed, counter):
    return _philox(seed, counter)[0]


def _normal(seed, counter):
    """By Box and Muller's transform."""
    words = _philox(seed, counter)
    return sqrt(abs(2 * log(_fraction(words[0])))) * cos(2 * _PI * _fraction(words[1]))


def random_bits(seed, counter):
    return T.map(_bits, seed, counter)


def random_uniform(seed, counter):
    return T.map(_fraction, random_bits(seed, counter))


def random_normal(seed, counter):
    return T.map(_normal, seed, counter)
