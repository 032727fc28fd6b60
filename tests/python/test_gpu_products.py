"""A model's products on tensor cores, at sizes that lead to each way of tiling, fetching and storing."""

import random
import re

import bitlathe as bl
import numpy as np
import onnx
import pytest
from onnx_graphs import Net, kernels_of


def whole_numbers(net, *shape):
    """Their products and sums are exact, so one wrong term shows."""
    return net.rng.integers(-2, 3, shape).astype(np.float32)


def run(net, output, device):
    model = bl.compile_model(net.save(output), device, dtype="float16")
    return model.run(net.inputs)[output]


def narrowed(net, name, array):
    return net.Cast(net.input(name, array.astype(np.float16)), to=onnx.TensorProto.FLOAT)


SIZES = {
    "one row": (1, 40, 1024),
    "a split depth": (70, 72, 1096),
    "a ring that is refilled": (20, 24, 8200),
    "long steps": (64, 32, 584),
    "odd sizes": (67, 35, 131),
    "wide tiles": (2050, 520, 16),
}


@pytest.mark.parametrize("name", SIZES)
def test_a_linear_layer(name, gpu, tmp_path):
    net, (m, n, k) = Net(tmp_path), SIZES[name]
    x, w, bias, more = (whole_numbers(net, *shape) for shape in [(m, k), (k, n), (n,), (m, n)])
    y = net.Relu(net.Add(net.Add(net.MatMul(narrowed(net, "x", x), w), bias), net.input("more", more)))
    np.testing.assert_array_equal(run(net, y, gpu), (x @ w + bias + more).clip(0))


def test_those_sizes_do_split_and_copy(tmp_path):
    net, (m, n, k) = Net(tmp_path), SIZES["a split depth"]
    path = net.save(net.MatMul(narrowed(net, "x", whole_numbers(net, m, k)), whole_numbers(net, k, n)))
    (kernel,) = kernels_of(path, "--device", "sim:sm_90", "--dtype", "float16")
    assert re.search("cluster=[248]", kernel["source"]) and kernel["source"].count("O.Copied") == 2


@pytest.mark.parametrize("seed", range(8))
def test_operands_and_results_in_any_order(seed, gpu, tmp_path):
    net, pick = Net(tmp_path, seed=seed), random.Random(seed)
    sizes = {axis: pick.choice([3, 8, 24, 72, 137]) for axis in "ijk"} | {"b": 2}
    left, right, result = ("b" + "".join(pick.sample(axes, 2)) for axes in ("ik", "jk", "ij"))
    a, b = (whole_numbers(net, *(sizes[axis] for axis in axes)) for axes in (left, right))
    equation = f"{left},{right}->{result}"
    y = net.Einsum(narrowed(net, "a", a), narrowed(net, "b", b) if seed % 4 else net.input("b", b), equation=equation)
    np.testing.assert_array_equal(run(net, y, gpu), np.einsum(equation, a, b))


@pytest.mark.parametrize(("channels", "stride", "pad"), [(24, 1, 1), (64, 2, 2), (3, 2, 3)])
def test_a_convolution_s_taps_and_padding(channels, stride, pad, gpu, tmp_path):
    net = Net(tmp_path)
    x, w = whole_numbers(net, 2, 9, 11, channels), whole_numbers(net, 16, channels, 3, 3)
    image = net.Transpose(narrowed(net, "x", x), perm=[0, 3, 1, 2])
    y = net.Conv(image, w, strides=[stride] * 2, pads=[pad] * 4)
    padded = np.pad(x, [(0, 0), (pad, pad), (pad, pad), (0, 0)])
    patches = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), axis=(1, 2))[:, ::stride, ::stride]
    np.testing.assert_array_equal(run(net, y, gpu), np.einsum("nhwcrs,fcrs->nfhw", patches, w))
