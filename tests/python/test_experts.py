import bitlathe as bl
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from reference import assert_product, is_nvidia, on, random_x, rounded, rounded_in_blocks, to_host


def stack(name="int4", shape=(5, 40, 256), group=...):
    sizes = 2.0 ** np.arange(shape[0]).reshape(-1, 1, 1).clip(max=3)
    w = bl.quantize(random_x(shape, "float32") * sizes, name, group)
    return w, w.dequantize()


def routes(tokens, top_k, experts, dtype=np.int64):
    """The first expert is popular, and the last has no tokens."""
    return np.random.default_rng(tokens).integers(-2, experts - 1, (tokens, top_k)).clip(0).astype(dtype)


def assert_routed(y, x, values, ids, bias=None):
    y, x = to_host(y), to_host(x)
    assert y.shape == (*ids.shape, values.shape[1])
    rows = x if x.ndim == 3 else x[:, None].repeat(ids.shape[1], 1)
    for expert in np.unique(ids):
        added = None if bias is None else to_host(bias)[expert]
        assert_product(y[ids == expert], rows[ids == expert], values[expert], added)


def assert_weighted(y, parts, factors):
    """Against the unweighted results, which are rounded as the GPU's parts are."""
    terms = to_host(parts).astype(np.float64) * to_host(factors).astype(np.float64)[..., None]
    bound = {"float32": 2.0**-21, "float16": 2.0**-10, "bfloat16": 2.0**-7}[to_host(y).dtype.name]
    assert (np.abs(to_host(y).astype(np.float64) - terms.sum(1)) <= bound * np.abs(terms).sum(1) + 1e-7).all()


@pytest.mark.parametrize(
    ("name", "dtype", "tokens", "shape"),
    [
        ("int4", "float16", 1, (5, 40, 256)),
        ("mxfp4", "bfloat16", 3, (5, 24, 96)),
        ("nvfp4", "bfloat16", 21, (5, 40, 144)),
        ("uint3", "float16", 70, (3, 17, 100)),
        ("nf4", "float32", 6, (4, 20, 128)),
        ("e4m3", "bfloat16", 40, (300, 16, 128)),
    ],
)
def test_each_pair_and_their_sums(device, name, dtype, tokens, shape):
    w, values = stack(name, shape)
    w, ids = w.to(device), routes(tokens, 2, shape[0], np.int32 if tokens % 2 else np.int64)
    bias, factors = on(device, random_x(shape[:2], dtype, 1)), on(device, random_x(ids.shape, "float32", 2))
    x = on(device, random_x((tokens, shape[2]), dtype))
    assert_routed(bl.experts(x, w, on(device, ids)), x, values, ids)
    x = on(device, random_x((tokens, 2, shape[2]), dtype))
    parts = bl.experts(x, w, on(device, ids), bias=bias)
    assert_routed(parts, x, values, ids, bias)
    assert_weighted(bl.experts(x, w, on(device, ids), factors, bias=bias), parts, factors)


@pytest.mark.parametrize(("tokens", "dtype"), [(1, "float16"), (9, "bfloat16"), (1100, "float32")])
def test_int8_activations_on_a_gpu(gpu, tokens, dtype):
    (w, values), ids, x = stack(shape=(3, 24, 256)), routes(tokens, 2, 3), random_x((tokens, 256), dtype)
    y = bl.experts(on(gpu, x), w.to(gpu), on(gpu, ids), activations="int8")
    assert_routed(y, np.multiply(*rounded(x, "int8"), dtype=np.float32), values, ids)


def test_requantized_experts_are_as_their_matrices(gpu):
    matrices, x = random_x((2, 24, 256), "float32") * [[[1]], [[8]]], random_x((170, 256), "float16")
    ids = np.arange(170).reshape(-1, 1) % 2
    y = to_host(bl.experts(on(gpu, x), bl.quantize(matrices, "int4").to(gpu), on(gpu, ids), activations="int8"))
    for expert, matrix in enumerate(matrices):
        alone = bl.matmul(on(gpu, x[expert::2].copy()), bl.quantize(matrix, "int4").to(gpu), activations="int8")
        np.testing.assert_allclose(y[expert::2, 0], to_host(alone), rtol=2**-10, atol=1e-4)


PLAN_TOKENS = [2, 9, 60]


@pytest.mark.parametrize("tokens", PLAN_TOKENS)
def test_every_plan(gpu, tokens):
    """The slow simulator runs a plan with the fewest tokens that have it, and always the best."""
    w, values = stack("uint4", (3, 72, 1024))
    w, ids, x = w.to(gpu), routes(tokens, 2, 3), on(gpu, random_x((tokens, values.shape[2]), "float16"))
    plans = {count: bl._core.plans(w._handle, 2 * count, "float16", False) for count in PLAN_TOKENS}
    earlier = {plan for count in plans if count < tokens and gpu != "cuda" for plan in plans[count]}
    for plan in set(plans[tokens]) - earlier | {plans[tokens][0]}:
        y = on(gpu, np.full((tokens, 2, 72), np.nan, np.float16))
        given = [bl._arrays.borrow("", array) for array in (x, on(gpu, ids), y)]
        bl._core.experts(given[0], w._handle, *given[1:], None, None, None, 0, plan, 0)
        assert_routed(y, x, values, ids)


@given(st.integers(0, 40), st.integers(1, 4), st.sampled_from([None, "int8"]))
def test_any_routes_and_strides_on_the_cpu(tokens, top_k, activations):
    w, values = stack()
    ids, x = routes(top_k, tokens, 5).T, random_x((256, tokens), "float32").T
    multiplied = rounded_in_blocks(x, np.arange(256) // 128) if activations else x
    assert_routed(bl.experts(x, w, ids, activations=activations), multiplied, values, ids)


@pytest.mark.parametrize("tokens", [2, 20])
def test_an_id_that_names_no_expert(device, tokens):
    (w, values), ids, x = stack(), routes(tokens, 2, 5), random_x((tokens, 256), "float16")
    ids[0, 1], ids[1, 0] = -1, 5
    if not is_nvidia(device):
        with pytest.raises(ValueError, match=r"expert_ids\[0, 1\] is -1"):
            bl.experts(on(device, x), w.to(device), on(device, ids))
        return
    y = to_host(bl.experts(on(device, x), w.to(device), on(device, ids)))
    assert np.isnan(y[(ids < 0) | (ids > 4)]).all()
    assert_routed(y[2:], x[2:], values, ids[2:])
    assert_routed(y[:1, :1], x[:1], values, ids[:1, :1])


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"x": np.ones((3, 128), "f")}, r"need \[3, 256\] or \[3, 2, 256\]"),
        ({"expert_ids": np.zeros((3, 2), "f")}, "int32 or int64"),
        ({"expert_ids": np.zeros(3, int)}, "tokens, top_k"),
        ({"routing_weights": np.ones((3, 3), "f")}, r"must have \[3, 2\]"),
        ({"bias": np.ones(40, "f")}, r"must have \[5, 40\]"),
        ({"w": bl.quantize(np.ones((40, 256)), "int4")}, "E, N, K"),
    ],
)
def test_wrong_arguments(change, words):
    with pytest.raises(bl.Error, match=words):
        bl.experts(**{"x": np.ones((3, 256), "f"), "w": stack()[0], "expert_ids": np.zeros((3, 2), int)} | change)


def test_too_many_experts_for_cuda():
    w = bl.quantize(np.ones((8193, 1, 16)), "int4")
    with pytest.raises(ValueError, match="8193 experts, but CUDA takes up to 8192"):
        bl.experts(np.ones((1, 16), "f2"), w.to("sim:sm_80"), np.zeros((1, 1), int))


@pytest.mark.parametrize("tokens", [1, 300])
def test_a_graph_follows_new_routes(torch_cuda, tokens):
    w, values = stack("mxfp4", (32, 2880, 320))
    w, x, ids = w.to("cuda"), on("cuda", random_x((tokens, 320), "bfloat16")), on("cuda", np.zeros((tokens, 4), int))
    graph = torch_cuda.cuda.CUDAGraph()
    with torch_cuda.cuda.graph(graph):
        y = bl.experts(x, w, ids)
    ids.copy_(on("cuda", new := routes(tokens, 4, 32)))
    graph.replay()
    assert_routed(y, x, values, new)


def test_out_must_not_overlap_x():
    w, x, ids = stack(shape=(2, 16, 16))[0], np.ones((1, 16), np.float32), np.zeros((1, 1), np.int32)
    given = [bl._arrays.borrow("", array) for array in (x, ids, x.reshape(1, 1, 16))]
    with pytest.raises(ValueError, match="out shares its memory with another argument"):
        bl._core.experts(given[0], w._handle, *given[1:], None, None, None, 0, None, 0)
