"""Bias, activation, gating, residual and the folded RMS norm, on every device and in every kind of plan."""

import math

import bitlathe as bl
import ml_dtypes
import numpy as np
import pytest
from bitlathe import _core
from bitlathe._arrays import borrow
from bitlathe.errors import InvalidType, InvalidValue
from hypothesis import given
from hypothesis import strategies as st
from reference import DTYPES, Case, has_matrix_units, is_nvidia, on, product_and_bound, random_x, to_host

FUNCTIONS = {
    None: lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "relu2": lambda x: np.maximum(x, 0) ** 2,
    "silu": lambda x: x / (1 + np.exp(-x)),
    "gelu": lambda x: x / 2 * (1 + np.vectorize(math.erf)(x / math.sqrt(2))),
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "swiglu_oai": lambda x: np.minimum(x, 7) / (1 + np.exp(-1.702 * np.minimum(x, 7))),
}


def assert_epilogue(y, x, values, bias=None, activation=None, gated=False, residual=None):
    """The product's bound goes through the epilogue by the function's slope."""
    y, function = to_host(y), FUNCTIONS[activation]
    product, bound = product_and_bound(y.dtype, x, values, bias)
    expected = function(product)
    bound = np.maximum(abs(function(product + bound) - expected), abs(function(product - bound) - expected))
    bound += 1e-5 * abs(expected) + 1e-6 * abs(product)
    if gated:
        up, up_bound = product[..., 1::2], product_and_bound(y.dtype, x, values, bias)[1][..., 1::2]
        up = np.clip(up, -7, 7) + 1 if activation == "swiglu_oai" else up
        expected, bound = expected[..., ::2], bound[..., ::2]
        expected, bound = expected * up, bound * (abs(up) + up_bound) + abs(expected) * up_bound
    if residual is not None:
        bound += 2.0**-23 * abs(expected)
        expected = expected + to_host(residual).astype(np.float64)
    limits = ml_dtypes.finfo(y.dtype)
    bound += 0.51 * float(limits.eps) * abs(expected) + float(limits.smallest_subnormal)
    assert y.shape == expected.shape
    assert (abs(y.astype(np.float64) - expected) <= bound).all()


@pytest.mark.parametrize("activation", FUNCTIONS)
@pytest.mark.parametrize(("m", "n", "gated"), [(1, 42, True), (5, 43, False), (70, 64, True)])
def test_each_activation(device, activation, m, n, gated):
    w, values = Case(n=n).make(device)
    x, bias = on(device, random_x((m, 256), "float16")), on(device, random_x(n, "float32", 1))
    residual = on(device, random_x((m, n // 2 if gated else n), "bfloat16", 2))
    y = bl.matmul(x, w, bias, activation=activation, gated=gated, residual=residual)
    assert y.dtype == x.dtype
    assert_epilogue(y, x, values, bias, activation, gated, residual)


@pytest.mark.parametrize("activation", FUNCTIONS)
def test_activations_over_their_whole_range(device, activation):
    points = np.float32([0, 1e-30, 1e-3, 0.3, 0.4, 1, 3, 6, 20, 90, 200, 1e4, 1e12])
    points = np.concatenate([points, -points, [np.nan]]).astype(np.float32)
    w = bl.Weight.from_codes(np.zeros((len(points), 16), np.uint8), "int4").to(device)
    x = on(device, np.ones((1, 16), np.float16))
    y = to_host(bl.matmul(x, w, on(device, points), activation=activation, out_dtype="float32"))[0]
    with np.errstate(over="ignore"):
        np.testing.assert_allclose(y, FUNCTIONS[activation](np.float64(points)), rtol=2e-5, atol=1e-6)


@pytest.mark.parametrize(("dtype", "activations"), [("float32", None), ("bfloat16", None), ("float16", "int8")])
@pytest.mark.parametrize("m", [2, 130])
def test_every_way_of_x(device, dtype, activations, m):
    case = Case("uint4", n=272, zeros="whole", global_scale=True)
    w, _ = case.make(device)
    x, residual = on(device, random_x((m, 256), dtype)), on(device, random_x((m, 136), dtype, 2))
    y = bl.matmul(x, w, activations=activations, activation="silu", gated=True, residual=residual)
    assert_epilogue(y, *case.operands(device, x, activations, w), None, "silu", True, residual)


def kinds_of_plans(w, m):
    """One for each kernel, number of row tiles, and way to split K."""
    plans = _core.plans(w._handle, m, "float16", False)
    return {(plan[0], plan[4], plan[3] > 1, plan[5] > 1): plan for plan in reversed(plans)}.values()


@pytest.mark.parametrize(
    ("m", "case", "dtype", "activation", "gated"),
    [(m, Case(n=80, k=1024), "float16", "relu", True) for m in (1, 16, 40)]
    + [(m, Case(n=72, k=512), "bfloat16", None, False) for m in (16, 40, 130)],
)
def test_a_residual_in_place_with_every_plan_kind(gpu, m, case, dtype, activation, gated):
    w, values = case.make(gpu)
    x, before = on(gpu, random_x((m, case.k), dtype)), random_x((m, case.n // 2 if gated else case.n), dtype, 1)
    for plan in kinds_of_plans(w, m):
        y = on(gpu, before.copy())
        arrays = borrow("x", x), w._handle, borrow("y", y)
        _core.matmul(*arrays, None, None, False, 0, plan, None, 0, activation, gated, borrow("y", y))
        assert_epilogue(y, x, values, None, activation, gated, before)


def in_norm(x, w, y, plan=None, residual=None, weight=None, normed=None, squares=None, x_squares=None):
    arrays = [None if array is None else borrow("", array) for array in (residual, weight, normed, squares, x_squares)]
    _core.matmul_in_norm(borrow("x", x), w._handle, borrow("y", y), *arrays, 1e-2, plan)


@pytest.mark.parametrize(("m", "width"), [(1, 96), (3, 44), (16, 288), (40, 96)])
def test_a_folded_rms_norm(device, m, width):
    (first, before), (second, after) = Case(n=width, k=512).make(device), Case(n=24, k=width, group=None).make(device)
    x, stream = on(device, random_x((m, 512), "float16")), random_x((m, width), "float32", 1)
    factors = random_x((1, width), "bfloat16", 2)
    for plan in kinds_of_plans(first, m) if is_nvidia(device) else [None]:
        y, normed = on(device, stream.copy()), on(device, np.zeros((m, width), np.float16))
        squares = on(device, np.full((m, -(-width // 8)), np.nan, np.float32))
        in_norm(x, first, y, plan, y, on(device, factors), normed, squares)
        expected, bound = product_and_bound(np.dtype(np.float16), x, before, None)
        assert (abs(to_host(y) - (expected + stream)) <= bound + 1e-6).all()
        np.testing.assert_array_equal(to_host(normed), np.float16(to_host(y) * np.float32(factors)))
        np.testing.assert_allclose(to_host(squares).sum(1), (np.float64(to_host(y)) ** 2).sum(1), rtol=1e-6)

    rms = np.sqrt((np.float64(to_host(y)) ** 2).mean(1, keepdims=True) + 1e-2)
    expected, bound = product_and_bound(np.dtype(np.float16), normed, after, None)
    for plan in kinds_of_plans(second, m) if is_nvidia(device) else [None]:
        result = on(device, np.zeros((m, 24), np.float32))
        in_norm(normed, second, result, plan, x_squares=squares)
        assert (abs(to_host(result) * rms - expected) <= bound + 2e-6 * abs(expected)).all()


@pytest.mark.parametrize("layout", ["itself", "x", "broadcast", "transposed", "ragged"])
def test_residuals_of_any_strides(device, layout):
    w, values = Case(n=64, k=64, group=None).make(device)
    before = random_x((2, 3, 64), "float16")
    x, out = on(device, before.copy()), on(device, random_x((2, 3, 64), "float16", 1))
    whole = on(device, random_x((64, 4, 64), "float32", 2))
    residual = {
        "itself": out,
        "x": x,
        "broadcast": whole[:1, :1].expand(2, 3, 64)
        if device == "cuda"
        else np.broadcast_to(to_host(whole)[0, 0], out.shape),
        "transposed": whole[:, :3, :2].swapaxes(0, 2),
        "ragged": whole[:2, :3],
    }[layout]
    added = to_host(residual).copy()
    y = bl.matmul(x, w, residual=residual, out=x if layout == "x" else out)
    assert_epilogue(y, before, values, residual=added)


@given(
    st.integers(1, 40),
    st.integers(1, 150),
    st.sampled_from(list(FUNCTIONS)),
    st.booleans(),
    st.booleans(),
    st.sampled_from(list(DTYPES)),
)
def test_any_epilogue_on_the_cpu(m, n, activation, gated, has_residual, dtype):
    w, values = Case(n=2 * n if gated else n, k=48, group=16).make("cpu")
    x, bias = random_x((m, 48), dtype), random_x(w.shape[0], dtype, 1)
    residual = random_x((m, n), dtype, 2) if has_residual else None
    y = bl.matmul(x, w, bias, activation=activation, gated=gated, residual=residual)
    assert_epilogue(y, x, values, bias, activation, gated, residual)


def test_an_8_bit_x_with_an_epilogue_gives_floats(device):
    if not has_matrix_units(device):
        pytest.skip("only a GPU takes an x of 8 bits")
    w, values = Case(scales=None).make(device)
    x = np.random.default_rng(0).integers(-127, 128, (3, 256)).astype(np.int8)
    y = to_host(bl.matmul(on(device, x), w, activation="relu"))
    assert y.dtype == np.float32
    np.testing.assert_array_equal(y, np.maximum(x @ values.T, 0))


@pytest.mark.parametrize("shape", [(37, 64), (3, 20, 64), (9000, 256)])
def test_interleaving_takes_a_row_of_each_in_turn(shape):
    parts = [bl.quantize(random_x(shape, dtype, seed), "uint3", 32) for seed, dtype in enumerate(DTYPES)]
    expected = np.stack([part.dequantize() for part in parts], -2).reshape(*shape[:-2], -1, shape[-1])
    np.testing.assert_array_equal(bl.concat(parts, interleave=True).dequantize(), expected)


def test_refusals():
    w, x, out = Case(n=6).make("cpu")[0], random_x((4, 256), "float32"), np.zeros((5, 6), np.float32)
    for options, error, words in [
        ({"activation": "int8"}, InvalidValue, "one of identity, relu, silu.*use `activations`"),
        ({"activation": ""}, InvalidValue, "must be None or one of"),
        ({"gated": "silu"}, InvalidType, "`activation` names the function"),
        ({"activation": np.tanh}, InvalidType, "activation must be"),
        ({"residual": out}, InvalidValue, r"residual has shape \[5, 6\] but the result has shape \[4, 6\]"),
        ({"residual": out[1:], "out": out[:4]}, InvalidValue, "not the same array"),
        ({"residual": np.zeros((4, 6), int)}, InvalidType, "residual is int64"),
        ({"gated": True, "out": out[:4]}, InvalidValue, r"the result has shape \[4, 3\]"),
    ]:
        with pytest.raises(error, match=words):
            bl.matmul(x, w, **options)
    with pytest.raises(InvalidValue, match="pairs of rows.*N is 5"):
        bl.matmul(x, Case(n=5).make("cpu")[0], gated=True)
    with pytest.raises(InvalidValue, match="one shape"):
        bl.concat([w, Case(n=5).make("cpu")[0]], interleave=True)


def test_a_recorded_gated_mlp_follows_its_bindings():
    (gate_up, first), (down, second) = Case(n=512).make("cpu"), Case(n=256).make("cpu")
    x, other = random_x((2, 256), "float32"), random_x((2, 256), "float32", 1)
    with bl.record("cpu") as commands:
        inner = bl.matmul(x, gate_up, activation=" SiLU", gated=True)
        y = bl.matmul(inner, down, residual=x)
    assert len(commands) == 2
    commands.submit(bind=[(x, other)]).wait()
    assert_epilogue(inner, other, first, None, "silu", True)
    assert_epilogue(y, inner, second, residual=other)


def test_pytorch_sees_the_epilogue():
    torch = pytest.importorskip("torch")
    w, values = Case().make("cpu")
    x, residual = torch.randn(3, 256, requires_grad=True), torch.randn(3, 40, requires_grad=True)
    bl.matmul(x, w, residual=residual).sum().backward()
    assert (residual.grad == 1).all()
    np.testing.assert_allclose(x.grad, np.tile(values.sum(0), (3, 1)), atol=1e-5)
    with pytest.raises(InvalidValue, match="no gradient through `activation`"):
        bl.matmul(x, w, activation="relu").sum().backward()

    def gated(x, residual):
        return bl.matmul(x, w, activation="gelu", gated=True, residual=residual)

    y = torch.compile(gated, fullgraph=True, backend="aot_eager")(x, residual[:, :20])
    assert_epilogue(y.detach(), x.detach(), values, None, "gelu", True, residual.detach()[:, :20])
    with pytest.raises(InvalidValue, match="no gradient through `activation`"):
        y.sum().backward()
