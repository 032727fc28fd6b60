"""Each setting, key and side tensor of a checkpoint is applied, known to be harmless, or refused by name."""

import json
import struct

import bitlathe as bl
import numpy as np
import pytest
from checkpoint_files import LAYER, WRITERS, fp8, gguf_bytes, gptq, nvfp4, safetensors_bytes, write_folder
from conftest import command

ONE_OF_EACH = ["gptq 4 bits", "awq", "pack-quantized 4 bits", "fp8 blocks", "nvfp4", "modelopt", "gpt-oss", "bitlinear"]


def values_in(path, **options):
    return bl.load(path, **options)[LAYER].dequantize()


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_an_unknown_setting_is_refused_unless_it_is_blank_or_ignored(name, tmp_path):
    tensors, config, values = WRITERS[name]()
    write_folder(tmp_path, tensors, config | {"rotation": "hadamard"})
    with pytest.raises(ValueError, match=r'rotation.*hadamard.*ignore="rotation"'):
        bl.load(tmp_path)
    for ignore in ("rotation", ["other", "rot*"]):
        np.testing.assert_array_equal(values_in(tmp_path, ignore=ignore), values)
    write_folder(tmp_path, tensors, config | {"a": None, "b": False, "c": "", "d": [], "e": {}})
    np.testing.assert_array_equal(values_in(tmp_path), values)


@pytest.mark.parametrize("name", ONE_OF_EACH)
@pytest.mark.parametrize("side", ["input_scale", "pre_quant_scale", "lora_A.weight", "comfy_quant"])
def test_a_side_tensor_that_nothing_applies(name, side, tmp_path):
    tensors, config, values = WRITERS[name]()
    write_folder(tmp_path, tensors | {side: np.linspace(1, 2, values.shape[-1], dtype="f")}, config)
    with pytest.raises(ValueError, match=side):
        bl.load(tmp_path)


def test_a_side_tensor_may_be_harmless_or_ignored(tmp_path):
    tensors, config, values = fp8(128, 128)
    write_folder(tmp_path, tensors | {"input_scale": np.float32([2])}, config)
    np.testing.assert_array_equal(values_in(tmp_path), values)
    write_folder(tmp_path, tensors | {"input_scale": np.ones(300, "f")}, config)
    assert list(bl.load(tmp_path, ignore="input_scale")) == [LAYER]
    assert "input_scale" in command("inspect", tmp_path).stderr
    assert command("inspect", tmp_path, "--ignore", "input_scale").returncode == 0


@pytest.mark.parametrize(
    ("name", "place"),
    [
        ("pack-quantized 4 bits", ["config_groups", "first"]),
        ("pack-quantized 4 bits", ["config_groups", "first", "weights"]),
        ("gptq 4 bits", ["dynamic", "+:.*"]),
    ],
)
def test_an_unknown_setting_further_down(name, place, tmp_path):
    tensors, config, _ = WRITERS[name]()
    scope = config
    for key in place:
        scope = scope.setdefault(key, {})
    scope["permutation"] = "random"
    with pytest.raises(ValueError, match="permutation"):
        bl.load(write_folder(tmp_path, tensors, config))


def test_an_unknown_setting_in_the_file_beside_the_config(tmp_path):
    tensors, config, _ = gptq()
    (write_folder(tmp_path, tensors, config) / "quantize_config.json").write_text(
        json.dumps(config | {"rotation": "random"})
    )
    with pytest.raises(ValueError, match="quantize_config.json.*rotation|rotation.*quantize_config.json"):
        bl.load(tmp_path)


def test_metadata_that_marks_another_layout(tmp_path):
    tensors = {f"{LAYER}.{key}": value for key, value in nvfp4(modelopt=True)[0].items()}
    marked = {"__metadata__": {"_quantization_metadata": json.dumps({"layers": {LAYER: {"format": "nvfp4"}}})}}
    (path := tmp_path / "m.safetensors").write_bytes(safetensors_bytes(tensors, lambda header: header.update(marked)))
    with pytest.raises(ValueError, match="_quantization_metadata"):
        bl.load(path)


def test_a_gguf_key_that_nothing_applies(tmp_path):
    def pair(key, value):
        return struct.pack(f"<Q{len(key)}sIQ{len(value)}s", len(key), key, 8, len(value), value)

    tensors = {f"{LAYER}.weight": (8, (1, 32), bytes(34))}
    keys = pair(b"general.architecture", b"llama") + pair(b"general.author", b"anyone")
    (path := tmp_path / "m.gguf").write_bytes(gguf_bytes(tensors, keys, 2))
    assert list(bl.load(path)) == [LAYER]
    path.write_bytes(gguf_bytes(tensors, keys + pair(b"transform.kind", b"hadamard"), 3))
    with pytest.raises(ValueError, match="transform.kind"):
        bl.load(path)
    assert list(bl.load(path, ignore="transform.*")) == [LAYER]
    path.write_bytes(gguf_bytes(tensors, pair(b"\0key", b"value"), 1))
    with pytest.raises(ValueError, match=r"\?key in .*m.gguf"):
        bl.load(path)


def test_fp8_scales_that_divide(tmp_path):
    tensors, config, _ = fp8(128, 128)
    scales = np.float32(tensors["weight_scale_inv"]).repeat(128, 0).repeat(128, 1)[:200, :300]
    write_folder(tmp_path, tensors, config | {"weight_scale_semantics": "inverse"})
    np.testing.assert_allclose(values_in(tmp_path), np.float32(tensors["weight"]) / scales, rtol=2e-7)


def test_fp8_blocks_are_128_by_128_unless_the_config_says(tmp_path):
    tensors, _, values = fp8(128, 128)
    np.testing.assert_array_equal(values_in(write_folder(tmp_path, tensors, {"quant_method": "fp8"})), values)


def test_a_g_idx_that_leaves_groups_empty(tmp_path):
    tensors, config, _ = gptq()
    with pytest.raises(ValueError, match="g_idx"):
        bl.load(write_folder(tmp_path, tensors | {"g_idx": np.zeros(320, np.int32)}, config))


@pytest.mark.parametrize(("written", "label"), [(2, "gptq"), (1, "gptq_v2")])
@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_symmetric_gptq_under_the_other_version_s_label(bits, written, label, tmp_path):
    tensors, config, values = gptq(bits, version=written, symmetric=True)
    np.testing.assert_array_equal(
        values_in(write_folder(tmp_path, tensors, config | {"checkpoint_format": label})), values
    )


@pytest.mark.parametrize(
    ("name", "kind", "options"),
    [
        ("gptq 4 bits", "GPTQConfig", {"bits": 4, "sym": False, "dataset": "c4", "model_seqlen": 2048}),
        ("awq", "AwqConfig", {"group_size": 64, "modules_to_not_convert": ["gate"]}),
        ("fp8 blocks", "FineGrainedFP8Config", {}),
        ("fp8 rows", "FbgemmFp8Config", {}),
        ("gpt-oss", "Mxfp4Config", {}),
        ("bitlinear", "BitNetQuantConfig", {}),
    ],
)
def test_a_config_as_transformers_writes_it(name, kind, options, tmp_path):
    config = getattr(pytest.importorskip("transformers"), kind)(**options)
    tensors, _, values = WRITERS[name]()
    np.testing.assert_array_equal(values_in(write_folder(tmp_path, tensors, config.to_dict())), values)


def test_all_unknown_settings_are_named_at_once(tmp_path):
    tensors, config, values = gptq()
    with pytest.raises(ValueError, match=r"a\[0\].*also unknown there: b, c"):
        bl.load(write_folder(tmp_path, tensors, config | {"a[0]": 1, "b": 2, "c": 3}))
    np.testing.assert_array_equal(values_in(tmp_path, ignore=["a[0]", "b", "c"]), values)


def test_fp8_as_auto_round_writes_it(tmp_path):
    tensors, config, values = fp8(128, 128)
    config |= {"act_bits": 8, "act_data_type": "fp", "data_type": "fp", "iters": 0, "autoround_version": "0.9"}
    np.testing.assert_array_equal(values_in(write_folder(tmp_path, tensors, config | {"ignore": ["lm_head"]})), values)
