"""Rows looked up in a packed weight."""

import bitlathe as bl
import numpy as np
import pytest
from bitlathe.errors import InvalidType, InvalidValue
from hypothesis import given
from hypothesis import strategies as st
from reference import DTYPES, K_QUANTS, Case, on, to_host
from test_saving import CASES


def ids_on(device, ids):
    return pytest.importorskip("torch").from_numpy(ids).cuda() if device == "cuda" else ids


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "case", [K_QUANTS["Q6_K"], Case("nf4", k=1100, zeros="float", shuffled=True, global_scale=True)]
)
def test_rows_are_the_rounded_values(device, case, dtype):
    w, values = case.make(device)
    ids = np.random.default_rng(0).integers(0, case.n, (2, 5, 3), np.int32 if dtype == "float16" else np.int64)
    for view in (lambda a: a, lambda a: a[:, :3, ::2], lambda a: a[1, 2, 1, ...], lambda a: a[:0]):
        rows = bl.embedding(view(ids_on(device, ids)), w, dtype)
        np.testing.assert_array_equal(to_host(rows), values[view(ids)].astype(DTYPES[dtype]), strict=True)


@given(CASES, st.lists(st.integers(0, 5), max_size=9))
def test_any_scheme(case, ids):
    w, values = case.make("cpu")
    np.testing.assert_array_equal(bl.embedding(np.array(ids, int), w), values[ids])


@pytest.mark.parametrize("bad", [-1, 40, 2**32])
def test_an_id_out_of_range(device, bad):
    w, values = Case().make(device)
    if device != "cuda":
        with pytest.raises(InvalidValue, match="rows are 0 to 39"):
            bl.embedding(np.array([3, bad]), w)
        return
    rows = to_host(bl.embedding(ids_on(device, np.array([3, bad])), w))
    assert (rows[0] == values[3]).all() and np.isnan(rows[1]).all()


def test_refusals(device):
    w = Case().make(device)[0]
    with pytest.raises(InvalidType, match="int32 or int64"):
        bl.embedding(on(device, np.zeros(2, "f")), w)
    with pytest.raises(InvalidType, match="out_dtype is int8"):
        bl.embedding(ids_on(device, np.zeros(2, int)), w, "int8")
    with pytest.raises(InvalidValue, match=r"takes a weight \[N, K\]"):
        bl.embedding(np.zeros(2, int), bl.quantize(np.ones((2, 16, 32)), "int4"))


def test_a_recorded_lookup_reads_its_ids_when_it_runs():
    (w, values), ids = Case().make("cpu"), np.array([1, 2])
    with bl.record("cpu") as commands:
        rows = bl.embedding(ids, w, "float16")
    ids[:] = 7, 0
    commands.submit().wait()
    np.testing.assert_array_equal(rows, np.float16(values[[7, 0]]))


def test_the_module_follows_its_model_and_compiles():
    torch = pytest.importorskip("torch")
    w, values = Case().make("cpu")
    module = bl.nn.Embedding(w, scale=2).to(torch.bfloat16)
    expected = torch.from_numpy(values[[[3, 9]]]).bfloat16() * 2
    for run in (module, torch.compile(module, fullgraph=True, backend="aot_eager")):
        assert torch.equal(run(torch.tensor([[3, 9]])), expected)


def test_tied_layers_stay_tied_on_another_device(torch_cuda):
    w = Case().make("cpu")[0]
    first, last = torch_cuda.nn.Sequential(bl.nn.Embedding(w), bl.nn.Linear(w)).cuda()
    assert first.packed is last.packed and last.weight.device == "cuda:0"
