"""What the engine refuses, by name and without harm, and the published configs that it must not refuse."""

import json
import shutil
import struct

import bitlathe as bl
import numpy as np
import pytest
from bitlathe.errors import InvalidType, InvalidValue, SystemFailure
from checkpoint_files import BF16, read_safetensors, safetensors_bytes
from conftest import need
from llm_files import (
    SMALLEST,
    VOCABULARY,
    logits_of,
    pages_in_use,
    random_model,
    random_tokens,
    smallest_model,
    tokens_of,
    torch,
    transformers,
    update_json,
)


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    smallest_model(folder := tmp_path_factory.mktemp("model"))
    return folder


@pytest.fixture
def folder(sound, tmp_path):
    """A copy to spoil."""
    return shutil.copytree(sound, tmp_path / "model")


@pytest.fixture(scope="module")
def llm(sound):
    return bl.LLM(sound, "cpu", context=40)


def update_tensors(folder, changes):
    """None takes one out, and a function changes it."""
    tensors = read_safetensors(path := folder / "model.safetensors")[1]
    tensors |= {name: new(tensors[name].copy()) if callable(new) else new for name, new in changes.items()}
    path.write_bytes(safetensors_bytes({name: array for name, array in tensors.items() if array is not None}))


def assert_refused_without_harm(llm, call, error, words):
    wanted, stream = llm.generate([3], 6, ignore_eos=True).tokens, llm.stream([3], 6, ignore_eos=True)
    first = next(stream).tokens
    with pytest.raises(error, match=words):
        call()
    assert first + tokens_of(stream) == wanted and pages_in_use(llm) == 0


@pytest.mark.parametrize(
    ("method", "prompt", "error", "words"),
    [
        ("generate", [3] * 40, InvalidValue, "40 tokens, but the context is 40 and must hold a new token too; shorten"),
        ("logits", [3] * 41, InvalidValue, "41 tokens, but the context is 40; shorten"),
        ("generate_batch", [[3], [3] * 99], InvalidValue, "request 1: the prompt has 99 tokens"),
        ("stream", [3, VOCABULARY], InvalidValue, "the id 203 at position 1, but the model's ids are 0 to 202"),
        ("logits", [-1], InvalidValue, "the id -1 at position 0"),
        ("generate", [2**32 + 3], InvalidValue, "4294967299 is in no vocabulary"),
        ("generate", [], InvalidValue, "empty"),
        ("logits", [], InvalidValue, "empty"),
        ("generate", [3.0], InvalidType, "token ids"),
        ("generate", np.ones((1, 3), int), InvalidType, "flat sequence"),
        ("generate", b"abc", InvalidType, "it is bytes"),
        ("generate", {3: 4}, InvalidType, "it is dict"),
        ("generate", None, InvalidType, "must be text"),
        ("generate_batch", [3, 4], InvalidType, "a prompt must be"),
        ("generate_batch", "abc", InvalidType, "a list of prompts, not str"),
        ("generate", "abc", InvalidValue, "text needs a tokenizer, and token ids do not: .* holds no tokenizer.json"),
        ("chat", [{"role": "user", "content": "abc"}], InvalidValue, "text needs a tokenizer"),
    ],
)
def test_a_bad_prompt(llm, method, prompt, error, words):
    assert_refused_without_harm(llm, lambda: getattr(llm, method)(prompt), error, words)


def test_a_prompt_that_just_fits(llm):
    assert llm.logits(np.full(40, VOCABULARY - 1, np.uint8)).shape == (40, VOCABULARY)
    out = llm.generate(torch.zeros(39, dtype=torch.int64), 2**62, ignore_eos=True)
    assert (len(out.tokens), out.finish_reason) == (1, "length")


BAD_VALUES = {
    "max_tokens": [-1, 2**70],
    "temperature": [-0.1, np.nan, np.inf],
    "top_k": [-1],
    "top_p": [-0.1, 1.1],
    "min_p": [1.1],
    "priority": [2**40],
    "stop": ["", VOCABULARY, [4, -1]],
    "logprobs": [-1, 21, 2**40],
    "repetition_penalty": [0],
    "presence_penalty": [np.nan],
    "frequency_penalty": [np.inf],
}
BAD_TYPES = {
    "max_tokens": [None, 2.5],
    "temperature": ["1"],
    "top_k": [0.9],
    "seed": ["a"],
    "stop": [b"a", [[4]], 4.0, True],
    "temprature": [1],
}


@pytest.mark.parametrize("name", BAD_VALUES | BAD_TYPES)
def test_a_bad_option(llm, name):
    for error, table in ((InvalidValue, BAD_VALUES), (InvalidType, BAD_TYPES)):
        for value in table.get(name, ()):
            assert_refused_without_harm(llm, lambda value=value: llm.stream([3], **{name: value}), error, name)


def test_a_tokenizer_that_is_missing_or_damaged(llm, folder):
    assert_refused_without_harm(llm, lambda: llm.generate([3], stop="a"), InvalidValue, "text needs a tokenizer")
    (folder / "tokenizer.json").write_text("{")
    damaged = bl.LLM(folder, "cpu")
    assert_refused_without_harm(damaged, lambda: damaged.generate("a"), InvalidValue, "tokenizer.json' cannot be read")


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"context": 1025}, InvalidValue, "context is 1025, but for this model it must be from 1 to 1024"),
        ({"context": 0}, InvalidValue, "context is 0"),
        ({"context": "long"}, InvalidType, "context"),
        ({"context": 1000, "cache_limit": "20kB"}, SystemFailure, "context of 1000 tokens .* a higher cache_limit"),
        ({"cache_limit": 100}, SystemFailure, "a higher cache_limit"),
        ({"cache_limit": "much"}, InvalidValue, "cache_limit"),
        ({"activations": "int4"}, InvalidValue, "activations is 'int4', but on cpu it must be"),
        ({"weights": "int44"}, InvalidValue, "int44"),
        ({"weights": 4}, InvalidType, "weights"),
        ({"device": "tpu"}, InvalidValue, "tpu"),
        ({"progress": lambda done, total: 1 / 0}, ZeroDivisionError, "division"),
    ],
)
def test_a_bad_way_to_load(sound, options, error, words):
    with pytest.raises(error, match=words):
        bl.LLM(sound, **{"device": "cpu"} | options)


def test_progress_grows_to_the_size_of_the_matrices(sound):
    calls = []
    bl.LLM(sound, "cpu", progress=lambda *both: calls.append(both))
    size = sum(2 * array.size for array in read_safetensors(sound / "model.safetensors")[1].values() if array.ndim == 2)
    assert calls == sorted(calls) and calls[0][0] < size and calls[-1] == (size, size)


@pytest.mark.parametrize("place", ["cpu", "cuda"])
def test_a_context_that_does_not_fit(place, folder):
    update_json(folder / "config.json", max_position_embeddings=2**30, head_dim=512, num_key_value_heads=2)
    changes = {f"model.layers.0.self_attn.{name}_proj.weight": np.zeros((1024, 32), "f2") for name in "qkv"}
    update_tensors(folder, changes | {"model.layers.0.self_attn.o_proj.weight": np.zeros((32, 1024), "f2")})
    with pytest.raises(SystemFailure, match="needs 4398046.5 MB of cache, but .* choose a shorter context"):
        bl.LLM(folder, need(place), context=2**30)
    llm = bl.LLM(folder, place)
    assert 1000 < llm.context < 2**30 and llm.generate([3], 1).tokens


@pytest.mark.parametrize("place", ["cpu", "cuda"])
def test_a_model_that_does_not_fit(place, tmp_path):
    """Its embedding is a hole of 2 TB in a file."""
    hidden, vocabulary = 2**14, 2**26
    config = SMALLEST | {"model_type": "llama", "hidden_size": hidden, "vocab_size": vocabulary}
    (tmp_path / "config.json").write_text(json.dumps(config))
    norms = ["norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"]
    header, size = {}, 0
    for name, shape in (dict.fromkeys(norms, [hidden]) | {"embed_tokens": [vocabulary, hidden]}).items():
        offsets = [size, size := size + 2 * int(np.prod(shape))]
        header[f"model.{name}.weight"] = {"dtype": "F16", "shape": shape, "data_offsets": offsets}
    with open(tmp_path / "model.safetensors", "wb") as file:
        file.write(struct.pack("<Q", len(text := json.dumps(header).encode())) + text)
        file.truncate(8 + len(text) + size)
    try:
        with pytest.raises(SystemFailure, match="weights take 2199023 MB, but .* free; take a smaller model"):
            bl.LLM(tmp_path, need(place))
    finally:
        (tmp_path / "model.safetensors").unlink()


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model_type": "mamba"}, 'model_type .* is "mamba", but the engine runs only llama, mistral'),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2}}, 'rope_type .* is "dynamic"'),
        ({"rope_scaling": {"type": "llama3", "factor": 8}}, "low_freq_factor .* is missing"),
        ({"rope_scaling": {"type": "longrope", "short_factor": [1]}}, "short_factor .* a list of 8 numbers"),
        ({"hidden_act": "xielu"}, 'hidden_act .* is "xielu"'),
        ({"head_dim": 24}, "head_dim .* a multiple of 16"),
        ({"num_key_value_heads": 3}, "num_key_value_heads .* must divide the 2 heads"),
        ({"num_hidden_layers": 0}, "num_hidden_layers .* is 0"),
        ({"hidden_size": "32"}, "hidden_size .* a whole number"),
        ({"vocab_size": None}, "vocab_size .* is missing"),
        ({"rms_norm_eps": -1}, "rms_norm_eps .* must be positive"),
        ({"is_causal": False}, "is_causal"),
        ({"num_hidden_layers": 2}, "no tensor 'model.layers.1"),
        ({"intermediate_size": 64}, r"_proj.weight' .* has shape \[32, 32\], but the config calls for \[.*64"),
        ({"vocab_size": 300}, r"has shape \[203, 32\], but the config calls for \[300, 32\]"),
    ],
)
def test_a_config_that_cannot_run(folder, changes, words):
    update_json(folder / "config.json", **changes)
    with pytest.raises(InvalidValue, match=words):
        bl.LLM(folder, "cpu", ignore="*")


@pytest.mark.parametrize("file", ["generation_config.json", "config.json"])
def test_settings_for_generating(folder, file):
    if file == "config.json":
        (folder / "generation_config.json").unlink()
    update_json(folder / file, typical_p=1, num_beams=1)
    assert bl.LLM(folder, "cpu").generate([3], 1).tokens
    update_json(folder / file, num_beams=4)
    with pytest.raises(InvalidValue, match='does not apply it.* ignore="num_beams"'):
        bl.LLM(folder, "cpu")
    update_json(folder / file, top_p=95)
    with pytest.raises(InvalidValue, match="top_p is 95 but must be from 0 to 1"):
        bl.LLM(folder, "cpu", ignore="num_beams")


def assert_refused_unless_ignored(folder, llm, name):
    with pytest.raises(InvalidValue, match=f'does not apply it.* ignore="{name}"'):
        bl.LLM(folder, "cpu")
    np.testing.assert_array_equal(bl.LLM(folder, "cpu", ignore=[name]).logits([3, 4]), llm.logits([3, 4]))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("final_logit_softcapping", 30.0),
        ("residual_multiplier", 0.22),
        ("output_multiplier", 0.5),
        ("rope_interleaved", True),
        ("sliding_window", 1),
        ("partial_rotary_factor", 0.5),
        ("use_bidirectional_attention", True),
        ("dual_chunk_attention_config", {"chunk_size": 1}),
    ],
)
def test_a_setting_that_is_not_understood(folder, llm, name, value):
    update_json(folder / "config.json", **{name: value})
    assert_refused_unless_ignored(folder, llm, name)


def test_a_setting_of_the_rotation_that_is_not_understood(folder, llm):
    rope = json.loads((folder / "config.json").read_text())["rope_parameters"]
    update_json(folder / "config.json", rope_parameters=rope | {"xdrope_section": [2, 3, 3]})
    assert_refused_unless_ignored(folder, llm, "xdrope_section")


@pytest.mark.parametrize(
    "name",
    [
        "model.layers.0.self_attn.sinks",
        "model.layers.0.self_attn.q_norm.weight",
        "model.layers.0.input_layernorm.bias",
        "model.layers.1.input_layernorm.weight",
        "model.layers.0.layer_scale",
        "model.layers.0.mlp.up_proj.pre_quant_scale",
        "model.layers.0.mlp.up_proj.lora_A.weight",
    ],
)
def test_a_tensor_that_is_not_understood(folder, llm, name):
    update_tensors(folder, {name: np.full(32, 2, "f")})
    assert_refused_unless_ignored(folder, llm, name)


UP = "model.layers.0.mlp.up_proj"


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model.norm.weight": None}, "no tensor 'model.norm.weight'"),
        ({"lm_head.weight": None}, "no tensor 'lm_head.weight'"),
        ({"model.embed_tokens.weight": None}, "no tensor 'model.embed_tokens.weight'"),
        ({f"{UP}.weight": None}, f"no tensor '{UP}.weight'"),
        ({f"{UP}.weight": np.ones((32, 48), "f")}, rf"'{UP}.weight' .* has shape \[32, 48\]"),
        ({f"{UP}.weight": np.ones(1024, "f2")}, f"'{UP}.weight'"),
        ({f"{UP}.weight": np.ones((1, 32, 32), "f")}, f"'{UP}.weight'"),
        ({f"{UP}.weight": np.ones((32, 32), "i1")}, f"'{UP}.weight' .* int8, with no scales"),
        ({f"{UP}.bias": np.ones(31, "f")}, f"'{UP}.bias' .* calls for 32 floats"),
        ({"model.norm.weight": np.ones((32, 1), "f")}, "'model.norm.weight' .* calls for 32 floats"),
        ({"model.norm.weight": np.full(32, np.nan, "f")}, "'model.norm.weight' .* not finite"),
        ({f"{UP}.weight": np.full((32, 32), np.nan, "f")}, f"'{UP}.weight'"),
    ],
)
def test_a_tensor_that_is_missing_or_spoilt(folder, changes, words):
    update_tensors(folder, changes)
    with pytest.raises(InvalidValue, match=words):
        bl.LLM(folder, "cpu")


@pytest.mark.parametrize("name", ["qwen2", "llama_biased"])
def test_a_bias_that_is_missing(name, tmp_path):
    smallest_model(tmp_path, name)
    update_tensors(tmp_path, {"model.layers.0.self_attn.k_proj.bias": None})
    with pytest.raises(InvalidValue, match="no tensor 'model.layers.0.self_attn.k_proj.bias'"):
        bl.LLM(tmp_path, "cpu")


def with_one(value, row):
    def spoil(matrix):
        matrix[row, 5] = value
        return matrix.astype(BF16)

    return spoil


@pytest.mark.parametrize(
    "module", ["lm_head", UP, "model.layers.0.self_attn.k_proj", "model.layers.0.self_attn.v_proj"]
)
@pytest.mark.parametrize("place", ["cpu", "cuda"])
def test_one_weight_that_is_nan(place, module, folder):
    update_tensors(folder, {f"{module}.weight": with_one(np.nan, 9)})
    for activations in ("auto", None):
        llm = bl.LLM(folder, need(place), activations=activations)
        for options in ({}, {"temperature": 1}, {"top_k": 3, "top_p": 0.5, "logprobs": 2}):
            with pytest.raises(InvalidValue, match="logits are not finite"):
                llm.generate([3, 4], **options)
        with pytest.raises(InvalidValue, match="logits are not finite"):
            llm.logits([3, 4])


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("activations", ["auto", None])
@pytest.mark.parametrize("place", ["cpu", "cuda"])
def test_a_spoilt_token_fails_only_its_own_request(place, activations, value, folder):
    """Its keys and values stay behind in pages that others take next."""
    update_tensors(folder, {"model.embed_tokens.weight": with_one(value, 9)})
    llm = bl.LLM(folder, need(place), activations=activations)
    wanted = llm.generate([3, 4, 5], 3)
    assert_refused_without_harm(llm, lambda: llm.generate([9] * 200), InvalidValue, "logits are not finite")
    streams = [llm.stream(prompt, 3) for prompt in ([3, 4, 5], [9] * 5, [3, 4, 5])]
    assert tokens_of(streams[0]) == tokens_of(streams[2]) == wanted.tokens


# The keys of published config.json files, with their values. Sizes come from a small model, in place of each `...`.
COMMON = dict.fromkeys(["hidden_size", "intermediate_size", "num_hidden_layers", "vocab_size"], ...)
COMMON |= {"num_attention_heads": ..., "num_key_value_heads": ..., "initializer_range": 0.02, "use_cache": True}
COMMON |= {"bos_token_id": 1, "eos_token_id": 2, "torch_dtype": "bfloat16", "transformers_version": "4.43.0"}
SILU = COMMON | {"hidden_act": "silu", "rms_norm_eps": 1e-5, "tie_word_embeddings": False}
UNSLOTH = {"_name_or_path": "unsloth/model", "pad_token_id": 0, "unsloth_fixed": True, "unsloth_version": "2025.2.15"}

LLAMA_2 = SILU | {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "max_position_embeddings": 4096}
LLAMA_2 |= {"pretraining_tp": 1, "rope_scaling": None}
ROPE_3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
LLAMA_3 = LLAMA_2 | {"attention_bias": False, "attention_dropout": 0.0, "mlp_bias": False, "eos_token_id": [2, 8, 9]}
LLAMA_3 |= {"max_position_embeddings": 131072, "rope_scaling": ROPE_3 | {"rope_type": "llama3"}, "rope_theta": 5e5}
MISTRAL = SILU | {"architectures": ["MistralForCausalLM"], "model_type": "mistral", "max_position_embeddings": 32768}
MISTRAL |= {"attention_dropout": 0.0, "rope_theta": 1e6, "sliding_window": None}
QWEN_2 = SILU | {"architectures": ["Qwen2ForCausalLM"], "model_type": "qwen2", "max_position_embeddings": 32768}
QWEN_2 |= {"attention_dropout": 0.0, "max_window_layers": 28, "rms_norm_eps": 1e-6, "rope_theta": 1e6}
QWEN_2 |= {"sliding_window": 131072, "use_sliding_window": False}
QWEN_3 = QWEN_2 | {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3", "attention_bias": False}
QWEN_3 |= {"head_dim": ..., "max_position_embeddings": 40960, "rope_scaling": None, "sliding_window": None}
PHI_3 = SILU | {"architectures": ["Phi3ForCausalLM"], "model_type": "phi3", "max_position_embeddings": 131072}
PHI_3 |= {"auto_map": {"AutoConfig": "configuration_phi3.Phi3Config"}, "attention_bias": False, "embd_pdrop": 0.0}
PHI_3 |= {"resid_pdrop": 0.0, "attention_dropout": 0.0, "original_max_position_embeddings": 4096, "pad_token_id": 2}
PHI_3 |= {"rope_theta": 1e4, "sliding_window": 262144}
GEMMA_3 = COMMON | {"architectures": ["Gemma3ForCausalLM"], "model_type": "gemma3_text", "attention_bias": False}
GEMMA_3 |= {"attention_dropout": 0.0, "attn_logit_softcapping": None, "final_logit_softcapping": None, "head_dim": ...}
GEMMA_3 |= {"cache_implementation": "hybrid", "hidden_activation": "gelu_pytorch_tanh", "query_pre_attn_scalar": 256}
GEMMA_3 |= {"max_position_embeddings": 32768, "rms_norm_eps": 1e-6, "rope_local_base_freq": 10000, "pad_token_id": 0}
GEMMA_3 |= {"rope_scaling": None, "rope_theta": 1000000, "sliding_window": 8, "eos_token_id": [1, 106]}
ALTERNATING = ["full_attention", "sliding_attention"]


def longrope(pairs, **more):
    return {"rope_scaling": {"short_factor": [1.1] * pairs, "long_factor": [9.0] * pairs, **more}}


PUBLISHED = {
    "Llama 2": LLAMA_2 | {"_name_or_path": "meta-llama/Llama-2-7b-hf", "torch_dtype": "float16"},
    "TinyLlama": LLAMA_2 | {"attention_bias": False, "max_position_embeddings": 2048, "rope_theta": 1e4},
    "Llama 3.1": LLAMA_3,
    "Llama 3.2 of unsloth": LLAMA_3 | UNSLOTH | {"head_dim": ..., "tie_word_embeddings": True},
    "SmolLM2": LLAMA_2 | {"is_llama_config": True, "rope_interleaved": False, "transformers.js_config": {"a": "b"}},
    "Mistral v0.1": MISTRAL | {"rope_theta": 1e4, "sliding_window": 8},
    "Mistral v0.3": MISTRAL,
    "Mistral Nemo": MISTRAL | {"head_dim": ..., "max_position_embeddings": 1024000},
    "Ministral": MISTRAL | {"head_dim": ..., "rope_theta": 1e8, "sliding_window": 8, "layer_types": ALTERNATING},
    "Qwen2.5": QWEN_2 | {"use_mrope": False, "tie_word_embeddings": True},
    "Qwen2.5 with YaRN": QWEN_2
    | {"rope_scaling": {"factor": 4.0, "original_max_position_embeddings": 32768, "type": "yarn"}},
    "Qwen3": QWEN_3,
    "Qwen3 of unsloth": QWEN_3 | UNSLOTH | {"layer_types": ["full_attention"] * 2},
    "Phi-3-mini-4k": PHI_3 | {"max_position_embeddings": 4096, "rope_scaling": None, "sliding_window": 8},
    "Phi-3-mini-128k and Phi-3.5": PHI_3 | longrope(8, type="longrope"),
    "Phi-4": PHI_3 | {"original_max_position_embeddings": 16384, "rope_scaling": None, "sliding_window": None},
    "Phi-4-mini": PHI_3
    | longrope(6, type="longrope")
    | {"full_attn_mod": 1, "interpolate_factor": 1, "lm_head_bias": False, "mlp_bias": False}
    | {"partial_rotary_factor": 0.75, "tie_word_embeddings": True},
    "Phi-3.5 of unsloth": LLAMA_3
    | UNSLOTH
    | longrope(8, rope_type="longrope", attention_factor=1.19, factor=32.0, original_max_position_embeddings=4096),
    "Gemma 3 1B": GEMMA_3 | {"sliding_window_pattern": 2},
    "Gemma 3 270M": GEMMA_3
    | {"_sliding_window_pattern": 6, "layer_types": ALTERNATING, "use_bidirectional_attention": False},
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_config(name, tmp_path):
    published, tokens = PUBLISHED[name], random_tokens(20)
    kind = {"llama": "mistral", "gemma3_text": "gemma3"}.get(published["model_type"], published["model_type"])
    changes = {"num_hidden_layers": 2, "tie_word_embeddings": published.get("tie_word_embeddings", True)}
    changes |= {"rope_scaling": None} if kind == "phi3" else {}
    sizes = smallest_model(tmp_path, kind, **changes).config
    config = {key: getattr(sizes, key) if value is ... else value for key, value in published.items()}
    (tmp_path / "config.json").write_text(json.dumps(config))
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32, trust_remote_code=False)
    ours = bl.LLM(tmp_path, "cpu", activations=None)
    np.testing.assert_allclose(ours.logits(tokens), logits_of(theirs.requires_grad_(False), tokens), atol=2e-4)


@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model."])
def test_gemma_3_with_a_vision_tower(prefix, tmp_path):
    """As the 4B model has it, the text's config gives only what differs from transformers' defaults."""
    text = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 6, "vocab_size": VOCABULARY}
    text |= {"rope_scaling": {"factor": 8.0, "rope_type": "linear"}, "sliding_window": 8}
    defaults = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "query_pre_attn_scalar": 256}
    model = random_model("gemma3", **json.loads(json.dumps(text)), **defaults, sliding_window_pattern=6)
    tensors = {prefix + name: tensor.numpy() for name, tensor in model.model.named_parameters()}
    tensors["vision_tower.vision_model.embeddings.patch_embedding.weight"] = np.ones((4, 3, 2, 2), BF16)
    tensors["multi_modal_projector.mm_input_projection_weight"] = np.ones((4, 32), BF16)
    (tmp_path / "model.safetensors").write_bytes(safetensors_bytes(tensors))
    wanted = logits_of(model, tokens := random_tokens(20))
    config = {"architectures": ["Gemma3ForConditionalGeneration"], "model_type": "gemma3", "mm_tokens_per_image": 256}
    config |= {"boi_token_index": 200, "image_token_index": 202, "eos_token_id": [1, int(wanted[-1].argmax())]}
    config |= {"text_config": text | {"model_type": "gemma3_text"}, "vision_config": {"hidden_size": 4}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    llm = bl.LLM(tmp_path, "cpu", activations=None)
    np.testing.assert_allclose(llm.logits(tokens), wanted, atol=5e-4)
    assert llm.generate(tokens, 1).finish_reason == "stop" and llm.context == 131072
