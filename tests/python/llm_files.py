"""Small random language models of transformers, and their checkpoints."""

import json
import re

import bitlathe as bl
import numpy as np
import pytest

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")

VOCABULARY = 203
SEED_STRIDE = 0x9E3779B97F4A7C15 >> 1  # between the repeats of a prompt in a batch
SIZES = {"vocab_size": VOCABULARY, "hidden_size": 96, "intermediate_size": 160, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 6, "num_key_value_heads": 2, "max_position_embeddings": 1024}
SIZES |= {"eos_token_id": 1, "bos_token_id": 2, "pad_token_id": None}

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0 + i / 9 for i in range(12)]}
LONGROPE |= {"long_factor": [1.5 + i for i in range(12)]}

MODELS = {
    "llama": ("llama", {"rope_scaling": LLAMA3 | {"original_max_position_embeddings": 64}, "head_dim": 48}),
    "llama_biased": ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "mistral": ("mistral", {"sliding_window": 21, "rope_scaling": {"rope_type": "linear", "factor": 2.0}}),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2}),
    "qwen2": ("qwen2", {"rope_scaling": YARN, "use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 80, "num_attention_heads": 9, "num_key_value_heads": 1}),
    "phi3": (
        "phi3",
        {"num_attention_heads": 3, "num_key_value_heads": 3, "partial_rotary_factor": 0.75, "rope_scaling": LONGROPE}
        | {"original_max_position_embeddings": 24},
    ),
    "gemma3": (
        "gemma3_text",
        {"head_dim": 32, "sliding_window": 17, "sliding_window_pattern": 2, "query_pre_attn_scalar": 32}
        | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    ),
}


def random_model(name, **changes):
    """Its matrices hold numbers that both 16-bit types have, and attend sharply enough for a wrong key to show."""
    kind, settings = MODELS[name]
    settings = {key: value.copy() if isinstance(value, dict) else value for key, value in settings.items()}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | settings | changes)
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for tensor_name, parameter in model.named_parameters():
        if parameter.ndim == 2:
            gain = 1.5 if re.search("[qk]v?_proj", tensor_name) else 1.0
            parameter.copy_((torch.randn_like(parameter) * gain / parameter.shape[1] ** 0.5).half().bfloat16())
        else:
            parameter += torch.randn_like(parameter) * 0.2
    return model


def logits_of(model, tokens):
    return model(torch.tensor([list(tokens)])).logits[0].numpy()


def random_tokens(count, seed=0):
    return np.random.default_rng(seed).integers(3, VOCABULARY, count).tolist()


def _add_settings(writer, kind, config):
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    writer.add_embedding_length(config.hidden_size), writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers), writer.add_context_length(config.max_position_embeddings)
    writer.add_head_count(config.num_attention_heads), writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(width), writer.add_value_length(width), writer.add_vocab_size(config.vocab_size)
    writer.add_rope_dimension_count(int(width * rope.get("partial_rotary_factor", 1)))
    writer.add_layer_norm_rms_eps(config.rms_norm_eps), writer.add_rope_freq_base(rope["rope_theta"])
    writer.add_eos_token_id(1)
    if kind in ("phi3", "gemma3"):
        writer.add_sliding_window(config.sliding_window or 0)
    if rope["rope_type"] in ("linear", "yarn"):
        (
            writer.add_string(f"{kind}.rope.scaling.type", rope["rope_type"]),
            writer.add_rope_scaling_factor(rope["factor"]),
        )
    if rope["rope_type"] in ("yarn", "longrope"):
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
    return rope, width


def write_gguf(path, model, type_of):
    """As llama.cpp's converter does. type_of(name) is a matrix's type, and the model gets the values that it holds."""
    gguf, config = pytest.importorskip("gguf"), model.config
    kind = {"gemma3_text": "gemma3", "mistral": "llama"}.get(config.model_type, config.model_type)
    writer = gguf.GGUFWriter(path, kind)
    rope, width = _add_settings(writer, kind, config)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[kind.upper()], config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        stored, blocks = parameter.numpy().copy(), None
        if stored.ndim == 2:
            blocks = gguf.GGMLQuantizationType[type_of(name)]
            parameter.copy_(torch.from_numpy(gguf.dequantize(stored := gguf.quantize(stored, blocks), blocks)))
        if kind == "llama" and re.search("[qk]_proj", name):
            stored = stored.reshape(-1, 2, width // 2, *stored.shape[1:]).swapaxes(1, 2).reshape(stored.shape)
        if kind == "gemma3" and name.endswith("norm.weight"):
            stored += 1
        writer.add_tensor(names.get_name(name, [".weight", ".bias"]), stored, raw_dtype=blocks)
    if rope["rope_type"] == "llama3":
        plain = rope["rope_theta"] ** -(np.arange(0, width, 2) / width)
        writer.add_tensor("rope_freqs.weight", (plain / model.model.rotary_emb.inv_freq.numpy()).astype(np.float32))
    if rope["rope_type"] == "longrope":
        for length in ("long", "short"):
            writer.add_tensor(f"rope_factors_{length}.weight", np.array(rope[f"{length}_factor"], np.float32))
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    return path


SMALLEST = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 16}
SMALLEST |= {"num_attention_heads": 2, "num_key_value_heads": 1}


def smallest_model(folder, name="llama", **changes):
    """For tests of what happens around the layers. It is saved in the folder."""
    model = random_model(name, **SMALLEST | changes)
    model.save_pretrained(folder)
    return model


def bytes_of_pages(count):
    """Of the smallest model's cache, in float32."""
    return count * 128 * 2 * SMALLEST["head_dim"] * 4


def pages_in_use(llm):
    return bl._core.llm_counters(llm._handle)[0]


def pauses(llm):
    return bl._core.llm_counters(llm._handle)[1]


def update_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def tokens_of(stream):
    return [token for piece in stream for token in piece.tokens]
