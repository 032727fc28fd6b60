"""Checkpoints that MLX, torchao, Quark, GPTQModel and compressed-tensors wrote, beside each library's own decoding."""

import importlib.util
import json
import re
import runpy
import sys
from pathlib import Path
from unittest import mock

import bitlathe as bl
import numpy as np
import pytest
import safetensors.numpy
from checkpoint_files import LAYER, integers, words, write_folder
from conftest import need
from llm_files import logits_of, random_model, random_tokens, torch, transformers, update_json, using_all_experts
from safetensors.torch import save_file

SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "head_dim": 32, "rope_scaling": None}
DOWN, TOKENS = "model.layers.1.mlp.down_proj", random_tokens(9)


def assert_runs(folder, expected, tolerance=1e-4):
    for logits in (
        bl.LLM(folder, "cpu", activations=None).logits(TOKENS),
        logits_of(bl.nn.from_pretrained(folder).requires_grad_(False), TOKENS),
    ):
        assert np.linalg.norm(logits - expected) < tolerance * np.linalg.norm(expected)


def by_layer(path, _):
    """8 bits in groups of 32 have the shapes of 4 bits in groups of 64."""
    return {"bits": 8, "group_size": 32} if "down_proj" in path else "o_proj" not in path


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *(("llama", {"bits": bits}) for bits in (2, 3, 5, 6)),
        *(("llama", {"mode": mode}) for mode in ("mxfp4", "mxfp8", "nvfp4")),
        ("llama_biased", {"quant_predicate": by_layer}),
        ("qwen3_moe", {}),
        ("mixtral", {}),
    ],
)
def test_a_model_of_mlx(name, options, tmp_path):
    mx, library = pytest.importorskip("mlx.core"), pytest.importorskip("mlx_lm.utils")
    random_model(name, **SIZES | using_all_experts(name)).save_pretrained(tmp_path / "floats")
    update_json(tmp_path / "floats/config.json", rope_theta=10000.0, rope_parameters=None)
    if name == "qwen3_moe":  # as published configs name it
        update_json(tmp_path / "floats/config.json", num_experts=7)
    model, config = library.quantize_model(
        *library.load_model(tmp_path / "floats"), **{"group_size": None, "bits": None} | options
    )
    library.save_model(tmp_path, model)
    library.save_config(config, tmp_path / "config.json")
    weights, layers = bl.load(tmp_path), [pair for pair in model.named_modules() if "scales" in pair[1]]
    for path, layer in layers:
        parts = layer.weight, layer.scales, layer.get("biases"), layer.group_size, layer.bits, layer.mode
        np.testing.assert_allclose(weights[path].dequantize(), mx.dequantize(*parts, dtype=mx.float32), atol=1e-7)
    assert len(layers) >= 13
    assert_runs(tmp_path, np.array(model(mx.array([TOKENS]))[0].astype(mx.float32)), 3e-3)


@pytest.mark.parametrize(
    ("name", "sizes", "settings"),
    [
        (
            "qwen3_5",
            {"linear_key_head_dim": 32, "num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]},
            {"full_attention_interval": 2},
        ),
        ("gemma4_moe", using_all_experts("gemma4_moe"), {"global_head_dim": 64, "num_global_key_value_heads": 1}),
    ],
)
def test_the_text_part_of_a_multimodal_model_of_mlx(name, sizes, settings, tmp_path):
    mx, library = pytest.importorskip("mlx.core"), pytest.importorskip("mlx_lm.utils")
    original = random_model(name, hidden_size=128, intermediate_size=256, **sizes)
    original.save_pretrained(floats := tmp_path / "floats")
    text = json.loads((floats / "config.json").read_text()) | settings
    outer = {key: text[key] for key in ("tie_word_embeddings", "vocab_size")} | {"text_config": text}
    (floats / "config.json").write_text(json.dumps(outer | {"model_type": name.removesuffix("_moe")}))
    tensors = safetensors.numpy.load_file(file := floats / "model.safetensors")
    nested = {re.sub(r"^model\.(language_model\.)?", "model.language_model.", key): tensors[key] for key in tensors}
    safetensors.numpy.save_file(nested, file)
    model, config = library.quantize_model(*library.load_model(floats), group_size=32, bits=8)
    library.save_model(tmp_path, model)
    library.save_config(config, tmp_path / "config.json")
    expected = np.array(model(mx.array([TOKENS]))[0].astype(mx.float32))
    logits = bl.LLM(tmp_path, "cpu", activations=None).logits(TOKENS)
    assert np.linalg.norm(logits - expected) < 3e-3 * np.linalg.norm(expected)


def torchao_tensor(kind, floats):
    from torchao import quantization as q
    from torchao.prototype.mx_formats.mx_tensor import MXTensor
    from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor

    asymmetric = {"mapping_type": q.MappingType.ASYMMETRIC}
    return {
        "int8": lambda: q.Int8Tensor.from_hp(floats, q.PerRow()),
        "int8 with zeros": lambda: q.Int8Tensor.from_hp(floats, q.PerRow(), **asymmetric),
        "int3": lambda: q.IntxUnpackedToInt8Tensor.from_hp(floats, (1, 32), torch.int3, **asymmetric),
        "e4m3": lambda: q.Float8Tensor.from_hp(floats),
        "e5m2": lambda: q.Float8Tensor.from_hp(floats, torch.float8_e5m2, q.PerTensor()),
        "mxfp8": lambda: MXTensor.to_mx(floats, torch.float8_e4m3fn, is_swizzled_scales=True),
        "mxfp4": lambda: MXTensor.to_mx(floats, torch.float4_e2m1fn_x2),
        "nvfp4": lambda: NVFP4Tensor.to_nvfp4(floats, per_tensor_scale=torch.tensor(0.01), is_swizzled_scales=True),
    }[kind]()


def through_torchao(tensor, folder):
    from torchao.prototype.safetensors.safetensors_support import flatten_tensor_state_dict

    tensors, metadata = flatten_tensor_state_dict({f"{LAYER}.weight": tensor})
    save_file(tensors, folder / "model.safetensors", metadata)
    return bl.load(folder)[LAYER].dequantize()


@pytest.mark.parametrize("kind", ["int8", "int8 with zeros", "int3", "e4m3", "e5m2", "mxfp8", "mxfp4", "nvfp4"])
def test_a_tensor_of_torchao(kind, tmp_path):
    pytest.importorskip("torchao")
    tensor = torchao_tensor(kind, torch.randn(176, 384, generator=torch.Generator().manual_seed(0)) + 0.5)
    expected = tensor.dequantize() if kind == "int3" else tensor.dequantize(torch.float32)
    np.testing.assert_allclose(through_torchao(tensor, tmp_path), expected, rtol=3e-7)


def test_the_plain_int4_of_torchao(tmp_path):
    """Its own rounding and decoding need a library of CUDA kernels. This is the layout that the class describes."""
    library = pytest.importorskip("torchao.quantization")
    codes, scales, offsets = torch.randint(-8, 8, (24, 128)), torch.rand(4, 24), torch.rand(4, 24)
    packed = (codes[:, ::2] & 15 | codes[:, 1::2] << 4).to(torch.int8)
    tensor = library.Int4Tensor(packed, scales, offsets, [1, 32], codes.shape)
    expected = codes * scales.T.repeat_interleave(32, 1) + offsets.T.repeat_interleave(32, 1)
    np.testing.assert_allclose(through_torchao(tensor, tmp_path), expected, atol=1e-6)


def test_the_tiles_of_torchao_on_cuda(tmp_path):
    need("cuda")
    library, usual = pytest.importorskip("torchao.quantization"), {"dtype": torch.bfloat16, "device": "cuda"}
    tensor = library.Int4TilePackedTo4dTensor.from_hp(torch.randn(44, 1280, **usual), [1, 64])
    expected = torch.nn.functional.linear(torch.eye(1280, **usual), tensor).T.float().cpu()
    np.testing.assert_allclose(through_torchao(tensor, tmp_path), expected, rtol=2**-7, atol=2**-9)


def test_a_model_of_torchao(tmp_path):
    library = pytest.importorskip("torchao.quantization")
    random_model("llama", **SIZES).save_pretrained(tmp_path / "floats")
    config = transformers.TorchAoConfig(library.IntxWeightOnlyConfig(torch.int4, library.PerGroup(32)))
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "floats", quantization_config=config)
    model.save_pretrained(tmp_path, max_shard_size="200KB")
    with torch.no_grad():
        assert_runs(tmp_path, logits_of(model, TOKENS))


QUARKS = ["int4_wo_32", "uint4_wo_64", "int4_wo_per_channel", "uint4_wo_per_channel", "int8", "fp8", "ptpc_fp8"]
QUARKS += ["mxfp4", "mxfp6_e3m2", "mxfp6_e2m3", "nvfp4"]


@pytest.mark.parametrize(("scheme", "order"), [*((each, "reorder") for each in QUARKS), ("uint4_wo_32", "order")])
def test_a_model_of_quark(scheme, order, tmp_path):
    library = pytest.importorskip(
        "quark.torch", reason="amd-quark is not in the test extra, as it compiles an extension"
    )
    other = {"*1.mlp.up_proj": "uint4_wo_32"} if scheme == "int4_wo_32" else None
    quantizer = library.ModelQuantizer(library.LLMTemplate.get("llama").get_config(scheme, layer_config=other))
    model = quantizer.quantize_model(random_model("llama", **SIZES), torch.utils.data.DataLoader([torch.arange(20)]))
    library.export_safetensors(quantizer.freeze(model), str(tmp_path), pack_method=order)
    weights, model = (
        bl.load(tmp_path),
        library.import_model_from_safetensors(random_model("llama", **SIZES), str(tmp_path)),
    )
    for name in DOWN, "model.layers.1.mlp.up_proj", "model.layers.0.self_attn.k_proj":
        layer = model.get_submodule(name)
        np.testing.assert_allclose(
            weights[name].dequantize(), layer._get_qweight(layer.weight).detach().float(), rtol=1e-6
        )
    assert bl.LLM(tmp_path, "cpu").logits(TOKENS).shape[0] == len(TOKENS)


def of_gptqmodel(file):
    """One module's names. The package itself imports far more."""
    if (package := importlib.util.find_spec("gptqmodel")) is None:
        pytest.skip("gptqmodel is not in the test extra, as it brings datasets")
    with mock.patch.dict(
        sys.modules, {name: mock.Mock() for name in ("gptqmodel", "gptqmodel.utils", "gptqmodel.utils.logger")}
    ):
        return runpy.run_path(str(Path(package.origin).parent / file))


def in_planes(fields, bits):
    """Along each row, as gptq_p describes it."""
    runs, planes = fields.reshape(-1, 32), [(width, bits & -2 * width) for width in (4, 2, 1) if bits & width]
    return np.hstack([words(runs >> low & 2**width - 1, width) for width, low in planes]).reshape(len(fields), -1)


@pytest.mark.parametrize("writer", ["description", "library"])
@pytest.mark.parametrize("bits", [3, 4, 5, 6, 7])
def test_planes_of_gptqmodel(bits, writer, tmp_path):
    pack = in_planes
    if writer == "library":
        theirs = of_gptqmodel("utils/planar_packing.py")["planar_pack_cols"]
        pack = lambda fields, bits: theirs(torch.tensor(fields), bits).numpy()  # noqa: E731
    codes, scales, zeros, _, values = integers(bits, 64, 160, 32, False, False)
    tensors = {"qweight": pack(codes, bits).T, "qzeros": pack(zeros.T, bits), "scales": scales.T}
    config = {"quant_method": "gptq", "checkpoint_format": "gptq_p", "bits": bits, "group_size": 32, "sym": False}
    np.testing.assert_array_equal(bl.load(write_folder(tmp_path, tensors, config))[LAYER].dequantize(), values)


def rotated_down_proj(folder, size):
    """The weight before its rotation, and as it loads."""
    codes, scales, zeros, _, values = integers(4, -(-size // 8) * 8, size, -1, True, False)
    tensors = {"qweight": words(codes, 4).T, "qzeros": words(zeros.T, 4), "scales": scales.T}
    config = {"quant_method": "gptq", "bits": 4, "group_size": -1, "sym": True, "rotation": "hadamard"}
    return values, bl.load(write_folder(folder, tensors, config, DOWN))[DOWN].dequantize()


QUAROT_SIZES = [64, *(4 * size for size in (12, 20, 28, 36, 40, 52, 60, 108, 140, 156, 172)), 40]


@pytest.mark.parametrize("size", QUAROT_SIZES)
def test_gptqmodel_s_rotation_is_by_a_hadamard_matrix(size, tmp_path):
    before, after = rotated_down_proj(tmp_path, size)
    np.testing.assert_allclose(after @ after.T, before @ before.T, atol=2e-3 * (before**2).sum(1).max())
    assert np.abs(after - before).mean() > np.abs(before).mean() / 2


@pytest.mark.parametrize("size", QUAROT_SIZES)
def test_gptqmodel_s_rotation_is_its_own(size, tmp_path):
    rotate = of_gptqmodel("quantization/rotation/hadamard_utils.py")["matmul_hadU"]
    before, after = rotated_down_proj(tmp_path, size)
    np.testing.assert_allclose(after, before @ rotate(torch.eye(size)).numpy().T, rtol=1e-3, atol=1e-5)


def uses(online, offline, targets, **options):
    ignore = {"ignore": ["lm_head"], "targets": targets}
    return {
        "apply": [
            ignore | {"location": offline, "inverse": online == "input"},
            ignore | {"location": online, "inverse": online == "output"},
        ]
    } | options


ATTENTION = [{"targets": ["re:.*self_attn$"], "location": place} for place in ("q_attn", "k_cache")]
TRANSFORMS = {
    "down_proj": {"R4": uses("input", "weight_input", [r"re:.*\.down_proj$"], type="hadamard", head_dim=64)},
    "both sides": {
        "v": uses("input", "weight_input", ["Linear"], type="random-hadamard"),
        "u": uses("output", "weight_output", ["Linear"], type="random-hadamard", head_dim=32),
    },
    "attention": {"R3": {"type": "hadamard", "head_dim": 32, "apply": ATTENTION}},
}


def write_transformed(folder, schemes):
    """Returns the model, in which the library's hooks rotate."""
    library = pytest.importorskip("compressed_tensors")
    from compressed_tensors import quantization, transform

    model = random_model("llama_biased", **SIZES | {"intermediate_size": 384, "tie_word_embeddings": False})
    transform.apply_transform_config(model, transform.TransformConfig(config_groups=schemes))
    config = quantization.QuantizationConfig(config_groups={"W8A16": ["Linear"]}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for name, parameter in model.named_parameters():
        if name.endswith("weight_scale"):
            parameter.data.fill_(0.004)
    compressor = library.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    compressor.decompress_model(model)
    return model.requires_grad_(False)


@pytest.mark.parametrize("name", TRANSFORMS)
def test_the_rotations_of_compressed_tensors(name, tmp_path):
    model = write_transformed(tmp_path, TRANSFORMS[name])
    assert_runs(tmp_path, logits_of(model, TOKENS), 3e-3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"type": "random-matrix"}, "random-matrix"),
        ({"randomize": True}, "randomize"),
        ({"head_dim": 48, "type": "random-hadamard"}, "size 48 is missing"),
        ({"apply": ATTENTION[:1]}, "rotated alike"),
        ({"apply": [{"targets": ["Linear"], "location": "input"}]}, "'lm_head' is no quantized"),
        ({"apply": [{"targets": ["re:.*(up|down)_proj"], "location": "input"}]}, "pattern may have only"),
    ],
)
def test_rotations_that_are_refused(change, message, tmp_path):
    write_transformed(tmp_path, TRANSFORMS["down_proj"])
    config = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    config["transform_config"]["config_groups"]["R4"] |= change
    update_json(tmp_path / "config.json", quantization_config=config)
    with pytest.raises(ValueError, match=message):
        bl.load(tmp_path)
