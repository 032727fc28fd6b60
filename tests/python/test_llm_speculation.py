"""Drafts change how many steps a text takes, and never the text."""

import bitlathe as bl
import pytest
from conftest import need
from hypothesis import given
from hypothesis import strategies as st
from llm_files import LONGROPE, SMALLEST, bytes_of_pages, pages_in_use, random_model, random_tokens, smallest_model

LARGER = {"intermediate_size": 8192}  # so that a draft model can pay


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """`close` is the model without its MLP, which adds little. `other` has nothing to do with it."""
    folder = tmp_path_factory.mktemp("models")
    model, close = random_model("llama", **SMALLEST | LARGER), random_model("llama", **SMALLEST)
    model.model.layers[0].mlp.down_proj.weight *= 0.2
    close.load_state_dict(
        {name: value for name, value in model.state_dict().items() if "mlp" not in name}, strict=False
    )
    close.model.layers[0].mlp.down_proj.weight.zero_()
    model.save_pretrained(folder / "model"), close.save_pretrained(folder / "close")
    smallest_model(folder / "other", "qwen2", vocab_size=210, use_sliding_window=False)
    return folder


def load(folder, draft, place="cpu", **options):
    draft = draft if draft in (None, "ngram") else folder / draft
    return bl.LLM(folder / "model", need(place), batch_invariant=True, draft=draft, **options)


@pytest.mark.parametrize("place", ["cpu", "cuda"])
@pytest.mark.parametrize("temperature", [0, 0.3])
@pytest.mark.parametrize("draft", ["ngram", "close"])
def test_the_very_same_text(folder, place, draft, temperature):
    """It crosses the end of a page. A random model soon repeats itself."""
    options = {"temperature": temperature, "top_k": 2, "seed": 1, "ignore_eos": True, "logprobs": 2}
    llm, prompts = load(folder, draft, place), [random_tokens(100), random_tokens(3)]
    assert llm.generate_batch(prompts, 300, **options) == load(folder, None, place).generate_batch(
        prompts, 300, **options
    )
    counters = llm._counters()
    assert 0 < counters.accepted_tokens < counters.drafted_tokens and counters.pages_in_use == 0


@pytest.fixture(scope="module")
def engines(folder):
    limit = 2 * bytes_of_pages(2)  # four pages in float16
    return [load(folder, draft, cache_limit=limit) for draft in (None, "ngram", "close", "other")]


@given(
    st.lists(st.sampled_from([1, 60, 126, 200]), min_size=1, max_size=4),
    st.integers(1, 140),
    st.fixed_dictionaries(
        {"seed": st.integers(0, 9)},
        optional={"temperature": st.just(0.2), "stop": st.integers(3, 200), "repetition_penalty": st.just(1.2)},
    ),
)
def test_any_batch_in_a_small_cache(engines, lengths, count, options):
    prompts = [(random_tokens(7, length) * 30)[:length] for length in lengths]
    wanted, *others = [llm.generate_batch(prompts, count, logprobs=0, **options) for llm in engines]
    assert others == [wanted] * 3 and not any(map(pages_in_use, engines))


def test_a_rejected_draft_is_not_reused_as_a_prefix(folder):
    llm, plain, prompt = load(folder, "close"), load(folder, None), random_tokens(120)
    for seed in range(8):
        options = {"temperature": 1, "seed": seed, "ignore_eos": True, "logprobs": 0}
        longer = prompt + llm.generate(prompt, 9, **options).tokens
        out = llm.generate(longer, 2, **options)
        assert out.cached_tokens == 128 and out == plain.generate(longer, 2, **options)


def test_no_draft_crosses_longrope_s_threshold(tmp_path):
    rope = LONGROPE | {key: LONGROPE[key][:6] for key in ("short_factor", "long_factor")}
    smallest_model(tmp_path / "model", "phi3", vocab_size=4, rope_scaling=rope, original_max_position_embeddings=150)
    llm, options = load(tmp_path, "ngram"), {"ignore_eos": True, "logprobs": 0}
    assert llm.generate([3], 200, **options) == load(tmp_path, None).generate([3], 200, **options)
    assert llm._counters().accepted_tokens > 50


@pytest.mark.parametrize("draft", ["ngram", "other"])
def test_drafts_that_do_not_pay_become_rare(folder, draft):
    llm = load(folder, draft)
    llm.generate(random_tokens(20), 600, temperature=0 if draft == "other" else 3, seed=0, ignore_eos=True)
    assert llm._counters().drafted_tokens < 150


def test_a_draft_model_that_cannot_serve(folder, tmp_path):
    smallest_model(tmp_path, vocab_size=2000)
    with pytest.raises(ValueError, match="has 2000 tokens, but the model has 203"):
        bl.LLM(folder / "model", "cpu", draft=tmp_path)
    with pytest.raises(OSError, match="n-gram"):
        bl.LLM(folder / "model", "cpu", draft="n-gram")


def test_a_damaged_draft_model_changes_nothing(folder, tmp_path):
    model = random_model("llama", **SMALLEST)
    model.model.norm.weight.fill_(3e38)
    model.save_pretrained(tmp_path)
    assert load(folder, tmp_path).generate([3], 9) == load(folder, None).generate([3], 9)
