"""Scans, searches, reshapes, masks, slices, random numbers, powers and early returns, against NumPy."""

import runpy

import bitlathe as bl
import bitlathe.lang as T
import ml_dtypes
import numpy as np
import pytest
from conftest import ROOT
from kernel_text import kernel_source, run
from reference import on, to_host


def results(device, body, *arrays, grid="1, threads=128", before=""):
    """The arrays are x, y and z, and come back as the kernel leaves them."""
    names = {"float8_e4m3fn": "e4m3"}
    parameters = [
        f"{name}: T.Tensor[T.{names.get(array.dtype.name, array.dtype.name)}, {array.ndim}]"
        for name, array in zip("xyz", arrays, strict=False)
    ]
    moved = [on(device, array.copy()) for array in arrays]
    run(kernel_source(body, ", ".join(parameters), grid, before), device, *moved)
    return [to_host(array) for array in moved]


def whole_numbers(*shape, dtype=np.float32):
    return np.random.default_rng(0).integers(-4, 5, shape).astype(dtype)


@pytest.mark.parametrize(
    ("shape", "axis", "threads"),
    [
        *[((1000,), 0, 128), ((6, 130), 1, 128), ((70, 9), 0, 128), ((3, 1, 5), -2, 128), ((2048,), 0, 256)],
        *[((129,), 0, 96), ((1025,), 0, 128), ((50, 3, 20), 1, 48), ((40, 64), 0, 256), ((2, 770), 1, 96)],
    ],
)
def test_cumulative_sums(device, shape, axis, threads):
    x = whole_numbers(*shape, dtype=np.int8)
    body = f"for i in (0, 1):\n    T.copy(T.cumsum(T.read(x, {shape}), {axis}, reverse=i), y[i])"
    _, y = results(device, body, x, np.zeros((2, *shape), np.int32), grid=f"1, threads={threads}")
    np.testing.assert_array_equal(y, [x.cumsum(axis), np.flip(np.flip(x, axis).cumsum(axis), axis)])


def test_a_scan_keeps_the_order_of_its_operands(device):
    x = whole_numbers(500, dtype=np.int32) // 4
    before = "def last_nonzero(a, b):\n    return b if b else a"
    (y,) = results(device, "T.copy(T.scan(T.read(x, 500), last_nonzero), x)", x, before=before)
    np.testing.assert_array_equal(y, x[np.maximum.accumulate(np.where(x, np.arange(500), 0))])


def test_a_reverse_scan_gives_its_function_only_real_elements(device):
    x = np.abs(whole_numbers(1001, dtype=np.int32)) + 1
    before = "def latest(a, b):\n    assert a > 0 and b > 0\n    return b if b > 4 else a"
    (y,) = results(device, "T.copy(T.scan(T.read(x, 1001), latest, reverse=True), x)", x, before=before)
    np.testing.assert_array_equal(y[::-1], x[::-1][np.maximum.accumulate(np.where(x[::-1] > 4, np.arange(1001), 0))])


@pytest.mark.parametrize("columns", [256, 200, 63])
def test_long_rows_keep_the_order_of_reads_and_writes(device, columns):
    """A CPU takes such rows strip by strip, through several operations at once."""
    x = whole_numbers(3, columns)
    body = """
        tile = T.read(x, (3, 256)) + 1
        T.copy(tile * 2, x[0, 1])
        peak = T.max(tile * tile, axis=1)
        for i, j in T.parallel(3, 256):
            if j % 3 == 0:
                tile[i, j] = peak[i, 0]
        T.copy(T.gather(tile + 0, T.indices((3, 256))[0], 255 - T.indices((3, 256))[1]) + tile, y)
    """
    moved, y = results(device, body, x, np.zeros((3, 256), np.float32))
    tile = np.pad(x, ((0, 0), (0, 256 - columns))) + 1
    np.testing.assert_array_equal(moved, np.hstack([x[:, :1], tile[:, : columns - 1] * 2]))
    tile[:, ::3] = (tile * tile).max(1, keepdims=True)
    np.testing.assert_array_equal(y, tile[:, ::-1] + tile)


def test_a_tile_is_read_whole_before_an_overlapping_array_is_written():
    x = whole_numbers(1025)
    expected = np.hstack([x[:1], x[:-1] + 1])
    parameters = "x: T.Dense[T.float32, 1], y: T.Dense[T.float32, 1]"
    run(kernel_source("T.copy(T.read(x, 1024) + 1, y)", parameters), "cpu", x[:-1], x[1:])
    np.testing.assert_array_equal(x, expected)


def test_the_first_extreme_is_found_and_nan_is_one(device):
    x = whole_numbers(5, 70)
    x[2, [9, 30]] = np.nan
    body = """
        tile = T.read(x, (5, 70))
        T.copy(T.argmax(tile, axis=1), y[0, :])
        T.copy(T.argmin(tile, axis=0), y[1, :])
        y[2, 0], y[2, 1] = T.argmax(tile), T.argmin(T.read(x, (2, 70)))
    """
    _, y = results(device, body, x, np.zeros((3, 70), np.int32))
    assert y[0, :5].tolist() == x.argmax(1).tolist() and y[1].tolist() == x.argmin(0).tolist()
    assert y[2, :2].tolist() == [x.argmax(), x[:2].argmin()]


@pytest.mark.parametrize(
    "x",
    [
        np.float32([[1, -np.inf, 0.0, -0.0, np.inf, 1, -2.5, -np.inf]]),
        np.int32([[-(2**31), 2**31 - 1, 0, -1, -(2**31), 5, 5, 1]]),
        whole_numbers(3, 200, dtype=np.float16),
    ],
    ids=lambda x: x.dtype.name,
)
def test_the_top_k_are_in_order_and_ties_go_to_the_first(device, x):
    body = f"values, places = T.topk(T.read(x, {x.shape}), 8)\nT.copy(values, y)\nT.copy(places, z)"
    _, y, z = results(device, body, x, np.zeros_like(x[:, :8]), np.zeros((len(x), 8), np.int32))
    np.testing.assert_array_equal(z, np.argsort(-x.astype(np.float64), axis=1, kind="stable")[:, :8])
    np.testing.assert_array_equal(y, np.take_along_axis(x, z, axis=1))


@pytest.mark.parametrize("shape", [(-1,), (8, 3, 12), (12, 1, 24), (24, 12)])
def test_a_reshape(device, shape):
    x = np.arange(288, dtype=np.float32).reshape(12, 24)
    _, y = results(device, f"T.copy(T.reshape(T.read(x, (12, 24)), {shape}), y)", x, np.zeros_like(x).reshape(shape))
    np.testing.assert_array_equal(y, x.reshape(shape))


def test_masks(device):
    x = whole_numbers(6, 40)
    body = """
        rows, columns = T.indices((8, 64))
        tile = T.read(x, (8, 64), fill=7, mask=columns % 3 != 0)
        T.copy(tile, y, mask=rows < columns)
    """
    _, y = results(device, body, x, np.full_like(x, 9))
    rows, columns = np.indices(x.shape)
    np.testing.assert_array_equal(y, np.where(rows < columns, np.where(columns % 3, x, 7), 9))


def test_colons_mark_the_axes_of_a_window(device):
    x = whole_numbers(2, 150, 3, 64, dtype=np.float16)
    body = """
        tile, sums = T.shared((64, 64), x.dtype), T.zeros((64, 64), T.float32)
        for k in T.pipelined(3):
            T.copy(x[1][64 * k :, 2, :], tile)
            T.gemm(tile, tile, sums, transpose_b=True)
        T.copy(sums, y[:, 1, :])
        T.copy(T.read(x[0, 5:, :, 8], (64, 2)), y[:, :, 64])
        T.atomic_add(y[3, 0, 1:], T.read(x[0, 0, :, 0], (1, 1)))
        T.atomic_add(y[2, 0, 1:], T.sum(sums, axis=1))
    """
    _, y = results(device, body, x, np.zeros((64, 2, 65), np.float32))
    tiles = np.pad(x[1, :, 2].astype(np.float32), ((0, 42), (0, 0))).reshape(3, 64, 64)
    expected = np.zeros_like(y)
    expected[:, 1, :64], expected[:, :, 64] = (tiles @ tiles.swapaxes(1, 2)).sum(0), x[0, 5:69, :2, 8]
    expected[3, 0, 1] += x[0, 0, 0, 0]
    expected[2, 0, 1:] += expected[:, 1, :64].sum(1)
    np.testing.assert_array_equal(y, expected)


def test_random_numbers(device):
    body = """
        counters = T.indices(2048)[0]
        T.copy(T.random_bits(0, counters), x[0])
        T.copy(T.random_bits(-5, T.int64(counters) << 29), x[1])
        T.copy(T.random_uniform(1, counters), y[0])
        T.copy(T.random_normal(1, counters), y[1])
    """
    bits, (uniform, normal) = results(device, body, np.zeros((2, 9), np.int64), np.zeros((2, 2048), np.float32))
    philox = runpy.run_path(str(ROOT / "examples/harness.py"))["philox"]
    assert bits[0, 0] == 0x6627E8D5  # the authors' known answer
    assert bits[1].tolist() == [philox(-5, i << 29) for i in range(9)]
    assert 0 < uniform.min() < uniform.max() < 1 and abs(uniform.mean() - 0.5) < 0.02
    assert abs(normal.mean()) < 0.07 and abs(normal.std() - 1) < 0.05 and abs((abs(normal) < 1).mean() - 0.683) < 0.03


def test_powers(device):
    special = np.float32([0, -0.0, 1, -1, 2.5, -2.5, 0.3, 3, -3, 4, np.inf, -np.inf, np.nan])
    x = np.float32([*np.meshgrid(special, special), *np.zeros((5, 13, 13))])
    body = """
        a, b = T.read(x[0], (13, 13)), T.read(x[1], (13, 13))
        for i, power in enumerate((a**b, abs(a) ** 0.5, a**-2, a**3.0, 2**b)):
            T.copy(power, x[2 + i])
        base, exponent = T.indices((7, 12))
        T.copy((base - 3) ** (exponent - 2), y)
    """
    x, y = results(device, body, x, np.zeros((7, 12), np.int32))
    with np.errstate(all="ignore"):
        a, b = x[:2].astype(np.float64)
        np.testing.assert_allclose(x[2:], [np.power(a, b), abs(a) ** 0.5, a**-2, a**3, 2**b], rtol=3e-6)
    assert y.tolist() == [[int(a**b) if a or b >= 0 else 0 for b in range(-2, 10)] for a in range(-3, 4)]


def test_powers_of_narrow_types_do_not_overflow_on_the_way(device):
    body = "T.copy(T.read(x, 2) ** -2, z[0])\nT.copy(T.int8(3) ** T.read(y, 2), z[1])"
    *_, z = results(device, body, np.float16([300, 1000]), np.int8([-128, 4]), np.zeros((2, 2), np.float32))
    np.testing.assert_allclose(z, [[300**-2, 1e-6], [0, 81]], rtol=1e-6)


def test_rounding_to_e5m2(device):
    x = np.arange(0, 0x7B00, 32, dtype=np.uint16).view(np.float16).astype(np.float32) * np.float32([[1], [-1]])
    (y,) = results(device, f"T.copy(T.cast(T.read(x, {x.shape}), T.e5m2), x)", x)
    np.testing.assert_array_equal(y, x.astype(ml_dtypes.float8_e5m2).astype(np.float32))


def test_a_codebook_decodes_with_a_partial_warp_and_a_mask(device):
    body = """
        codes, is_even = T.unpacked(x, T.codebook([i * i for i in range(16)])), T.indices(32)[0] % 2 == 0
        T.copy(T.cast(T.read(codes, (1, 32)), T.float16), y[0, 0])
        T.copy(T.read(codes, (1, 32), T.float32, mask=is_even), y[1, 0])
    """
    _, y = results(device, body, np.uint8([np.arange(16) * 17]), np.zeros((2, 32), np.float32), grid="1, threads=48")
    squares = np.arange(16).repeat(2) ** 2
    np.testing.assert_array_equal(y, [squares, squares * (1 - np.arange(32) % 2)])


def test_early_returns(device):
    before = """
def sign_or_half(n):
    if n < 3:
        if n == 1:
            return -1
        n += 10
    elif n == 4:
        return 99
    return n // 2
"""
    body = "if block == 5:\n    return\nT.copy(T.full(40, sign_or_half(block), T.int32), x[block])"
    (x,) = results(device, body, np.full((7, 40), 7, np.int32), grid="7, threads=64", before=before)
    assert (x == np.array([[5, -1, 6, 1, 99, 7, 3]]).T).all()


FLOATS = {"e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2}


@pytest.mark.parametrize("way", ["transpose_b=True", "transpose_a=True", "", "in registers"])
@pytest.mark.parametrize("name", ["e4m3", "e5m2", "int8", "float32", "float16"])
def test_products_of_each_type_and_order(device, name, way):
    if device == "opencl" and way != "transpose_a=True":
        pytest.skip("OpenCL's drivers compile slowly, and have one method for all of these")
    x = whole_numbers(2, 64, 128, dtype=FLOATS.get(name, name))
    left = f"T.cast(a, T.{name})" if way == "in registers" else "a"
    options = ("transpose_b=True" if way == "in registers" else way or "warps_m=0") + ", tf32=True" * (
        name == "float32"
    )
    body = f"""
        codes = {"T.unpacked(x, T.e5m2)" if name == "e5m2" else "x"}
        a, b = T.shared((64, 64), T.{name}), T.shared((64, 64), T.{name})
        sums = T.zeros((64, 64), T.{"int32" if name == "int8" else "float32"})
        for k in T.pipelined(2):
            T.copy(codes[0, 0, 64 * k], a)
            T.copy(codes[1, 0, 64 * k], b)
            T.gemm({left}, b, sums, {options})
        T.copy(sums, y)
    """
    _, y = results(device, body, x.view(np.uint8) if name == "e5m2" else x, np.zeros((64, 64), np.float32))
    a, b = x.astype(np.float32).reshape(2, 64, 2, 64).transpose(0, 2, 1, 3)
    a, b = a.swapaxes(1, 2) if "_a" in options else a, b.swapaxes(1, 2) if "_b" in options else b
    np.testing.assert_array_equal(y, (a @ b).sum(0))


@bl.kernel
def square(x: T.Tensor[T.any, 2], y: T.Tensor[T.any, 2], tf32: T.const = False):
    with T.grid(1, threads=128):
        tile, sums = T.shared((64, 64), x.dtype), T.zeros((64, 64), y.dtype)
        for k in T.pipelined(4):
            T.copy(x[0, 64 * k], tile)
            T.gemm(tile, tile, sums, transpose_b=True, tf32=tf32)
        T.copy(sums, y)


@pytest.mark.parametrize(
    ("dtype", "kinds"), [(FLOATS["e4m3"], "f32.e4m3"), (np.int8, "s32.s8"), (np.float32, "f32.tf32")]
)
def test_those_products_take_wgmma_and_tma(dtype, kinds):
    x, y = np.zeros((64, 256), dtype), np.zeros((64, 64), np.int32 if dtype is np.int8 else np.float32)
    source = square.compile(x, y, tf32=dtype is np.float32, target="cuda:sm_90").source
    assert kinds in source and "wgmma.mma_async" in source and "cp.async.bulk.tensor" in source


def test_the_log_says_why_a_product_has_no_tensor_cores(monkeypatch, capfd):
    monkeypatch.setenv("BITLATHE_LOG", "1")
    square.compile(np.zeros((64, 256), np.float32), np.zeros((64, 64), np.float32), target="cuda:sm_90")
    assert "gets no tensor cores: they take 16-bit floats, FP8, and float32 with tf32=True" in capfd.readouterr().err


@pytest.mark.parametrize("use", ["product", "rows", "odd"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", ["int4", "uint4", "e2m1", "nf4"])
def test_nibbles_decode_in_every_layout(gpu, name, dtype, use):
    """Each layout has its own way. The scales are powers of two, so that only a codebook's values are rounded."""
    rng, columns = np.random.default_rng(0), 64
    codes, scales = rng.integers(0, 16, (64, columns)), 2.0 ** rng.integers(-3, 4, (64, 2))
    uses = {
        "product": f"""
            rows, columns = T.indices((64, 64))
            sums = T.zeros((64, 64), T.float32)
            T.gemm(values, T.cast(rows == columns, T.{dtype}), sums)
            T.copy(sums, z)""",
        "rows": "\n            T.copy(values, z)",
        "odd": """
            threads, registers = [(0, 1 << i) for i in range(6)] + [(1, 0)], [(2 << i, 0) for i in range(5)]
            other = T.zeros((64, 64), T.float32, T.layout(row=64, column=64, thread=threads, register=registers))
            other += values
            T.copy(other, z)""",
    }
    body = f"""
            tile = T.read(T.unpacked(x, T.{name}), (64, 64))
            values = T.dequantize(tile, T.read(y, (64, 2), T.{dtype}), dtype=T.{dtype}){uses[use]}
            for code in T.unroll(16):
                z[64, code] = T.{dtype}(T.{name}.values[code])
    """
    packed = np.uint8(codes[:, ::2] | codes[:, 1::2] << 4)
    *_, z = results(gpu, body, packed, np.float32(scales), np.zeros((65, columns), np.float32))
    assert len(set(z[64, :16])) >= 15
    np.testing.assert_array_equal(z[:64], z[64][codes] * scales.repeat(32, axis=1))


@pytest.mark.parametrize("name", ["int8", "uint8", "e4m3"])
def test_every_byte_widens(gpu, name):
    x = np.arange(2048).astype(np.uint8).view(FLOATS.get(name, name))
    body = """
        for i, (dtype, count) in enumerate([(d, n) for d in (T.float16, T.bfloat16) for n in (256, 2048)]):
            T.copy(T.read(x, count, dtype), y[i])
    """
    _, y = results(gpu, body, x, np.zeros((4, 256), np.float32))
    np.testing.assert_array_equal(y, np.tile(x[:256].astype(np.float32), (4, 1)))
