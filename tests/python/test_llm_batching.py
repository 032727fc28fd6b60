"""A sequence gets the same tokens whatever else the engine does meanwhile, and leaves nothing behind."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import bitlathe as bl
import numpy as np
import pytest
from conftest import need, python
from hypothesis import given
from hypothesis import strategies as st
from llm_files import (
    LONGROPE,
    SEED_STRIDE,
    bytes_of_pages,
    logits_of,
    pages_in_use,
    pauses,
    random_tokens,
    smallest_model,
    tokens_of,
)

SAMPLED = {"temperature": 1, "ignore_eos": True, "logprobs": 0}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    smallest_model(folder := tmp_path_factory.mktemp("model"), num_hidden_layers=2, max_position_embeddings=16384)
    return folder


@pytest.fixture(scope="module", params=["cpu", "cuda"])
def llm(request, folder):
    return bl.LLM(folder, need(request.param), activations=None)


@pytest.fixture(scope="module")
def cramped(llm, folder):
    """Its cache has four pages."""
    return bl.LLM(folder, llm.device, activations=None, cache_limit=2 * bytes_of_pages(4))


def assert_as_alone(llm, prompt, seed, pieces, count):
    """A wrong key seldom changes a token, but shows in its probability."""
    alone = llm.generate(prompt, count, seed=seed, **SAMPLED)
    assert tokens_of(pieces) == alone.tokens and len(alone.tokens) == count
    assert [piece.finish_reason for piece in pieces] == [None] * (len(pieces) - 1) + ["length"]
    chosen = [scores.chosen for piece in pieces for scores in piece.logprobs]
    np.testing.assert_allclose(chosen, [scores.chosen for scores in alone.logprobs], atol=2e-4)


def check_batch(llm, reference, lengths, count):
    prompts = [random_tokens(length, i) for i, length in enumerate(lengths)]
    outs = llm.generate_batch(prompts, count, seed=0, **SAMPLED)
    assert pages_in_use(llm) == 0
    for i, (prompt, out) in enumerate(zip(prompts, outs, strict=True)):
        assert_as_alone(reference, prompt, prompts[:i].count(prompt) * SEED_STRIDE, [out], count)


def rows_of_a_step(llm):
    return 256 if llm.device == "cpu" else 4096


def test_a_batch_equals_its_sequences_one_by_one(llm):
    check_batch(llm, llm, [1, 2, 31, 32, 33, 127, 128, 129, 250, 1, 5], 12)
    assert llm.generate_batch([]) == []
    assert llm.generate_batch([[3], [4]], 0) == [bl.Completion(None, [], "length")] * 2


def test_prompts_longer_than_a_step(llm):
    rows = rows_of_a_step(llm)
    check_batch(llm, llm, [3, rows - 1, rows, rows + 1, 2 * rows + 1, 1, rows + 2], 4)


def test_a_prompt_in_several_steps_agrees_with_transformers(llm, tmp_path):
    model = smallest_model(tmp_path, num_hidden_layers=2, max_position_embeddings=16384)
    tokens = random_tokens(rows_of_a_step(llm) + 130)
    wanted = logits_of(model, tokens)
    np.testing.assert_allclose(llm.logits(tokens), wanted, atol=5e-3)
    (scores,) = llm.generate(tokens, 1, logprobs=0).logprobs
    assert scores.chosen == pytest.approx(wanted[-1].max() - np.logaddexp.reduce(wanted[-1]), abs=5e-3)


def test_more_prompts_than_run_at_once(llm):
    check_batch(llm, llm, [1 + i % 7 for i in range(300)], 3)


def test_sequences_pause_and_resume(llm, cramped):
    before = pauses(cramped)
    check_batch(cramped, llm, [120, 100, 3, 250, 127, 128], 200)
    assert pauses(cramped) >= before + 3


def test_a_sequence_may_fill_the_whole_cache(llm, cramped):
    assert cramped.context == 512
    check_batch(cramped, llm, [500, 500], 12)
    out = cramped.generate(random_tokens(510), ignore_eos=True)
    assert (len(out.tokens), out.finish_reason) == (2, "length")


def test_pauses_around_longrope_s_threshold(llm, tmp_path):
    """There a sequence computes its keys again, whether it is paused before, after or at that moment."""
    rope = LONGROPE | {key: LONGROPE[key][:6] for key in ("short_factor", "long_factor")}
    smallest_model(tmp_path, "phi3", num_hidden_layers=2, rope_scaling=rope, original_max_position_embeddings=128)
    roomy = bl.LLM(tmp_path, llm.device, activations=None)
    small = bl.LLM(tmp_path, llm.device, activations=None, cache_limit=2 * bytes_of_pages(3))
    check_batch(small, roomy, [120, 120, 126, 100, 128, 129], 20)
    assert pauses(small) > 0


def test_a_pause_in_the_simulator(tmp_path):
    smallest_model(tmp_path)
    small = bl.LLM(tmp_path, "sim:sm_90", activations=None, cache_limit=bytes_of_pages(3))
    check_batch(small, bl.LLM(tmp_path, "cpu", activations=None), [127, 127], 3)
    assert pauses(small) == 1


def test_threads(llm, cramped):
    def work(number):
        engine, prompt = cramped if number % 5 else llm, random_tokens(90 + 7 * (number % 6), number)
        if number % 4 == 0:
            return prompt, engine.logits(prompt)
        if number % 4 == 1:
            return prompt, [engine.generate(prompt, 50, seed=number, **SAMPLED)]
        stream = engine.stream(prompt, 50, seed=number, **SAMPLED)
        return prompt, list(stream) if number % 4 == 2 else next(stream)

    with ThreadPoolExecutor(8) as threads:
        results = list(threads.map(work, range(48)))
    assert pages_in_use(llm) == pages_in_use(cramped) == 0
    for number, (prompt, result) in enumerate(results):
        if number % 4 == 0:
            np.testing.assert_allclose(result, llm.logits(prompt), atol=2e-4)
        elif number % 4 == 3:
            assert result.tokens == llm.generate(prompt, len(result.tokens), seed=number, **SAMPLED).tokens
        else:
            assert_as_alone(llm, prompt, number, result, 50)


LENGTHS = st.sampled_from([1, 2, 100, 120, 127, 128, 129, 255, 256, 257, 380])
ACTIONS = st.one_of(
    st.tuples(st.just("start"), LENGTHS, st.integers(0, 40)),
    st.tuples(st.just("start"), st.integers(110, 128), st.integers(20, 40)),
    st.tuples(st.sampled_from(["read", "read", "drop"]), st.integers(0, 7), st.integers(1, 20)),
    st.tuples(st.just("logits"), LENGTHS, st.just(0)),
)


@given(st.lists(ACTIONS, min_size=6, max_size=16))
def test_any_mix_of_calls(llm, cramped, actions):
    streams = []
    for seed, (action, number, count) in enumerate(actions):
        prompt = random_tokens(number, seed)
        if action == "start":
            streams.append((cramped.stream(prompt, count, seed=seed, **SAMPLED), prompt, seed, [], count))
        elif action == "logits":
            np.testing.assert_allclose(cramped.logits(prompt), llm.logits(prompt), atol=2e-4)
        elif streams and action == "read":
            stream, _, _, pieces, _ = streams[number % len(streams)]
            pieces += [piece for _, piece in zip(range(count), stream, strict=False)]
        elif streams:
            streams.pop(number % len(streams))[0].close()
    for stream, prompt, seed, pieces, count in reversed(streams):
        assert_as_alone(llm, prompt, seed, [*pieces, *stream], count)
    assert pages_in_use(cramped) == 0


def test_dropping_a_stream_frees_its_pages(llm):
    started, closed, never_started = (llm.stream(random_tokens(n, n), 9000, ignore_eos=True) for n in (10, 140, 270))
    llm.generate([3], 4)
    next(started), next(closed)
    assert pages_in_use(llm) == 1 + 2 + 3
    del started
    assert pages_in_use(llm) == 2 + 3
    closed.close()
    assert pages_in_use(llm) == 3
    del never_started
    assert pages_in_use(llm) == 0
    llm.stream([3], 9000, ignore_eos=True)  # dropped while it waits
    llm.generate([3], 4)
    assert pages_in_use(llm) == 0


def test_a_model_is_freed_with_its_last_stream(folder):
    gc.disable()
    try:
        llm = bl.LLM(folder, "cpu")
        stream, is_alive = llm.stream([3], 5, ignore_eos=True), weakref.ref(llm)
        del llm
        assert len(tokens_of(stream)) == 5 and not is_alive()
    finally:
        gc.enable()


def in_a_process(llm, folder, script):
    start = f"""
        import faulthandler, os, signal, threading, bitlathe as bl
        faulthandler.dump_traceback_later(300, exit=True)
        llm = bl.LLM({str(folder)!r}, {llm.device!r})
        usual = lambda: llm.generate([3, 4, 5], 8, ignore_eos=True).tokens
        first = usual()
    """
    done = python(start + script)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_ten_thousand_requests_leave_memory_flat(llm, folder):
    script = """
        def hundred_requests():
            streams = [llm.stream([7] * 8, 50, seed=0, top_k=5, presence_penalty=1, logprobs=3) for _ in range(20)]
            for stream in streams[:10]:
                next(stream)
            del streams[5:], stream
            llm.generate_batch([[5] * 8] * 78, 2, logprobs=1)
            llm.logits([5] * 8)
            try:
                llm.generate([9999])
            except ValueError:
                pass

        def resident_after(rounds):
            for _ in range(rounds):
                hundred_requests()
            return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE")

        before = resident_after(10)
        print(resident_after(100) - before)
        assert usual() == first and bl._core.llm_counters(llm._handle)[0] == 0
    """
    assert int(in_a_process(llm, folder, script)) < 10_000 * 50  # a request holds several hundred bytes


def test_ctrl_c_leaves_the_engine_usable(llm, folder):
    """None of the calls would end by itself for a long time."""
    script = """
        def batch():
            llm.generate_batch([[3]] * 5000, 16_000, ignore_eos=True)

        def streams():
            while True:
                list(llm.stream([3] * 16_000, ignore_eos=True))

        def logits():
            while True:
                llm.logits([3] * 16_000)

        def interrupt_once_it_runs():
            while bl._core.llm_counters(llm._handle)[0] == 0:
                os.sched_yield()
            os.kill(os.getpid(), signal.SIGINT)

        for call in (batch, streams, logits):
            try:
                threading.Thread(target=interrupt_once_it_runs).start()
                call()
            except KeyboardInterrupt:
                print(usual() == first, bl._core.llm_counters(llm._handle)[0])
    """
    assert in_a_process(llm, folder, script) == "True 0\n" * 3


def test_the_child_of_a_fork_is_refused(llm, folder):
    script = """
        stream = llm.stream([3], 9000, ignore_eos=True)
        next(stream)
        if (child := os.fork()) == 0:
            signal.alarm(60)
            for call in (usual, lambda: llm.logits([3]), lambda: next(stream)):
                try:
                    call()
                except OSError as error:
                    print(error, flush=True)
            del llm, stream
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0 and usual() == first and next(stream).tokens
    """
    assert in_a_process(llm, folder, script).count("before the process forked; load it in the child") == 3
