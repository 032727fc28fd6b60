"""Each native instruction against its portable body, which is what the simulator runs."""

import numpy as np
import pytest
from conftest import need
from kernel_text import kernel_source, run

PARAMETERS = "x: T.Dense[T.uint32, 3], y: T.Dense[T.uint32, 2]"

# name: (how the operands' bits are drawn, an expression over a, b and c, which are four words each)
PTX = {
    "and_or": ("bits", "T.uint32[4]([and_or(a[i], b[i], c[i]) for i in range(4)])"),
    "funnel_shift": ("bits", "T.uint32[4]([funnel_shift(a[i], b[i], c[i] | 1 << i) for i in range(4)])"),
    "and_xor": ("bits", "T.uint32[4]([and_xor(a[i], b[i], c[i]) for i in range(4)])"),
    "multiply_add": ("float32", "T.float32[4]([multiply_add(f(a)[i], f(b)[i], f(c)[i]) for i in range(4)])"),
    "permute_bytes": ("bits", "T.uint32[4]([permute_bytes(a[i], b[i], c[i] & 0x7777) for i in range(4)])"),
    "byte_distances": ("bits", "T.uint32[4]([byte_distances(a[i], b[i]) for i in range(4)])"),
    "dot_bytes": ("bits", "T.uint32[4]([dot_bytes(a[i], b[i], c[i]) for i in range(4)])"),
    "e4m3_pair": (
        "bits",
        "T.float16[8]([e4m3_pair(T.uint16(a[i] & (0xFEF7 if i % 2 else 0xF7FE))) for i in range(4)])",
    ),
    "round_to_e4m3": ("float32", "T.uint32[4]([round_to_e4m3(f(a)[i] * 8**i, f(b)[i] / 16**i) for i in range(4)])"),
    "mma_integers 8": ("bits", "mma_integers(a, b[:2], T.int32[4](c >> 8), 8)"),
    "mma_integers 4": ("bits", "mma_integers(a, b[:2], T.int32[4](c >> 8), 4)"),
    "ldmatrix": ("bits", "ldmatrix(s[T.lane() * 7 % 32, 0])"),
    "ldmatrix_transposed": ("bits", "ldmatrix_transposed(s[T.lane() * 7 % 32, 0])"),
    "copy_async": ("bits", "T.load(s[T.lane(), 0], T.uint32[4])"),
    "copy_once_async": ("bits", "T.load(s[32 + T.lane(), 0], T.uint32[4])"),
    "copy_word_async": ("bits", "T.uint32[4](word[T.lane()])"),
}
for half in ("float16", "bfloat16"):
    PTX[f"add_pairs {half}"] = (
        half,
        f"T.{half}[8]([add_pairs(T.bitcast(a[i], T.{half}[2]), T.bitcast(b[i], T.{half}[2])) for i in range(4)])",
    )
    pairs = f"for p, q, r in [[T.bitcast(v[i], T.{half}[2]) for v in (a, b, c)] for i in range(4)]"
    PTX[f"broadcast_half {half}"] = (
        half,
        f"T.{half}[8]([broadcast_half(T.bitcast(a[i], T.{half}[2]), i % 2) for i in range(4)])",
    )
    PTX[f"multiply_pairs {half}"] = (half, f"T.{half}[8]([multiply_pairs(p, q) {pairs}])")
    PTX[f"multiply_add_pairs {half}"] = (f"small {half}", f"T.{half}[8]([multiply_add_pairs(p, q, r) {pairs}])")
    PTX[f"round_pair {half}"] = ("float32", f"T.{half}[8]([round_pair(f(a)[i], f(b)[i], T.{half}) for i in range(4)])")
    PTX[f"mma {half}"] = (
        f"small {half}",
        f"mma(T.bitcast(a, T.{half}[8]), T.bitcast(b[:2], T.{half}[4]), T.float32[4](c & 255))",
    )

X86 = {
    "dot_bytes": ("bits", "dot_bytes(a, b, c)"),
    "dot_byte_pairs": ("bits", "dot_byte_pairs(a, b)"),
    "widen_integers int8": ("bits", "widen_integers(T.bitcast(a[:2], T.int8[8]))"),
    "widen_integers uint8": ("bits", "widen_integers(T.bitcast(a[:2], T.uint8[8]))"),
    "widen_integers uint16": ("bits", "widen_integers(T.bitcast(a[:4], T.uint16[8]))"),
    "add_halves": ("bits", "add_halves(a, b)"),
    "look_up_bytes": ("bits", "look_up_bytes(T.int32[8]([a[i % 4] for i in range(8)]), b & 0x0F0F0F0F)"),
    "permute_floats": ("float32", "permute_floats(f(a), b)"),
    "pick_by_sign": ("float32", "pick_by_sign(a, f(b), f(c))"),
    "round_to_float16": ("float32", "round_to_float16(f(a))"),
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
    prologue = "s = T.shared((64, 4), T.uint32)\ncopy_async(s[T.lane(), 0], x[row, 0, 0], 16 if row % 5 else 0)\n"
    prologue += "copy_once_async(s[32 + T.lane(), 0], x[row, 2, 0], 16 if row % 7 else 0)\n"
    prologue += "word = T.shared(32, T.uint32)\ncopy_word_async(word[T.lane()], x[row, 1, 3], 4 if row % 3 else 0)\n"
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
    source = source_for("cpu", 8, "int32", expression, "", "64")
    x, (native, portable) = operands(kind, (64, 3, 8)), np.zeros((2, 64, 8), np.uint32)
    run(source, "cpu", x, native)
    run(source, "sim:sm_80", x, portable)
    assert portable.any()
    np.testing.assert_array_equal(native, portable)


HOPPER = """
import bitlathe as bl
import bitlathe.lang as T
from bitlathe.kernels.instructions.hopper import (
    Boxes, arrive_expecting, commit_mmas, fence_mmas, init_barrier, pin, publish_barriers, store_transposed,
    wait_for_mmas, wait_for_phase, wgmma, wgmma_bytes,
)

@bl.kernel
def k(x: T.Dense[T.uint32, 2], y: T.Dense[T.uint32, 2]):
    with T.grid(1, threads=128):
        t, boxes = T.thread_index(), Boxes(x, 16, 128, swizzled=True)
        tile, stage, barrier = T.shared(1024, T.float16), T.shared(128, T.uint32[4]), T.shared(1, T.uint64)
        if t == 0:
            init_barrier(barrier[0], T.int32(1))
            publish_barriers()
            arrive_expecting(barrier[0], T.int32(2048))
            boxes.fetch(tile[0], 115, 6, barrier[0])  # it hangs over two edges
        T.barrier()
        wait_for_phase(barrier[0], T.int32(0))
        a, sums = pin(T.load(x[t, 0], T.float16[8])), pin(T.float32[8](t))
        ones = pin(T.uint32[4]([0x38 << t // 4 % 4 * 8 if i // 2 * 4 + t % 4 == t // 16 else 0 for i in range(4)]))
        fence_mmas()
        sums = wgmma(a, tile[0], 1, sums)
        whole = wgmma_bytes(T.bitcast(a, T.uint32[4]), T.view(tile[0], 2048, T.int8)[0], 1, None, 16)
        small = wgmma_bytes(ones, T.view(tile[0], 2048, T.e4m3)[0], 1, None, 16)
        commit_mmas()
        wait_for_mmas(0)
        store_transposed(stage[t ^ 5], T.load(x[t, 4], T.uint32[4]))
        T.sync_warp()
        T.store(y[t, 0], pin(sums))
        T.store(y[t, 8], T.load(tile[8 * t], T.uint32[4]))
        T.store(y[t, 12], stage[t])
        T.store(y[t, 16], pin(whole))
        T.store(y[t, 24], pin(small) + 0.0)
"""


def test_hopper_on_cuda(torch_cuda):
    if torch_cuda.cuda.get_device_capability() != (9, 0):
        pytest.skip("this needs an sm_90 card")
    x, portable = operands("small float16", (128, 32)), np.zeros((128, 32), np.uint32)
    arrays = [torch_cuda.from_numpy(array).cuda() for array in (x, portable)]
    run(HOPPER, "cuda", *arrays)
    run(HOPPER, "sim:sm_90", x, portable)
    np.testing.assert_array_equal(arrays[1].cpu().numpy(), portable)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("wait_for_phase(barrier[0], T.int32(0))", "pass", "race"),
        ("T.int32(2048)", "T.int32(4096)", "deadlock"),
        ("wait_for_mmas(0)", "T.barrier()\n        tile[t] = 0\n        wait_for_mmas(0)", "race"),
        (
            "sums = wgmma(a,",
            "for turn in range(2):\n            sums = wgmma(a + T.float16(turn),",
            "registers were set",
        ),
    ],
)
def test_the_simulator_follows_barriers_and_wgmma(old, new, words):
    arrays = operands("small float16", (128, 32)), np.zeros((128, 32), np.uint32)
    source = HOPPER.replace("T.load(tile[8 * t], T.uint32[4])", "T.uint32[4](0)")
    run(source, "sim:sm_90", *arrays)
    with pytest.raises(RuntimeError, match=words):
        run(source.replace(old, new), "sim:sm_90", *arrays)
