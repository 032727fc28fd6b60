import bitlathe as bl
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from reference import CODEBOOKS, FLOATS, INTEGERS, OCP, Case, bits_of, decode, on, random_x, short, to_host, values_of


@given(
    st.sampled_from(INTEGERS[1:]),
    st.integers(1, 20),
    st.integers(1, 200),
    st.none() | st.integers(16, 99),
    st.integers(-30, 30),
)
def test_quantize_is_within_half_a_step(name, n, k, group, exponent):
    a = random_x((n, k), "float32") * np.float32(10.0**exponent)
    error = np.abs(bl.quantize(a, name, group).dequantize() - a)
    for first in range(0, k, group or k):
        part = a[:, first : first + (group or k)]
        if name.startswith("u"):
            step = (part.max(1, initial=0) - part.min(1, initial=0)) / (2 ** bits_of(name) - 1)
        else:
            step = np.abs(part).max(1) / (2 ** (bits_of(name) - 1) - 1)
        assert (error[:, first : first + (group or k)] <= 0.51 * step[:, None]).all()


@pytest.mark.parametrize("name", [*FLOATS, *CODEBOOKS[2:], "nf4"], ids=short)
def test_quantize_picks_the_nearest_value(name):
    values = values_of(name)[np.isfinite(values_of(name))]
    a = np.random.default_rng(0).choice(values, (1, 500)) * np.random.default_rng(1).uniform(0.5, 1, 500).astype(
        np.float32
    )
    a[0, :2] = values.min(), values.max()  # so the scale is 1
    error = np.abs(bl.quantize(a, name, None).dequantize() - a)
    np.testing.assert_allclose(error[0], np.abs(a.T - values).min(1), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(("name", "element"), [("mxfp4", "e2m1"), ("mxfp6", "e3m2"), ("mxfp8", "e4m3")])
def test_mx_formats_follow_ocp(name, element):
    a = random_x((6, 32), "bfloat16").astype(np.float32) * np.float32([[1e-20], [1e-3], [1], [3], [1e9], [0]])
    largest = float(ml_dtypes.finfo(OCP[element]).max)
    scales = 2.0 ** (np.frexp(np.abs(a).max(1, keepdims=True))[1] - np.frexp(largest)[1])
    expected = np.clip(a / scales, -largest, largest).astype(OCP[element]).astype(np.float64) * scales
    np.testing.assert_array_equal(bl.quantize(a.reshape(2, 96), name).dequantize(), expected.reshape(2, 96))


@pytest.mark.parametrize(
    ("name", "most"),
    [("uint1", 0.62), ("binary", 0.62), ("ternary", 0.45), ("nvfp4", 0.1), ("float16", 3e-4), ("bfloat16", 2e-3)],
)
def test_the_error_on_normal_weights(name, most):
    a = random_x((64, 256), "float32") / 50
    assert np.linalg.norm(bl.quantize(a, name).dequantize() - a) < most * np.linalg.norm(a)


@pytest.mark.parametrize("name", [*INTEGERS, "binary", "ternary", "e2m1", "e5m2", "nf4", "float16"])
def test_zero_and_constant_groups(name):
    a = np.repeat(np.float32([[0, 3, -0.5]]), 16, axis=1)
    np.testing.assert_allclose(bl.quantize(a, name, 16).dequantize(), a, rtol=2**-7, atol=0)


def test_quantize_reads_any_dtype_and_strides(device):
    place = "cuda" if device == "cuda" else "cpu"
    a = random_x((64, 40), "float16")
    w = bl.quantize(on(place, a).T, "int4", 32).to(device)
    assert (w.shape, w.dtype, w.device) == ((40, 64), "int4", device + ":0" * (device in ("cuda", "opencl")))
    np.testing.assert_array_equal(to_host(w.dequantize()), bl.quantize(a.T.astype(np.float64), "int4", 32).dequantize())


def test_weights_of_many_slabs_and_experts(device):
    rng = np.random.default_rng(0)
    codes, scales = rng.integers(0, 8, (2, 41, 33000), np.uint8), rng.random((2, 6, 1), np.float32)
    w = bl.Weight.from_codes(codes, "int3", scales, block_rows=8, global_scale=[1, 2]).to(device)
    expected = decode(codes, "int3") * scales.repeat(8, axis=1)[:, :41] * np.float32([1, 2])[:, None, None]
    np.testing.assert_array_equal(to_host(w.dequantize()), expected)


def test_groups_that_g_idx_leaves_empty_or_uneven(device):
    g_idx, scales = np.int64([2] * 47 + [0]), np.float32([[1, 5, 3]])
    w = bl.Weight.from_codes(np.ones((1, 48), np.uint8), "uint1", scales, group_size=16, g_idx=g_idx).to(device)
    np.testing.assert_array_equal(to_host(w.dequantize()), scales[:, g_idx])
    assert to_host(bl.matmul(on(device, np.ones(48, np.float16)), w)) == 142


@pytest.mark.parametrize("zero", [0, 15, 16, -1, 300.25, 1e-3])
def test_any_zero_point_is_kept(zero):
    w = bl.Weight.from_codes(np.arange(16, dtype=np.uint8)[None], "uint4", zeros=[[zero]])
    np.testing.assert_array_equal(w.dequantize()[0], np.arange(16, dtype=np.float32) - np.float32(zero))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e8m0fnu])
def test_every_finite_scale_is_read_exactly(device, dtype):
    size = np.dtype(dtype).itemsize
    scales = np.arange(0, 256**size, 1 if size == 1 else 127).astype(f"u{size}").view(dtype)
    scales = scales[np.isfinite(scales.astype(np.float32))]
    w = bl.Weight.from_codes(np.ones((len(scales), 16), np.uint8), "uint1", scales).to(device)
    y = bl.matmul(on(device, np.eye(1, 16, dtype=np.float16)), w, out_dtype="float32")
    np.testing.assert_array_equal(to_host(y)[0], scales.astype(np.float32))


@pytest.mark.parametrize("name", ["uint1", "int3", "uint4"])
def test_a_packed_weight_is_hardly_larger_than_its_numbers(name):
    for device, int8_scale in (("cpu", 0), ("sim:sm_90", 4)):  # an H100 keeps a float32 a row, to requantize by
        w, _ = Case(name, 2048, 256, zeros="whole").make(device)
        assert w.nbytes <= 1.02 * (2048 * 256 * bits_of(name) / 8 + 2048 * (2 * 3 + int8_scale))


def test_names_may_be_typed_loosely():
    w = bl.quantize(np.ones((1, 16)), " INT4 ").to("CPU")
    assert (w.dtype, w.device) == ("int4", "cpu")
    assert w.dequantize().flags.writeable


@pytest.mark.parametrize("name", ["int2", "uint2", "int4", "uint4", "int8", "nf4", "e2m1", "mxfp4", "nvfp4", "ternary"])
def test_the_search_makes_no_group_worse(name):
    a = np.random.default_rng(0).standard_t(5, (64, 256)).astype(np.float32)
    a[0], a[1], a[2] = 0, np.abs(a[1]), -1
    group = 16 if name == "nvfp4" else 32
    plain, searched = (
        ((bl.quantize(a, name, group, search=search).dequantize() - a).astype(float) ** 2).reshape(-1, group).sum(1)
        for search in (False, True)
    )
    assert (searched <= plain * (1 + 1e-4)).all() and searched.sum() < 0.99 * plain.sum()
