"""Whole models beside onnxruntime, and the kernels that they become."""

import os
import random
import re
from pathlib import Path

import bitlathe as bl
import ml_dtypes
import numpy as np
import onnx
import pytest
from conftest import DATA, ROOT, command, info, python
from onnx_graphs import Net, assert_agrees, check, expected_of, kernels_of

LIGHT = Path(onnx.__file__).parent / "backend/test/data/light"


def residual(net):
    x = net.Relu(net.convolved(net.input("x", net.normal(2, 3, 13, 11)), 3, 16, 5, strides=[2, 2]))
    x = net.MaxPool(x, kernel_shape=[3, 3], pads=[1] * 4)
    y = net.convolved(net.Relu(net.convolved(x, 16, 32, 3, strides=[2, 2])), 32, 72, 1)
    x = net.Relu(net.Add(y, net.convolved(x, 16, 72, 1, strides=[2, 2])))
    return net.save(net.Gemm(net.Flatten(net.GlobalAveragePool(x)), net.normal(10, 72), net.normal(10), transB=1))


def branching(net):
    """As Inception and then DenseNet join their branches."""
    x = net.Relu(net.convolved(net.input("x", net.normal(1, 3, 7, 6)), 3, 16, 3))
    pooled = net.AveragePool(x, kernel_shape=[3, 3], pads=[1] * 4)
    x = net.Concat(net.Relu(net.convolved(x, 16, 8, 1)), net.convolved(x, 16, 8, 3, dilations=[1, 1]), pooled, axis=1)
    for channels in (32, 40):
        x = net.Concat(x, net.convolved(net.Relu(x), channels, 8, 1), axis=1)
    return net.save(net.Softmax(net.GlobalMaxPool(x), axis=1))


def mobile(net):
    x = net.HardSwish(net.convolved(net.input("x", net.normal(1, 4, 6, 7)), 4, 24, 1))
    x = net.Clip(net.convolved(x, 24, 24, 3, group=24), 0.0, 6.0)
    x = net.Mul(x, net.HardSigmoid(net.convolved(net.GlobalAveragePool(x), 24, 24, 1)))
    return net.save(net.Relu(net.convolved(x, 24, 18, 3, group=3)))


def transformer(net, shape=None):
    tokens = net.input("tokens", net.rng.integers(-50, 50, (2, 19)), shape)
    x = net.Gather(net.normal(50, 64), tokens)
    parts = net.Split(
        net.linear(net.LayerNormalization(x, net.normal(64), net.normal(64)), 64, 192), axis=2, outputs=3, num_outputs=3
    )
    q, k, v = (net.Reshape(part, [0, 0, 4, 16]) for part in parts)
    scores = net.MatMul(net.Transpose(q, perm=[0, 2, 1, 3]), net.Transpose(k, perm=[0, 2, 3, 1]))
    count = net.Shape(tokens, start=1)
    hidden = net.Trilu(net.Expand(-1e4, net.Concat(count, count, axis=0)), 1)
    weights = net.Softmax(net.Add(net.Div(scores, 4.0), hidden))
    mixed = net.Transpose(net.MatMul(weights, net.Transpose(v, perm=[0, 2, 1, 3])), perm=[0, 2, 1, 3])
    x = net.Add(x, net.linear(net.Reshape(mixed, [0, 0, -1]), 64, 64))
    return net.save(net.Add(x, net.linear(net.Gelu(net.linear(x, 64, 80)), 80, 64)))


# The kinds of kernel that each must become: no operator that only moves or scales elements has one of its own.
MODELS = {
    residual: "product loops product product product loops product",
    branching: "product product product loops loops product loops product loops loops",
    mobile: "product loops loops product loops product",
    transformer: "loops loops product chain product product product loops",  # the last checks the tokens
}


@pytest.mark.parametrize("build", MODELS)
def test_a_model_agrees_with_onnxruntime(build, device, tmp_path):
    net = Net(tmp_path)
    check(build(net), net.inputs, device)


@pytest.mark.parametrize("build", MODELS)
def test_on_tensor_cores(build, gpu, tmp_path):
    net = Net(tmp_path)
    check(build(net), net.inputs, gpu, 1e-2, dtype="float16")


def test_in_bfloat16_on_the_cpu(tmp_path):
    net = Net(tmp_path)
    check(residual(net), net.inputs, "cpu", 3e-2, dtype="bfloat16")


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_angles_masks_and_scores_are_not_rounded(dtype, tmp_path):
    """Each is used by two kernels, and so is stored. The mask hides whole rows."""
    net = Net(tmp_path)
    x, positions = net.input("x", net.normal(6, 16)), net.input("positions", np.arange(4001, 4007)[:, None])
    angles = net.Mul(net.Cast(positions, to=onnx.TensorProto.FLOAT), net.normal(16))
    mask = net.Where(net.input("seen", np.tri(6, k=-2, dtype=bool)), 0.0, np.finfo(np.float32).min)
    for turn in (net.Cos, net.Sin):
        x = net.Mul(net.linear(x, 16, 16), turn(angles))
        x = net.Add(x, net.linear(net.Softmax(net.Add(net.linear(x, 16, 6), mask)), 6, 16))
    check(net.save(x), net.inputs, "sim:sm_80", 3e-2, dtype=dtype)
    stored = [kernel["dtype"] for kernel in kernels_of(net.path, "--device", "sim:sm_80", "--dtype", dtype)]
    assert stored.count(dtype) >= 4


def test_totals_and_scaled_weights_stay_in_the_range_of_float16(tmp_path):
    net = Net(tmp_path)
    y = net.MatMul(net.input("x", net.normal(4, 16, scale=8)), net.normal(16, 256))
    size = net.ReduceL2(y, [1])
    tiny = net.Mul(net.MatMul(y, net.normal(256, 16, scale=0.02)), net.normal(16, scale=1e-6))
    check(net.save(net.Div(size, net.ReduceMean(size)), tiny), net.inputs, "sim:sm_80", 5e-3, dtype="float16")


def test_an_index_that_a_gpu_cannot_count_to(tmp_path):
    net = Net(tmp_path)
    sums = net.Add(net.input("x", net.normal(70000, 1)), net.input("y", net.normal(1, 70000)))
    path = net.save(net.Slice(net.Reshape(sums, [-1]), [1], [70000**2], [0], [2**29 + 1]))
    with pytest.raises(ValueError, match=r"count to 2\^31"):
        bl.compile_model(path, "sim:sm_80")


def test_powers_that_are_whole_or_infinite_and_a_small_softplus(device, tmp_path):
    net = Net(tmp_path)
    base = np.float32([10, 10, 5, -3, -np.inf, -np.inf, -0.0, -2, 0])
    exponent = np.float32([2, 5, 3, 3, 2.5, -0.5, -1, 0.5, 0])
    outputs = (
        net.Pow(net.input("b", base), net.input("e", exponent)),
        net.Softplus(net.input("x", np.float32([-20, -5]))),
    )
    powers, soft = bl.compile_model(net.save(*outputs), device).run(net.inputs).values()
    np.testing.assert_array_equal(powers, [100, 1e5, 125, -27, np.inf, 0, -np.inf, np.nan, 1])
    np.testing.assert_allclose(soft, np.log1p(np.exp([-20, -5])), rtol=1e-5)


@pytest.mark.parametrize("level", ["scalar", "avx2"])
def test_on_a_lower_instruction_set(level, tmp_path):
    script = f"""
        import sys; sys.path.append({str(Path(__file__).parent)!r})
        from pathlib import Path
        from onnx_graphs import Net, check
        net = Net(Path({str(tmp_path)!r}))
        x = net.convolved(net.input("x", net.normal(1, 40, 9, 7)), 40, 20, 3)
        check(net.save(net.MatMul(x, net.Transpose(x, perm=[0, 1, 3, 2]))), net.inputs)
    """
    done = python(script, BITLATHE_TARGET=f"cpu:{level}")
    if "lacks those instructions" in done.stderr:
        pytest.skip(f"this processor has no {level}")
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("build", MODELS)
def test_what_is_fused(build, tmp_path):
    assert (
        " ".join(kernel["kind"] for kernel in kernels_of(build(Net(tmp_path)), "--device", "sim:sm_80"))
        == MODELS[build]
    )


def test_channels_go_innermost_and_the_command_shows_it(tmp_path):
    path = residual(Net(tmp_path))
    assert {tuple(kernel["order"]) for kernel in kernels_of(path)[:5]} == {(0, 2, 3, 1)}
    shown = command("run", path, "--explain", "--profile").stdout
    assert (
        "Conv + BatchNormalization + Relu  (84 x 16 x 75)" in shown and "float32 [2, 16, 7, 6] as [0, 2, 3, 1]" in shown
    )


@pytest.mark.parametrize("name", sorted(path.stem for path in LIGHT.glob("*.onnx")))
def test_the_light_models_of_the_onnx_package(name, tmp_path):
    if os.environ.get("BITLATHE_TEST_SAMPLE") and not re.search("densenet|shufflenet|resnet|alexnet", name):
        pytest.skip("the sample takes four models, which have the operators of the rest")
    done = command("run", LIGHT / f"{name}.onnx", "--explain", "--runs", "1", "-o", tmp_path / "out.safetensors")
    assert done.returncode == 0, done.stderr
    assert re.search("of which [01] only convert a layout", done.stdout) or "shufflenet" in name  # the image
    (result,), expected = (
        bl.load(tmp_path / "out.safetensors").values(),
        onnx.load_tensor(LIGHT / f"{name}_output_0.pb"),
    )
    if "densenet" not in name:  # the others end in a softmax of equal numbers, whatever their input
        np.testing.assert_allclose(result, onnx.numpy_helper.to_array(expected), rtol=1e-3)


def test_open_shapes_share_kernels(tmp_path, monkeypatch):
    monkeypatch.setenv("BITLATHE_CACHE_DIR", str(tmp_path / "cache"))
    net, counts = Net(tmp_path), []
    model = bl.compile_model(transformer(net, ["batch", "count"]))
    for shape in [(1, 17), (1, 18), (1, 23), (1, 31), (1, 17)]:
        inputs = {"tokens": net.rng.integers(0, 50, shape)}
        assert_agrees(model.run(inputs), expected_of(net.path, inputs))
        counts.append(len(list((tmp_path / "cache").iterdir())))
    assert counts[1] > counts[0] and counts[-1] == counts[1]


def test_a_saved_model_needs_no_compiler(tmp_path):
    net, saved = Net(tmp_path), tmp_path / "saved"
    x = net.Softmax(net.linear(net.input("x", net.normal(1, 64), ["rows", 64]), 64, 32))
    path = net.save(
        y := net.Reshape(x, net.input("shape", np.int64([-1, 8]))), save_as_external_data=True, location="data"
    )
    model = bl.compile_model(path, weights="int4")
    inputs = {rows: {"x": net.normal(rows, 64), "shape": np.int64([-1, 8])} for rows in (5, 1, 6, 40, 7)}
    np.savez(tmp_path / "arrays", *(array for given in inputs.values() for array in (given["x"], model.run(given)[y])))
    model.save(saved)
    for name in ("model.onnx", "data"):
        (tmp_path / name).unlink()
    script = f"""
        import bitlathe as bl, numpy as np
        model, arrays = bl.load_model({str(saved)!r}), list(np.load({str(tmp_path / "arrays.npz")!r}).values())
        for x, y in zip(arrays[::2], arrays[1::2]):
            np.testing.assert_array_equal(model.run({{"x": x, "shape": np.int64([-1, 8])}})[{y!r}], y)
    """
    done = python(script, CXX="no-such-compiler", BITLATHE_CACHE_DIR=str(tmp_path / "empty"))
    assert done.returncode == 0, done.stderr
    assert_agrees(bl.load_model(saved, "sim:sm_90").run(inputs[5]), list(model.run(inputs[5]).values()))
    whole = saved.read_bytes()
    later = re.sub(rb'("model \w+) 2"', rb'\1 3"', whole)
    for changed, words in [(whole[:-9] + b"different", "is damaged"), (later, "version 3")]:
        (tmp_path / "changed").write_bytes(changed)
        with pytest.raises(ValueError, match=words):
            bl.load_model(tmp_path / "changed")


def test_a_model_of_version_1_opens_and_runs():
    """It is relu(x @ [[1, 2], [3, -4]])."""
    model = bl.load_model(ROOT / "tests/data/version-1.model")
    assert model.run({"x": np.float32([[1, 1], [2, 0]])})["y"].tolist() == [[4, 0], [2, 4]]


@pytest.mark.skipif("cuda_compiler" not in info(), reason="NVRTC is not installed")
@pytest.mark.parametrize("build", [residual, transformer])
def test_the_kernels_compile_cleanly_for_an_h100(build, tmp_path):
    for kernel in kernels_of(build(Net(tmp_path)), "--device", "sim:sm_90", "--dtype", "float16"):
        (tmp_path / "k.py").write_text(kernel["source"])
        words = "compile", tmp_path / "k.py", "--target", "cuda:sm_90", "--emit", "binary", "-o", tmp_path / "k"
        report = command(*words, BITLATHE_LOG="1", BITLATHE_CACHE_DIR=str(tmp_path / "cache")).stderr
        assert "serialized" not in report and " 0 bytes spill stores" in report, report


def test_arrays_of_any_kind_and_strides(tmp_path):
    torch, net = pytest.importorskip("torch"), Net(tmp_path)
    x = net.input("x", net.normal(4, 6))
    model = bl.compile_model(net.save(x, y := net.Neg(x), net.Shape(x)))
    given = net.normal(6, 8).T[::-2]
    first, again = model.run({"x": given}), model.run({"x": torch.from_numpy(2 * given)})
    assert_agrees(first, [given, -given, np.array([4, 6])], 0)
    assert torch.equal(again[y], torch.from_numpy(-2 * given))


@pytest.mark.parametrize("name", ["int4", "nf4"])
def test_weights_are_rounded_as_quantize_rounds_them(name, device, tmp_path):
    net = Net(tmp_path)
    w, vocabulary, x = net.normal(64, 256), net.normal(1030, 64), net.input("x", net.normal(2, 3, 256))
    path = net.save(net.MatMul(net.Relu(net.MatMul(x, w.T)), vocabulary.T))
    first, second = (
        np.asarray(bl.quantize(a, dtype, search=True).dequantize()) for a, dtype in ((w, name), (vocabulary, "int8"))
    )
    assert_agrees(
        bl.compile_model(path, device, weights=name).run(net.inputs), [(net.inputs["x"] @ first.T).clip(0) @ second.T]
    )


def n_bits(net, bits, zeros):
    codes = net.rng.integers(0, 256, (20, 3, 4 * bits), np.uint8)
    more = {
        "packed": [net.rng.integers(0, 256, (20, (3 * bits + 7) // 8), np.uint8)],
        "float": [net.normal(20, 3)],
        "": [],
    }
    x = net.input("x", net.normal(5, 90))
    return net.MatMulNBits(
        x, codes, net.normal(20, 3), *more[zeros], K=90, N=20, bits=bits, block_size=32, domain="com.microsoft"
    )


def blocks_of_int4(net):
    codes, zeros = (net.rng.integers(-8, 8, shape).astype(ml_dtypes.int4) for shape in ((96, 21), (3, 21)))
    return net.MatMul(
        net.input("x", net.normal(5, 96)), net.DequantizeLinear(codes, net.normal(3, 21), zeros, axis=0, block_size=32)
    )


def quantized_convolution(net, size):
    x = net.DequantizeLinear(
        net.QuantizeLinear(net.input("x", net.normal(1, 32, 5, 4)), 0.03, np.uint8(120)), 0.03, np.uint8(120)
    )
    return net.Conv(
        x, net.DequantizeLinear(net.rng.integers(-128, 128, (18, 32, size, size), np.int8), net.normal(18), axis=0)
    )


QUANTIZED = {
    "4 bits": (lambda net: n_bits(net, 4, ""), "library"),
    "4 bits, packed zeros": (lambda net: n_bits(net, 4, "packed"), "library"),
    "4 bits, float zeros": (lambda net: n_bits(net, 4, "float"), "library"),
    "8 bits": (lambda net: n_bits(net, 8, "packed"), "library"),
    "2 bits": (lambda net: n_bits(net, 2, ""), "library"),
    "blocks of int4": (blocks_of_int4, "library"),
    "pointwise": (lambda net: quantized_convolution(net, 1), "product"),
    "3 x 3": (lambda net: quantized_convolution(net, 3), "product"),
}


@pytest.mark.parametrize("name", QUANTIZED)
def test_quantized_weights(name, device, tmp_path):
    net, (build, kind) = Net(tmp_path), QUANTIZED[name]
    check(net.save(build(net)), net.inputs, device)
    assert kind in [kernel["kind"] for kernel in kernels_of(net.path, "--device", device)]


def low_bit_linear(net, x, columns, rows, has_bias=True):
    codes = net.rng.integers(-8, 8, (columns, rows)).astype(ml_dtypes.int4)
    y = net.MatMul(x, net.DequantizeLinear(codes, net.normal(rows, scale=0.03), axis=1))
    return net.Add(net.normal(rows), y) if has_bias else y


ACTIVATED = {
    "none": lambda net, u: u,
    "relu": lambda net, u: net.Relu(u),
    "gelu": lambda net, u: net.Gelu(u),
    "gelu as tanh": lambda net, u: net.Gelu(u, approximate="tanh"),
    "BERT's gelu": lambda net, u: net.Mul(net.Mul(u, net.Add(net.Erf(net.Div(u, 2**0.5)), 1.0)), 0.5),
    "GPT-2's gelu": lambda net, u: net.Mul(
        net.Mul(0.5, u),
        net.Add(1.0, net.Tanh(net.Mul((2 / np.pi) ** 0.5, net.Add(u, net.Mul(0.044715, net.Pow(u, 3.0)))))),
    ),
    "silu": lambda net, u: net.Mul(net.Sigmoid(u), u),
    "nearly silu": lambda net, u: net.Mul(net.Sigmoid(net.Mul(u, 1.001)), u),
    "nearly relu": lambda net, u: net.Clip(u, 0.0, 0.5),
}


@pytest.mark.parametrize("name", ACTIVATED)
@pytest.mark.parametrize(("gated", "tokens"), [(False, 3), (True, 1), (True, 3)])
def test_a_low_bit_mlp_with_its_residual_is_two_matmuls(name, gated, tokens, tmp_path):
    net = Net(tmp_path)
    x = net.input("x", net.normal(1, tokens, 32))
    inner = ACTIVATED[name](net, low_bit_linear(net, x, 32, 48))
    if gated:
        inner = net.Mul(low_bit_linear(net, x, 32, 48, has_bias=tokens > 1), inner)
    net.save(net.Add(x, low_bit_linear(net, inner, 48, 32)))
    for device in ("cpu", "sim:sm_90"):
        check(net.path, net.inputs, device)
    kinds = [kernel["kind"] for kernel in kernels_of(net.path)]
    assert kinds == ["library"] * (1 + gated) + ["loops", "library"] if "nearly" in name else kinds == ["library"] * 2


def test_a_low_bit_product_with_two_users_keeps_its_value(device, tmp_path):
    net = Net(tmp_path)
    u = low_bit_linear(net, net.input("x", net.normal(4, 32)), 32, 32, has_bias=False)
    turned = net.Transpose(low_bit_linear(net, net.Relu(u), 32, 4))
    joined = net.Concat(
        net.Relu(low_bit_linear(net, u, 32, 8)), net.Add(turned, net.input("r", net.normal(4, 4))), axis=1
    )
    check(net.save(joined, u), net.inputs, device)


@pytest.mark.parametrize("name", ["bmm", "mm", "mm2"])
def test_matmul_n_bits_with_its_weights_as_inputs(name):
    path = DATA / f"slices/onnx_matmulnbits_{name}.onnx"
    if not path.exists():
        pytest.skip("the outside test data is not here")
    model, arrays = (
        bl.compile_model(path),
        pytest.importorskip("safetensors.numpy").load_file(path.with_suffix(".safetensors")),
    )
    assert_agrees(model.run({name: arrays[name] for name in model.inputs}), [arrays["expected_output"]])


class RandomNet:
    """Each step takes some of the tensors so far, all of four axes."""

    def __init__(self, net, seed):
        self.net, self.random = net, random.Random(seed)
        shape = tuple(self.random.choice([1, 2, 3, 4, 6, 17]) for _ in range(4))
        self.tensors = [(net.input("x", net.normal(*shape)), shape)]
        while len(self.tensors) < 10:
            x, shape = self.random.choice(self.tensors[-3:])
            steps = [
                self.transpose,
                self.reshape,
                self.cut,
                self.pad,
                self.join,
                self.reduce,
                self.multiply,
                self.convolve,
            ]
            name, shape = self.random.choice([*steps, self.combine, self.combine])(
                x, list(shape), self.random.randrange(4)
            )
            if np.prod(shape) < 6000:
                self.tensors.append((name, tuple(shape)))

    def like(self, shape):
        return self.random.choice([name for name, own in self.tensors if own == tuple(shape)])

    def transpose(self, x, shape, axis):
        order = self.random.sample(range(4), 4)
        return self.net.Transpose(x, perm=order), [shape[i] for i in order]

    def reshape(self, x, shape, axis):
        self.random.shuffle(shape)
        factor = self.random.choice([f for f in (1, 2, 3, shape[axis]) if shape[axis] % f == 0])
        shape[axis], shape[axis - 1] = shape[axis] // factor, shape[axis - 1] * factor
        return self.net.Reshape(x, shape), shape

    def cut(self, x, shape, axis):
        start, step = self.random.randrange(shape[axis]), self.random.choice([1, 2, -1, -3])
        shape[axis] = len(range(shape[axis])[start::step])
        return self.net.Slice(x, [start], [9999 * step], [axis], [step]), shape

    def pad(self, x, shape, axis):
        mode = self.random.choice(["constant", "edge", "wrap", "reflect"] if shape[axis] > 2 else ["constant", "edge"])
        shape[axis] += 3
        return self.net.Pad(x, [1, 2], 0.5, [axis], mode=mode), shape

    def join(self, x, shape, axis):
        other = self.like(shape)
        shape[axis] *= 2
        return self.net.Concat(x, other, axis=axis), shape

    def reduce(self, x, shape, axis):
        if self.random.random() < 0.3:
            return self.net.Softmax(x, axis=axis), shape
        axes = sorted({axis, self.random.randrange(4)})
        result = getattr(self.net, self.random.choice(["ReduceMean", "ReduceMax"]))(x, axes)
        if self.random.random() < 0.6:
            return self.net.Add(self.like(shape), result), shape
        return result, [1 if i in axes else extent for i, extent in enumerate(shape)]

    def multiply(self, x, shape, axis):
        if axis < 2:
            other = self.net.Tanh(self.net.Transpose(self.like(shape), perm=[0, 1, 3, 2]))
            return self.net.MatMul(self.net.Tanh(x), other), [*shape[:3], shape[2]]
        if axis == 2:
            return self.net.MatMul(self.net.normal(5, shape[2]), x), [*shape[:2], 5, shape[3]]
        return self.net.linear(x, shape[3], 18), [*shape[:3], 18]

    def convolve(self, x, shape, axis):
        group, stride = self.random.choice([g for g in (1, 2, shape[1]) if shape[1] % g == 0]), 1 + axis % 2
        filters = group * self.random.choice([1, 4])
        result = self.net.convolved(x, shape[1], filters, self.random.choice([1, 3]), group, strides=[stride, 1])
        return result, [shape[0], filters, -(-shape[2] // stride), shape[3]]

    def combine(self, x, shape, axis):
        other = self.like(shape) if axis else self.net.normal(shape[2], 1)
        return getattr(self.net, self.random.choice(["Add", "Mul", "Max"]))(self.net.Tanh(x), other), shape


COUNT = int(os.environ.get("BITLATHE_TEST_PROGRAMS", 24))


@pytest.mark.parametrize("seed", range(COUNT))
def test_a_random_graph(seed, tmp_path):
    net = Net(tmp_path, seed=seed)
    tensors = RandomNet(net, seed).tensors
    check(
        net.save(*{name: 0 for name, _ in [tensors[-1], tensors[-2], tensors[4]]}),
        net.inputs,
        "cpu" if seed % 4 == 0 else "sim:sm_90",
        2e-4,
    )


def test_rms_normalization_gives_the_type_of_its_scale(tmp_path):
    net = Net(tmp_path, opset=23)
    x, scale = net.normal(3, 16).astype(np.float16), net.normal(16)
    path = net.save(y := net.RMSNormalization(net.input("x", x), scale))
    result, wide = bl.compile_model(path).run(net.inputs)[y], x.astype("f")
    assert result.dtype == np.float32
    np.testing.assert_allclose(result, wide / np.sqrt((wide**2).mean(-1, keepdims=True) + 1e-5) * scale, rtol=2e-3)


@pytest.mark.parametrize("counts_padding", [0, 1])
def test_a_pool_without_pads_is_one_with_pads_of_zero(counts_padding, tmp_path):
    net, options = Net(tmp_path), {"kernel_shape": [3, 3], "strides": [2, 2], "ceil_mode": 1}
    x = net.input("x", net.normal(1, 2, 6, 6))
    pools = [
        net.AveragePool(x, count_include_pad=counts_padding, **options, **pads) for pads in ({}, {"pads": [0] * 4})
    ]
    without, with_zeros = bl.compile_model(net.save(*pools)).run(net.inputs).values()
    np.testing.assert_array_equal(without, with_zeros)
    np.testing.assert_allclose(without[..., 2, 2], net.inputs["x"][..., 4:, 4:].mean((2, 3)), rtol=1e-5)
