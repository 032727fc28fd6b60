"""Each native instruction against its portable body, which is what the simulator runs."""

import numpy as np
import pytest
from conftest import need
from kernel_text import kernel_source, run

PARAMETERS = "x: T.Dense[T.uint32, 3], y: T.Dense[T.uint32, 2]"

# name: (how the operands' bits are drawn, an expression over a, b and c, which are four words each)
PTX = {
    "and_or": ("bits", "T.uint32[4]([and_or(a[i], b[i], c[i]) for i in range(4)])"),
    "and_xor": ("bits", "T.uint32[4]([and_xor(a[i], b[i], c[i]) for i in range(4)])"),
    "multiply_add": ("float32", "T.float32[4]([multiply_add(f(a)[i], f(b)[i], f(c)[i]) for i in range(4)])"),
    "ldmatrix": ("bits", "ldmatrix(s[T.lane() * 7 % 32, 0])"),
    "copy_async": ("bits", "T.load(s[T.lane(), 0], T.uint32[4])"),
}
for half in ("float16", "bfloat16"):
    PTX[f"add_pairs {half}"] = (
        half,
        f"T.{half}[8]([add_pairs(T.bitcast(a[i], T.{half}[2]), T.bitcast(b[i], T.{half}[2])) for i in range(4)])",
    )
    PTX[f"mma {half}"] = (
        f"small {half}",
        f"mma(T.bitcast(a, T.{half}[8]), T.bitcast(b[:2], T.{half}[4]), T.float32[4](c & 255))",
    )

X86 = {
    "dot_bytes": ("bits", "dot_bytes(a, b, c)"),
    "dot_byte_pairs": ("bits", "dot_byte_pairs(a, b)"),
    "dot_halves": ("bits", "dot_halves(a, b)"),
    "multiply_add": ("small float32", "multiply_add(f(a), f(b), f(c))"),
    "widen_float16": ("float16", "widen_float16(T.bitcast(a[:4], T.float16[8]))"),
}


def operands(kind, shape):
    import ml_dtypes

    rng = np.random.default_rng(0)
    if kind == "bits":
        return rng.integers(0, 2**32, shape, np.uint32)
    dtype = np.dtype(getattr(ml_dtypes if "bfloat" in kind else np, kind.split()[-1]))
    values = rng.standard_normal((*shape[:-1], shape[-1] * 4 // dtype.itemsize)) * 8
    return (values.round() if "small" in kind else values).astype(dtype).view(np.uint32)


def source_for(module, lanes, word, expression, prologue, grid):
    names = {name.split()[0] for name in (PTX if module == "ptx" else X86)} | (
        {"commit_copies", "wait_for_copies"} if module == "ptx" else set()
    )
    before = f"from bitlathe.kernels.instructions.{module} import {', '.join(sorted(names))}\n"
    before += f"def f(words):\n    return T.bitcast(words, T.float32[{lanes}])\n"
    body = "row = block * T.block_size() + T.thread_index()\n"
    body += f"a, b, c = [T.load(x[row, i, 0], T.{word}[{lanes}]) for i in range(3)]\n"
    body += f"{prologue}T.store(y[row, 0], {expression})"
    return kernel_source(body, PARAMETERS, grid, before)


@pytest.mark.parametrize("name", PTX)
def test_ptx_on_cuda(name, torch_cuda):
    kind, expression = PTX[name]
    prologue = "s = T.shared((32, 4), T.uint32)\ncopy_async(s[T.lane(), 0], x[row, 0, 0], 16 if row % 5 else 0)\n"
    source = source_for(
        "ptx",
        4,
        "uint32",
        expression,
        prologue + "commit_copies()\nwait_for_copies(0)\nT.sync_warp()\n",
        "8, threads=32",
    )
    x, portable = operands(kind, (256, 3, 4)), np.zeros((256, 4), np.uint32)
    arrays = [torch_cuda.from_numpy(array).cuda() for array in (x, portable)]
    run(source, need("cuda"), *arrays)
    run(source, "sim:sm_90", x, portable)
    assert portable.any()
    np.testing.assert_array_equal(arrays[1].cpu().numpy(), portable)


@pytest.mark.parametrize("name", X86)
def test_x86(name):
    kind, expression = X86[name]
    source = source_for("x86", 8, "int32", expression, "", "64")
    x, (native, portable) = operands(kind, (64, 3, 8)), np.zeros((2, 64, 8), np.uint32)
    run(source, "cpu", x, native)
    run(source, "sim:sm_80", x, portable)
    assert portable.any()
    np.testing.assert_array_equal(native, portable)
