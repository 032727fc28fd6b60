"""The engine's logits are those of transformers on the same values, in prefill and in decoding."""

import bitlathe as bl
import numpy as np
import pytest
from conftest import need
from gguf_models import write_gguf
from llm_files import MODELS, logits_of, random_model, random_tokens, torch, using_all_experts


def error_of(ours, theirs):
    return np.abs(ours - theirs).max() / theirs.std()


def tolerance(llm, activations, is_bfloat16=False):
    if activations is None or llm.device.startswith("opencl"):
        return 2e-4
    return 0.3 if llm.device == "cpu" else 0.25 if is_bfloat16 else 0.03


def log_softmax(logits):
    return torch.log_softmax(torch.from_numpy(logits), -1).numpy()


def check_decoding(llm, model, prompts, count, most, each_anew=False):
    """The log-probabilities of each new token, and of the likeliest ones."""
    outs = llm.generate_batch(prompts, count, temperature=1, seed=0, ignore_eos=True, logprobs=5)
    for prompt, out in zip(prompts, outs, strict=True):
        assert len(out.tokens) == count and out.finish_reason == "length"
        if each_anew:
            logits = np.stack([logits_of(model, prompt + out.tokens[:i])[-1] for i in range(count)])
        else:
            logits = logits_of(model, prompt + out.tokens[:-1])[len(prompt) - 1 :]
        for token, scores, wanted in zip(out.tokens, out.logprobs, log_softmax(logits), strict=True):
            ours = [scores.chosen, *scores.likeliest.values()]
            assert np.abs(ours - wanted[[token, *scores.likeliest]]).max() < most * logits.std()
            assert np.abs(ours[1:] - np.sort(wanted)[:-6:-1]).max() < most * logits.std()


@pytest.mark.parametrize("name", MODELS)
def test_each_architecture(device, name, tmp_path):
    model = random_model(name, **using_all_experts(name))
    model.save_pretrained(tmp_path)
    llm, tokens = bl.LLM(tmp_path, device), random_tokens(37)
    most = tolerance(llm, "auto", name.startswith(("gemma", "gpt_oss")))
    assert error_of(llm.logits(tokens), logits_of(model, tokens)) < most
    check_decoding(llm, model, [tokens[:22]], 5, most, each_anew=True)  # past Phi-3's short context


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("place", ["cpu", "cuda"])
def test_unrounded_activations(place, name, tmp_path):
    model = random_model(name)
    model.save_pretrained(tmp_path)
    llm = bl.LLM(tmp_path, need(place), activations=None)
    for count in (1, 2, 24, 25, 300):
        assert error_of(llm.logits(tokens := random_tokens(count)), logits_of(model, tokens)) < 2e-4
    check_decoding(llm, model, [random_tokens(n, n) for n in (1, 20, 125, 510)], 8, 2e-4, each_anew=name == "phi3")


@pytest.mark.parametrize("name", ["llama", "qwen2", "qwen3", "phi3", "gemma3"])
@pytest.mark.parametrize("place", ["cpu", "cuda"])
def test_gguf(place, name, tmp_path):
    """Types differ among q, k and v, and between gate and up."""
    changes = {"qwen2": {"use_sliding_window": False}, "gemma3": {"num_hidden_layers": 6, "sliding_window_pattern": 6}}
    types = {"0.self_attn.v": "Q8_0", "1.self_attn.k": "F16", "1.mlp.up": "Q5_1", "embed": "Q8_0", "0.mlp.down": "F32"}
    model = random_model(name, **changes.get(name, {}), **{"head_dim": 64} if name == "qwen3" else {})
    path = write_gguf(tmp_path / "m.gguf", model, lambda n: next((types[key] for key in types if key in n), "Q4_0"))
    tokens = random_tokens(40)
    for activations in (None, "auto"):
        llm = bl.LLM(path, need(place), activations=activations)
        most = tolerance(llm, activations, name == "gemma3") * (2 if name == "gemma3" else 1)
        assert error_of(llm.logits(tokens), logits_of(model, tokens)) < most
        check_decoding(llm, model, [tokens], 3, most)
    ours = bl.nn.from_pretrained(path, dtype=torch.float32)
    assert error_of(logits_of(ours.requires_grad_(False), tokens), logits_of(model, tokens)) < 2e-4


@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe", "gpt_oss", "qwen3_5", "qwen3_5_moe", "gemma4", "gemma4_moe"])
@pytest.mark.parametrize("kind", ["Q4_0", "F32"])
@pytest.mark.parametrize("place", ["cpu", "cuda"])
def test_gguf_of_experts_and_hybrids(place, kind, name, tmp_path):
    model = random_model(name, **{"mlp_only_layers": [], "norm_topk_prob": True} if name == "qwen3_moe" else {})
    path = write_gguf(tmp_path / "m.gguf", model, lambda _: kind, joins=name == "qwen3_5")
    llm, tokens = bl.LLM(path, need(place), activations=None), random_tokens(40)
    assert error_of(llm.logits(tokens), logits_of(model, tokens)) < 2e-4
    check_decoding(llm, model, [tokens], 3, 2e-4)
    ours = bl.nn.from_pretrained(path, dtype=torch.float32)
    assert error_of(logits_of(ours.requires_grad_(False), tokens), logits_of(model, tokens)) < 2e-4


def test_decoding_across_pages_and_windows(device, tmp_path):
    """In one batch: the end of a page, a window that leaves one, and a sequence whose keys are split among blocks."""
    model = random_model("qwen2", sliding_window=130, hidden_size=64, num_attention_heads=4, intermediate_size=32)
    model.save_pretrained(tmp_path)
    llm = bl.LLM(tmp_path, device)
    check_decoding(llm, model, [random_tokens(n, n) for n in (1, 126, 255, 390)], 5, tolerance(llm, "auto"))


@pytest.mark.parametrize("width", [16, 64, 96, 128, 256, 272])
def test_widths_of_heads(device, width, tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": width}
    model = random_model("llama", **sizes, num_attention_heads=2, num_key_value_heads=1)
    model.save_pretrained(tmp_path)
    llm = bl.LLM(tmp_path, device)
    check_decoding(llm, model, [random_tokens(140)], 3, tolerance(llm, "auto"))
