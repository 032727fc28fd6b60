"""A float32 x times weights that a GPU dequantizes into its workspace."""

import dataclasses

import bitlathe as bl
import ml_dtypes
import numpy as np
import pytest
from bitlathe import _core
from bitlathe._arrays import borrow
from conftest import python
from reference import K_QUANTS, Case, assert_product, on, random_x, to_host
from test_epilogue import assert_epilogue


def through_workspace(x, w, y, split=1, bias=None, activation=None, gated=False, residual=None):
    """In slabs of 128 rows."""
    plan = (6, 64, 8, 1, 8, split, 2, 1, 4)
    x_view, y_view, bias, residual = (None if a is None else borrow("", a) for a in (x, y, bias, residual))
    _core.matmul(x_view, w._handle, y_view, bias, None, False, 0, plan, None, 0, activation, gated, residual)
    return y


@pytest.mark.parametrize(
    "case",
    [
        Case("uint8", n=136, k=200, group=64, zeros="whole", shuffled=True),
        Case("e3m2", k=128, global_scale=True),
        Case("e3m2", k=128, zeros="whole"),
        Case("codebook:-3,0.125,1,15.5", k=128),
        Case("nf4", n=136, k=100, group=64, scales=np.float32),
        dataclasses.replace(K_QUANTS["Q4_K"], k=256),
    ],
    ids=lambda case: case.name,
)
def test_schemes(gpu, case):
    """A row of the identity shows each weight, so that no term can be missing."""
    w, values = case.make(gpu)
    x = np.concatenate([np.eye(16, case.k, 60, np.float32), random_x((5, case.k), "float32")])
    y = to_host(through_workspace(on(gpu, x), w, on(gpu, np.zeros((21, case.n), np.float32))))
    np.testing.assert_allclose(y[:16], values.T[60:76], rtol=2.0**-22)
    assert_product(y, x, values)


@pytest.mark.parametrize("name", ["int4", "nf4"])
def test_each_bit_of_x_counts_and_so_does_an_infinity(gpu, name):
    w = bl.Weight.from_codes(np.full((1, 16), 1 if name == "int4" else 15, np.uint8), name).to(gpu)
    x = np.zeros((17, 16), np.float32)
    x[:, 3] = [np.inf, -np.inf, np.nan, 3.4e38, *random_x(13, "float32")]
    y = through_workspace(on(gpu, x), w, on(gpu, np.zeros((17, 1), np.float32)))
    np.testing.assert_array_equal(to_host(y)[:, 0], x[:, 3])


@pytest.mark.parametrize("split", [1, 3])
def test_the_epilogue_in_a_ragged_batch(gpu, split):
    w, values = Case(n=134).make(gpu)
    x, bias = on(gpu, random_x((2, 17, 256), "float32")), on(gpu, random_x(134, "float32", 1))
    residual = on(gpu, random_x((2, 17, 67), "float16", 2))
    whole = on(gpu, np.full((2, 18, 68), 7, ml_dtypes.bfloat16))
    y = through_workspace(x, w, whole[:, :17, :67], split, bias, "silu", True, residual)
    assert_epilogue(y, x, values, bias, "silu", True, residual)
    assert (whole[:, 17] == 7).all() and (whole[:, :, 67] == 7).all()


def test_it_is_chosen_for_many_rows_and_warmed_up():
    source = """
        import bitlathe as bl, numpy as np, sys
        w, x = bl.quantize(np.ones((16, 128)), "nf4").to("sim:sm_90"), np.ones((33, 128), "f")
        bl.warmup(w, 16, "float32")
        bl.matmul(x, w, batch_invariant=True)
        print("many", file=sys.stderr, flush=True)
        bl.warmup(w, 33, "float32")
        print("warm", file=sys.stderr, flush=True)
        assert all((bl.matmul(x[:m], w, x[0, :16]) == 129).all() for m in (16, 17, 22, 33))
    """
    done = python(source, BITLATHE_LOG="ir")
    assert done.returncode == 0 and done.stderr.endswith("\nwarm\n"), done.stderr[-500:]
    assert ["gemm_dense" in part for part in done.stderr.split("\nmany\n")] == [False, True]


@pytest.mark.parametrize("name", ["int4", "nf4"])
@pytest.mark.parametrize(("m", "n", "k"), [(70, 1000, 4000), (1200, 5000, 16384)])
def test_long_sums_of_one_sign_do_not_drift(torch_cuda, name, m, n, k):
    """Tensor cores round towards zero, which the simulator does not show."""
    w = bl.quantize(abs(random_x((n, k), "float32")), name).to("cuda")
    x = torch_cuda.rand(m, k, device="cuda")
    expected = x.double() @ torch_cuda.from_dlpack(w.dequantize()).double().T
    assert ((bl.matmul(x, w) - expected).abs() <= 2.0**-19 * expected).all()
