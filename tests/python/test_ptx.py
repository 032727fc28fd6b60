"""An instruction that is only PTX gives a GPU's bits on every device."""

import hashlib
import itertools
import re
from pathlib import Path

import bitlathe as bl
import numpy as np
import pytest
from conftest import need
from kernel_text import kernel_source, run
from reference import on, to_host

# A digest of what an H100 gave for each text. The test on CUDA checks these too, and prints them if they differ.
RECORD = Path(__file__).with_name("ptx_on_h100.txt")
REGISTERS = ".reg .pred p, q; .reg .b16 h<4>; .reg .b32 t; .reg .b64 x, y; mov.b32 {h0, h1}, A; mov.b32 {h2, h3}, B;"
LONG = "mov.b64 x, {{A, B}}; mov.b64 y, {{C, A}}; {}; mov.b64 {{R, t}}, x; xor.b32 R, R, t;"
SHORT = "{}; mov.b32 R, {{h0, h1}};"
TEST = "setp.{} p, {}; selp.b32 R, 1, 0, p;"


def each(pattern, *choices):
    return [pattern.format(*words) for words in itertools.product(*(choice.split() for choice in choices))]


TEXTS = [
    *each("{}.{} R, A, B;", "add sub min max mul.lo mul.hi", "u32 s32"),
    *each("mad.{}.{} R, A, B, C;", "lo hi", "u32 s32"),
    *each("{}.s32 R, A;", "neg abs"),
    *each("dp4a.{}.{} R, A, B, C;", "u32 s32", "u32 s32"),
    *each("{}.b32 R, A, B;", "and or xor shl"),
    *each("{}.b32 R, A;", "not popc clz brev mov"),
    *each("shr.{} R, A, B;", "u32 s32"),
    *each("shf.{}.{}.b32 R, A, B, C;", "l r", "wrap clamp"),
    *each("lop3.b32 R, A, B, C, {};", "0xEA 0x6a 0b10010110 27 017"),
    "prmt.b32 R, A, B, C;",
    *each("bfe.{} R, A, B, C;", "u32 s32"),
    "shr.u32 t, C, 8; bfi.b32 R, A, B, C, t;",
    "bfi.b32 R, A, B, C, 7;",
    *map(SHORT.format, each("{}.{} h0, h0, h2", "add min mul.lo mul.hi", "u16 s16")),
    *map(SHORT.format, each("{} h0, h0, B", "shl.b16 shr.u16 shr.s16")),
    "mul.wide.s16 R, h0, h2;",
    *map(LONG.format, each("{} x, x, y", "add.s64 sub.u64 max.s64 mul.lo.u64 and.b64")),
    *map(LONG.format, each("{} x, x, C", "shl.b64 shr.u64 shr.s64")),
    *map(LONG.format, ["mul.wide.s32 x, A, B", "mad.wide.u32 x, A, B, y", "cvt.s64.s32 x, A"]),
    *each("{}.{} R, A, B;", "add.rn sub.rn mul.rn min max", "f16x2 bf16x2 f32"),
    *each("fma.rn.{} R, A, B, C;", "f16x2 bf16x2 f32"),
    *each("{}.{} R, A;", "neg abs", "f16x2 bf16x2 f32"),
    *map(SHORT.format, each("{}.{} h0, h0, h2", "add mul", "f16 bf16")),
    "mul.rn.f32 R, A, 0f3FC00000; add.s32 R, R, -5;",
    *each("cvt.{} R, A;", "u32.u8 s32.s8 u32.s16 s8.s32 u16.u32 rn.f32.s32 rn.f32.u32 rn.f32.s8"),
    *each("cvt.{}.{}.f32 R, A;", "rzi rni", "s32 u32 s8 u16"),
    *each("cvt.{} R, h0;", "f32.f16 f32.bf16 rni.s32.f16 rn.f16x2.e4m3x2 rn.f16x2.e5m2x2"),
    *map(SHORT.format, each("cvt.rn.{}.{} h0, A", "f16 bf16", "f32 s32")),
    *each("cvt.rn.{}.f32 R, A, B;", "f16x2 bf16x2"),
    SHORT.format("cvt.rn.satfinite.e4m3x2.f32 h0, A, B"),
    *(TEST.format(name, "A, B") for name in each("{}.s32", "eq ne lt le gt ge") + each("{}.u32", "lt lo ls hi hs")),
    *(TEST.format(name, "A, B") for name in each("{}.f32", "eq ne lt ge equ neu ltu leu gtu geu num nan")),
    TEST.format("le.f16", "h0, h2"),
    "setp.lt.s32 p, A, 0; setp.gt.u32 q, B, C; xor.pred p, p, q; not.pred q, p; mov.b32 R, C; @q add.u32 R, R, A; "
    "{ .reg .b32 t; not.b32 t, B; /* an inner t */ @!q mov.b32 R, t; } // the end\n",
]
SHUFFLES = each("shfl.sync.{}.b32 R, A, B, {}, -1;", "idx bfly down", "31 0x1807") + each(
    "shfl.sync.up.b32 R, A, B, {}, 0xffffffff;", "0 0x1000"
)
EDGES = [0, 1, 5, 31, 32, 33, 0x108, 0x7FFFFFFF, 0x80000000, 0xFFFFFFFF, 0x7F800000, 0x3F808000, 0x7C00FC00, 0x3C010001]
EDGES += [0x80007F80, 0x43E80000]


def inputs():
    """Each mix of edges, any bits, and pairs of floats of like size, whose sums round."""
    noise = np.frombuffer(hashlib.shake_128(b"ptx").digest(3 * 4 * 8192), "<u4").reshape(3, 2, 4096)
    edges = np.uint32(list(itertools.product(EDGES, repeat=3))).T
    return np.concatenate([edges, noise[:, 0], noise[:, 1] & 0x87FF87FF | 0x38003800], axis=1).view(np.int32)


def instruction(name, text):
    pattern = f"{{ {REGISTERS} {text} }}".replace("{", "{{").replace("}", "}}")
    for letter, operand in zip("ABCR", ("a", "b", "c", "result"), strict=True):
        pattern = re.sub(rf"\b{letter}\b", f"{{{operand}}}", pattern)
    scope = '(scope="warp")' if "shfl" in text else ""
    return (
        f'@T.instruction{scope}\ndef {name}(a, b, c):\n    return T.ptx({pattern!r}, needs="sm_90", returns=T.int32)\n'
    )


def results(texts, device):
    before = "\n".join(instruction(f"form{i}", text) for i, text in enumerate(texts))
    lines = "".join(f"    y[{i}, j] = form{i}(x[0, j], x[1, j], x[2, j])\n" for i in range(len(texts)))
    body = f"for j in range(64 * block + T.thread_index(), 64 * block + 64, T.block_size()):\n{lines}"
    x, parameters = inputs(), "x: T.Dense[T.int32, 2], y: T.Dense[T.int32, 2]"
    y = np.zeros((len(texts), x.shape[1]), np.int32)
    if need(device) == "cuda":
        x, y = (pytest.importorskip("torch").from_numpy(array).cuda() for array in (x, y))
    run(kernel_source(body, parameters, "x.shape[1] // 64, threads=64", before=before), device, x, y)
    return to_host(y)


@pytest.mark.parametrize("device", ["cuda", "cpu", "sim:sm_80", "sim:gfx942", "opencl"])
def test_each_opcode_gives_the_bits_of_an_h100(device):
    texts = TEXTS + SHUFFLES * device.startswith(("cuda", "sim"))
    rows = results(texts, device)
    lines = [f"{hashlib.sha256(row).hexdigest()[:12]} {text.strip()}" for row, text in zip(rows, texts, strict=True)]
    assert lines == RECORD.read_text().splitlines()[: len(lines)], "\n".join(lines)


def test_a_result_of_one_byte(device):
    before = '@T.instruction\ndef low(a):\n    return T.ptx("add.s32 {result}, {a}, 1;", returns=T.int8)'
    x = on(device, np.int32([0x1FD, 4]))
    run(kernel_source("x[block] = low(x[block])", grid="2", before=before), device, x)
    assert to_host(x).tolist() == [-2, 5]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("sin.approx.f32 R, A;", "'sin.approx.f32' cannot be translated for cpu"),
        ("add.sat.s32 R, A, B;", "'add.sat.s32' cannot"),
        ("fma.rz.f32 R, A, B, C;", "'fma.rz.f32' cannot"),
        ("prmt.b32.f4e R, A, B, C;", "'prmt.b32.f4e' cannot"),
        ("add.u32 R, A;", "'add.u32' takes 3 operands, not 2"),
        ("add.u32 R, A, B add.u32 R, R, R;", "has 'add.u32' where ';' should be"),
        ("add.f32 R, A, 1;", "takes a float, not 1"),
        ("add.s64 R, A, B;", "takes a register of 64 bits where this has one of 32"),
        ("mul.wide.s32 R, A, B;", "takes a register of 64 bits"),
        ("ld.global.b32 R, [x];", "'ld.global.b32' cannot"),
        ("mov.b32 R, %laneid;", "'%laneid' in this PTX is no register"),
        ("mul.f32 R, A, 1.5;", "'1.5' in this PTX"),
        ("mov.b32 R, t;", "never sets t"),
        ("mov.b32 t, A;", "never sets {result}"),
        ("shfl.sync.idx.b32 R, A, B, 31, -1;", "has no warps"),
    ],
)
def test_what_is_not_translated_is_named(text, words):
    with pytest.raises(bl.errors.CompileError, match=re.escape(words)):
        results([text], "cpu")
