"""How the plug-in for vLLM learns a layer's shards from a loader's copies. None of this needs vLLM."""

import importlib.metadata
import importlib.util
import os

import bitlathe as bl
import numpy as np
import pytest
from bitlathe import _core
from hypothesis import given
from hypothesis import strategies as st

torch = pytest.importorskip("torch")

from bitlathe._vllm._operators import Matrix  # noqa: E402
from bitlathe._vllm._packing import is_quantized, packed  # noqa: E402
from bitlathe._vllm._stand_ins import Source, Target  # noqa: E402

FORMATS = {"a": "int4", "b": "int4", "c": "uint3", "stack": "nf4"}


@pytest.fixture(scope="module")
def layers(tmp_path_factory):
    """Each one's stand-in and values."""
    file, rng = tmp_path_factory.mktemp("layers") / "model.safetensors", np.random.default_rng(0)
    shapes = {name: (4, 48, 192) if name == "stack" else (48, 192) for name in FORMATS}
    weights = {name: bl.quantize(rng.normal(size=shapes[name]), dtype, 32) for name, dtype in FORMATS.items()}
    bl.save(file, weights)
    return {
        name: (Source(name, shape, layer, torch.float32).stand_in(), torch.from_numpy(weights[name].dequantize()))
        for name, shape, layer in _core.quantized_layers(os.fsencode(file), ())[0]
    }


def loaded(layers, shape, load):
    """A target after `load`, and the floats that the same code makes."""
    target, floats = Target("fused", shape, torch.float32), torch.zeros(shape)
    load(torch.nn.Parameter(target.stand_in(), False).data, {name: pair[0] for name, pair in layers.items()})
    load(floats, {name: pair[1] for name, pair in layers.items()})
    return target, floats


def values_of(parts):
    return torch.cat([torch.from_numpy(part.dequantize()) for part in parts], -2)


@given(
    st.lists(st.tuples(st.sampled_from("abc"), st.integers(0, 24), st.integers(1, 24)), min_size=1, max_size=3),
    st.integers(0, 100),
    st.integers(1, 92),
)
def test_any_windows_side_by_side(layers, windows, first_column, columns):
    rows = sum(count for *_, count in windows)

    def load(weight, tensors):
        for part, (name, first, count) in zip(weight.split([count for *_, count in windows]), windows, strict=True):
            part.copy_(tensors[name].narrow(0, first, count).narrow(1, first_column, columns))

    target, floats = loaded(layers, (rows, columns), load)
    parts = packed(target, rows)
    assert len(parts) == (1 if len({FORMATS[name] for name, *_ in windows}) == 1 else len(windows))
    assert torch.equal(values_of(parts), floats)
    x, bias, matrix = torch.randn(3, columns), torch.randn(rows + 5), Matrix(parts, False)
    y = torch.ops.bitlathe.vllm_linear(x, matrix.number, rows + 5, bias)
    torch.testing.assert_close(y, torch.nn.functional.pad(x @ floats.T + bias[:rows], (0, 5)), atol=1e-4, rtol=1e-4)


def test_gate_and_up_are_interleaved(layers):
    target, floats = loaded(
        layers, (96, 192), lambda w, tensors: (w[48:].copy_(tensors["b"]), w[:48].copy_(tensors["a"]))
    )
    matrix, x = Matrix(packed(target, 96, interleave=True), False, "silu"), torch.randn(2, 192)
    gate, up = (x @ floats.T).chunk(2, -1)
    torch.testing.assert_close(matrix.multiply(x, None, 48), torch.nn.functional.silu(gate) * up, atol=1e-3, rtol=1e-4)


def test_some_experts_of_a_stack(layers):
    def load(weight, tensors):
        weight[:, :12].copy_(tensors["stack"][2:].chunk(2, 1)[1][:, 12:])
        for expert, whole in enumerate(tensors["stack"].unbind()[:2]):
            weight[expert][12:] = whole[:12]

    target, floats = loaded(layers, (2, 24, 192), load)
    (stack,) = packed(target, 24)
    assert stack.dtype == "nf4" and torch.equal(values_of([stack]), floats)


@pytest.mark.parametrize(
    "load",
    [
        lambda w, tensors: w.copy_(tensors["a"].view(2, 24, 192).transpose(0, 1).reshape(48, 192)),
        lambda w, tensors: w.copy_(tensors["a"] * 2),
        lambda w, tensors: w.copy_(tensors["a"]).mul_(2),
        lambda w, tensors: w[:, :48].copy_(tensors["c"][:, 48:96].T),
        lambda w, tensors: (w.copy_(tensors["a"]), w[8:16].copy_(tensors["b"][:8]), w[40:].fill_(0)),
        lambda w, tensors: (w[8:16].copy_(tensors["b"][:8]), w.copy_(tensors["a"])),
    ],
)
def test_a_loader_that_computes_or_overwrites_gets_floats(layers, load):
    target, floats = loaded(layers, (48, 192), load)
    assert not is_quantized(target) and torch.equal(target.floats(), floats)


def test_a_missing_part(layers):
    target, _ = loaded(layers, (96, 192), lambda w, tensors: w[48:].copy_(tensors["a"]))
    with pytest.raises(ValueError, match="lacks a part of 'fused'"):
        packed(target, 96)


def test_vllm_can_find_the_plug_in():
    (point,) = importlib.metadata.entry_points(group="vllm.general_plugins", name="bitlathe")
    assert importlib.util.find_spec(point.module) is not None
