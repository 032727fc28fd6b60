"""A model of transformers as a GGUF file, laid out as llama.cpp's converter has it."""

import re

import numpy as np
import pytest

torch, gguf = pytest.importorskip("torch"), pytest.importorskip("gguf")

ARCHITECTURES = {"mistral": "llama", "mixtral": "llama", "qwen3_moe": "qwen3moe", "gpt_oss": "gpt-oss"}
ARCHITECTURES |= {"gemma3_text": "gemma3", "gemma4_text": "gemma4"}
ARCHITECTURES |= {"qwen3_5_text": "qwen35", "qwen3_5_moe_text": "qwen35moe"}
KEYS = {
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "vocab_size": "vocab_size",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "num_experts": "expert_count",
    "num_local_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "top_k_experts": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_key_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
    "num_kv_shared_layers": "attention.shared_kv_layers",
    "hidden_size_per_layer_input": "embedding_length_per_layer_input",
    "final_logit_softcapping": "final_logit_softcapping",
}
# Those that the gguf package does not map, by their endings.
NAMES = {
    "experts.gate_proj": "ffn_gate_exps.weight",
    "experts.up_proj": "ffn_up_exps.weight",
    "experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "experts.down_proj": "ffn_down_exps.weight",
    "experts.gate_proj_bias": "ffn_gate_exps.bias",
    "experts.up_proj_bias": "ffn_up_exps.bias",
    "experts.down_proj_bias": "ffn_down_exps.bias",
    "sinks": "attn_sinks.weight",
    "dt_bias": "ssm_dt.bias",
    "layer_scalar": "layer_output_scale.weight",
    "router.scale": "ffn_gate_inp.scale",
    "per_expert_scale": "ffn_down_exps.scale",
}
KEPT_IN_FLOATS = r"conv1d|_bias$|mlp\.gate\.|router|shared_expert_gate"


def _settings(kind, config, rope):
    keys = {key: config[name] for name, key in KEYS.items() if config.get(name) is not None}
    width = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    keys |= {
        "attention.key_length": width,
        "attention.value_length": width,
        "rope.freq_base": float(rope["rope_theta"]),
    }
    keys["rope.dimension_count"] = int(width * rope.get("partial_rotary_factor", 1))
    if kind in ("phi3", "gemma3", "gemma4", "gpt-oss"):
        keys["attention.sliding_window"] = config["sliding_window"] or 0
    if rope["rope_type"] in ("linear", "yarn"):
        keys |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"]}
    if rope["rope_type"] in ("yarn", "longrope"):
        keys["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
    if kind.startswith("qwen35"):
        keys["ssm.inner_size"] = config["linear_num_value_heads"] * config["linear_value_head_dim"]
        keys["attention.recurrent_layers"] = [each == "linear_attention" for each in config["layer_types"]]
        keys["rope.dimension_sections"] = [2, 1, 1, 0]
    return keys


def _gemma_4_settings(model):
    layers, keys = [layer.self_attn for layer in model.model.layers], {}
    for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        keys |= {key: layers[-1].head_dim, f"{key}_swa": layers[0].head_dim}
    return keys | {
        "attention.sliding_window_pattern": [layer.is_sliding for layer in layers],
        "attention.head_count_kv": [model.config.num_attention_heads // each.num_key_value_groups for each in layers],
        "feed_forward_length": [layer.mlp.intermediate_size for layer in model.model.layers],
    }


def _rope_tensors(model, rope, width):
    if rope["rope_type"] == "llama3":
        plain = rope["rope_theta"] ** -(np.arange(0, width, 2) / width)
        return {"rope_freqs": plain / model.model.rotary_emb.inv_freq.numpy()}
    if rope["rope_type"] == "proportional":
        return {"rope_freqs": np.where(np.arange(0, width, 2) < width * rope["partial_rotary_factor"], 1, 1e30)}
    if rope["rope_type"] == "longrope":
        return {f"rope_factors_{length}": rope[f"{length}_factor"] for length in ("long", "short")}
    return {}


def _views(model, kind):
    """Of the model's tensors, so that they can be given the file's values."""
    for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
        if name not in model.state_dict():
            continue
        view = tensor.mT if kind == "gpt-oss" and tensor.ndim == 3 else tensor
        if "experts.gate_up_proj" in name and kind != "gemma4":
            halves = (view[:, ::2], view[:, 1::2]) if kind == "gpt-oss" else view.chunk(2, 1)
            yield from zip([name.replace("gate_up", each) for each in ("gate", "up")], halves, strict=True)
        else:
            yield name, view


def _places(name, view, kind, config, width):
    """An index that puts a tensor in the file's order."""
    places = np.arange(view.shape[1 if "out_proj" in name else 0])
    if kind == "llama" and re.search("[qk]_proj", name):
        return places.reshape(-1, 2, width // 2).swapaxes(1, 2).ravel()
    if not re.search(r"linear_attn\.(?!norm)", name):
        return places
    keys, values = config["linear_num_key_heads"], config["linear_num_value_heads"]
    first = max(len(places) - values * config["linear_value_head_dim"], 0)
    places[first:] = places[first:].reshape(keys, values // keys, -1).swapaxes(0, 1).ravel()
    return (slice(None), places) if "out_proj" in name else places


def _as_stored(name, values, kind):
    if name.endswith("A_log"):
        return -np.exp(values)
    if name.endswith("norm.weight") and kind.startswith(("gemma3", "qwen35")) and "linear_attn" not in name:
        return values + 1
    return values.squeeze() if re.search("conv1d|shared_expert_gate", name) else values


def _stored_name(name, names, kind):
    for ending, stored in NAMES.items():
        if name.endswith(ending):
            return f"blk.{name.split('.')[2]}.{stored}"
    if "post_attention_layernorm" in name and kind.startswith(("gpt-oss", "qwen35", "gemma")):
        return f"blk.{name.split('.')[2]}.post_attention_norm.weight"
    return names.get_name(name, [".weight", ".bias"])


def _join(tensors, first, second, both):
    for name in [name for name in tensors if f".{first}." in name]:
        if (other := name.replace(first, second)) in tensors:
            (upper, blocks), (lower, _) = tensors.pop(name), tensors.pop(other)
            tensors[name.replace(first, both)] = np.concatenate([upper, lower]), blocks


def write_gguf(path, model, type_of, joins=False, **more_keys):
    """type_of(name) is a matrix's type, and the model gets the values that it holds."""
    config = model.config.to_dict()
    kind = ARCHITECTURES.get(config["model_type"], config["model_type"])
    rope = model.config.rope_parameters.get("full_attention", model.config.rope_parameters)
    keys = _settings(kind, config, rope) | (_gemma_4_settings(model) if kind == "gemma4" else {}) | more_keys
    width = keys["attention.key_length"]
    architecture = next(known for known, name in gguf.MODEL_ARCH_NAMES.items() if name == kind)
    names = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"])
    tensors = {f"{name}.weight": (np.float32(each), None) for name, each in _rope_tensors(model, rope, width).items()}
    for name, view in _views(model, kind):
        places = _places(name, view, kind, config, width)
        stored, blocks = np.ascontiguousarray(view.numpy()[places]), None
        if stored.ndim >= 2 and not re.search(KEPT_IN_FLOATS, name):
            blocks = gguf.GGMLQuantizationType[type_of(name)]
            view.numpy()[places] = gguf.dequantize(stored := gguf.quantize(stored, blocks), blocks)
        tensors[_stored_name(name, names, kind)] = _as_stored(name, stored, kind), blocks
    if joins:
        _join(tensors, "attn_qkv", "attn_gate", "attn_qkv_gate")
        _join(tensors, "ssm_beta", "ssm_alpha", "ssm_beta_alpha")
    writer = gguf.GGUFWriter(path, kind)
    writer.add_eos_token_id(1)
    for key, value in keys.items():
        writer.add_key_value(f"{kind}.{key}", value, gguf.GGUFValueType.get_type(value))
    for name, (stored, blocks) in tensors.items():
        writer.add_tensor(name, stored, raw_dtype=blocks)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    return path
