"""Reused prefixes, priorities and batch invariance."""

import bitlathe as bl
import numpy as np
import pytest
from conftest import need
from hypothesis import given
from hypothesis import strategies as st
from llm_files import (
    LONGROPE,
    bytes_of_pages,
    logits_of,
    pages_in_use,
    pauses,
    random_model,
    random_tokens,
    smallest_model,
)

GREEDY = {"ignore_eos": True, "logprobs": 0}
DOCUMENT = random_tokens(400)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return folder, smallest_model(folder, num_hidden_layers=2, max_position_embeddings=16384)


@pytest.fixture(params=["cpu", "cuda"])
def load(request, saved):
    def load(pages=None):
        limit = pages and 2 * bytes_of_pages(pages)
        return bl.LLM(saved[0], need(request.param), activations=None, cache_limit=limit)

    return load


def assert_right(model, prompt, out, tolerance=2e-3):
    logits = logits_of(model, prompt + out.tokens[:-1])[len(prompt) - 1 :]
    wanted = logits[range(len(logits)), out.tokens] - np.logaddexp.reduce(logits, axis=1)
    np.testing.assert_allclose([scores.chosen for scores in out.logprobs], wanted, atol=tolerance)


def test_a_second_turn_reuses_the_prompt_and_the_answer(load, saved):
    llm = load()
    first = llm.generate(DOCUMENT[:250], 10, **GREEDY)
    second = llm.generate(prompt := DOCUMENT[:250] + first.tokens + [5, 6], 3, **GREEDY)
    assert (first.cached_tokens, second.cached_tokens, pages_in_use(llm)) == (0, 256, 0)
    assert_right(saved[1], prompt, second)


@pytest.mark.parametrize(
    ("prompt", "cached"),
    [
        (DOCUMENT[:256], 128),
        (DOCUMENT[:257], 256),
        ([0, *DOCUMENT[1:]], 0),
        (DOCUMENT[:255] + [0] + DOCUMENT[256:], 128),
        (DOCUMENT[128:], 0),
    ],
    ids=["its last token", "one more", "another start", "a change at a page's end", "the same pages elsewhere"],
)
def test_only_whole_pages_of_an_equal_start_are_reused(load, saved, prompt, cached):
    llm = load()
    llm.generate(DOCUMENT, 1)
    out = llm.generate(prompt, 2, **GREEDY)
    assert out.cached_tokens == cached
    assert_right(saved[1], prompt, out)


def test_sequences_that_fit_only_by_sharing(load, saved):
    llm = load(pages=11)
    llm.generate(DOCUMENT, 1)
    streams = [llm.stream(DOCUMENT + [3 + i], 50, **GREEDY) for i in range(4)]
    assert [next(stream).cached_tokens for stream in streams] == [384] * 4 and pages_in_use(llm) == 7


def test_shared_pages_are_listed_more_often_than_the_cache_has_pages(load, saved):
    llm, document = load(pages=150), random_tokens(128 * 100)
    llm.generate([*document, 3], 1)
    outs = llm.generate_batch([[*document, 3]] * 24, 2, **GREEDY)
    assert {(out.cached_tokens, *out.tokens) for out in outs} == {(len(document), *outs[0].tokens)}


@pytest.mark.parametrize(("pages", "cached"), [(None, [0, 0, 0, 0, 0]), (20, [0, 0, 0, 384, 384])])
def test_idle_pages_are_bounded_unless_the_cache_has_a_limit(load, pages, cached):
    llm = load(pages)
    outs = [llm.generate(random_tokens(385, seed), 1) for seed in (0, 1, 2, 0, 1)]
    assert [out.cached_tokens for out in outs] == cached


@pytest.fixture(scope="module")
def cramped(saved):
    return bl.LLM(saved[0], "cpu", activations=None, cache_limit=2 * bytes_of_pages(5))


@given(st.lists(st.tuples(st.sampled_from([0, 127, 128, 256, 380]), st.integers(0, 2), st.integers(-1, 1)), max_size=5))
def test_any_mix_of_prefixes_and_priorities(cramped, saved, requests):
    prompts = [DOCUMENT[:shared] + random_tokens(1 + 63 * tail, tail) for shared, tail, _ in requests]
    started = []
    for prompt, (*_, priority) in zip(prompts, requests, strict=True):
        stream = cramped.stream(prompt, 6, priority=priority, **GREEDY)
        started.append((next(stream), stream))
    for prompt, (first, stream) in zip(prompts, started, strict=True):
        assert_right(saved[1], prompt, bl._llm._joined([first, *stream]))
    assert pages_in_use(cramped) == 0


def test_longrope_s_two_rotations_share_no_page(tmp_path):
    rope = LONGROPE | {key: LONGROPE[key][:6] for key in ("short_factor", "long_factor")}
    model = smallest_model(tmp_path, "phi3", rope_scaling=rope, original_max_position_embeddings=200)
    llm = bl.LLM(tmp_path, "cpu", activations=None)
    for length, cached in [(150, 0), (250, 0), (160, 128), (260, 128)]:
        out = llm.generate(DOCUMENT[:length], 1, **GREEDY)
        assert out.cached_tokens == cached
        assert_right(model, DOCUMENT[:length], out)


def steps_until_done(llm, requests):
    """Of each request."""
    steps = {}
    for step in range(10_000):
        if not (live := [request for request in requests if request not in steps]):
            return [steps[request] for request in requests]
        pieces = llm._advance(live)
        steps |= {request: step for request, piece in zip(live, pieces, strict=True) if piece and piece.finish_reason}
    raise AssertionError("they never end")


def submitted(llm, length, count, priority=0, copies=1):
    prompts = [tuple(random_tokens(length, length + count + i)) for i in range(copies)]
    return llm._submit(prompts, count, {"priority": priority, "ignore_eos": True})


def test_chat_overtakes_batch_work(saved):
    """The batch has every place, and long prompts that are yet to be read."""
    llm = bl.LLM(saved[0], "cpu")
    batch = submitted(llm, 2, 30, copies=64) + submitted(llm, 600, 2, copies=4)
    llm._advance(batch)
    chat, later = submitted(llm, 20, 3, priority=1), submitted(llm, 21, 3)
    *_, of_chat, of_later = steps_until_done(llm, batch + chat + later)
    assert of_chat == 2 and of_later > 28 and pauses(llm) == 1


def test_a_higher_priority_takes_pages(saved, cramped):
    batch = submitted(cramped, 130, 100, copies=2)
    for _ in range(3):
        cramped._advance(batch)
    assert steps_until_done(cramped, batch + submitted(cramped, 140, 2, priority=1))[-1] == 1


def test_the_oldest_does_not_starve(saved):
    llm = bl.LLM(saved[0], "cpu")
    steps = steps_until_done(llm, submitted(llm, 500, 1, priority=-1) + submitted(llm, 2000, 1, copies=6))
    assert 10 < steps[0] <= 20 < steps[-1]


@pytest.mark.parametrize("name", ["llama", "gemma3"])
def test_batch_invariance(device, name, tmp_path):
    smallest_model(tmp_path, name, hidden_size=64, num_hidden_layers=2 if name == "gemma3" else 1)
    llm = bl.LLM(tmp_path, device, weights="int4", batch_invariant=True)
    options = {"temperature": 1, "seed": 0, "ignore_eos": True, "logprobs": 3}
    alone = llm.generate(prompt := DOCUMENT[:127], 3, **options)
    assert llm.generate_batch([[5] * 20, prompt, [7]], 3, **options)[1] == alone
    in_prefill = llm.generate(prompt + alone.tokens[:2], 1, **options)
    assert in_prefill.cached_tokens == 128 and in_prefill.logprobs == alone.logprobs[2:]


@pytest.mark.parametrize("name", ["gpt_oss", "qwen3_5_moe", "gemma4_moe"])
@pytest.mark.parametrize("place", ["cpu", "cuda"])
def test_batch_invariance_of_experts_and_hybrids(place, name, tmp_path):
    random_model(name).save_pretrained(tmp_path)
    llm = bl.LLM(tmp_path, need(place), weights="int4", batch_invariant=True, kv_cache="int8")
    alone = llm.generate(DOCUMENT[:150], 4, **GREEDY)
    crowded = llm.generate_batch([random_tokens(70), DOCUMENT[:150], [3]], 4, **GREEDY)[1]
    assert (crowded.tokens, crowded.logprobs, crowded.cached_tokens) == (alone.tokens, alone.logprobs, 128)
