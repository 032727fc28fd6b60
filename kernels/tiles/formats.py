"""Elements of any number format. A row's codes fill its bytes from the lowest bit up, with no gaps."""

import bitlathe.lang as T
from bitlathe.kernels.instructions.math import nearest
from bitlathe.kernels.instructions.ptx import round_to_e4m3


def shared_codes(shape, format, swizzled):
    shape = T.local(shape, T.uint8).shape
    assert shape[-1] * format.bits % 8 == 0, ("a row of", shape[-1], "codes of", format, "is no whole number of bytes")
    return T.unpacked(T.shared(shape[:-1] + [shape[-1] * format.bits // 8], T.uint8, swizzled), format)


def look_up(values, code):
    half = 1
    for _ in T.unroll(8):
        half *= 2 if 2 * half < len(values) else 1
    if len(values) == 1:
        return T.float32(values[0])
    return look_up(values[half:], code) if code & half else look_up(values[:half], code)


def decode(code, format):
    """An int32 of an integer format, and else a float32."""
    values, half = format.values, 1 << format.bits - 1
    if not format.is_float:
        return (code ^ half) - half if values[half] < values[0] else code + T.int32(values[0])
    if format.exponent_bits == 0:
        return look_up(values, code)
    if format == T.e5m2:
        return T.float32(T.bitcast(T.uint16(code << 8), T.float16))
    # The exponent's lowest bit goes to a float32's, and a product makes up for the other bias.
    magnitude, bias = code & half - 1, 2 ** (format.exponent_bits - 1) - 1
    bits = code >> format.bits - 1 << 31 | magnitude << 24 - format.bits + format.exponent_bits
    is_nan = values[half - 1] != values[half - 1] and magnitude == half - 1
    return T.nan if is_nan else T.bitcast(bits, T.float32) * 2.0 ** (127 - bias)


def encode(value, format):
    """The code of the nearest finite value, and of two the even one. NaN counts as 0."""
    value = min(max(T.float32(value) if value == value else 0, format.lowest), format.highest)
    if not format.is_float:
        return T.int32(nearest(value)) - T.int32(format.values[0]) & (1 << format.bits) - 1
    if format == T.e5m2:
        bits = T.bitcast(abs(value), T.int32)
        normal = (bits + 0xFFFFF + (bits >> 21 & 1) >> 21) - (112 << 2)
        code = T.bitcast(abs(value) + 2.0**7, T.int32) & 7 if abs(value) < 2.0**-14 else normal
        return code | 128 if value < 0 and code > 0 else code
    best, least = 0, T.inf
    for first in (0, 1):
        for code in T.unroll(first, len(format.values), 2):
            distance = abs(value - format.values[code])
            best, least = (code, distance) if distance < least else (best, least)
    return best


def read(place):
    codes, row, format = place.tensor.bytes, place.index[:-1], place.dtype
    bit = place.index[-1] * format.bits
    word = T.int32(codes[row + [bit // 8]])
    if 8 % format.bits != 0:
        word |= T.int32(codes[row + [(bit + format.bits - 1) // 8]]) << 8
    return decode(word >> T.int32(bit % 8) & (1 << format.bits) - 1, format)


def packed(tile, format):
    """A new shared tile. Each thread packs the fewest codes that fill whole bytes."""
    result, codes = T.shared(tile.shape, format), T.shared(tile.shape, T.uint8)
    for index in T.parallel(tile.shape):
        codes[index] = encode(tile[index], format)
    count = min([n for n in (1, 2, 4, 8) if n * format.bits % 8 == 0])
    size = count * format.bits // 8
    for index in T.parallel(tile.shape[:-1] + [tile.shape[-1] // count]):
        word = sum([T.uint64(codes[index[:-1] + [index[-1] * count + i]]) << i * format.bits for i in range(count)])
        for i in T.unroll(size):
            result.bytes[index[:-1] + [index[-1] * size + i]] = word >> 8 * i
    return result


def convert_byte_float(value, dtype):
    if value.dtype == T.e4m3:
        return dtype(decode(T.int32(T.bitcast(value, T.uint8)), T.format("e4m3")))
    if value.dtype == T.e8m0:
        code = T.int32(T.bitcast(value, T.uint8))
        return dtype(T.nan if code == 255 else T.bitcast(max(code << 23, 1 << 22), T.float32))
    wide = T.float32(value)
    if dtype == T.e4m3:
        code = T.uint8(round_to_e4m3(wide, wide)) if wide == wide else 0x7F
    else:  # the power of two at or below it
        code = T.uint8(T.bitcast(wide, T.int32) >> 23)
    return T.bitcast(code, dtype)


def convert_byte_floats(values, dtype):
    """To or from e4m3 and e8m0, for which the IR has no cast."""

    lanes = [convert_byte_float(value, dtype.element) for value in values]
    return dtype(lanes if len(lanes) > 1 else lanes[0])
