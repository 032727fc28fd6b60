"""NVIDIA's instructions, with their likes on other GPUs. Each has a portable body that says what it does."""

import bitlathe.lang as T
from bitlathe.kernels.tiles.primitives import is_constant

QUADS = [(0, 2), (0, 4), (1, 0), (2, 0), (4, 0)]  # four lanes to a row
MMA_A = T.layout(row=16, column=16, element=[(0, 1), (8, 0), (0, 8)], lane=QUADS)
MMA_B = T.layout(token=8, column=16, element=[(0, 1), (0, 8)], lane=QUADS)
MMA_C = T.layout(row=16, token=8, element=[(0, 1), (8, 0)], lane=QUADS)


def need_32_lanes():
    assert T.target.warp_size == 32, ("this needs warps of 32 lanes, but here they have", T.target.warp_size)


@T.instruction(scope="warp")
def mma(a, b, c):
    """c + a @ b.T, for 16-bit floats in the layouts MMA_A and MMA_B, and float32 in MMA_C."""
    kind = a.dtype.short_name
    T.ptx("mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32 {result}, {a}, {b}, {c};")
    need_32_lanes()
    lane = T.lane()
    a, b = T.float32[8](a), T.float32[4](b)
    for part in T.unroll(4):
        rows = T.shuffle(a, lane // 4 * 4 + part)
        first, second = [T.shuffle(b, (lane % 4 * 2 + token) * 4 + part) for token in range(2)]
        for i, j in enumerate((0, 1, 4, 5)):
            left = T.float32[4]((rows[j], rows[j], rows[j + 2], rows[j + 2]))
            c += left * T.float32[4]((first[i], second[i], first[i], second[i]))
    return c


def upper_tf32(value):
    return T.bitcast(T.bitcast(value, T.uint32) & 0xFFFFE000, T.float32)


@T.instruction(scope="warp")
def mma_tf32(a, b, c):
    """The same for 8 columns of float32, of which the upper 19 bits count. They are passed as words.

    A lane has column lane % 4, and then that + 4: of its two rows in `a`, and of token lane // 4 in `b`.
    """
    T.ptx("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {result}, {a}, {b}, {c};")
    need_32_lanes()
    a, b = [[upper_tf32(word) for word in words] for words in (a, b)]
    for part in T.unroll(4):
        rows = T.shuffle(T.float32[4](a), T.lane() // 4 * 4 + part)
        tokens = [T.shuffle(T.float32[2](b), (T.lane() % 4 * 2 + token) * 4 + part) for token in range(2)]
        c += T.float32[4]([rows[i] * x[0] + rows[i + 2] * x[1] for i in range(2) for x in tokens])
    return c


@T.instruction(scope="warp")
def mma_integers(a, b, c, bits):
    """The same for int8 or int4 and an int32 accumulator. Each word of `a` and `b` has neighbouring columns."""
    columns = 256 // bits
    T.ptx("mma.sync.aligned.m16n8k{columns}.row.col.s32.s{bits}.s{bits}.s32 {result}, {a}, {b}, {c};")
    need_32_lanes()

    def numbers(word):
        return T.int32[32 // bits]([T.bitcast(word, T.int32) << i for i in range(0, 32, bits)]) >> 32 - bits

    for part in T.unroll(4):
        rows = T.shuffle(a, T.lane() // 4 * 4 + part)
        tokens = [T.shuffle(b, (T.lane() % 4 * 2 + token) * 4 + part) for token in range(2)]
        for half in T.unroll(2):
            c += T.int32[4]([sum(numbers(rows[2 * half + i]) * numbers(x[half])) for i in range(2) for x in tokens])
    return c


@T.instruction(scope="warp")
def ldmatrix(row: T.place):
    """Four 8 x 8 matrices of 16-bit numbers. Lane 8m + r names row r of matrix m; each lane gets a pair of each."""
    T.ptx("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {result}, [{row}];")
    need_32_lanes()
    loaded = T.load(row, T.uint32[4])
    return T.uint32[4]([T.shuffle(loaded, 8 * matrix + T.lane() // 4)[T.lane() % 4] for matrix in range(4)])


@T.instruction(scope="warp")
def ldmatrix_transposed(row: T.place):
    """The same with each matrix transposed."""
    T.ptx("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {result}, [{row}];")
    need_32_lanes()
    loaded, lane = T.load(row, T.uint16[8]), T.lane()
    halves = [T.shuffle(loaded, 8 * matrix + lane % 4 * 2 + i)[lane // 4] for matrix in range(4) for i in range(2)]
    return T.bitcast(T.uint16[8](halves), T.uint32[4])


@T.instruction(effect="hint")
def prefetch(line: T.place):
    """Into the first-level cache."""
    T.ptx("prefetch.global.L1 [{line}];")


@T.instruction(effect="async_copy")
def copy_async(target: T.place, source: T.place, wanted):
    """Starts to copy 16 bytes from global to shared memory. `wanted` is 16, or 0 to write zeros and read nothing."""
    T.ptx("cp.async.cg.shared.global [{target}], [{source}], 16, {wanted};")
    T.store(target, T.load(source, T.uint32[4]) if wanted > 0 else T.uint32[4](0))


@T.instruction(effect="async_copy")
def copy_once_async(target: T.place, source: T.place, wanted):
    """The same for what is read only once, and so should be the first to leave the L2 cache."""
    T.ptx(
        "{{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0;"
        " cp.async.cg.shared.global.L2::cache_hint [{target}], [{source}], 16, {wanted}, policy; }}"
    )
    T.store(target, T.load(source, T.uint32[4]) if wanted > 0 else T.uint32[4](0))


@T.instruction(effect="async_copy")
def copy_word_async(target: T.place, source: T.place, wanted):
    """The same for 4 bytes."""
    T.ptx("cp.async.ca.shared.global [{target}], [{source}], 4, {wanted};")
    T.store(target, T.load(source, T.uint32) if wanted > 0 else T.uint32(0))


@T.instruction(effect="async_commit")
def commit_copies():
    T.ptx("cp.async.commit_group;")


@T.instruction(effect="async_wait")
def wait_for_copies(pending):
    """Until at most `pending` of this thread's committed groups are in flight."""
    T.ptx("cp.async.wait_group {pending};")


@T.instruction(effect="hint")
def launch_dependents():
    """Lets the stream's next kernel start, if it waits for this one itself."""
    T.ptx("griddepcontrol.launch_dependents;", needs="sm_90")


@T.instruction(effect="grid_dependency")
def dependent_launch_wait():
    T.ptx("griddepcontrol.wait;", needs="sm_90")


@T.instruction
def and_or(value, mask, other):
    T.ptx("lop3.b32 {result}, {value}, {mask}, {other}, 0xEA;")
    if is_constant(mask) and is_constant(other):  # hidden in registers, they let the compiler take v_and_or_b32
        T.hip('({{ unsigned m = {mask}, o = {other}; __asm__("" : "+s"(m), "+v"(o)); ({value} & m) | o; }})')
    return value & mask | other


@T.instruction
def funnel_shift(low, high, distance):
    """32 bits of the two words, from bit `distance` % 32 of `low` on. If that is 0, the words must be equal."""
    T.ptx("shf.r.wrap.b32 {result}, {low}, {high}, {distance};")
    return low >> distance | high << 32 - distance


@T.instruction
def and_xor(value, mask, other):
    T.ptx("lop3.b32 {result}, {value}, {mask}, {other}, 0x6A;")
    return value & mask ^ other


@T.instruction
def add_pairs(a, b):
    """a + b on pairs of 16-bit floats."""
    if a.dtype == T.float16:
        T.ptx("add.rn.f16x2 {result}, {a}, {b};")
        T.hip("{a} + {b}")
        T.opencl("as_ushort2(as_half2({a}) + as_half2({b}))", needs="fp16")
    else:
        T.ptx("add.rn.bf16x2 {result}, {a}, {b};", needs="sm_90")
        T.ptx("{{ .reg .b32 one; mov.b32 one, 0x3F803F80; fma.rn.bf16x2 {result}, {a}, one, {b}; }}")
    return a + b


@T.instruction
def multiply_add(a, b, c):
    """a * b + c, rounded once. The portable body can round twice, in about one case in 2^29."""
    if len(a) == 1:
        T.ptx("fma.rn.f32 {result}, {a}, {b}, {c};")
    T.hip("__builtin_elementwise_fma({a}, {b}, {c})")
    T.sycl("__builtin_elementwise_fma({a}, {b}, {c})")
    T.opencl("fma({a}, {b}, {c})")
    doubles = T.float64[len(a)]
    return T.float32[len(a)](doubles(a) * doubles(b) + doubles(c))


@T.instruction
def multiply_pairs(a, b):
    if a.dtype == T.float16:
        T.ptx("mul.rn.f16x2 {result}, {a}, {b};")
        T.hip("{a} * {b}")
        T.opencl("as_ushort2(as_half2({a}) * as_half2({b}))", needs="fp16")
    else:
        T.ptx("mul.rn.bf16x2 {result}, {a}, {b};", needs="sm_90")
        T.ptx("{{ .reg .b32 zero; mov.b32 zero, 0x80008000; fma.rn.bf16x2 {result}, {a}, {b}, zero; }}")
    return a * b


@T.instruction
def multiply_add_pairs(a, b, c):
    """a * b + c on pairs of 16-bit floats. The hardware rounds once, and the portable body to float32 first."""
    kind = a.dtype.short_name
    T.ptx("fma.rn.{kind}x2 {result}, {a}, {b}, {c};")
    return a.dtype[2](T.float32[2](a) * T.float32[2](b) + T.float32[2](c))


@T.instruction
def round_pair(low, high, dtype):
    kind = dtype.short_name
    T.ptx("cvt.rn.{kind}x2.f32 {result}, {high}, {low};")
    return dtype[2]((low, high))


@T.instruction
def broadcast_half(pair, which):
    """Half number `which`, twice. It is free, as the instruction that takes the result can pick a half itself."""
    half = ("low", "high")[which]
    T.ptx("{{ .reg .b16 low, high; mov.b32 {{low, high}}, {pair}; mov.b32 {result}, {{{half}, {half}}}; }}")
    return pair.dtype[2](pair[which])


@T.instruction
def permute_bytes(low, high, choices):
    """Each of the four lowest nibbles of `choices` picks one of eight bytes, and must be below 8."""
    T.ptx("prmt.b32 {result}, {low}, {high}, {choices};")
    T.hip(
        "__builtin_amdgcn_perm({high}, {low}, "
        "({choices} & 7) | ({choices} & 0x70) << 4 | ({choices} & 0x700) << 8 | ({choices} & 0x7000) << 12)"
    )
    T.opencl(
        "as_uint(shuffle2(as_uchar4({low}), as_uchar4({high}), "
        "convert_uchar4((uint4){choices} >> (uint4)(0, 4, 8, 12))))",
        needs="xe",
    )
    both = T.uint64(high) << 32 | low
    return sum(T.uint32(both >> 8 * (choices >> 4 * i & 7) & 255) << 8 * i for i in range(4))


@T.instruction
def byte_distances(a, b):
    """|a - b| in each byte."""
    T.ptx("{{ .reg .b32 zero; mov.b32 zero, 0; vabsdiff4.u32.u32.u32 {result}, {a}, {b}, zero; }}")
    return T.bitcast(
        T.uint8[4](abs(T.int32[4](T.bitcast(a, T.uint8[4])) - T.int32[4](T.bitcast(b, T.uint8[4])))), T.uint32
    )


def e4m3_as_float16(codes):
    """seeeemmm -> s0eeeemmm0000000, which is 256 times too small, as a float16's bias is larger by 8."""
    wide = T.uint16[len(codes)](codes)
    return T.bitcast((wide & 0x80) << 8 | (wide & 0x7F) << 7, T.float16[len(codes)])


def widen_e4m3(codes):
    return T.float32[len(codes)](e4m3_as_float16(codes)) * 256


@T.instruction
def e4m3_pair(codes):
    """The two bytes of a uint16 as float16. The portable body makes 480 of a NaN."""
    T.ptx("cvt.rn.f16x2.e4m3x2 {result}, {codes};", needs="sm_89")
    return e4m3_as_float16(T.bitcast(codes, T.uint8[2])) * 256


@T.instruction
def widen_byte_floats(codes, kind):
    """The two bytes of a uint16, which are "e4m3" or "e5m2", as float16. A NaN stays one."""
    pattern = "cvt.rn.f16x2.e4m3x2 {result}, {codes};" if kind == "e4m3" else "cvt.rn.f16x2.e5m2x2 {result}, {codes};"
    return T.ptx(pattern, needs="sm_89", returns=T.float16[2])


def mma_words(a, b, c, kind):
    """c + a @ b.T over 32 bytes of K, for operands that are given as words.

    FP8 is widened first. That takes its columns in another order, but in the same for `a` and `b`.
    """
    if kind == "s8":
        return mma_integers(a, b, c, 8)
    if kind == "tf32":
        return mma_tf32(a, b, c)
    if kind in ("f16", "bf16"):
        dtype = T.float16 if kind == "f16" else T.bfloat16
        return mma(T.bitcast(a, dtype[8]), T.bitcast(b, dtype[4]), c)
    a, b = [[[widen_byte_floats(pair, kind) for pair in T.bitcast(word, T.uint16[2])] for word in x] for x in (a, b)]
    for half in T.unroll(2):
        rows = T.float16[8]([a[2 * half + row][pair] for pair in range(2) for row in range(2)])
        c = mma(rows, T.float16[4](b[half]), c)
    return c


@T.instruction
def dot_bytes(a, b, c):
    """c + the sum of the products of unsigned bytes."""
    T.ptx("dp4a.u32.u32 {result}, {a}, {b}, {c};")
    return c + sum((a >> 8 * i & 255) * (b >> 8 * i & 255) for i in range(4))


@T.instruction
def round_to_e4m3(low, high):
    """The codes of the two nearest values, as a uint16. Neither number may be NaN."""
    T.ptx("cvt.rn.satfinite.e4m3x2.f32 {result}, {high}, {low};", needs="sm_89")
    both = T.float32[2]((low, high))
    bits = T.bitcast(min(abs(both), 448), T.uint32[2])
    normal = (bits + 0x7FFFF + (bits >> 20 & 1) >> 20) - (120 << 3)
    subnormal = T.bitcast(abs(both) + 2.0**14, T.uint32[2]) & 15
    codes = [
        (subnormal[i] if abs(both[i]) < 2.0**-6 else normal[i]) | T.bitcast(both[i], T.uint32) >> 31 << 7
        for i in (0, 1)
    ]
    return T.uint16(codes[0] | codes[1] << 8)
