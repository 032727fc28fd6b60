"""Elementwise functions, and number formats as element types."""

import math

import bitlathe as bl
import bitlathe.lang as T
import ml_dtypes
import numpy as np
import pytest
from kernel_text import kernel_source, run
from reference import FORMATS, bits_of, on, short, to_host, values_of

# name: (the function in float64, the relative error allowed, the absolute one)
FUNCTIONS = {
    "exp2": (np.exp2, 3e-7, 2e-38),
    "exp": (np.exp, 1e-5, 2e-38),
    "log2": (np.log2, 3e-7, 3e-7),
    "log": (np.log, 4e-7, 3e-7),
    "sqrt": (np.sqrt, 6e-8, 0),
    "rsqrt": (lambda x: 1 / np.sqrt(x), 2e-7, 0),
    "round": (np.round, 0, 0),
    "floor": (np.floor, 0, 0),
    "sigmoid": (lambda x: 1 / (1 + np.exp(-x)), 1e-5, 2e-38),
    "tanh": (np.tanh, 2e-6, 0),
    "erf": (np.vectorize(math.erf), 2e-6, 2e-45),
    "sin": (np.sin, 0, 3e-7),
    "cos": (np.cos, 0, 3e-7),
}


def test_functions_are_as_accurate_as_the_docs_say(device):
    rng = np.random.default_rng(0)
    edges = [0, 1e-42, 1e-38, 0.25, 0.5, 1, 1.5, 2.5, 88, 89, 127.9, 128, 2**23 - 0.5, 2**23 + 1, np.inf, np.nan]
    x = np.float32([*edges, *rng.uniform(0, 4, 500), *rng.uniform(0, 130, 252), *10 ** rng.uniform(-30, 7, 256)])
    x = np.concatenate([x, -x])
    y = on(device, np.zeros((len(FUNCTIONS), len(x)), np.float32))
    lines = [f"T.copy(T.{name}(tile), y[{i}, block * 128])" for i, name in enumerate(FUNCTIONS)]
    body = "\n".join(["tile = T.read(x[block * 128], (128,))", *lines])
    run(
        kernel_source(body, "x: T.Tensor[T.float32, 1], y: T.Tensor[T.float32, 2]", "16, threads=64"),
        device,
        on(device, x),
        y,
    )
    for (name, (function, relative, absolute)), found in zip(FUNCTIONS.items(), to_host(y), strict=True):
        with np.errstate(all="ignore"):
            exact = function(x.astype(np.float64))
            exact = np.where(np.isinf(exact.astype(np.float32)), exact.astype(np.float32), exact)
        np.testing.assert_allclose(found, exact, relative, absolute, err_msg=name)


def test_reductions_keep_nan_and_widen(device):
    x = np.full((3, 64), 100, np.float32)
    x[1, 37] = np.nan
    body = """
        tile = T.read(x, (3, 64))
        T.copy(T.max(tile, axis=1), y[0, 0])
        T.copy(T.min(tile, axis=-1), y[0, 1])
        T.copy(T.sum(T.cast(tile, T.int8), axis=1), y[0, 2])
        T.copy(T.reduce(T.broadcast(T.indices((3, 64))[1], (3, 64)), either, 0, axis=1), y[0, 3])
    """
    y = on(device, np.zeros((3, 4), np.float32))
    parameters = "x: T.Tensor[T.float32, 2], y: T.Tensor[T.float32, 2]"
    run(kernel_source(body, parameters, before="def either(a, b):\n    return a | b"), device, on(device, x), y)
    np.testing.assert_array_equal(to_host(y), [[100, 100, 6400, 63], [np.nan, np.nan, 6300, 63], [100, 100, 6400, 63]])


@bl.kernel
def recode(packed: T.Tensor[T.uint8, 2], values: T.Tensor[T.float32, 2], again: T.Tensor[T.uint8, 2], name: T.const):
    """Reads the first array's codes into the second, after rounding that one's old values into the third."""
    codes, rounded = T.unpacked(packed, T.format(name)), T.unpacked(again, T.format(name))
    with T.grid(T.cdiv(values.shape[1], 64), threads=64) as block:
        T.copy(T.read(values[0, block * 64], (2, 64)), rounded[0, block * 64])
        T.copy(T.read(codes[0, block * 64], (2, 64), T.float32), values[0, block * 64])


def pack(codes, bits):
    planes = codes[..., None] >> np.arange(bits) & 1
    return np.packbits(planes.reshape(len(codes), -1).astype(np.uint8), axis=1, bitorder="little")


def unpack(packed, bits):
    return np.unpackbits(packed, axis=1, bitorder="little").reshape(len(packed), -1, bits) @ (1 << np.arange(bits))


def check_format(name, device):
    table, bits, rng = values_of(name), bits_of(name), np.random.default_rng(0)
    codes = np.arange(2 * 136).reshape(2, 136) % len(table)
    finite = table[np.isfinite(table)][: 3 if name == "ternary" else None].astype(np.float64)
    given = np.float32(
        rng.choice(finite, codes.shape) * rng.uniform(0.5, 1.5, codes.shape) + rng.normal(0, 0.01, codes.shape)
    )
    values, again = on(device, given.copy()), on(device, pack(codes * 0, bits))
    recode(on(device, pack(codes, bits)), values, again, name, device=device)
    np.testing.assert_array_equal(to_host(values), table[codes])
    errors = np.abs(table[unpack(to_host(again).astype(np.uint8), bits)] - given.astype(np.float64))
    np.testing.assert_allclose(errors, np.abs(given[..., None] - finite).min(axis=2), rtol=1e-6)


@pytest.mark.parametrize("name", [name for name in FORMATS if "float16" not in name], ids=short)
def test_each_code_is_read_and_each_value_is_rounded_to_the_nearest(name):
    check_format(name, "sim:sm_90")


@pytest.mark.parametrize("name", ["int3", "e3m2", "nf4"])
def test_formats_on_each_device(name, device):
    check_format(name, device)


def test_casts_to_and_from_the_floats_of_one_byte(device):
    x = np.float32([[0, -1.3, 0.002, 447, 1000, np.nan, 17, 19], [1, 0.3, 7, 2**-127, 2**127, np.nan, 2, 96]])
    body = """
        T.copy(T.cast(T.read(x[0], (8,), T.e4m3), T.float32), x[0])
        T.copy(T.cast(T.read(x[1], (8,), T.e8m0), T.float32), x[1])
    """
    found = on(device, x.copy())
    run(kernel_source(body, "x: T.Tensor[T.float32, 2]"), device, found)
    np.testing.assert_array_equal(to_host(found)[0], x[0].clip(-448, 448).astype(ml_dtypes.float8_e4m3fn).astype("f"))
    np.testing.assert_array_equal(to_host(found)[1], 2 ** np.floor(np.log2(x[1].astype(np.float64))))
