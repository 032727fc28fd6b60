"""The instructions of sm_90 for tiles of any of the three swizzles.

A tile lies in blocks of columns that are `span` bytes wide: 32, 64 or 128. The hardware finds a byte's address as if
there were no swizzle, and then flips bits of it:

    bit 9 8 7 flip 6 5 4      of which a span of 64 takes two, and one of 32 takes one
"""

import bitlathe.lang as T
from bitlathe.kernels.instructions.ptx import mma_words


def swizzle(byte, span):
    return byte ^ byte >> 3 & span - 16


@T.instruction(effect="proxy_fence")
def publish_tiles():
    """Goes between a thread's own use of shared memory and the barrier before `wgmma`'s or TMA's."""
    T.ptx("fence.proxy.async.shared::cta;", needs="sm_90")


@T.instruction(effect="bulk_copy")
def copy_block(barrier: T.place, target: T.place, tensor_map: T.place, corner, source: T.place, sizes, steps, box):
    """Starts to copy a box of (rows, bytes, span) from a tensor of four axes. Past the edges lie zeros.

    `corner` has the last axis first, and counts it in units of 8 bytes. The hardware reads the rest from the map: the
    first element, and the extents and strides in the same order.
    """
    rows, width, span = box
    T.ptx(
        "cp.async.bulk.tensor.4d.shared::cta.global.tile.mbarrier::complete_tx::bytes"
        " [{target}], [{tensor_map}, {corner}], [{barrier}];",
        needs="sm_90",
    )
    for byte in range(0, rows * width, 16):
        at = T.int64[4](corner) * T.int64[4]((8, 1, 1, 1)) + T.int64[4]((byte % width, byte // width, 0, 0))
        at //= T.int64[4]((source.dtype.size, 1, 1, 1))
        chunk = T.uint32[4](0)
        if sum((at >= 0) & (at < sizes)) == 4:
            chunk = T.load(T.offset(source, sum(at * steps)), T.uint32[4])
        T.store(T.offset(target, (swizzle(byte, span) if span > 0 else byte) // target.dtype.size), chunk)


def upper_word(span):
    """Of a descriptor: 30 the swizzle | 0 bytes between groups of 8 rows, / 16."""
    return (1 if span == 128 else 2 if span == 64 else 3) << 30 | 8 * span // 16


def operand(tile: T.place, start, shape, row, byte, type):
    """`shape` is (span, bytes from one block to the next). A row is `span` bytes after the one before."""
    span, block = shape
    place = swizzle(start + byte // span * block + row * span + byte % span, span)
    return T.load(T.offset(tile, place // tile.dtype.size), type)


def word_of(tile: T.place, start, shape, k_is_last, first, half):
    """A lane's, of eight rows or columns from `first` on, and one half of K's 32 bytes."""
    side, byte = first + T.lane() // 4, 16 * half + T.lane() % 4 * 4
    if k_is_last:
        return operand(tile, start, shape, side, byte, T.uint32)
    halves = [operand(tile, start, shape, byte // 2 + i, 2 * side, T.uint16) for i in range(2)]
    return T.bitcast(T.uint16[2](halves), T.uint32)


def products(a, b: T.place, b_start, b_shape, k_is_last, c, kind):
    accumulator = T.local(len(c) // 4, c.dtype[4])
    T.store(accumulator[0], c)
    for j in range(len(c) // 4):
        words = T.uint32[2]([word_of(b, b_start, b_shape, k_is_last, 8 * j, half) for half in range(2)])
        accumulator[j] = mma_words(a, words, accumulator[j], kind)
    return T.load(accumulator[0], c.dtype[len(c)])


def spelling(kind, k_is_last):
    """K, the accumulator's type, and the last operands: the signs, and for 16 bits which tiles are transposed."""
    if kind == "s8":
        return 32, "s32", ""
    if kind in ("e4m3", "e5m2", "tf32"):
        return 8 if kind == "tf32" else 32, "f32", ", 1, 1"
    if len(k_is_last) == 1:
        return 16, "f32", (", 1, 1, 1", ", 1, 1, 0")[k_is_last[0]]
    return 16, "f32", ((", 1, 1, 1, 1", ", 1, 1, 1, 0"), (", 1, 1, 0, 1", ", 1, 1, 0, 0"))[k_is_last[0]][k_is_last[1]]


@T.instruction(scope="warp", effect="async_mma")
def wgmma_registers(a, b: T.place, b_start, b_shape, k_is_last, c, kind):
    """Starts c + a @ b over 32 bytes of K, with 16 rows in each of four warps, which have four words of `a` a lane.

    `b_start` is the operand's first byte in its tile. A descriptor's lower word is:

        16 bytes from one block of columns to the next, / 16 | 0 address, / 16
    """
    n, (k, total, ending) = 2 * len(c), spelling(kind, [k_is_last])
    high, leading = upper_word(b_shape[0]), b_shape[1] // 16 << 16
    T.ptx(
        "{{ .reg .b32 low, skip; .reg .b64 b; bfe.u32 low, {b}, 4, 14; shr.u32 skip, {b_start}, 4;"
        " add.u32 skip, skip, {leading}; add.u32 low, low, skip; mov.b64 b, {{low, {high}}};"
        " wgmma.mma_async.sync.aligned.m64n{n}k{k}.{total}.{kind}.{kind} {c}, {a}, b, 1{ending}; }}",
        needs="sm_90a",
        updates=c,
    )
    return products(a, b, b_start, b_shape, k_is_last, c, kind)


@T.instruction(scope="warp", effect="async_mma")
def wgmma_shared(a: T.place, a_start, a_shape, b: T.place, b_start, b_shape, k_is_last, c, kind):
    """The same with the 64 rows of `a` in a tile too. `k_is_last` has a truth for each tile."""
    n, (k, total, ending) = 2 * len(c), spelling(kind, k_is_last)
    a_high, high, leading = upper_word(a_shape[0]), upper_word(b_shape[0]), b_shape[1] // 16 << 16
    a_leading = 0 if k_is_last[0] else a_shape[1] // 16 << 16
    T.ptx(
        "{{ .reg .b32 low, skip; .reg .b64 a, b; bfe.u32 low, {a}, 4, 14; shr.u32 skip, {a_start}, 4;"
        " add.u32 skip, skip, {a_leading}; add.u32 low, low, skip; mov.b64 a, {{low, {a_high}}};"
        " bfe.u32 low, {b}, 4, 14; shr.u32 skip, {b_start}, 4;"
        " add.u32 skip, skip, {leading}; add.u32 low, low, skip; mov.b64 b, {{low, {high}}};"
        " wgmma.mma_async.sync.aligned.m64n{n}k{k}.{total}.{kind}.{kind} {c}, a, b, 1{ending}; }}",
        needs="sm_90a",
        updates=c,
    )
    first = T.thread_index() // 32 % 4 * 16
    words = [word_of(a, a_start, a_shape, k_is_last[0], first + row, half) for half in range(2) for row in (0, 8)]
    return products(T.uint32[4](words), b, b_start, b_shape, k_is_last[1], c, kind)
