"""Activations as 8-bit codes, between the kernels of a quantized model."""

import bitlathe as bl
import numpy as np
import pytest
from onnx_graphs import Net, expected_of, kernels_of


@pytest.mark.parametrize("zero", [np.uint8(0), np.uint8(131), np.uint8(255), np.int8(-128), np.int8(3)], ids=repr)
def test_quantizing_rounds_to_even_and_saturates(zero, device, tmp_path):
    net, limits = Net(tmp_path), np.iinfo(zero.dtype)
    far = np.float32([2**22, 2**23 + 1, 1.5 * 2**23, 2**31, 1e38, np.inf])
    x = np.concatenate([np.arange(-300, 300, 0.25, np.float32), far, -far, np.float32([np.nan, -np.nan])])
    codes, again = (net.QuantizeLinear(net.input(name, x), 1.0, zero) for name in "xy")
    results = bl.compile_model(net.save(codes, net.DequantizeLinear(again, 0.5, zero)), device).run(net.inputs)
    wanted = np.fmin(np.fmax(np.rint(x) + zero, limits.min), limits.max)
    for result, expected in zip(results.values(), (wanted, (wanted - zero) / 2), strict=True):
        np.testing.assert_array_equal(result, expected)


def test_scales_whose_ratio_is_past_the_range_of_floats(tmp_path):
    net = Net(tmp_path)
    x = net.DequantizeLinear(net.input("x", np.uint8([2, 3, 4])), 1e30, np.uint8(3))
    (codes,) = (
        bl.compile_model(net.save(net.QuantizeLinear(x, 1e-10, np.uint8(3))), "sim:sm_80").run(net.inputs).values()
    )
    assert codes.tolist() == [0, 3, 255]


def residual_block(net, dtype):
    """As onnxruntime's quantizer writes the start of a ResNet."""

    def rounded(x, scale, zero=128):
        table = scale, dtype(zero + np.iinfo(dtype).min)
        return net.DequantizeLinear(net.QuantizeLinear(x, *table), *table)

    def convolved(x, channels, filters, size, **attributes):
        scales = net.rng.uniform(0.5, 1, filters).astype(np.float32) / (60 * size * channels**0.5)
        codes = net.rng.integers(-60, 60, (filters, channels, size, size), np.int8)
        w = net.DequantizeLinear(codes, scales, axis=0)
        return net.Conv(x, w, net.normal(filters, scale=0.1), pads=[size // 2] * 4, **attributes)

    x = rounded(convolved(rounded(net.input("x", net.normal(1, 3, 18, 14)), 0.03), 3, 16, 7, strides=[2, 2]), 0.011)
    x = rounded(net.MaxPool(x, kernel_shape=[3, 3], pads=[1] * 4, strides=[2, 2]), 0.011)
    y = rounded(convolved(rounded(net.Relu(convolved(x, 16, 8, 3)), 0.0047, 0), 8, 32, 1), 0.0053, 101)
    return net.save(rounded(net.Add(y, rounded(convolved(x, 16, 32, 1), 0.0091)), 0.0123))


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_only_codes_pass_between_the_kernels_of_a_residual_block(dtype, device, tmp_path):
    net = Net(tmp_path)
    (result,) = bl.compile_model(residual_block(net, dtype), device).run(net.inputs).values()
    (wanted,) = expected_of(net.path, net.inputs)
    steps = np.abs(np.rint((result - wanted) / 0.0123))
    assert steps.max() <= 1 and steps.mean() < 0.02 and len(np.unique(wanted)) > 50
    assert {kernel["dtype"] for kernel in kernels_of(net.path, "--device", device)[:-1]} <= {"uint8", "int8"}


@pytest.mark.parametrize(("scale", "dilation"), [(0.5, 1), (-0.5, 1), (0.5, 5)])
def test_pooling_codes_gives_the_greatest_value(scale, dilation, device, tmp_path):
    """Some dilated windows have nothing but padding."""
    net = Net(tmp_path)
    codes = net.input("x", net.rng.integers(-128, 128, (1, 5, 4), np.int8))
    x = net.DequantizeLinear(codes, scale, np.int8(7))
    path = net.save(net.MaxPool(x, kernel_shape=[2], pads=[1, 1], dilations=[dilation]))
    padded = np.pad((net.inputs["x"] - 7.0) * scale, [(0, 0), (0, 0), (1, 1)], constant_values=-np.inf)
    (result,) = bl.compile_model(path, device).run(net.inputs).values()
    np.testing.assert_array_equal(result, np.maximum(padded[..., :-dilation], padded[..., dilation:]))
