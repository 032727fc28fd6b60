"""The tokens that the engine chooses, beside NumPy on the engine's own logits."""

import json
import shutil

import bitlathe as bl
import numpy as np
import pytest
from conftest import need
from llm_files import SEED_STRIDE, bytes_of_pages, pauses, random_tokens, smallest_model, tokens_of, torch, update_json

VOCABULARY = 4500  # the kernels take it in five chunks, of which the last is short
PROMPT = [17, 4400]
DRAWS = 1500


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    smallest_model(folder := tmp_path_factory.mktemp("model"), vocab_size=VOCABULARY)
    return folder


@pytest.fixture(scope="module", params=["cpu", "cuda"])
def llm(request, folder):
    return bl.LLM(folder, need(request.param), activations=None)


def distribution(logits, temperature=1, top_k=None, top_p=1, min_p=0):
    """In transformers' order: each filter sees what the one before has left."""
    order = np.argsort(-logits)[:top_k]
    chances = np.exp((logits[order] - logits.max()).astype(float) / temperature)
    chances /= chances.sum()
    is_kept = (chances.cumsum() - chances < top_p) & (chances >= min_p * chances[0])
    return np.bincount(order, chances * is_kept, len(logits)) / chances[is_kept].sum()


def assert_fits(tokens, chances):
    """By a chi-square test. Unlikely tokens are pooled: once by their chances, and once by their ids."""
    counts, expected = np.bincount(tokens, minlength=len(chances)), chances * len(tokens)
    assert not counts[chances == 0].any()
    assert counts[expected > 12].all()
    for order in (np.argsort(-chances), np.arange(len(chances))):
        order = order[chances[order] > 0]
        pools = np.minimum(expected[order].cumsum() - expected[order], len(tokens) - 40) // 40
        seen, wanted = (np.bincount(np.unique(pools, return_inverse=True)[1], of[order]) for of in (counts, expected))
        halves = torch.tensor([len(seen) - 1, ((seen - wanted) ** 2 / wanted).sum()]) / 2
        assert torch.special.gammaincc(*halves) > 1e-4
    # The mean surprise shows a wrong temperature much sooner.
    surprises = -np.log(chances, out=np.zeros_like(chances), where=chances > 0)
    variance = chances @ (surprises - chances @ surprises) ** 2
    assert abs(surprises[tokens].mean() - chances @ surprises) < 3.5 * (variance / len(tokens)) ** 0.5 + 1e-9


FILTERS = [
    {"temperature": 1},
    {"temperature": 0.3},
    {"temperature": 0.7, "top_k": 3},
    {"temperature": 0.7, "top_k": 5},
    {"temperature": 1.5, "top_k": 40},
    {"temperature": 1, "top_k": 3000},
    {"temperature": 0.3, "top_p": 0.6},
    {"temperature": 0.6, "top_p": 0.8},
    {"temperature": 0.6, "min_p": 0.2},
    {"temperature": 0.8, "top_k": 30, "top_p": 0.5},
    {"temperature": 0.5, "top_k": 4, "min_p": 0.01},
    {"temperature": 0.3, "top_p": 0.9, "min_p": 0.1},
    {"temperature": 0.3, "top_p": 0.5, "min_p": 0.03},
    {"temperature": 0.5, "top_k": 100, "top_p": 0.7, "min_p": 0.15},
]


@pytest.mark.parametrize("options", FILTERS, ids=lambda options: " ".join(f"{k}={v}" for k, v in options.items()))
def test_frequencies_fit_their_distribution(llm, options):
    outs = llm.generate_batch([PROMPT] * DRAWS, 1, seed=0, **options)
    assert_fits([out.tokens[0] for out in outs], distribution(llm.logits(PROMPT)[-1], **options))


@pytest.mark.parametrize("options", [{"temperature": 1}, {"top_k": 2}])
def test_each_position_has_noise_of_its_own(llm, options):
    """Where a token falls in its step's distribution is then uniform."""
    tokens = llm.generate(PROMPT, 600, seed=3, ignore_eos=True, **options).tokens
    rng, places = np.random.default_rng(0), []
    for token, logits in zip(tokens, llm.logits(PROMPT + tokens[:-1])[len(PROMPT) - 1 :], strict=True):
        chances = distribution(logits, **options)
        assert chances[token] > 0
        places.append(chances[:token].sum() + chances[token] * rng.random())
    assert_fits((np.array(places) * 10).astype(int), np.full(10, 0.1))


@pytest.mark.parametrize("options", [{"top_k": 1}, {"top_p": 0}, {"min_p": 1}, {"temperature": 1e-4}, {}])
def test_the_limits_take_the_likeliest_token(llm, options):
    tokens = llm.generate(PROMPT, 12, ignore_eos=True, **options).tokens
    assert tokens == llm.logits(PROMPT + tokens[:-1])[len(PROMPT) - 1 :].argmax(1).tolist()


def test_a_seed_gives_the_same_tokens_alone_and_in_a_batch(llm):
    prompts, options = [PROMPT, PROMPT, random_tokens(40), [5]], {"max_tokens": 10, "top_p": 0.95}
    outs = llm.generate_batch(prompts, seed=2**40, **options)
    assert outs == [
        llm.generate(prompt, seed=2**40 + prompts[:i].count(prompt) * SEED_STRIDE, **options)
        for i, prompt in enumerate(prompts)
    ]
    others = [llm.generate(PROMPT, seed=seed, **options) for seed in (0, -1, None, None)]
    assert len({tuple(out.tokens) for out in outs + others}) == 8


MIXED = [
    {"temperature": 0, "repetition_penalty": 1.5},
    {"temperature": 1, "logprobs": 2},
    {"top_k": 2, "frequency_penalty": -3},
    {"temperature": 0.4, "top_k": 20, "top_p": 0.8},
    {"temperature": 0.4, "top_p": 0.5, "min_p": 0.05},
]


@pytest.mark.parametrize("place", ["cpu", "sim:sm_90", "cuda"])
def test_other_options_in_each_row_of_a_step(place, tmp_path):
    """The noise does not depend on the device, so the tokens are those that a CPU chooses for one at a time."""
    smallest_model(tmp_path, vocab_size=2100)
    llm, cpu = (bl.LLM(tmp_path, name, activations=None) for name in (need(place), "cpu"))
    streams = [llm.stream([7 + i], 2, seed=i, **options) for i, options in enumerate(MIXED)]
    for i, (stream, options) in enumerate(zip(streams, MIXED, strict=True)):
        assert tokens_of(stream) == cpu.generate([7 + i], 2, seed=i, **options).tokens


def assert_greedy(llm, prompt, tokens, repetition_penalty=1, presence_penalty=0, frequency_penalty=0):
    all_logits = llm.logits(prompt + tokens[:-1])[len(prompt) - 1 :]
    for i, logits in enumerate(all_logits):
        scores, seen, counts = logits.copy(), prompt + tokens[:i], np.bincount(tokens[:i], minlength=len(logits))
        scores[seen] = np.where(logits[seen] > 0, logits[seen] / repetition_penalty, logits[seen] * repetition_penalty)
        scores -= presence_penalty * (counts > 0) + frequency_penalty * counts
        assert scores[tokens[i]] > scores.max() - 1e-4
    assert tokens != all_logits.argmax(1).tolist()


PENALTIES = [
    {"repetition_penalty": 1.3},
    {"repetition_penalty": 0.7},
    {"presence_penalty": 0.4},
    {"frequency_penalty": 0.15},
    {"repetition_penalty": 1.1, "presence_penalty": -0.8, "frequency_penalty": 0.3},
]


@pytest.mark.parametrize("penalties", PENALTIES, ids=str)
def test_penalties_also_after_a_pause(llm, folder, penalties):
    """The prompts hold tokens that the model likes, of which only the repetition penalty may take notice."""
    liked = llm.generate(PROMPT, 120, ignore_eos=True).tokens
    prompts = [liked[:length] for length in (120, 100, 110)]
    small = bl.LLM(folder, llm.device, activations=None, cache_limit=bytes_of_pages(5))
    for prompt, out in zip(prompts, small.generate_batch(prompts, 60, ignore_eos=True, **penalties), strict=True):
        assert_greedy(llm, prompt, out.tokens, **penalties)
    assert pauses(small) > 0


def test_more_sequences_with_penalties_than_run_at_once(llm):
    prompts, penalty = [random_tokens(2, i % 3) for i in range(300)], {"presence_penalty": -2}
    outs = llm.generate_batch(prompts, 4, ignore_eos=True, **penalty)
    assert outs == outs[:3] * 100
    for prompt, out in zip(prompts, outs[:3], strict=False):
        assert_greedy(llm, prompt, out.tokens, **penalty)


def test_log_probabilities_are_from_before_penalties_and_temperature(llm):
    out = llm.generate(PROMPT, 4, temperature=0.5, top_k=50, seed=0, logprobs=20, repetition_penalty=2)
    wanted = torch.log_softmax(torch.from_numpy(llm.logits(PROMPT + out.tokens[:-1])), 1)[len(PROMPT) - 1 :]
    for token, (chosen, likeliest), row in zip(out.tokens, out.logprobs, wanted, strict=True):
        assert list(likeliest) == row.topk(20).indices.tolist()
        np.testing.assert_allclose([chosen, *likeliest.values()], row[[token, *likeliest]], atol=1e-4)
    assert llm.generate(PROMPT, 1, logprobs=0).logprobs[0].likeliest == {}
    assert llm.generate(PROMPT, 1).logprobs is None


SETTINGS = {"temperature": 0.6, "top_k": 30, "top_p": 0.8, "min_p": 0.2, "repetition_penalty": 1.4}
NEUTRAL = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1}


@pytest.mark.parametrize("file", ["generation_config.json", "config.json"])
def test_the_checkpoint_s_settings_hold_unless_others_are_given(folder, file, tmp_path):
    def tokens(llm, **options):
        return llm.generate(PROMPT, 150, seed=1, ignore_eos=True, **options).tokens

    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    if file == "config.json":
        (tmp_path / "generation_config.json").unlink()
    update_json(tmp_path / file, do_sample=True, **SETTINGS)
    plain, llm = bl.LLM(folder, "cpu"), bl.LLM(tmp_path, "cpu")
    assert tokens(llm) == tokens(plain, **SETTINGS)
    for name, value in NEUTRAL.items():
        assert tokens(llm) != tokens(llm, **{name: value}) == tokens(plain, **SETTINGS | {name: value})
    update_json(tmp_path / file, do_sample=False)
    assert tokens(bl.LLM(tmp_path, "cpu")) == tokens(plain, temperature=0, repetition_penalty=1.4)


def test_the_checkpoint_s_end_tokens(llm, folder, tmp_path):
    options = {"max_tokens": 8, "temperature": 1, "seed": 0}
    tokens = llm.generate(PROMPT, **options).tokens
    assert len(set(tokens)) == 8
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    update_json(tmp_path / "config.json", eos_token_id=tokens[1])
    for settings, count in (({"eos_token_id": [tokens[5], tokens[3]]}, 4), ({"eos_token_id": tokens[7]}, 8), ({}, 2)):
        (tmp_path / "generation_config.json").write_text(json.dumps(settings))
        ending = bl.LLM(tmp_path, llm.device, activations=None)
        assert ending.generate(PROMPT, **options) == bl.Completion(None, tokens[:count], "stop")
        assert ending.generate(PROMPT, **options, ignore_eos=True) == bl.Completion(None, tokens, "length")
        assert ending.generate(PROMPT, **options, ignore_eos=True, stop=tokens[6]).tokens == tokens[:7]


def test_the_checkpoint_s_suppressed_tokens_are_never_chosen(tmp_path):
    smallest_model(tmp_path)
    usual = bl.LLM(tmp_path, "cpu").generate([3, 4], 20, ignore_eos=True).tokens
    update_json(tmp_path / "generation_config.json", suppress_tokens=[*usual, 10**6])
    assert not set(usual) & set(bl.LLM(tmp_path, "cpu", draft="ngram").generate([3, 4], 20, ignore_eos=True).tokens)
