"""The 8-bit cache, the state of recurrent layers, and weights that do not all fit."""

import re

import bitlathe as bl
import numpy as np
import pytest
from conftest import need
from hypothesis import given
from hypothesis import strategies as st
from llm_files import SMALLEST, VOCABULARY, logits_of, pages_in_use, pauses, random_model, random_tokens, smallest_model
from test_llm_models import check_decoding, error_of
from test_llm_scheduling import DOCUMENT, GREEDY, assert_right

HYBRID = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
HYBRID |= {"linear_num_value_heads": 4, "linear_key_head_dim": 32, "linear_value_head_dim": 48}
PAGE_BYTES, PAGES_IN_STATE = 128 * 2 * 16 * 4, 2


@pytest.fixture(params=["cpu", "cuda"])
def place(request):
    return need(request.param)


@pytest.mark.parametrize(("width", "heads"), [(48, 4), (96, 18)])
def test_an_int8_cache(device, width, heads, tmp_path):
    """CUDA's own kernel takes multiples of 32. The values' scales are too small for float16."""
    model = random_model(
        "qwen3", **SMALLEST | {"head_dim": width, "num_attention_heads": heads, "num_key_value_heads": 2}
    )
    attention = model.model.layers[0].self_attn
    attention.v_proj.weight.mul_(2**-9), attention.o_proj.weight.mul_(2**9)
    model.save_pretrained(tmp_path)
    llm = bl.LLM(tmp_path, device, kv_cache="int8", activations=None if device == "cpu" else "auto")
    check_decoding(llm, model, [random_tokens(n, n) for n in (2, 127)], 3, 0.06)


@pytest.mark.parametrize("name", ["qwen3_5", "gpt_oss", "gemma4"])
def test_an_int8_cache_is_close_and_holds_more(place, name, tmp_path):
    model = random_model(name, **{"num_experts_per_tok": 6} if name == "gpt_oss" else {})
    model.save_pretrained(tmp_path)
    rounded, plain = (
        bl.LLM(tmp_path, place, activations=None, kv_cache=each, cache_limit="1MB") for each in ("INT8", None)
    )
    assert 1e-3 < error_of(rounded.logits(tokens := random_tokens(140)), logits_of(model, tokens)) < 0.2
    assert rounded.context > plain.context or plain.context == 1024


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hybrid")
    return folder, smallest_model(folder, "qwen3_5", **HYBRID)


def test_a_second_turn_starts_from_a_snapshot(place, hybrid):
    llm = bl.LLM(hybrid[0], place, activations=None)
    first = llm.generate(DOCUMENT[:300], 5, **GREEDY)
    second = llm.generate(prompt := DOCUMENT[:295] + [5, 6], 3, **GREEDY)
    assert (first.cached_tokens, second.cached_tokens, pages_in_use(llm)) == (0, 256, 0)
    assert_right(hybrid[1], DOCUMENT[:300], first), assert_right(hybrid[1], prompt, second)


def test_a_snapshot_is_left_where_prompts_diverge(place, hybrid):
    llm = bl.LLM(hybrid[0], place, activations=None)
    for seed, cached in enumerate([0, 0, 128, 128], 1):
        out = llm.generate(prompt := DOCUMENT[:140] + random_tokens(150, seed), 400, **GREEDY)
        assert out.cached_tokens == cached
        assert_right(hybrid[1], prompt, out)


@pytest.fixture(scope="module")
def cramped(hybrid):
    return bl.LLM(hybrid[0], "cpu", activations=None, cache_limit=(5 + 2 * PAGES_IN_STATE) * PAGE_BYTES)


def test_a_paused_hybrid_resumes(cramped, hybrid):
    before, prompts = pauses(cramped), [random_tokens(250, seed) for seed in (1, 2)]
    for prompt, out in zip(prompts, cramped.generate_batch(prompts, 20, **GREEDY), strict=True):
        assert_right(hybrid[1], prompt, out)
    assert cramped.context == 5 * 128 and pauses(cramped) > before


@given(st.lists(st.tuples(st.sampled_from([0, 128, 146, 256, 380]), st.integers(0, 2), st.integers(-1, 1)), max_size=4))
def test_any_mix_of_hybrid_prefixes(cramped, hybrid, requests):
    prompts = [DOCUMENT[:shared] + random_tokens(1 + 63 * tail, tail) for shared, tail, _ in requests]
    streams = [
        cramped.stream(prompt, 4, priority=each[2], **GREEDY) for prompt, each in zip(prompts, requests, strict=True)
    ]
    for prompt, first, stream in zip(prompts, list(map(next, streams)), streams, strict=True):
        assert_right(hybrid[1], prompt, bl._llm._joined([first, *stream]))
    assert pages_in_use(cramped) == 0


def test_a_hybrid_takes_no_drafts(hybrid, tmp_path):
    smallest_model(tmp_path)
    for path, draft in ((hybrid[0], "ngram"), (tmp_path, hybrid[0])):
        with pytest.raises(bl.errors.InvalidValue, match="gated delta layers can neither take nor make drafts"):
            bl.LLM(path, "cpu", draft=draft)


@pytest.mark.parametrize(("name", "limit"), [("llama", "130KB"), ("gpt_oss", "110KB"), ("qwen3_5_moe", "300KB")])
def test_offloaded_weights_give_the_same_bits(place, name, limit, tmp_path):
    random_model(name).save_pretrained(tmp_path)
    whole, limited = (bl.LLM(tmp_path, place, weights="int4", memory_limit=each) for each in (None, limit))
    with bl.trace(tmp_path / "trace.json"):
        assert np.array_equal(limited.logits(DOCUMENT[:40]), whole.logits(DOCUMENT[:40]))
    assert "using weights" in (tmp_path / "trace.json").read_text() or fetched_bytes(limited) > 0
    prompts = [DOCUMENT[:3], DOCUMENT[3:9]]
    assert limited.generate_batch(prompts, 6, **GREEDY) == whole.generate_batch(prompts, 6, **GREEDY)


def fetched_bytes(llm):
    return bl._core.llm_fetched_bytes(llm._handle)


EXPERT_BYTES = 3 * 128 * 128 // 2  # of codes


def cached_experts(folder, gpu, share, weights="int4"):
    """Three layers of six experts, with that share of them on the card; and the same with all."""
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 3, "num_experts_per_tok": 2}
    smallest_model(folder, "gpt_oss", **sizes)
    whole = bl.LLM(folder, gpu, weights=weights)
    others = 2 * 2 * VOCABULARY * 128 + 3 * 20_000  # the embedding and the head, attention and the routers
    return bl.LLM(folder, gpu, weights=weights, memory_limit=others + int(share * 18 * EXPERT_BYTES)), whole


@pytest.mark.parametrize(
    ("gpu", "weights"), [("sim:sm_80", "int4"), ("sim:sm_90", "nvfp4"), ("cuda", "int4"), ("cuda", "nvfp4")]
)
def test_cached_experts_give_the_same_bits(gpu, weights, tmp_path):
    cached, whole = cached_experts(tmp_path, need(gpu), 0.5, weights)
    assert np.array_equal(cached.logits(DOCUMENT[:20]), whole.logits(DOCUMENT[:20]))
    prompts = [DOCUMENT[:3], DOCUMENT[3:5], DOCUMENT[9:10]]
    for batch in (prompts, prompts[:1]):
        assert cached.generate_batch(batch, 3, **GREEDY) == whole.generate_batch(batch, 3, **GREEDY)
    assert fetched_bytes(cached) > 18 * EXPERT_BYTES


def test_only_missing_experts_are_fetched(gpu, tmp_path):
    """One token takes two experts of each layer, which all stay. Three rows are padded to four."""
    cached, _ = cached_experts(tmp_path, gpu, 0.5)
    cached.generate_batch([[5]] * 3, 1)
    first = fetched_bytes(cached)
    cached.generate([5], 1)
    assert 6 * EXPERT_BYTES <= first == fetched_bytes(cached) < 7 * EXPERT_BYTES


def test_too_little_room_for_a_cache_of_experts(tmp_path, capfd):
    limited, _ = cached_experts(tmp_path, need("sim:sm_90"), 0.3)
    least = int(
        re.search(r"many times slower: memory_limit is \d+ bytes, and that takes (\d+)", capfd.readouterr().err)[1]
    )
    again = bl.LLM(tmp_path, "sim:sm_90", weights="int4", memory_limit=least + least // 20)
    assert limited.generate([5], 1, **GREEDY) == again.generate([5], 1, **GREEDY)
    assert fetched_bytes(limited) == 0 < fetched_bytes(again)
