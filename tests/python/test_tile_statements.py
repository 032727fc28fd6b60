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


def test_a_kernel_that_does_not_tell_threads_apart_runs_once_too(device):
    x = on(device, np.zeros((1, 2), np.float32))
    run(kernel_source("T.atomic_add(x[0, 0], 1)\nx[0, 1] += 1", MATRIX, "1, threads=64"), device, x)
    assert to_host(x).tolist() == [[1, 1]]


@pytest.mark.parametrize("bounds", [(0, 9, 3), (1, 9, 3), (8, -1, -4), (5, 5, 2), (5, 0, 1)])
def test_a_range_with_a_run_time_step(device, bounds):
    x = on(device, np.float32([[*bounds, *[0] * 6], [0] * 9]))
    run(kernel_source("for i in range(*[T.int32(x[0, j]) for j in (0, 1, 2)]):\n    x[1, i] += 1", MATRIX), device, x)
    assert to_host(x)[1].tolist() == [i in range(*bounds) for i in range(9)]


def test_gather_and_scatter_with_narrow_indices(device):
    body = """
        places = T.read(x[0], 8, T.uint8)
        T.copy(T.gather(T.indices(300)[0] * 2, places), x[1])
        T.scatter(x, -1, 2, T.where(T.indices(8)[0] < 3, places, 99))
        T.scatter(x, T.read(x[0], 8), 3, places, combine=T.atomic_add)
    """
    x = on(device, np.float32([[5, 0, 200, 7, 7, 1, 1, 1]] + [[0] * 8] * 3))
    run(kernel_source(body, MATRIX), device, x)
    assert to_host(x)[1:].tolist() == [
        [10, 0, 400, 14, 14, 2, 2, 2],
        [-1, 0, 0, 0, 0, -1, 0, 0],
        [0, 3, 0, 0, 0, 5, 0, 14],
    ]


def test_a_fill_and_a_constant_need_not_fit_float16(device):
    body = "T.copy(T.read(h, 32, T.float32, fill=-1e9), x[0])\nT.copy(T.read(h, 32) / 100000, x[1])"
    h, x = on(device, np.full(21, 50000, np.float16)), on(device, np.zeros((2, 32), np.float32))
    run(kernel_source(body, f"h: T.Tensor[T.float16, 1], {MATRIX}"), device, h, x)
    np.testing.assert_allclose(to_host(x), [[50000] * 21 + [-1e9] * 11, [0.5] * 21 + [0] * 11], 1e-3)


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
    "T.max(a, 0.0)": "use the builtins min and max",
    "T.copy(T.gemm(a, b, sums), x)": "not None",
    "T.cdiv(3.0, 2)": "T.cdiv takes integers",
    "a @ b": "use T.gemm",
    "x[T.indices(4)[0], 0]": "use T.gather",
    "for k in T.pipelined(4, 3): pass": "name its stages",
    "for i, j in T.parallel(32, 8):\n    sums[i, j] = 1": "reaches outside this tile",
    "s = T.shared((8, 8), T.int32)\nT.copy(s, s[1, 1])": "onto a part of itself",
    "counts = T.zeros(8, T.int32)\ncounts /= 2": "this gives floats",
    "other = sums * 2\nT.copy(x, sums if x[0, 0] > 0 else other)": "also goes by another name",
    "same = sums\nfor k in range(len(x)):\n    T.gemm(a, b, same);     sums = sums * 2": "also goes by another name",
    "other = sums * 2\nfor k in range(len(x)):\n    other += 1;     other = sums": "also goes by another name",
    "T.maximum(a, 0)": "use the builtin max(a, b)",
    "T.arange(0, 16)": "use T.indices(n)[0]",
    "a.to(T.float32)": "use T.cast(x, dtype)",
    "x[0:16, 0]": "write T.read(x[0], (16,)) for x[0:16]",
    "a[:, None]": "T.reshape adds an axis",
    "T.read(x[:, 0], (4, 4))": "does not suit a window with 1 slices",
    "T.sum(T.indices((4, 8))[1] < 5)": "where NumPy's has (4, 8)",
    "T.cumsum(T.transpose(T.cast(T.indices((4, 8))[1], T.int8)))": "where NumPy's has (8, 4)",
    "T.copy(T.indices((4, 8))[0], x)": "give T.broadcast the one that you mean",
    "T.scatter(x, 1, 0, T.indices((4, 8))[1], combine=T.atomic_add)": "comes from T.indices",
    "T.copy(T.sum(sums, axis=1), x[0, 16 * block])": "Mark the axis that you mean",
    "for k in range(0, 64, 16):\n    sums += T.read(x[block, k], (16, 1))": "Mark the axis that you mean",
    "T.atomic_add(x[0, block << 4], T.sum(sums, axis=1))": "Mark the axis that you mean",
    "T.copy(T.sum(sums, axis=1), x[0, 16 * (block + 1) - 16], mask=True)": "Mark the axis that you mean",
    "T.cumsum(T.indices((4, 8))[0], 0)": "comes from T.indices",
    "T.argmax(T.indices((4, 8))[1], 1)": "comes from T.indices",
    "T.read(x, (4, 4), other=0)": "use fill=",
    "T.reshape(a, (3, -1))": "cannot take the shape",
    "T.topk(a, 99)": "has no top 99",
    "for i in T.parallel(8):\n    T.release()": "this works on whole tiles",
    "T.scan(T.indices(8)[0], T.exp)": "takes 1 arguments",
    "T.gemm(a, b, sums, tf32=True)": "is for float32",
    "T.indices(8)[0] ** -1": "no negative powers",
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


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (
            "t = T.zeros(4, T.int32)\nfor i in range(len(x)):\n    t = t / 2",
            "'t' .* from a tile of int32 .* of float32",
        ),
        ("for i in range(len(x)):\n    if i == 2:\n        return", "cannot leave a run-time loop"),
        (
            "def f(a, b):\n    return T.int32(a) + b\nT.scan(T.zeros(4, T.int8), f)",
            "gives T.int32 for a tile of T.int8",
        ),
        ("T.copy(T.zeros((4, 1), T.float32), x[block, 0])", "Mark the axis that you mean"),
        (
            "big, small = T.shared((256, 256), x.dtype), T.shared(64, x.dtype)\n"
            "for side in (big, small):\n    T.copy(x, side)\nT.copy(big, x)\nT.copy(small, x)",
            "the tiles take: big 262144, small 256",
        ),
    ],
)
def test_a_message_names_what_is_wrong(body, message):
    with pytest.raises(bl.errors.CompileError, match=message):
        run(kernel_source(body, MATRIX, "2, threads=64"), "sim:sm_90", np.zeros((4, 4), np.float32))
