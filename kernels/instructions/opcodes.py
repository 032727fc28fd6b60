"""What PTX's opcodes do, for an instruction that has no other body.

Each function takes the types and the other words of an opcode's name, and then its sources. It gives None for a form
that it does not know. A register is a bool or an unsigned number, and `b32` counts as `u32`.
"""

import bitlathe.lang as T
from bitlathe.kernels.instructions.ptx import e4m3_as_float16, round_to_e4m3


def unsigned(size):
    return T.uint8 if size == 1 else T.uint16 if size == 2 else T.uint32 if size == 4 else T.uint64


def read(register, kind):
    return register != 0 if kind == T.bool else T.bitcast(unsigned(kind.size)(register), kind)


def written(value, kind):
    """As a register of that kind. A signed number is extended."""
    is_number = value.dtype == T.bool or not value.dtype.is_float
    return kind(value if is_number and len(value) == 1 else T.bitcast(value, unsigned(value.dtype.size * len(value))))


def is_signed(kind):
    return kind in (T.int8, T.int16, T.int32, T.int64)


def is_whole(types, words, *allowed):
    return len(types) == 1 and not types[0].is_float and types[0] != T.bool and words in (allowed or [()])


def is_word(types, words):
    return types == (T.uint32,) and words == ()


def wider(kind):
    if is_signed(kind):
        return T.int32 if kind.size == 2 else T.int64
    return unsigned(2 * kind.size)


def wrapped(function, kind, *registers):
    return function(*[unsigned(kind.size)(register) for register in registers])


# Floats


def toward_odd(rounded, rest):
    """If `rounded` is inexact by `rest`, its neighbour with an odd last bit. Rounding that again rounds only once."""
    bits = T.bitcast(rounded, unsigned(rounded.dtype.size))
    is_inexact = ((rest > 0) | (rest < 0)) & (abs(rounded) < T.inf)
    is_beyond = ((rest < 0) != (bits >> 8 * rounded.dtype.size - 1 != 0)) & is_inexact
    return T.bitcast((bits - bits.dtype(is_beyond)) | bits.dtype(is_inexact), rounded.dtype)


def rounded_to(kind, value):
    """The nearest, with the one NaN that a GPU makes."""
    if value.dtype == T.float64 and kind.size == 2:
        value = toward_odd(T.float32(value), value - T.float64(T.float32(value)))
    quiet = unsigned(kind.size)(0x7FFF if kind.size == 2 else 0x7FFFFFFF)
    return T.bitcast(quiet if value != value else T.bitcast(kind(value), quiet.dtype), kind)


def on_floats(function, types, words, allowed, *registers):
    kind = types[0] if len(types) == 1 else T.bool
    if not kind.is_float or kind == T.float64 or words not in allowed:
        return None
    values = [read(register, kind) for register in registers]
    lanes = [function(*[T.float32(value[i]) for value in values]) for i in range(kind.lanes)]
    return kind([rounded_to(values[0].dtype, lane) for lane in lanes])


def fused(a, b, c):
    product, addend = T.float64(a) * T.float64(b), T.float64(c)
    total = product + addend
    part = total - product
    return toward_odd(total, (product - (total - part)) + (addend - part))


def lesser(a, b):
    return a if (b != b) | (a < b) | (a == b) & (T.bitcast(a, T.int32) < 0) else b


def greater(a, b):
    return a if (b != b) | (a > b) | (a == b) & (T.bitcast(b, T.int32) < 0) else b


def plus(a, b):
    return a + b


def minus(a, b):
    return a - b


def times(a, b):
    return a * b


def negated(a):
    return T.bitcast(T.bitcast(a, T.uint32) ^ 0x80000000, T.float32)


# Arithmetic

NEAREST = ((), ("rn",))


def op_add(types, words, a, b):
    return wrapped(plus, types[0], a, b) if is_whole(types, words) else on_floats(plus, types, words, NEAREST, a, b)


def op_sub(types, words, a, b):
    return wrapped(minus, types[0], a, b) if is_whole(types, words) else on_floats(minus, types, words, NEAREST, a, b)


def op_mul(types, words, a, b):
    if is_whole(types, words, ("lo",)):
        return types[0](T.uint64(a) * T.uint64(b))
    if is_whole(types, words, ("hi",), ("wide",)) and types[0].size < 8:
        product = wider(types[0])(read(a, types[0])) * wider(types[0])(read(b, types[0]))
        return product if words == ("wide",) else types[0](product >> 8 * types[0].size)
    return on_floats(times, types, words, NEAREST, a, b)


def op_mad(types, words, a, b, c):
    product = op_mul(types, words, a, b) if is_whole(types, words, ("lo",), ("hi",), ("wide",)) else None
    return None if product is None else wrapped(plus, product.dtype, product, c)


def op_fma(types, words, a, b, c):
    return on_floats(fused, types, words, [("rn",)], a, b, c)


def op_min(types, words, a, b):
    if is_whole(types, words):
        return min(read(a, types[0]), read(b, types[0]))
    return on_floats(lesser, types, words, [()], a, b)


def op_max(types, words, a, b):
    if is_whole(types, words):
        return max(read(a, types[0]), read(b, types[0]))
    return on_floats(greater, types, words, [()], a, b)


def op_neg(types, words, a):
    return wrapped(minus, types[0], 0, a) if is_whole(types, words) else on_floats(negated, types, words, [()], a)


def op_abs(types, words, a):
    if is_whole(types, words):
        return op_neg(types, words, a) if read(a, types[0]) < 0 else unsigned(types[0].size)(a)
    return on_floats(abs, types, words, [()], a)


def op_dp4a(types, words, a, b, c):
    if len(types) != 2 or words:
        return None
    left, right = [
        T.int32[4](read(word, (T.int8 if is_signed(kind) else T.uint8)[4])) for word, kind in zip((a, b), types)
    ]
    return T.uint32(c) + T.uint32(sum(left * right))


# Bits


def op_mov(types, words, a):
    return read(a, types[0]) if len(types) == 1 and not words else None


def op_and(types, words, a, b):
    return read(a, types[0]) & read(b, types[0]) if is_whole(types, words) or types == (T.bool,) else None


def op_or(types, words, a, b):
    return read(a, types[0]) | read(b, types[0]) if is_whole(types, words) or types == (T.bool,) else None


def op_xor(types, words, a, b):
    return read(a, types[0]) ^ read(b, types[0]) if is_whole(types, words) or types == (T.bool,) else None


def op_not(types, words, a):
    return op_xor(types, words, a, ~T.uint64(0))


def op_lop3(types, words, a, b, c, table):
    def choose(first, choosers):
        if not choosers:
            return -T.uint32(table >> first & 1)
        mask, half = T.uint32(choosers[0]), 1 << len(choosers) - 1
        return mask & choose(first + half, choosers[1:]) | ~mask & choose(first, choosers[1:])

    return choose(0, (a, b, c)) if is_word(types, words) else None


def op_shl(types, words, a, count):
    if not is_whole(types, words):
        return None
    return types[0](T.uint64(a) << T.uint64(count) if T.uint32(count) < 8 * types[0].size else 0)


def op_shr(types, words, a, count):
    if not is_whole(types, words):
        return None
    kind, last = types[0], 8 * types[0].size - 1
    moved = read(a, kind) >> kind(min(T.uint32(count), last))
    return moved if is_signed(kind) or T.uint32(count) <= last else 0


def op_shf(types, words, low, high, count):
    if not is_whole(types, words, ("l", "wrap"), ("l", "clamp"), ("r", "wrap"), ("r", "clamp")):
        return None
    both, count = (
        joined(32, low, high),
        T.uint64(T.uint32(count) & 31 if words[1] == "wrap" else min(T.uint32(count), 32)),
    )
    return T.uint32(both << count >> 32 if words[0] == "l" else both >> count)


def op_prmt(types, words, low, high, choices):
    """The top bit of a choice spreads its byte's sign."""

    def byte(choice):
        chosen = T.uint32(joined(32, low, high) >> 8 * (choice & 7)) & 255
        return chosen if choice & 8 == 0 else (chosen >> 7) * 255

    return sum([byte(T.uint64(choices) >> 4 * i) << 8 * i for i in range(4)]) if is_word(types, words) else None


def field_of(place, length):
    """Where it starts, and how much of it lies within a word."""
    place = min(T.uint32(place) & 255, 32)
    return T.uint64(place), T.uint64(min(T.uint32(length) & 255, 32 - place))


def op_bfe(types, words, a, place, length):
    if not is_whole(types, words) or types[0].size != 4:
        return None
    first, count = field_of(place, length)
    word, mask = T.uint64(T.uint32(a)), (T.uint64(1) << count) - 1
    is_negative = is_signed(types[0]) and (T.uint32(length) & 255 != 0) & (word >> (first + count - 1 & 31) & 1 != 0)
    return T.uint32(word >> first & mask | (~mask if is_negative else 0))


def op_bfi(types, words, field, into, place, length):
    first, count = field_of(place, length)
    mask = (T.uint64(1) << count) - 1 << first
    return T.uint32(T.uint64(field) << first & mask | T.uint64(into) & ~mask) if is_word(types, words) else None


def op_popc(types, words, a):
    return sum([T.uint32(a) >> bit & 1 for bit in range(32)]) if is_word(types, words) else None


def op_clz(types, words, a):
    return sum([T.uint32(T.uint32(a) >> bit == 0) for bit in range(32)]) if is_word(types, words) else None


def op_brev(types, words, a):
    return sum([(T.uint32(a) >> bit & 1) << 31 - bit for bit in range(32)]) if is_word(types, words) else None


def joined(bits, *parts):
    """Of a list in braces, whose first part is lowest."""
    return sum([T.uint64(unsigned(bits // 8)(part)) << bits * i for i, part in enumerate(parts)])


def part_of(value, bits, position):
    return unsigned(bits // 8)(written(value, T.uint64) >> bits * position)


# Conversions and choices


def convert(to, source, words, a):
    value = read(a, source)
    if not source.is_float and not to.is_float:
        return to(value) if not words else None
    if not to.is_float:
        is_known = to.size <= 4 and words in (("rzi",), ("rni",))
        return to(T.round(value) if words == ("rni",) else T.float32(value)) if is_known else None
    if source.is_float and source.size == 2:
        widened = T.float32(value) if source == T.bfloat16 else rounded_to(T.float32, T.float32(value))
        return widened if to == T.float32 and not words else None
    return (
        rounded_to(to, value if source.is_float else T.float64(value))
        if source.size <= 4 and words == ("rn",)
        else None
    )


def widen_pair(kind, a):
    codes = read(a, T.uint8[2])
    if kind == "e5m2x2":
        values = T.float32[2](T.bitcast(T.uint16[2](codes) << 8, T.float16[2]))
    else:
        values = [T.nan if codes[i] & 127 == 127 else T.float32(e4m3_as_float16(codes)[i]) * 256 for i in (0, 1)]
    return T.float16[2]([rounded_to(T.float16, value) for value in values])


def narrow_pair(high, low):
    values = [read(value, T.float32) for value in (low, high)]
    return round_to_e4m3(*values) & ~nan_bytes(values, 255) | nan_bytes(values, 127)


def nan_bytes(values, byte):
    return sum([T.uint16(byte << 8 * i if value != value else 0) for i, value in enumerate(values)])


def op_cvt(types, words, *sources):
    if T.float64 in types or T.bool in types:
        return None
    if len(sources) == 1 and types == (T.float16[2],) and words in (("rn", "e4m3x2"), ("rn", "e5m2x2")):
        return widen_pair(words[1], sources[0])
    if len(sources) == 2 and types == (T.float32,) and words == ("rn", "satfinite", "e4m3x2"):
        return narrow_pair(*sources)
    if len(types) != 2 or types[0].lanes != len(sources) or types[1].lanes > 1:
        return None
    if len(sources) == 1:
        return convert(types[0], types[1], words, sources[0])
    halves = [convert(types[0](0).dtype, types[1], words, sources[i]) for i in (1, 0)]
    return None if halves[0] is None else types[0](halves)


def op_setp(types, words, a, b):
    if len(types) != 1 or len(words) != 1 or types[0].lanes > 1:
        return None
    a, b = [T.float32(read(x, types[0])) if types[0] in (T.float16, T.bfloat16) else read(x, types[0]) for x in (a, b)]
    is_nan = (a != a) | (b != b)
    tests = [("eq", a == b), ("ne", (a < b) | (a > b)), ("lt", a < b), ("le", a <= b), ("gt", a > b), ("ge", a >= b)]
    others = [(name, test[1] | is_nan) for name, test in zip(("equ", "neu", "ltu", "leu", "gtu", "geu"), tests)]
    others = others + [(name, test[1]) for name, test in zip(("lo", "ls", "hi", "hs"), tests[2:])]
    found = [test for name, test in tests + others + [("nan", is_nan), ("num", not is_nan)] if name == words[0]]
    return found[0] if found else None


def op_selp(types, words, a, b, condition):
    return op_mov(types, words, T.uint64(a) if read(condition, T.bool) else T.uint64(b))


def op_shfl(types, words, a, b, c, members):
    """`c` has the last lane of a segment, and from bit 8 on the mask that tells segments apart."""
    if not is_whole(types, words, ("sync", "idx"), ("sync", "bfly"), ("sync", "up"), ("sync", "down")):
        return None
    assert T.target.warp_size >= 32, "shfl needs warps of 32 lanes or more"
    lane, b, segments = T.lane() % 32, T.int32(b) & 31, T.int32(c) >> 8 & 31
    bound, way = lane & segments | T.int32(c) & 31 & ~segments, words[1]
    other = (
        lane - b
        if way == "up"
        else lane + b
        if way == "down"
        else lane ^ b
        if way == "bfly"
        else lane & segments | b & ~segments
    )
    chosen = other if (other >= bound if way == "up" else other <= bound) else lane
    return T.shuffle(T.uint32(a), T.lane() - lane + chosen)
