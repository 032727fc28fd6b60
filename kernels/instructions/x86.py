"""x86 vector instructions. Each has its assembly, and a portable body that says what it does.

Vectors of bytes and of 16-bit numbers are passed as int32 vectors, which is how the kernels hold them.
"""

import bitlathe.lang as T


def unsigned_byte(words, position):
    return words >> 8 * position & 255


def signed_field(words, position, width):
    return words << 32 - width * (position + 1) >> 32 - width


@T.instruction
def dot_bytes(sums, unsigned, signed):
    """sums + the four products of each lane's bytes."""
    T.x86("vpdpbusd {signed}, {unsigned}, {sums}", needs="avx512", updates=sums)
    T.x86("{{vex}} vpdpbusd {signed}, {unsigned}, {sums}", needs="avxvnni", updates=sums)
    return sums + sum(unsigned_byte(unsigned, i) * signed_field(signed, i, 8) for i in range(4))


@T.instruction
def dot_byte_pairs(unsigned, signed):
    """For each 16-bit half of a lane, the sum of its two bytes' products, saturated."""
    T.x86("vpmaddubsw {signed}, {unsigned}, {result}")
    products = [unsigned_byte(unsigned, i) * signed_field(signed, i, 8) for i in range(4)]
    low, high = [min(max(products[i] + products[i + 1], -32768), 32767) for i in (0, 2)]
    return low & 0xFFFF | high << 16


@T.instruction
def dot_halves(a, b):
    """The two products of each lane's signed 16-bit halves, summed."""
    T.x86("vpmaddwd {b}, {a}, {result}")
    return sum(signed_field(a, i, 16) * signed_field(b, i, 16) for i in range(2))


@T.instruction
def multiply_add(a, b, c):
    """a * b + c, which the hardware rounds once and the portable body twice."""
    T.x86("vfmadd231ps {b}, {a}, {c}", updates=c)
    return a * b + c


@T.instruction
def widen_float16(halves):
    if len(halves) >= 8 and 4 * len(halves) <= T.target.vector_size:
        T.x86("vcvtph2ps {halves}, {result}")
    return T.float32[len(halves)](halves)


@T.instruction(effect="hint")
def prefetch(line: T.place):
    """Asks for a line in the second-level cache, which can have more misses in flight than the first."""
    T.x86("prefetcht1 {line}")
