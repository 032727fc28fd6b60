"""Small random language models of transformers, and their checkpoints."""

import copy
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

EXPERTS = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 64}
DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_key_head_dim": 48, "linear_value_head_dim": 32}
DELTA |= {
    "head_dim": 32,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
}
GEMMA_4 = {
    "head_dim": 32,
    "global_head_dim": 64,
    "sliding_window": 17,
    "layer_types": ["sliding_attention", "full_attention"],
}
GEMMA_4 |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": VOCABULARY}
MODELS |= {
    "mixtral": ("mixtral", {"num_local_experts": 5, "num_experts_per_tok": 2}),
    "qwen3_moe": ("qwen3_moe", EXPERTS | {"head_dim": 32, "mlp_only_layers": [0]}),
    "gpt_oss": (
        "gpt_oss",
        {"num_local_experts": 6, "num_experts_per_tok": 3, "head_dim": 32, "sliding_window": 13}
        | {"rope_scaling": YARN | {"truncate": False}},
    ),
    "qwen3_5": ("qwen3_5_text", DELTA),
    "qwen3_5_moe": ("qwen3_5_moe_text", DELTA | EXPERTS | {"shared_expert_intermediate_size": 96}),
    "gemma4": (
        "gemma4_text",
        GEMMA_4
        | {"num_hidden_layers": 4, "layer_types": GEMMA_4["layer_types"] * 2, "num_kv_shared_layers": 2}
        | {"use_double_wide_mlp": True, "hidden_size_per_layer_input": 32, "final_logit_softcapping": 3.0},
    ),
    "gemma4_moe": (
        "gemma4_text",
        GEMMA_4
        | {"enable_moe_block": True, "num_experts": 7, "top_k_experts": 3, "moe_intermediate_size": 64}
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    ),
}
TOP_K = {name: key for name in MODELS for key in MODELS[name][1] if key in ("num_experts_per_tok", "top_k_experts")}


def random_model(name, **changes):
    """Its matrices hold numbers that both 16-bit types have, and attend sharply enough for a wrong key to show."""
    kind, settings = MODELS[name]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **copy.deepcopy(SIZES | settings | changes))
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for tensor_name, tensor in model.state_dict().items():
        if tensor.ndim >= 2:
            gain = (
                1.5
                if re.search("[qk]v?_proj", tensor_name)
                else 4.0
                if kind == "gpt_oss" and "gate_up" in tensor_name
                else 1.0
            )
            tensor.copy_((torch.randn_like(tensor) * gain / tensor.shape[-1] ** 0.5).half().bfloat16())
        elif kind == "gemma4_text" and "q_norm" in tensor_name:  # its scores are not divided by the heads' width
            tensor.copy_(0.2 + torch.randn_like(tensor) * 0.04)
        elif tensor_name.endswith("A_log"):  # a state that lasts for tens of tokens
            tensor.uniform_(-5, 0)
        else:
            tensor += torch.randn_like(tensor) * 0.2
    return model


def using_all_experts(name):
    """Changes with which rounding cannot tip a router's choice."""
    settings = MODELS[name][1]
    return {TOP_K[name]: settings.get("num_experts") or settings["num_local_experts"]} if name in TOP_K else {}


def logits_of(model, tokens):
    return model(torch.tensor([list(tokens)])).logits[0].numpy()


def random_tokens(count, seed=0):
    return np.random.default_rng(seed).integers(3, VOCABULARY, count).tolist()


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
