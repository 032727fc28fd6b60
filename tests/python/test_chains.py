"""Two products as one kernel, as in attention."""

import bitlathe as bl
import numpy as np
import pytest
from onnx import TensorProto
from onnx_graphs import Net, assert_agrees, check, check_each, expected_of, kernels_of


def two_products(net, between, rows=21, length=21, width=8, heads=(2,)):
    """`between` gives the weights, and any more outputs."""
    q, k = (net.input(name, net.normal(*heads, count, 24)) for name, count in (("q", rows), ("k", length)))
    weights, *more = between(net, net.Div(net.Einsum(q, k, equation="...id,...jd->...ij"), 5.0))
    return net.save(net.MatMul(weights, net.input("v", net.normal(*heads, length, width))), *more)


def masked(rows, length):
    def between(net, scores):
        seen = net.input("seen", (net.normal(rows, length) > 0) | (np.arange(length) == length - 1))
        return [net.Softmax(net.Where(seen, scores, -np.inf))]

    return between


@pytest.mark.parametrize(("rows", "length", "width", "heads"), [(70, 64, 32, (2, 1)), (7, 275, 70, ())])
def test_attention(rows, length, width, heads, device, tmp_path):
    net = Net(tmp_path)
    path = two_products(net, masked(rows, length), rows, length, width, heads)
    check(path, net.inputs, device)
    if device != "cpu":
        check(path, net.inputs, device, 1e-2, dtype="float16")
    kinds = [kernel["kind"] for kernel in kernels_of(path, "--device", device)]
    assert kinds == ["loops"] * (device == "cpu") + ["chain"]  # a CPU transposes the mask


@pytest.mark.parametrize("has_softmax", [True, False])
def test_a_cluster_shares_the_keys(has_softmax, gpu, tmp_path):
    """Some blocks have no keys, or only hidden ones, and the rows' peaks lie far apart in the others."""
    net = Net(tmp_path)
    q, k, v = net.input("q", net.normal(3, 16)), *(net.input(name, net.normal(1, 16), ["n", 16]) for name in "kv")
    scores = net.Add(net.Einsum(q, k, equation="id,jd->ij"), net.input("bias", net.normal(3, 1), [3, "n"]))
    model = bl.compile_model(net.save(net.MatMul((net.Softmax if has_softmax else net.Relu)(scores), v)), gpu)
    for length in (300, 257, 512):
        bias = net.normal(3, length) + np.float32([[0.3], [-0.3], [0]]) * np.arange(length, dtype=np.float32)
        bias[2, :200] = -np.inf
        inputs = net.inputs | {"k": net.normal(length, 16), "v": net.normal(length, 16), "bias": bias}
        assert_agrees(model.run(inputs), expected_of(net.path, inputs))
    (kernel,) = kernels_of(net.path, "--device", "sim:sm_90", "--dim", "n=512")
    assert "cluster=8" in kernel["source"]


@pytest.mark.parametrize("keeps_keys", [False, True])
def test_a_gpu_makes_queries_keys_and_values_in_one_product(keeps_keys, gpu, tmp_path):
    net = Net(tmp_path)
    x = net.input("x", net.normal(2, 5, 24), ["batch", "n", 24])
    q, k, v = net.linear(x, 24, 16), net.MatMul(x, net.normal(24, 16)), net.Mul(net.normal(32), net.linear(x, 24, 32))
    heads = [net.Transpose(net.Reshape(part, [0, 0, 2, -1]), perm=[0, 2, 1, 3]) for part in (q, k, v)]
    scores = net.MatMul(net.Mul(heads[0], 0.125), net.Transpose(heads[1], perm=[0, 1, 3, 2]))
    path = net.save(net.MatMul(net.Softmax(scores), heads[2]), *[k] * keeps_keys)
    check_each(path, ({"x": net.normal(batch, n, 24)} for batch, n in [(2, 5), (3, 7), (2, 6)]), gpu)
    kernels = kernels_of(path, "--device", "sim:sm_90", "--dim", "n=5")
    widths = [kernel["sizes"][2] for kernel in kernels if kernel["kind"] == "product"]
    assert widths == ([48, 16] if keeps_keys else [64])


@pytest.mark.parametrize("widens_early", [False, True])
def test_projections_in_two_types_stay_apart(widens_early, tmp_path):
    """The second leaves the range of float16."""
    net = Net(tmp_path)
    x, w = net.input("x", np.float16(net.normal(5, 16))), np.float16(net.normal(16, 16))
    narrow = net.MatMul(x, np.float16(net.normal(16, 16)))
    if widens_early:
        wide = net.MatMul(net.Cast(x, to=TensorProto.FLOAT), np.float32(w) * 1e5)
    else:
        wide = net.Mul(net.Cast(net.MatMul(x, w), to=TensorProto.FLOAT), 1e5)
    check(net.save(net.MatMul(narrow, w), net.MatMul(wide, np.float32(w))), net.inputs, "sim:sm_80", 5e-3)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_the_widest_attention_fits_a_card_with_little_shared_memory(dtype, tmp_path):
    net = Net(tmp_path)
    q, k, v = (net.input(name, np.zeros((32, 512, 128), np.float32)) for name in "qkv")
    path = net.save(net.MatMul(net.Softmax(net.Einsum(q, k, equation="hid,hjd->hij")), v))
    assert bl.compile_model(path, "sim:sm_86", dtype=dtype).inputs == ("q", "k", "v")


@pytest.mark.parametrize("types", [(np.float32, np.float16), (np.float16, np.float32), (np.float16, np.float16)])
@pytest.mark.parametrize(("rows", "length", "width"), [(8, 8, 16), (70, 130, 128)])
def test_attention_in_two_types(types, rows, length, width, device, tmp_path):
    net = Net(tmp_path)
    q, k = (net.input(name, types[0](net.normal(2, n, 16) / 2)) for name, n in (("q", rows), ("k", length)))
    weights = net.Softmax(net.Cast(net.MatMul(q, net.Transpose(k, perm=[0, 2, 1])), to=TensorProto.FLOAT))
    v = net.input("v", types[1](net.normal(2, length, width)))
    check(net.save(net.MatMul(net.CastLike(weights, v), v)), net.inputs, device, 1e-2)


BETWEEN = {
    "no statistics": (lambda net, s: [net.Relu(s)], True),
    "a normalization": (lambda net, s: [net.LayerNormalization(s, net.normal(21), net.normal(21))], False),
    "transposed scores": (lambda net, s: [net.Softmax(net.Transpose(s, perm=[0, 2, 1]))], True),
    "a softmax of columns": (lambda net, s: [net.Softmax(s, axis=1)], False),
    "two scores for a weight": (lambda net, s: [net.Softmax(net.Add(s, net.Transpose(s, perm=[0, 2, 1])))], False),
    "weights that are an output": (lambda net, s: [net.Softmax(s)] * 2, False),
    "scores that are an output": (lambda net, s: [net.Softmax(s), s], False),
}


@pytest.mark.parametrize("name", BETWEEN)
def test_what_may_stand_between(name, tmp_path):
    net, (between, is_chained) = Net(tmp_path), BETWEEN[name]
    path = two_products(net, between)
    for device in ("cpu", "sim:sm_90") if is_chained else ("sim:sm_90",):
        check(path, net.inputs, device)
    assert ("chain" in [kernel["kind"] for kernel in kernels_of(path, "--device", "sim:sm_90")]) == is_chained
