"""Atomics, print, assert, and the mistakes that one can make with tiles."""

import bitlathe as bl
import numpy as np
import pytest
from kernel_text import kernel_source, run
from reference import on, to_host

MATRIX = "x: T.Tensor[T.float32, 2]"


def test_atomics_on_tiles_and_on_numbers(device):
    values = np.random.default_rng(0).integers(-50, 50, (30, 20)).astype(np.float32)
    body = """
        rows = T.read(x[block * 4, 0], (4, 32))
        T.atomic_add(y[0, 0], T.sum(rows, axis=0))
        T.atomic_max(y[1, 0], T.max(rows, axis=0))
        T.atomic_min(y[2, 0], T.min(rows))
        T.atomic_add(y[2, 1], 1)
        for i, j in T.parallel(4, 32):
            T.atomic_add(y[3, T.int32(rows[i, j] > 0)], 1)
    """
    y = on(device, np.zeros((4, 20), np.float32))
    run(kernel_source(body, f"{MATRIX}, y: T.Tensor[T.float32, 2]", "8, threads=64"), device, on(device, values), y)
    y, positive = to_host(y), (values > 0).sum()
    np.testing.assert_array_equal(y[:2], [values.sum(axis=0), values.max(axis=0)])
    assert y[2:, :2].tolist() == [[values.min(), 8], [8 * 128 - positive, positive]]


def test_a_statement_that_all_threads_share_runs_once(device):
    x = on(device, np.ones((1, 40), np.float32))
    run(kernel_source("x[0, 0] += T.sum(T.read(x, (1, 40)))", MATRIX), device, x)
    assert to_host(x)[0, 0] == 41


def test_print(device, capfd):
    body = """
        tile = T.read(x, (2, 3))
        print("100% of {block}", block, (T.sum(tile), -1), sep="; ")
        print("tile:", T.cast(tile, T.int32))
    """
    x = on(device, np.arange(6, dtype=np.float32).reshape(2, 3) + 0.25)
    run(kernel_source(body, MATRIX), device, x)
    to_host(x)
    assert capfd.readouterr().out == "100% of {block}; 0; (16.5, -1)\ntile: [[0, 1, 2],\n [3, 4, 5]]\n"


@pytest.mark.parametrize("device", ["cpu", "sim:sm_90"])  # on a GPU a failed assertion ends the process's use of it
@pytest.mark.parametrize("condition", ["largest < 7", "tile < 7"])
def test_a_failed_assertion_names_its_line(device, condition):
    source = kernel_source(f"tile = T.read(x, (2, 4))\nlargest = T.max(tile)\nassert {condition}, 'too large'", MATRIX)
    x = np.arange(8, dtype=np.float32).reshape(2, 4)
    run(source, device, x / 2)
    with pytest.raises(bl.Error, match=r"k.py:9:9: this assertion fails: too large"):
        run(source, device, x)


TILES = "a, b = T.zeros((16, 32), T.float16), T.zeros((32, 8), T.float16)\nsums = T.zeros((16, 8), T.float32)\n"
# The last line of each is at fault.
MISTAKES = {
    "T.copy(a, b)": "the tiles' shapes differ",
    "T.copy(x[0, 0], x[1, 1])": "one side of a copy must be a whole tile",
    "T.copy(3, a)": "expected a tile",
    "T.copy(T.zeros((2, 2, 2), T.float32), x)": "has more axes than",
    "x[0, 0] = T.sum(a + b)": "cannot be combined",
    "x[0, 0] = T.sum(x)": "take a tile of",
    "T.sum(a, axis=2)": "has no axis",
    "T.gemm(a, a, sums)": "does not give",
    "T.gemm(a, T.cast(b, T.bfloat16), sums)": "use T.cast",
    "T.gemm(a, b, T.shared((16, 8), T.float32))": "the sums must be in registers",
    "T.gemm(a, b, T.zeros((16, 8), T.float16))": "cannot hold these sums",
    "T.gemm(a, b, sums, warps_m=3)": "warps_m",
    "T.broadcast(a, (16, 1))": "cannot stretch",
    "T.transpose(T.zeros((4,), T.int32))": "two axes",
    "T.gather(x, 1)": "axes, not",
    "T.dequantize(a, T.zeros((3, 1), T.float32))": "has no groups",
    "T.zeros((x.shape[0], 4), T.float32)": "known while compiling",
    "T.zeros((0, 4), T.float32)": "cannot have the shape (0, 4)",
    "T.zeros((4, 4), T.int4)": "a tile in registers has a type such as",
    "T.shared((4, 3), T.int4)": "no whole number of bytes",
    "T.copy(T.read(x, (512, 512)), x)": "use more threads or a smaller tile",
    "s = T.shared((512, 512), T.float32); T.copy(x, s); T.copy(s, x)": "brings shared memory to",
    "T.zeros((4, 4), T.int32, T.layout(row=4, column=4, thread=[(0, 1)]))": "some elements are in no thread",
    "T.zeros((4, 4), T.int32, T.layout(row=4, thread=[1, 2]))": "its outputs must be the tile's axes",
    "for k in T.pipelined(4, stages=99): pass": "1 to 16 stages",
    "for i, j in T.parallel(16, 8):\n    x[i, 0] = sums[i, j]": "writes one element, in no order",
    "for i in T.parallel(16):\n    T.copy(a, x)": "works on whole tiles",
    "if T.thread_index() < 32:\n    T.copy(a, x)": "depends on which thread it is",
    "x[0, 0] = 1 if a > 0 else 0": "T.where",
    "T.exp(T.cast(a, T.float64))": "works in float32",
}


@pytest.mark.parametrize("body", MISTAKES, ids=lambda body: body[:40])
def test_a_mistake_with_tiles_is_shown_with_its_line(body):
    lines = body.replace("; ", "\n")
    with pytest.raises(bl.errors.CompileError) as caught:
        run(kernel_source(f"{TILES}{lines}\nT.copy(sums, x)", MATRIX), "sim:sm_90", np.zeros((4, 4), np.float32))
    first, shown, caret = str(caught.value).splitlines()[:3]
    assert first.startswith("k.py:") and MISTAKES[body] in first and caret.strip() == "^"
    assert shown.strip() == body.split("; ")[0].splitlines()[-1].strip()
