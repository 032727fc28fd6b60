"""What the compiler decides for a kernel on tiles, and the annotations that override it."""

import re
from xml.etree import ElementTree

import bitlathe as bl
import bitlathe.lang as T
import numpy as np
import pytest
from conftest import command, info
from kernel_text import kernel_source, run
from reference import on, to_host

Matrix = T.Tensor[T.float16, 2]
needs_nvrtc = pytest.mark.skipif("cuda_compiler" not in info(), reason="NVRTC is not installed")


@bl.kernel
def product(
    a: Matrix,
    b: Matrix,
    c: Matrix,
    stages: T.const = 3,
    swizzled: T.const = None,
    specialize: T.const = True,
    warps_m: T.const = 0,
):
    with T.grid(1, threads=128, specialize=specialize):
        left, right = T.shared((64, 64), a.dtype, swizzled), T.shared((64, 64), b.dtype, swizzled)
        sums = T.zeros((64, 64), T.float32)
        for k in T.pipelined(T.cdiv(a.shape[1], 64), stages=stages):
            T.copy(a[0, k * 64], left)
            T.copy(b[k * 64, 0], right)
            T.gemm(left, right, sums, warps_m=warps_m)
        tops = T.max(sums, axis=1)
        shifted = sums - tops
        result = T.shared((64, 64), c.dtype)
        T.copy(shifted, result)
        T.copy(result, c)


def operands(k=264):
    rng = np.random.default_rng(0)
    return [rng.integers(-3, 4, shape).astype(np.float16) for shape in ((60, k), (k, 56), (60, 56))]


CHOICES = [{}, {"stages": 1}, {"swizzled": False}, {"specialize": False}, {"warps_m": 1}]


@pytest.mark.parametrize("choices", CHOICES, ids=str)
def test_no_annotation_changes_the_result(gpu, choices):
    a, b, c = operands()
    expected, c = a.astype(np.float32) @ b, on(gpu, c)
    product(on(gpu, a), on(gpu, b), c, device=gpu, **choices)
    np.testing.assert_array_equal(to_host(c), expected - expected.max(axis=1, keepdims=True).clip(0))


@needs_nvrtc
@pytest.mark.parametrize(
    ("card", "choices", "k", "used", "threads", "tiles"),
    [
        ("sm_90", {}, 264, {"wgmma.mma_async", "cp.async.bulk"}, 160, 6),
        ("sm_90", {"specialize": False, "stages": 2}, 264, {"wgmma.mma_async", "cp.async.cg"}, 128, 4),
        ("sm_90", {"swizzled": False}, 264, {"mma.sync", "cp.async.cg"}, 128, 3),
        ("sm_90", {}, 263, {"wgmma.mma_async", "cp.async.bulk"}, 160, 4),
        ("sm_80", {}, 264, {"mma.sync", "cp.async.cg"}, 128, 6),
    ],
)
def test_instructions_warps_and_memory_follow_the_card(card, choices, k, used, threads, tiles):
    compiled = product.compile(*operands(k), target=f"cuda:{card}", **choices)
    assert set(re.findall(r"wgmma\.mma_async|\bmma\.sync|cp\.async\.(?:bulk|cg)", compiled.source)) == used
    assert (compiled.threads, compiled.shared_bytes // 8192) == (threads, tiles)


@bl.kernel
def two_products(a: Matrix, b: Matrix, c: T.Tensor[T.float32, 2], turns: T.int32, place: T.const):
    with T.grid(1, threads=256):
        left = T.shared((128, 128), a.dtype) if place == "shared" else T.fragment((128, 128), a.dtype)
        first, second = T.shared((128, 128), b.dtype), T.shared((128, 128), b.dtype)
        T.copy(a, left)
        sums = T.zeros((128, 128), T.float32)
        for k in T.pipelined(turns):
            if place == "set once" and k == 0:
                T.copy(a, left)
            T.copy(b[128 * k, 0], first)
            T.copy(b[128 * k, 0], second)
            inner = T.zeros((128, 128), T.float32)
            T.gemm(-left if place == "negated" else left, first, inner, transpose_b=True)
            sums *= 2
            T.gemm(T.cast(inner, b.dtype), second, sums)
        T.copy(sums, c)


@pytest.mark.parametrize(("place", "turns"), [("shared", 0), ("shared", 3), ("fragment", 2), ("negated", 2)])
def test_two_products_in_a_loop(place, turns, gpu):
    """The second trails its turn. An operand that stays in registers for all turns must survive them."""
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-1, 2, (rows, 128)).astype(np.float16) for rows in (128, 384))
    c, expected = on(gpu, np.full((128, 128), np.nan, np.float32)), np.zeros((128, 128))
    two_products(on(gpu, a), on(gpu, b), c, turns, place, device=gpu)
    for part in np.split(b.astype(np.float32), 3)[:turns]:
        expected = 2 * expected + (-a if place == "negated" else a) @ part.T @ part
    np.testing.assert_array_equal(to_host(c), expected)


@needs_nvrtc
def test_an_operand_that_a_loop_keeps_is_not_in_registers():
    a, c = np.zeros((128, 128), np.float16), np.zeros((128, 128), np.float32)
    for place in ("fragment", "negated", "set once"):
        source = two_products.compile(a, a, c, 1, place, target="cuda:sm_90").source
        assert "wgmma_shared" in source and "wgmma_registers" in source


@needs_nvrtc
def test_a_layout_spreads_from_the_instruction():
    layouts = product.compile(*operands(), target="cuda:sm_90").layouts
    rows = "(8 of thread / 4, 2 own, 4 of thread / 32)"
    assert str(layouts["sums"]) == str(layouts["shifted"]) == f"{rows} x (2 own, 4 of thread / 1, 8 own)"
    assert str(layouts["tops"]) == f"{rows} x ()"
    svg = "{http://www.w3.org/2000/svg}"
    cells = [
        "".join(cell.itertext()) for cell in ElementTree.fromstring(layouts["sums"].svg()).findall(f"{svg}g/{svg}g")
    ]
    assert cells[:3] == ["0,0", "0,1", "1,0"] and cells[25 * 64 + 10] == "37,18"


@bl.kernel
def by_columns(x: T.Tensor[T.float32, 2]):
    columns = T.layout(row=4, column=32, register=[(1, 0), (2, 0)], thread=[(0, 1 << bit) for bit in range(5)])
    with T.grid(1, threads=32):
        tile = T.fragment((4, 32), T.float32, columns)
        T.copy(x, tile)
        T.copy(tile + T.sum(tile, axis=0), x)


def test_a_layout_can_be_given(device):
    given = np.arange(128, dtype=np.float32).reshape(4, 32)
    x = on(device, given.copy())
    by_columns(x, device=device)
    np.testing.assert_array_equal(to_host(x), given + given.sum(axis=0))


@needs_nvrtc
def test_a_given_layout_is_kept():
    compiled = by_columns.compile(np.zeros((4, 32), np.float32), target="cuda:sm_80")
    assert str(compiled.layouts["tile"]) == "(4 own) x (32 of thread / 1)" and "shuffle" not in compiled.ir


def compiled_text(tmp_path, body, grid, *words):
    (tmp_path / "k.py").write_text(kernel_source(body, "x: T.Tensor[T.float16, 2], y: T.Tensor[T.float16, 2]", grid))
    return command("compile", tmp_path / "k.py", "--target", "cuda:sm_90", *words)


FED = """
a, b, sums = T.shared(({0}, 64), T.float16), T.shared((64, {1}), T.float16), T.zeros(({0}, {1}), T.float32)
for k in T.pipelined(len(x)):
    T.copy({2}[0, 64 * k], a)
    T.copy(x[64 * k, 0], b)
    T.gemm({3}, b, sums)
T.copy(sums, y)
"""


@needs_nvrtc
@pytest.mark.parametrize(("rows", "grid"), [(192, "1, threads=384"), (128, "1, threads=256, resident=2")])
def test_wgmma_is_cut_to_the_registers_at_hand(tmp_path, rows, grid):
    done = compiled_text(tmp_path, FED.format(rows, 256, "x", "a"), grid, "--emit", "binary", "-o", tmp_path / "k")
    assert done.returncode == 0, done.stderr


def test_a_fed_tile_is_fenced_after_loads_and_a_view_is_not_fed(tmp_path):
    def count(word, *choices):
        return compiled_text(tmp_path, FED.format(64, 64, *choices), "1, threads=128").stdout.count(word)

    assert count("publish_tiles_1();", "x", "a * 2") == count("publish_tiles_1();", "x", "a") + 1
    assert [count("const __grid_constant__", view, "a") for view in ("x", "T.view(x[0, 0], (64, 100), x.dtype)")] == [
        2,
        1,
    ]


def test_barriers_stand_only_between_accesses_that_need_them(tmp_path):
    def barriers(body):
        (tmp_path / "k.py").write_text(kernel_source(body, "x: T.Tensor[T.int32, 2], y: T.Tensor[T.int32, 2]"))
        return command("compile", tmp_path / "k.py", "--target", "cuda:sm_80", "--emit", "ir").stdout.count(" barrier")

    two = "a, b = T.shared((8, 8), T.int32), T.shared((8, 8), T.int32)\nT.copy(x, a)\nT.copy(x[8, 0], b)\n"
    assert barriers("T.copy(T.read(x, (8, 8)) * 2, y)") == 0
    assert barriers(two + "T.copy(a + b, y)") == 1


def test_the_log_says_why_a_copy_waits_and_where_banks_conflict(monkeypatch, capfd):
    monkeypatch.setenv("BITLATHE_LOG", "1")
    product(*operands(), swizzled=False, stages=4, device="sim:sm_80")
    log = capfd.readouterr().err
    assert re.search(r"does not run ahead: its tile is marked swizzled=False.*\n *T.copy\(a\[", log)
    taken, least = re.search(r"takes (\d+) wavefronts here, and could take (\d+)\n *T.gemm", log).groups()
    assert int(taken) == 8 * int(least)


@pytest.mark.parametrize(("step", "turns"), [(0, None), (1, None), (2, 2), (32, 32), (33, None)])
def test_bank_conflicts_are_counted(step, turns, monkeypatch, capfd):
    monkeypatch.setenv("BITLATHE_LOG", "1")
    body = f"x[T.lane()] = T.shared(2048, T.int32)[T.lane() * {step}]"
    run(kernel_source(body, grid="1, threads=32"), "sim:sm_80", np.zeros(32, np.int32))
    assert re.findall(r"takes (\d+) wavefronts here, and could take 1", capfd.readouterr().err) == [str(turns)] * bool(
        turns
    )
