"""Functions of one float32. The portable bodies have no branches, so that a C++ compiler can make vectors of them."""

import bitlathe.lang as T

LN_2 = 0.6931471805599453
ROUNDER = 1.5 * 2.0**23  # adding it leaves the nearest whole number in the lowest bits


def unfused(a, b, c):
    return c + a * b


def polynomial(x, terms, multiply_add=unfused):
    """The constant term comes first."""
    return multiply_add(x, polynomial(x, terms[1:], multiply_add), terms[0]) if len(terms) > 1 else terms[0]


def factorial(n):
    return n * factorial(n - 1) if n > 1 else 1.0


@T.instruction
def fused_if_cheap(a, b, c):
    T.ptx("fma.rn.f32 {result}, {a}, {b}, {c};")
    T.cxx("__builtin_fmaf({a}, {b}, {c})", needs="avx2")
    T.cxx("__builtin_fmaf({a}, {b}, {c})", needs="neon")
    return unfused(a, b, c)


EXP2_FIT = (1.0, 0.6931517, 0.24015927, 0.055818677, 0.008990995, 0.0018793186)  # minimax on [0, 1]; exact at both ends


@T.instruction
def exp2(x):
    """A result below 2^-126 is 0. The exponents of 0 and of infinity give those with no test."""
    T.ptx("ex2.approx.ftz.f32 {result}, {x};")
    T.hip("__builtin_amdgcn_exp2f({x})")
    bounded = min(128, max(-126.75, x))
    floor = bounded - 0.5 + ROUNDER
    power = T.bitcast(T.bitcast(floor, T.int32) + 127 << 23, T.float32)
    return polynomial(bounded - (floor - ROUNDER), [T.float32(term) for term in EXP2_FIT], fused_if_cheap) * power


@T.instruction
def log2(x):
    """x is m * 2^e with m near 1, and ln(m) is 2 atanh((m - 1) / (m + 1))."""
    T.ptx("lg2.approx.f32 {result}, {x};")
    T.hip("__builtin_log2f({x})")
    is_tiny = x < 2.0**-126
    bits = T.bitcast(x * 2.0**24 if is_tiny else x, T.int32) & 0x7FFFFFFF
    exponent = bits - 0x3F3504F3 >> 23
    m = T.bitcast(bits - (exponent << 23), T.float32)
    t = (m - 1) / (m + 1)
    result = t * polynomial(t * t, [2 / LN_2 / i for i in (1, 3, 5, 7, 9)]) + (exponent - (24 if is_tiny else 0))
    return result if 0 < x < T.inf else -T.inf if x == 0 else x if x > 0 else T.nan


def inverse_root(x):
    """Of a positive, finite float64, by Newton's method from a guess that halves the exponent."""
    guess = T.bitcast(0x5FE6EC85E7DE30DA - (T.bitcast(abs(x), T.int64) >> 1), T.float64)
    for _ in T.unroll(4):
        guess *= 1.5 - 0.5 * x * guess * guess
    return guess


@T.instruction
def sqrt(x):
    T.ptx("sqrt.rn.f32 {result}, {x};")
    T.opencl("sqrt({x})")
    T.hip("__builtin_sqrtf({x})")
    T.sycl("__builtin_sqrtf({x})")
    T.cxx("__builtin_sqrtf({x})")
    return T.float32(x * inverse_root(T.float64(x))) if 0 < x < T.inf else x if x >= 0 else T.nan


@T.instruction
def rsqrt(x):
    T.ptx("rsqrt.approx.f32 {result}, {x};")
    T.opencl("1 / sqrt({x})")
    T.hip("1 / __builtin_sqrtf({x})")
    T.sycl("1 / __builtin_sqrtf({x})")
    return T.float32(inverse_root(T.float64(x))) if 0 < x < T.inf else 1 / x if x >= 0 else T.nan


@T.instruction
def reciprocal(x):
    """For magnitudes from 2^-126 to 2^126. A GPU's may be off in its last bit, which spares a branch."""
    T.ptx("rcp.approx.ftz.f32 {result}, {x};")
    T.hip("__builtin_amdgcn_rcpf({x})")
    return 1 / x


@T.instruction
def nearest(x):
    """The nearest whole number, and of two the even one."""
    T.ptx("cvt.rni.f32.f32 {result}, {x};")
    T.hip("__builtin_rintf({x})")
    T.cxx("__builtin_rintf({x})", needs="avx2")
    T.cxx("__builtin_rintf({x})", needs="neon")
    big = 2.0**23 if x > 0 else -(2.0**23)
    return x + big - big if abs(x) < 2.0**23 else x


@T.instruction
def larger(a, b):
    """NaN if either is."""
    T.ptx("max.NaN.f32 {result}, {a}, {b};")
    T.hip("__builtin_isunordered({a}, {b}) ? {a} + {b} : __builtin_fmaxf({a}, {b})")
    return a if (a > b) | (a != a) else b


@T.instruction
def smaller(a, b):
    T.ptx("min.NaN.f32 {result}, {a}, {b};")
    T.hip("__builtin_isunordered({a}, {b}) ? {a} + {b} : __builtin_fminf({a}, {b})")
    return a if (a < b) | (a != a) else b
