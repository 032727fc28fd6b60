"""Vector instructions of x86 and Arm. Each has its assembly, and a portable body that says what it does.

Vectors of bytes and of 16-bit numbers are passed as int32 vectors, which is how the kernels hold them.
"""

import bitlathe.lang as T


def unsigned_byte(words, position):
    return words >> 8 * position & 255


def signed_field(words, position, width):
    return words << 32 - width * (position + 1) >> 32 - width


@T.instruction
def dot_bytes(c, unsigned, signed):
    """c + the four products of each lane's bytes."""
    T.x86("vpdpbusd {signed}, {unsigned}, {c}", needs="avx512", updates=c)
    T.x86("{{vex}} vpdpbusd {signed}, {unsigned}, {c}", needs="avxvnni", updates=c)
    return c + sum(unsigned_byte(unsigned, i) * signed_field(signed, i, 8) for i in range(4))


@T.instruction
def dot_signed_bytes(c, a, b):
    T.arm("sdot {c}.4s, {a}.16b, {b}.16b", updates=c)
    return c + sum(signed_field(a, i, 8) * signed_field(b, i, 8) for i in range(4))


@T.instruction
def dot_byte_pairs(unsigned, signed):
    """For each 16-bit half of a lane, the sum of its two bytes' products, saturated."""
    T.x86("vpmaddubsw {signed}, {unsigned}, {result}")
    products = [unsigned_byte(unsigned, i) * signed_field(signed, i, 8) for i in range(4)]
    low, high = [min(max(products[i] + products[i + 1], -32768), 32767) for i in (0, 2)]
    return low & 0xFFFF | high << 16


@T.instruction
def add_halves(a, b):
    """A C++ compiler would reorder plain sums, and run out of registers."""
    T.x86("vpaddw {b}, {a}, {a}", updates=a)
    return a + b & 0xFFFF | (a >> 16) + (b >> 16) << 16


@T.instruction
def dot_halves(a, b):
    """The two products of each lane's signed 16-bit halves, summed."""
    T.x86("vpmaddwd {b}, {a}, {result}")
    return sum(signed_field(a, i, 16) * signed_field(b, i, 16) for i in range(2))


@T.instruction
def multiply_add(a, b, c):
    """a * b + c, which the hardware rounds once and the portable body twice."""
    T.x86("vfmadd231ps {b}, {a}, {c}", updates=c)
    T.arm("fmla {c}.4s, {a}.4s, {b}.4s", updates=c)
    return a * b + c


@T.instruction
def widen_integers(numbers):
    """Bytes or uint16 as int32. GCC would convert them one at a time."""
    kind = "sxb" if numbers.dtype == T.int8 else "zxb" if numbers.dtype == T.uint8 else "zxw"
    if len(numbers) >= 8 and 4 * len(numbers) <= T.target.vector_size:
        T.x86("vpmov{kind}d {numbers}, {result}")
    return T.int32[len(numbers)](numbers)


@T.instruction
def widen_float16(halves):
    if len(halves) >= 8 and 4 * len(halves) <= T.target.vector_size:
        T.x86("vcvtph2ps {halves}, {result}")
    if len(halves) == 4:
        T.arm("fcvtl {result}.4s, {halves}.4h")
    return T.float32[len(halves)](halves)


@T.instruction
def round_to_float16(values):
    T.x86("vcvtps2ph $0, {values}, {result}")
    T.arm("fcvtn {result}.4h, {values}.4s")
    return T.float16[len(values)](values)


@T.instruction
def look_up_bytes(table, codes):
    """Each byte of `codes` is below 16. The table has its 16 bytes again and again."""
    T.x86("vpshufb {codes}, {table}, {result}")
    T.arm("tbl {result}.16b, {{{table}.16b}}, {codes}.16b")
    entries = T.local(4 * len(table), T.uint8)
    T.store(entries[0], table)
    found = [entries[T.int32(code)] for code in T.bitcast(codes, T.uint8[4 * len(codes)])]
    return T.bitcast(T.uint8[4 * len(codes)](found), T.int32[len(codes)])


@T.instruction
def permute_floats(table, codes):
    """Only as many of a code's bits count as it takes to name a lane."""
    T.x86("vpermps {table}, {codes}, {result}")
    entries = T.local(len(table), T.float32)
    T.store(entries[0], table)
    return T.float32[len(codes)]([entries[code & len(table) - 1] for code in codes])


@T.instruction
def permute_words(low, high, codes):
    """The same for a table of two vectors."""
    T.x86("vpermt2d {high}, {codes}, {low}", needs="avx512", updates=low)
    entries = T.local(2 * len(low), low.dtype)
    T.store(entries[0], low)
    T.store(entries[len(low)], high)
    return low.dtype[len(codes)]([entries[T.int32(code) & 2 * len(low) - 1] for code in codes])


@T.instruction
def pick_by_sign(signs, if_positive, if_negative):
    if len(signs) == 8:
        T.x86("vblendvps {signs}, {if_negative}, {if_positive}, {result}")
    return T.float32[len(signs)]([(if_negative[i] if sign < 0 else if_positive[i]) for i, sign in enumerate(signs)])


@T.instruction(effect="hint")
def prefetch(line: T.place):
    """Asks for a line in the second-level cache, which can have more misses in flight than the first."""
    T.x86("prefetcht1 {line}")
    T.arm("prfm pldl2keep, {line}")
