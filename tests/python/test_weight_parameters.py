"""Kernels that take a bl.Weight, against the reference decoder."""

import bitlathe as bl
import bitlathe.lang as T
import ml_dtypes
import numpy as np
import pytest
from reference import DTYPES, Case, is_nvidia, on, short, to_host
from test_matmul import SCHEMES


@bl.kernel
def tiles(w: T.Weight, y: T.Tensor[T.any, 2], top: T.int32, left: T.int32, BN: T.const = 32, BK: T.const = 256):
    with T.grid(T.cdiv(len(y), BN), threads=64) as n:
        for k in T.pipelined(T.cdiv(y.shape[1], BK)):
            T.copy(T.read(w[top + n * BN, left + k * BK], (BN, BK), y.dtype, fill=7), y[n * BN, k * BK])


def window(values, top, left, shape):
    return np.pad(values, 400, constant_values=7)[400 + top :, 400 + left :][: shape[0], : shape[1]]


def assert_tiles(device, case, dtype, top=0, left=0, **constants):
    w, values = case.make(device)
    y = on(device, np.zeros((case.n + 5, case.k + 8), DTYPES[dtype]))
    tiles(w, y, top, left, **constants)
    expected, epsilon = window(values, top, left, y.shape), float(ml_dtypes.finfo(DTYPES[dtype]).eps)
    if dtype == "float32" or not is_nvidia(device):
        np.testing.assert_array_equal(to_host(y), expected.astype(DTYPES[dtype]))
        return
    # A codebook's value is rounded before it is scaled. An offset may cancel most of that.
    is_listed = case.name.startswith(("codebook", "nf4"))
    near = (epsilon if is_listed else 2e-7) * np.abs(values).max() + 6e-8
    np.testing.assert_allclose(np.float32(to_host(y)), expected, rtol=0.51 * epsilon, atol=near)


@pytest.mark.parametrize("case", SCHEMES, ids=lambda case: "-".join(map(short, vars(case).values())))
def test_every_scheme_decodes(device, case):
    number = SCHEMES.index(case)
    if not is_nvidia(device) and number % 6 > 0:
        pytest.skip("other devices decode as Weight.dequantize does, so they take one scheme in six")
    assert_tiles(device, case, ("float16", "bfloat16")[number % 2])


@pytest.mark.parametrize(("top", "left"), [(16, 128), (-16, -128), (3, 0), (-1, 40)])
def test_a_window_may_start_anywhere(device, top, left):
    assert_tiles(device, Case(k=600, group=256, global_scale=True), "float16", top, left)


@pytest.mark.parametrize(("dtype", "BN", "BK"), [("float32", 16, 128), ("float16", 5, 24), ("bfloat16", 64, 128)])
def test_tiles_of_any_shape_and_type(device, dtype, BN, BK):
    assert_tiles(device, Case("uint3", zeros="whole"), dtype, BN=BN, BK=BK)


@bl.kernel
def rows_of(w: T.Weight, ids: T.Tensor[T.int32, 1], y: T.Tensor[T.float32, 2]):
    assert y.shape == (len(ids), w.shape[1])
    with T.grid(len(ids), threads=32) as line:
        for (column,) in T.parallel((256,)):
            y[line, column] = w.at(ids[line], column)


def test_single_elements(device):
    (w, values), ids = Case(shuffled=True).make(device), np.int32([39, 0, 17])
    rows_of(w, on(device, ids), y := on(device, np.zeros((3, 256), np.float32)))
    np.testing.assert_array_equal(to_host(y), values[ids])


def test_what_cannot_be_such_a_parameter():
    w, y = Case().make("cpu")[0], np.zeros((40, 256), np.float32)
    with pytest.raises(ValueError, match="w is packed for cpu, but the kernel is to run on sim:sm_90"):
        tiles(w, y, 0, 0, device="sim:sm_90")
    with pytest.raises(TypeError, match="w must be a Weight, not ndarray"):
        tiles(y, y, 0, 0)
    with pytest.raises(ValueError, match="w is a stack of shape"):
        tiles(bl.quantize(np.ones((2, 16, 128), "f"), "int4"), y, 0, 0)


def test_a_host_s_weight_can_be_inspected_for_a_card():
    w, y = Case().make("cpu")[0], np.zeros((40, 256), np.float16)
    assert "lop3" in tiles.compile(w, y, 0, 0, target="cuda:sm_90").source
