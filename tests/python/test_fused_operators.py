"""onnxruntime's own operators, and the operators on 8-bit codes, beside onnxruntime."""

import functools
import inspect
import sys

import bitlathe as bl
import ml_dtypes
import numpy as np
import pytest
from onnx_graphs import Net, assert_agrees, check, check_each, expected_of, session_of

SIM = "sim:sm_80"


class Fused(Net):
    """`net.ms.Gelu(x)` is of the domain com.microsoft."""

    @property
    def ms(self):
        return Domain(self)

    def given(self, array):
        return self.input(f"x{len(self.inputs)}", array)

    def x(self, *shape):
        return self.given(self.normal(*shape))

    def codes(self, dtype, *shape):
        """Of 7 bits, as onnxruntime's sums of pairs saturate on processors without VNNI."""
        return np.asarray(self.rng.integers(0, 128, shape) - (64 if dtype == np.int8 else 0)).astype(dtype)

    def quantized(self, dtype, *shape):
        """An input of all 8 bits, its scale and its zero point."""
        return self.given(self.rng.integers(0, 256, shape, np.uint8).view(dtype)), 0.021, self.codes(dtype)

    def scales(self, *shape):
        return self.rng.uniform(0.01, 0.02, shape).astype(np.float32)


class Domain:
    def __init__(self, net):
        self.net = net

    def __getattr__(self, operator):
        return functools.partial(getattr(self.net, operator), domain="com.microsoft")


def skip_norm(net, operator, *more):
    y, _, _, total = operator(net.x(2, 3, 8), net.x(1, 3, 8), net.normal(8), *more, epsilon=1e-3, outputs=4)
    net.nodes[-1].output[1:3] = "", ""
    return y, total


def embedding(net, *positions):
    tokens, segments = (net.given(net.rng.integers(0, count, (2, 5), np.int32)) for count in (9, 2))
    tables = net.normal(9, 8), net.normal(7, 8), net.normal(2, 8), net.normal(8), net.normal(8)
    return net.ms.EmbedLayerNormalization(tokens, segments, *tables, net.given(PADDED), *positions, outputs=3)


def attention(net, *more, widths=24, **attributes):
    w = net.normal(8, widths, scale=0.3)
    return net.ms.Attention(net.x(2, 5, 8), w, net.normal(widths), *more, num_heads=2, **attributes)


def multi_head(net, *more, keys=(2, 5, 8), **attributes):
    return net.ms.MultiHeadAttention(net.x(2, 3, 8), net.x(*keys), net.x(*keys), *more, num_heads=2, **attributes)


def rotary(net, shape, positions, half, **attributes):
    tables = net.normal(9, half), net.normal(9, half)
    return net.ms.RotaryEmbedding(net.x(*shape), net.given(np.int64(positions)), *tables, **attributes)


def gathered(net, codes, *zeros, **attributes):
    rows = net.given(np.int64([[4, 0], [-1, 2]]))
    return net.ms.GatherBlockQuantized(codes, rows, net.normal(5, 3), *zeros, block_size=16, **attributes)


def nibbles(net, *shape):
    return net.rng.integers(-8, 8, shape).astype(ml_dtypes.int4)


def octets(net, *shape):
    return net.rng.integers(0, 256, shape, np.uint8)


PADDED = np.int32([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]])
FUSED = {
    "gelus": lambda n: [n.ms.Gelu(x := n.x(3, 8)), n.ms.BiasGelu(x, n.normal(8)), n.ms.FastGelu(x, n.normal(8))],
    "quick gelu": lambda n: [n.ms.QuickGelu(x := n.x(3, 8)), n.ms.QuickGelu(x, alpha=1.0), n.ms.FastGelu(x)],
    "skip norm": lambda n: skip_norm(n, n.ms.SkipLayerNormalization, n.normal(8), n.normal(8)),
    "skip rms norm": lambda n: skip_norm(n, n.ms.SkipSimplifiedLayerNormalization, n.normal(8)),
    "embedding": embedding,
    "embedding at positions": lambda n: embedding(n, n.given(np.int32([[6, 2, 0, 1, 1]]))),
    "matmul": lambda n: n.ms.FusedMatMul(n.x(2, 4, 3), n.x(5, 4), alpha=0.5, transA=1, transB=1),
    "matmul of batches": lambda n: n.ms.FusedMatMul(n.x(3, 2, 4), n.x(5, 2, 4), transBatchA=1, transBatchB=1, transB=1),
    "gemm": lambda n: n.ms.FusedGemm(
        n.x(3, 4), n.normal(5, 4), n.normal(5), transB=1, beta=2.0, activation="LeakyRelu", activation_alpha=0.2
    ),
    "convolution": lambda n: n.ms.FusedConv(
        n.x(1, 2, 4, 4),
        n.normal(3, 2, 3, 3),
        n.normal(3),
        n.x(1, 3, 2, 2),
        activation="Clip",
        activation_params=[-1.0, 2.0],
    ),
    "attention with lengths": lambda n: attention(n, n.given(np.int32([5, 2])), scale=0.3),
    "attention with ends and starts": lambda n: attention(n, n.given(np.int32([5, 4, 2, 1]))),
    "attention with marks": lambda n: attention(
        n, n.given(PADDED), "", n.x(1, 2, 5, 5), widths=28, qkv_hidden_sizes=[8, 8, 12]
    ),
    "attention with a past": lambda n: attention(n, "", n.x(2, 2, 2, 3, 4), unidirectional=1, outputs=2),
    "cross attention": lambda n: multi_head(n, n.normal(24), n.given(PADDED), n.x(2, 1, 3, 5)),
    "keys as heads": lambda n: multi_head(n, keys=(2, 2, 5, 4)),
    "heads with a past": lambda n: multi_head(
        n, n.normal(24), "", "", n.x(2, 2, 4, 4), n.x(2, 2, 4, 4), keys=(2, 3, 8), unidirectional=1, outputs=3
    ),
    "rotary": lambda n: rotary(n, (2, 3, 16), [[0, 1, 2], [8, 4, 5]], 4),
    "rotary from an offset": lambda n: rotary(n, (2, 2, 3, 8), [4], 4, interleaved=1),
    "rotary in part": lambda n: rotary(n, (1, 3, 16), [[3, 1, 2]], 2, num_heads=2, rotary_embedding_dim=4),
    "blocks of int4": lambda n: gathered(n, nibbles(n, 5, 48), nibbles(n, 5, 3)),
    "blocks in bytes": lambda n: [gathered(n, octets(n, 5, 24)), gathered(n, octets(n, 5, 24), octets(n, 5, 2))],
    "blocks of bytes": lambda n: gathered(n, octets(n, 5, 48), bits=8),
    "n bits with a bias": lambda n: n.ms.MatMulNBits(
        n.x(2, 3, 32), octets(n, 5, 1, 16), n.normal(5), "", "", n.normal(5), K=32, N=5, bits=4, block_size=32
    ),
}


def saved(net, outputs):
    return net.save(*([outputs] if isinstance(outputs, str) else outputs))


@pytest.mark.parametrize("name", FUSED)
def test_a_fused_operator(name, tmp_path):
    net = Fused(tmp_path)
    check(saved(net, FUSED[name](net)), net.inputs, SIM)


def group_query(folder, is_packed=False, more=(), dtype=np.float32, **attributes):
    """As onnxruntime-genai's builder writes it, with the lengths worked out from the mask."""
    net = Fused(folder)
    widths = {"q": 128} if is_packed else {"q": 64, "k": 32, "v": 32}
    heads = [net.input(name, np.ones(1, dtype), ["batch", "tokens", width]) for name, width in widths.items()]
    pasts = [net.input(name, np.ones(1, dtype), ["batch", 2, "past", 16]) for name in ("keys", "values")]
    mask = net.input("mask", np.int64([1]), ["batch", "total"])
    lasts, total = (
        net.Cast(net.Sub(net.ReduceSum(mask, [1]), [1]), to=6),
        net.Cast(net.Gather(net.Shape(mask), 1), to=6),
    )
    angles = net.normal(32, 8)
    tables = [turn(angles).astype(dtype) if attributes.get("do_rotary") else "" for turn in (np.cos, np.sin)]
    inputs = *heads, *[""] * (3 - len(heads)), *pasts, lasts, total, *tables, *more
    net.save(*net.ms.GroupQueryAttention(*inputs, num_heads=4, kv_num_heads=2, outputs=3, **attributes))

    def inputs_for(tokens, past, *lengths):
        shapes = {name: (tokens, width) for name, width in widths.items()} | dict.fromkeys(pasts, (2, past, 16))
        arrays = {name: net.normal(len(lengths), *shape).astype(dtype) for name, shape in shapes.items()}
        return arrays | {"mask": np.int64(np.arange(max(lengths)) < np.c_[list(lengths)])}

    return net.path, inputs_for


GROUPED = {
    "plain": {},
    "Llama": {"is_packed": True, "do_rotary": 1, "scale": 0.25, "local_window_size": -1, "softcap": 0.0},
    "Gemma": {"do_rotary": 1, "rotary_interleaved": 1, "local_window_size": 3, "softcap": 2.0},
    "sinks": {"more": ["", "", np.float32([0, 1, -1, 2])]},
    "smooth": {"smooth_softmax": 1},
    "float16": {"is_packed": True, "do_rotary": 1, "dtype": np.float16},
}


@pytest.mark.parametrize("name", GROUPED)
def test_group_query_attention_with_a_growing_cache(name, tmp_path):
    path, inputs = group_query(tmp_path, **GROUPED[name])
    runs = [inputs(5, 0, 5), inputs(1, 5, 6), inputs(1, 6, 7), inputs(3, 7, 10), inputs(1, 4, 5, 5), inputs(1, 0, 1)]
    check_each(path, runs, SIM, 3e-3 if name == "float16" else 2e-5)


def test_group_query_attention_in_a_shared_buffer_with_padding(device, tmp_path):
    """onnxruntime clears the rest of a cache that it does not share, and what it gives for padding means nothing."""
    path, inputs_for = group_query(tmp_path, **GROUPED["Llama"])
    model, session = bl.compile_model(path, device), session_of(path)
    caches = {name: np.zeros((2, 2, 12, 16), np.float32) for name in ("keys", "values")}
    for tokens, lengths in [(4, (4, 2)), (1, (5, 3)), (1, (6, 4))]:
        inputs = inputs_for(tokens, 12, *lengths) | caches
        y, *presents = session.run(None, inputs)
        result, *_ = model.run(inputs, out=dict(zip(model.outputs[1:], caches.values(), strict=True))).values()
        for row, length in enumerate(lengths):
            np.testing.assert_allclose(result[row, :length], y[row, :length], atol=2e-5)
            for cache, present in zip(caches.values(), presents, strict=True):
                np.testing.assert_allclose(cache[row, :, :length], present[row, :, :length], atol=2e-5)


def weights(net, dtype, *shape, axis=-1):
    """With a scale and a zero point for each channel."""
    return net.codes(dtype, *shape), net.scales(shape[axis]), net.codes(dtype, shape[axis])


def result(net, dtype, scale=0.11):
    return scale, net.codes(dtype) + dtype(60 if dtype == np.uint8 else 0)


def sums(net, count):
    return net.rng.integers(-3000, 3000, count, np.int32)


def to_float(net, a, b):
    (x, x_scale, x_zero), (w, w_scale, w_zero) = net.quantized(a, 2, 3, 20), weights(net, b, 20, 5)
    return net.ms.MatMulIntegerToFloat(x, w, x_scale, w_scale, x_zero, w_zero, net.normal(5))


def quantized_attention(net, a, b):
    (x, x_scale, x_zero), (w, w_scale, w_zero) = net.quantized(a, 2, 5, 8), weights(net, b, 8, 24)
    inputs = x, w, net.normal(24), x_scale, w_scale / 4, net.given(PADDED), x_zero, w_zero
    return net.ms.QAttention(*inputs, num_heads=2)


def linear_convolution(net, a, b):
    w, scales, zeros = weights(net, b, 6, 2, 3, 3, axis=0)
    inputs = (
        *net.quantized(a, 1, 4, 5, 4),
        w,
        scales,
        zeros[:1].repeat(6) * b(a == np.uint8),
        *result(net, a),
        sums(net, 6),
    )
    return net.QLinearConv(*inputs, group=2, pads=[1] * 4, strides=[2, 1])


def pairs(net, a, b):
    def rounded(x, scale):
        return net.DequantizeLinear(net.QuantizeLinear(x, *(table := result(net, a, scale))), *table)

    w, scales, zeros = weights(net, b, 6, 4, 3, 3, axis=0)
    bias = net.DequantizeLinear(sums(net, 6), scales * np.float32(0.02), axis=0)
    x = net.Conv(rounded(net.x(1, 4, 4, 5), 0.02), net.DequantizeLinear(w, scales, zeros, axis=0), bias, pads=[1] * 4)
    return net.MatMul(rounded(net.Relu(x), 0.05), net.DequantizeLinear(*weights(net, b, 5, 7), axis=1))


PRODUCTS = {
    "integer matmul": lambda n, a, b: n.MatMulInteger(
        (x := n.quantized(a, 2, 3, 20))[0], n.codes(b, 20, 5), x[2], n.codes(b, 5)
    ),
    "integer convolution": lambda n, a, b: n.ConvInteger(
        (x := n.quantized(a, 1, 3, 4, 5))[0], n.codes(b, 4, 3, 3, 3), x[2], n.codes(b), pads=[1, 0, 1, 2]
    ),
    "matmul": lambda n, a, b: n.QLinearMatMul(*n.quantized(a, 3, 20), *weights(n, b, 20, 5), *result(n, a)),
    "convolution": linear_convolution,
    "gemm": lambda n, a, b: [
        n.ms.QGemm(*n.quantized(a, 3, 20), *weights(n, b, 5, 20, axis=0), sums(n, 5), *result(n, a), transB=1),
        n.ms.QGemm(*n.quantized(a, 20, 3), *weights(n, b, 20, 5), sums(n, 5), transA=1, alpha=0.5),
    ],
    "to float": to_float,
    "dynamic": lambda n, a, b: n.ms.DynamicQuantizeMatMul(n.x(2, 3, 20), *weights(n, b, 20, 5), n.normal(5)),
    "attention": quantized_attention,
    "pairs": pairs,
}
ON_CODES = {
    "add": lambda n, a: n.ms.QLinearAdd(*n.quantized(a, 4, 9), *n.quantized(a, 9), *result(n, a, 0.037)),
    "mul": lambda n, a: n.ms.QLinearMul(*n.quantized(a, 4, 9), *n.quantized(a, 4, 1), *result(n, a)),
    "sigmoid": lambda n, a: n.ms.QLinearSigmoid(*n.quantized(a, 4, 9), *result(n, a, 1 / 128)),
    "leaky relu": lambda n, a: n.ms.QLinearLeakyRelu(*n.quantized(a, 4, 9), *result(n, a, 0.0313), alpha=0.2),
    "softmax": lambda n, a: [
        n.ms.QLinearSoftmax(*n.quantized(a, 2, 3, 4), 1 / 256, a(np.iinfo(a).min), axis=1, opset=opset)
        for opset in (11, 13)
    ],
    "pool": lambda n, a: n.ms.QLinearAveragePool(
        *n.quantized(a, 1, 2, 5, 5), *result(n, a, 0.0313), kernel_shape=[3, 3], pads=[1] * 4, strides=[2, 2]
    ),
    "global pool": lambda n, a: n.ms.QLinearGlobalAveragePool(*n.quantized(a, 2, 9, 3, 3), *result(n, a, 0.0313)),
    "concat": lambda n, a: n.ms.QLinearConcat(
        *result(n, a, 0.0313), *n.quantized(a, 4, 2), *n.quantized(a, 4, 7), axis=1
    ),
}


def check_codes(net, outputs, device):
    """A few codes may be rounded the other way."""
    results = bl.compile_model(saved(net, outputs), device).run(net.inputs)
    for (name, found), wanted in zip(results.items(), expected_of(net.path, net.inputs), strict=True):
        if wanted.dtype.itemsize > 1:
            assert_agrees({name: found}, [wanted], 2e-5 * (wanted.dtype.kind == "f"))
        else:
            errors = np.abs(found.astype(int) - wanted)
            assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape) and len(np.unique(wanted)) > 5
            assert errors.max() <= 1 and errors.mean() < 0.1


@pytest.mark.parametrize("types", ["uint8 uint8", "uint8 int8", "int8 int8"])
@pytest.mark.parametrize("name", PRODUCTS)
def test_a_product_of_codes(name, types, tmp_path):
    net, (a, b) = Fused(tmp_path), (np.dtype(name).type for name in types.split())
    if name == "attention" and a == np.int8:
        pytest.skip("onnxruntime has no such kernel")
    outputs = PRODUCTS[name](net, a, b)
    for device in [SIM, "cpu"][: 1 + (a != b)]:
        check_codes(net, outputs, device)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize("name", ON_CODES)
def test_another_operator_on_codes(name, dtype, tmp_path):
    net = Fused(tmp_path)
    check_codes(net, ON_CODES[name](net, dtype), SIM)


@pytest.mark.parametrize("per_gate", [False, True])
def test_a_quantized_lstm(per_gate, tmp_path):
    """onnxruntime also rounds the activations to 8 bits."""
    net, table = Fused(tmp_path), (2, 24) if per_gate else (2,)
    w, r = (net.codes(np.int8, 2, depth, 24) for depth in (10, 6))
    tables = [one for _ in range(2) for one in (net.scales(*table) / 3, np.zeros(table, np.int8) + 5 * (not per_gate))]
    inputs = net.x(5, 3, 10), w, r, net.normal(2, 48), "", "", "", "", *tables
    outputs = net.ms.DynamicQuantizeLSTM(*inputs, hidden_size=6, direction="bidirectional", outputs=3)
    check(saved(net, outputs), net.inputs, SIM, 1e-2)


def test_none_of_onnxruntime_s_operators_is_left_out():
    source = inspect.getsource(sys.modules[__name__])
    names = [name.removeprefix("com.microsoft") for name in bl._core.onnx_operators() if "microsoft" in name]
    assert [name for name in names if f".ms{name}(" not in source and f".ms{name}," not in source] == []
