"""The plug-in inside vLLM: whole models on CUDA, and on the CPU its loader and layers, with ranks that talk by gloo."""

import importlib.util
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import bitlathe as bl
import numpy as np
import pytest
import safetensors.numpy
from checkpoint_files import safetensors_bytes
from conftest import command, need
from llm_files import logits_of, random_model, random_tokens, torch, transformers, update_json
from test_llm_formats import as_act_order, as_awq, as_compressed_tensors, as_gptq, as_shared_act_order
from test_other_libraries import TRANSFORMS, write_transformed

pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("vllm"), reason="this needs vLLM, which pins its own PyTorch"
)

SIZES = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "num_key_value_heads": 2}
SIZES |= {"head_dim": 64, "rope_scaling": None}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 256}
TOKENS, OURS = random_tokens(19), {"quantization": "bitlathe"}
LOOPBACK = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
LOOPBACK |= {"VLLM_NO_USAGE_STATS": "1", "HF_HUB_OFFLINE": "1", "VLLM_USE_FLASHINFER_SAMPLER": "0"}


def in_floats(folder, name, **changes):
    model = random_model(name, **SIZES | changes)
    model.save_pretrained(folder / "floats")
    return safetensors.numpy.load_file(folder / "floats/model.safetensors")


def with_values(folder, tensors):
    safetensors.numpy.save_file(tensors, folder / "floats/model.safetensors")
    return transformers.AutoModelForCausalLM.from_pretrained(folder / "floats").requires_grad_(False)


def written_by(writer, name, kept="lm_head", **changes):
    """Each of these writes folder/codes, and returns transformers' model with its values."""

    def write(folder):
        floats = in_floats(folder, name, **changes)
        stored, layers = dict(floats), [key.removesuffix(".weight") for key in floats if key.endswith("_proj.weight")]
        for number, layer in enumerate(layer for layer in layers if not re.search(kept, layer)):
            parts, config, values = writer(stored.pop(f"{layer}.weight"), number)
            stored |= {f"{layer}.{key}": array for key, array in parts.items()}
            floats[f"{layer}.weight"] = np.ascontiguousarray(values)
        for group in config.get("config_groups", {}).values():
            group["targets"], config["ignore"] = ["Linear"], ["lm_head", "re:.*mlp.gate$"]
        if config["quant_method"] == "awq":
            config["modules_to_not_convert"] = [key[:-7] for key in floats if key.endswith(".gate.weight")]
        model = with_values(folder, floats)
        model.config.save_pretrained(folder / "codes")
        update_json(folder / "codes/config.json", quantization_config=config, torch_dtype="float16")
        (folder / "codes/model.safetensors").write_bytes(safetensors_bytes(stored))
        return model

    return write


def quantized_by_us(name, *options, **changes):
    def write(folder):
        floats = in_floats(folder, name, **changes)
        done = command(
            "quantize", folder / "floats", "-o", folder / "codes", "--no-calibration", "--device=cpu", *options
        )
        assert done.returncode == 0, done.stderr
        weights = {key: held for key, held in bl.load(folder / "codes").items() if isinstance(held, bl.Weight)}
        return with_values(folder, floats | {f"{key}.weight": held.dequantize() for key, held in weights.items()})

    return write


def with_unlike_widths(folder):
    model = random_model("llama", **SIZES)
    for layers, dtype in (
        ("q_proj", "int3"),
        ("k_proj", "nf4"),
        ("gate_proj", "uint5"),
        (("up_proj", "down_proj"), "int8"),
    ):
        bl.nn.quantize_model(model, dtype, 32, only=layers)
    model.save_pretrained(folder / "codes")
    return model


def as_symmetric_act_order(matrix, number):
    """vLLM's own kernels for GPTQ take no zero points."""
    tensors, config, _ = as_shared_act_order(matrix, number)
    codes = (tensors["qweight"].T[:, :, None] >> np.arange(0, 32, 4) & 15).reshape(matrix.shape)
    values = np.float32(codes - 8) * tensors["scales"][tensors["g_idx"]].T
    return tensors | {"qzeros": np.full_like(tensors["qzeros"], 0x77777777)}, config | {"sym": True}, values


# How each is written, vLLM's options, and how many of its linear layers and embeddings must be packed.
CASES = {
    "gptq": (written_by(as_gptq, "llama"), OURS, 8),
    "act-order": (written_by(as_symmetric_act_order, "llama"), OURS, 8),
    "an order for each projection": (written_by(as_act_order, "llama"), OURS, 8),
    "awq": (written_by(as_awq, "qwen2", use_sliding_window=False), OURS, 8),
    "compressed-tensors": (written_by(as_compressed_tensors, "llama"), OURS, 8),
    "fused in the file": (written_by(as_gptq, "phi3", partial_rotary_factor=1.0), OURS, 8),
    "partly floats": (written_by(as_gptq, "llama", kept="k_proj|o_proj|up_proj"), OURS, 6),
    "experts": (written_by(as_compressed_tensors, "qwen3_moe", **EXPERTS), OURS, 6),
    "parallel experts": (written_by(as_awq, "qwen3_moe", **EXPERTS), OURS | {"enable_expert_parallel": True}, 6),
    "experts in floats": (written_by(as_gptq, "qwen3_moe", kept="experts", **EXPERTS), OURS, 6),
    "our own": (quantized_by_us("llama"), {}, 10),
    "our own, tied": (quantized_by_us("llama_biased", "--bits=3.5"), {}, 10),
    "our own experts": (quantized_by_us("qwen3_moe", **EXPERTS), {}, 8),
    "gemma": (quantized_by_us("gemma3", sliding_window=64), {}, 10),
    "unlike widths": (with_unlike_widths, {}, 6),
}


def run(function, *arguments):
    """A process for each set of arguments, side by side."""
    script, environment = Path(__file__).with_name("vllm_runner.py"), os.environ | LOOPBACK
    words = [[sys.executable, script, function, json.dumps(each, default=str)] for each in arguments]
    processes = [subprocess.Popen(each, env=environment) for each in words]
    assert [process.wait() for process in processes] == [0] * len(processes)


def on_ranks(folder, world, cases):
    """`cases` has a checkpoint and options by name, and the result what each gave."""
    listed = [(*case, folder / f"{number}.npz") for number, case in enumerate(cases.values())]
    common = {"cases": listed, "tokens": TOKENS, "world": world, "meeting": folder / "meeting"}
    run("shard", *(common | {"rank": rank} for rank in range(world)))
    return {name: np.load(result) for name, (*_, result) in zip(cases, listed, strict=True)}


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    folders = {name: tmp_path_factory.mktemp("model") for name in CASES}
    return {name: (folder, logits_of(CASES[name][0](folder), TOKENS)) for name, folder in folders.items()}


@pytest.fixture(scope="module", params=[1, 2, 4])
def results(request, checkpoints, tmp_path_factory):
    cases = {name: (folder / "codes", CASES[name][1]) for name, (folder, _) in checkpoints.items()}
    return on_ranks(tmp_path_factory.mktemp("ranks"), request.param, cases)


@pytest.mark.parametrize("name", CASES)
def test_the_ranks_give_the_logits_of_the_whole(name, checkpoints, results):
    found, expected = results[name], checkpoints[name][1]
    assert "error" not in found, str(found["error"])
    assert np.linalg.norm(found["logits"] - expected) < 1e-4 * np.linalg.norm(expected)
    assert found["packed"] == CASES[name][2]


def test_a_rotation_reaches_the_biases(tmp_path):
    expected = logits_of(write_transformed(tmp_path / "codes", TRANSFORMS["both sides"]), TOKENS)
    found = on_ranks(tmp_path, 1, {"rotated": (tmp_path / "codes", OURS)})["rotated"]
    assert np.linalg.norm(found["logits"] - expected) < 3e-3 * np.linalg.norm(expected)


def test_what_is_refused_and_the_dummy_loader(checkpoints, tmp_path):
    written_by(as_act_order, "qwen3_moe", **EXPERTS)(tmp_path / "experts")
    for name, kept, lost in ("codes", "lm_head", "1.mlp.up_proj"), ("floats", "gate_proj|up_proj", "0.mlp.up_proj"):
        written_by(as_gptq, "llama", kept)(tmp_path / name)
        tensors = safetensors.numpy.load_file(file := tmp_path / name / "codes/model.safetensors")
        safetensors.numpy.save_file({key: array for key, array in tensors.items() if lost not in key}, file)
    gptq, experts = checkpoints["gptq"][0], checkpoints["experts"][0]
    refusals = {
        "no quantized layers": (gptq / "floats", OURS),
        "no act-order": (tmp_path / "experts/codes", OURS),
        "lacks a part of 'model.layers.1.mlp.gate_up_proj'": (tmp_path / "codes/codes", OURS),
        "lacks a part of 'model.layers.0.mlp.gate_up_proj'": (tmp_path / "floats/codes", OURS),
        "--load-format is npcache": (gptq / "codes", OURS | {"load_format": "npcache"}),
    }
    found = on_ranks(tmp_path, 1, refusals | {"dummy": (experts / "codes", OURS | {"load_format": "dummy"})})
    for message in refusals:
        assert message in str(found[message]["error"])
    assert found["dummy"]["packed"] == 6 and np.isfinite(found["dummy"]["logits"]).all()


# vLLM's options for its own kernels.
PEERS = {"act-order": {}, "awq": {}, "compressed-tensors": {}, "parallel experts": {"quantization": "moe_wna16"}}


@pytest.mark.parametrize("name", [*PEERS, "our own, tied", "unlike widths"])
def test_on_cuda_eagerly_and_under_graphs(name, tmp_path):
    """Beside vLLM's own kernels, where it has any, and transformers on the decoded weights."""
    need("cuda")
    (write, ours, _), eager = CASES[name], {"enforce_eager": True}
    model, prompts = write(tmp_path), [TOKENS, random_tokens(150, 1), [5]]
    ways = [ours, ours | eager, *([PEERS[name] | eager] if name in PEERS else [])]
    common = {"folder": tmp_path / "codes", "prompts": prompts}
    run("serve", *(common | {"result": tmp_path / f"{i}.npz", "options": way} for i, way in enumerate(ways)))
    served = [np.load(tmp_path / f"{i}.npz") for i in range(len(ways))]
    for found in served:
        for prompt, tokens, logprobs in zip(prompts, found["tokens"], found["logprobs"], strict=True):
            logits = torch.from_numpy(logits_of(model, [*prompt, *tokens[:-1]])[len(prompt) - 1 :])
            np.testing.assert_allclose(logprobs, logits.log_softmax(-1), atol=0.05)
        np.testing.assert_allclose(found["logprobs"][:, 0], served[-1]["logprobs"][:, 0], atol=0.05)
