"""Activations of 8 and 4 bits on GPUs."""

import dataclasses

import bitlathe as bl
import ml_dtypes
import numpy as np
import pytest
from bitlathe import _core
from bitlathe._arrays import borrow, result_like
from reference import (
    K_QUANTS,
    LEVELS,
    Case,
    assert_product,
    is_hopper,
    on,
    random_x,
    requantized,
    rounded,
    short,
    to_host,
)

CASES = [
    Case("int4", k=264),
    Case("uint4", k=264, zeros="whole", global_scale=True),
    Case("int8", group=None),
    Case("int4", group=None, global_scale=True),
    Case("int4", k=800, group=384),
    Case("int3", shuffled=True),
    Case("uint2"),
    Case("ternary"),
    Case("int7", zeros="whole"),
    Case("uint8", zeros="whole"),
    Case("e2m1", k=100, group=32),
    K_QUANTS["Q4_K"],
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: short(case.name))
@pytest.mark.parametrize(("activations", "m"), [("int8", 3), ("int8", 70), ("e4m3", 9), ("int4", 70)])
def test_on_the_fly_and_given(gpu, case, activations, m):
    w, values = case.make(gpu)
    x, bias = random_x((m, case.k), "float16"), on(gpu, random_x(case.n, "float32"))
    levels, scales = rounded(x, activations)
    exact = levels.astype(np.float32) * scales
    assert_product(bl.matmul(on(gpu, x), w, bias, activations, out_dtype="float32"), exact, values, bias)
    y = bl.matmul(on(gpu, levels), w, bias, x_scales=on(gpu, scales))
    assert to_host(y).dtype == np.float32
    assert_product(y, exact, values, bias)
    narrow = to_host(bl.matmul(on(gpu, x), w, bias, activations)).astype(np.float32)
    may_requantize = is_hopper(gpu) and m > 64
    assert np.linalg.norm(narrow - to_host(y)) < (1e-2 if may_requantize else 1e-3) * np.linalg.norm(narrow)


@pytest.fixture
def hopper(gpu):
    if not is_hopper(gpu):
        pytest.skip("only sm_90 requantizes weights")
    return gpu


@pytest.mark.parametrize(
    "case",
    [
        Case("int4", k=264),
        Case("uint4", group=32, zeros="whole", global_scale=True),
        Case("uint3", group=16, zeros="float", offsets=np.float32, scales=np.float32, global_scale=True),
        Case("uint1", offsets=np.float16),
        Case("int8", group=32),
        Case("binary"),
        Case("nf4", group=64, scales=np.float32, shuffled=True),
        Case("e2m1", group=16, scales=ml_dtypes.float8_e4m3fn, global_scale=True),
        *[dataclasses.replace(K_QUANTS[name], k=256) for name in ("Q4_K", "Q6_K", "IQ4_XS")],
    ],
    ids=lambda case: short(case.name),
)
def test_requantized_weights(hopper, case):
    w, values = case.make(hopper)
    x = random_x((70, case.k), "bfloat16")
    y = to_host(bl.matmul(on(hopper, x), w, activations="int8")).astype(np.float64)
    expected = np.multiply(*rounded(x, "int8"), dtype=np.float64) @ requantized(w, values).T
    np.testing.assert_allclose(y, expected, rtol=2**-8, atol=1e-6)


def test_every_requantizing_plan(hopper):
    """Their sums are integers, so all have the same bits unless K is split."""
    w, values = Case(k=1032 if hopper == "cuda" else 392).make(hopper)
    x = random_x((257, w.shape[1]), "float16")
    expected = np.multiply(*rounded(x, "int8"), dtype=np.float64) @ requantized(w, values).T
    plans, x = _core.plans(w._handle, 257, "requantized", False), on(hopper, x)
    for plan in plans if hopper == "cuda" else {plan[1:5]: plan for plan in plans}.values():
        y = result_like(x, 40, None)
        _core.matmul(
            borrow("x", x), w._handle, borrow("y", y), None, "int8", False, 0, plan, None, 0, None, False, None
        )
        np.testing.assert_allclose(to_host(y), expected, rtol=2**-10, atol=1e-5)


def test_a_group_of_zeros_with_a_large_scale_costs_no_precision(hopper):
    """GPTQ gives a dead group the range -1 to 1."""
    codes, tables = Case("uint4", zeros="whole").parts()
    codes[:, :128], tables["scales"][:, 0] = tables["zeros"][:, :1], 60000
    codes[3, 128:] = tables["zeros"][3, 1]
    w = bl.Weight.from_codes(codes, "uint4", group_size=128, **tables)
    shown = requantized(w.to(hopper), w.dequantize())
    assert not shown[:, :128].any() and not shown[3].any()


@pytest.mark.parametrize(("scales", "offsets"), [([1, 0.001], [-8, -0.008]), ([0, 0], [1e-37, 3e-37])])
def test_offsets_that_float16_could_not_cancel_stay_exact(hopper, scales, offsets):
    codes = np.tile(np.uint8([8] * 128 + list(range(16)) * 8), (16, 1))
    scales, offsets = np.float32([scales] * 16), np.float32([offsets] * 16)
    w = bl.Weight.from_codes(codes, "uint4", scales, offsets=offsets, group_size=128)
    y = bl.matmul(on(hopper, np.eye(256, dtype=ml_dtypes.bfloat16)), w.to(hopper), activations="int8")
    np.testing.assert_allclose(to_host(y).astype("f"), w.dequantize().T, rtol=2**-7, atol=1e-4 * abs(offsets).max())


def test_scales_that_are_powers_of_two_stay_exact(hopper):
    w, values = Case("e2m1", group=32, scales=ml_dtypes.float8_e8m0fnu).make(hopper)
    y = bl.matmul(on(hopper, np.eye(256, dtype=np.float16)), w, activations="int8")
    np.testing.assert_array_equal(to_host(y), values.T)


@pytest.mark.parametrize("card", ["gfx942", "dg2"])
@pytest.mark.parametrize(("activations", "m"), [("int8", 3), ("e4m3", 9), ("int4", 70)])
def test_on_other_makers_matrix_units(card, activations, m):
    test_on_the_fly_and_given(f"sim:{card}", CASES[1], activations, m)


def test_whole_sums_on_another_maker_s_matrix_unit():
    w, values = Case("int8", k=1100, group=None, scales=None).make("sim:gfx942")
    x = np.random.default_rng(0).integers(-128, 128, (5, 1100), np.int8)
    y = bl.matmul(x, w)
    assert y.dtype == np.int32 and (y == x @ np.int64(values).T).all()


@pytest.mark.parametrize("name", ["int4", "uint4", "int3", "uint1", "ternary", "e2m1", "e1m2", "e3m2", "e2m3", "e4m3"])
def test_every_code_beside_e4m3(gpu, name):
    """Each sum has one product, so even the short sums of FP8 tensor cores are exact."""
    w, values = Case(name, k=128, scales=None, zeros="whole" if name[0] == "u" else None).make(gpu)
    y = bl.matmul(on(gpu, np.eye(128, dtype=LEVELS["e4m3"][0])), w, out_dtype="float16")
    np.testing.assert_array_equal(to_host(y), values.T)


@pytest.mark.parametrize(("activations", "group"), [("int8", 128), ("int8", None), ("e4m3", 128)])
def test_every_narrow_plan(gpu, activations, group):
    w, values = Case(k=1032 if gpu == "cuda" else 520, group=group).make(gpu)
    x = on(gpu, rounded(random_x((129, w.shape[1]), "float32"), activations)[0])
    plans = _core.plans(w._handle, 129, activations, False)
    for plan in plans:
        y = result_like(x, 40, "float32" if activations == "int8" else "float16")
        _core.matmul(borrow("x", x), w._handle, borrow("y", y), None, None, False, 0, plan, None, 0, None, False, None)
        if activations == "int8":
            assert_product(y, x, values)
        else:
            exact, weights = to_host(x).astype(np.float64), values.T.astype(np.float64)
            assert (np.abs(to_host(y) - exact @ weights) <= 2.0**-12 * (np.abs(exact) @ np.abs(weights))).all()


@pytest.mark.parametrize("size", [1e-37, 1e-20, 1e30])
def test_rounding_does_not_depend_on_the_size_of_x(gpu, size):
    w = bl.Weight.from_codes(np.eye(128, dtype=np.uint8), "uint1").to(gpu)
    x = random_x((3, 128), "float32") * np.float32(size)
    levels, scales = rounded(x, "int8")
    np.testing.assert_array_equal(to_host(bl.matmul(on(gpu, x), w, activations="int8")), levels * scales)


@pytest.mark.parametrize("name", ["int2", "int4", "int8", "uint7"])
def test_int32_results_of_many_tokens(gpu, name):
    w, values = Case(name, k=700, group=None, scales=None).make(gpu)
    x = np.random.default_rng(0).integers(-128, 128, (70, 700), np.int8)
    y = to_host(bl.matmul(on(gpu, x), w))
    assert y.dtype == np.int32
    np.testing.assert_array_equal(y, x @ values.T.astype(np.int64))


@pytest.mark.parametrize("m", [2, 70])
def test_integer_sums_are_exact_past_float32(gpu, m):
    rng = np.random.default_rng(0)
    codes, x = rng.integers(200, 256, (16, 1500), np.uint8), rng.integers(100, 128, (m, 1500), np.int8)
    y = to_host(bl.matmul(on(gpu, x), bl.Weight.from_codes(codes, "uint8").to(gpu)))
    assert y.dtype == np.int32 and y.min() > 2**24
    np.testing.assert_array_equal(y, x.astype(np.int64) @ codes.T)


@pytest.mark.parametrize("m", [3, 70])
def test_zero_and_nan_rows(gpu, m):
    w, _ = Case().make(gpu)
    x = random_x((m, 256), "bfloat16")
    x[0], x[1, 7] = 0, np.nan
    y = to_host(bl.matmul(on(gpu, x), w, activations="int8")).astype(np.float32)
    assert (y[0] == 0).all() and np.isnan(y[1]).all() and np.isfinite(y[2:]).all()


@pytest.mark.parametrize("m", [3, 70])
def test_a_nan_among_given_e4m3(gpu, m):
    x = np.ones((m, 256), LEVELS["e4m3"][0])
    x[1, 7] = np.nan
    y = to_host(bl.matmul(on(gpu, x), Case().make(gpu)[0], out_dtype="float16"))
    assert np.isnan(y[1]).all() and np.isfinite(np.delete(y, 1, 0)).all()


def test_what_does_not_go_together():
    w, x = Case().make("sim:sm_90")[0], np.ones((3, 256), np.int8)
    for call, words in [
        (lambda: bl.matmul(x, w, out_dtype="int32"), "an int32 result needs"),
        (lambda: bl.matmul(x, w, activations="e4m3"), "x is already int8"),
        (lambda: bl.matmul(x.astype(np.float32), w.to("cpu"), activations="int4"), "on cpu it must be None or 'int8'"),
        (lambda: bl.matmul(x, w, x_scales=np.ones(2, np.float32)), r"x_scales has shape \[2\]"),
        (lambda: bl.matmul(x.astype(np.float16), w, x_scales=np.ones(3, np.float32)), "but x is float16"),
        (lambda: bl.matmul(x, w.to("cpu")), "x is int8, but on cpu"),
    ]:
        with pytest.raises(bl.Error, match=words):
            call()
