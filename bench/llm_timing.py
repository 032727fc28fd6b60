"""Times `bl.LLM` or vLLM through the calls that users make. As a command, it is the process that one engine runs in."""

import json
import random
import resource
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

LONG_PROMPT = 8192  # from here on, the noise in two prefills would hide the decoding between them
RESULT_MARK = "result: "  # engines log to the same stream

Generate = Callable[[list[list[int]], int], list[Any]]  # from prompts and a count to the new tokens of each


class Work(NamedTuple):
    sequences: int
    prompt: int
    decoded: int  # tokens after the first; with none, the prefill is timed
    with_prefill: bool = False  # new tokens over the whole time, as a server is measured


def random_prompts(work: Work, vocabulary: int) -> list[list[int]]:
    """Fresh each time, so that no prefix cache helps."""
    return [random.choices(range(vocabulary), k=work.prompt) for _ in range(work.sequences)]


def generation_speed(generate: Generate, work: Work, vocabulary: int) -> float:
    """Tokens a second. Decoding takes the time that a run needs beyond a run of one new token."""

    def seconds(count: int) -> float:
        prompts = random_prompts(work, vocabulary)
        start = time.perf_counter()
        outputs = generate(prompts, count)
        taken = time.perf_counter() - start
        if (lengths := [len(tokens) for tokens in outputs]) != [count] * work.sequences:
            raise RuntimeError(f"{work.sequences} sequences of {count} tokens were asked for, but got {lengths}")
        return taken

    if not work.decoded:
        return work.sequences * work.prompt / seconds(1)
    if work.with_prefill:
        return work.sequences * (work.decoded + 1) / seconds(work.decoded + 1)
    return work.sequences * work.decoded / (seconds(work.decoded + 1) - seconds(1))


def streaming_speed(llm: Any, work: Work, vocabulary: int) -> float:
    """Tokens a second between the first piece and the last."""
    (prompt,) = random_prompts(work, vocabulary)
    pieces = llm.stream(prompt, max_tokens=work.decoded + 1, ignore_eos=True)
    times, counts = zip(*[(time.perf_counter(), len(piece.tokens)) for piece in pieces], strict=True)
    if sum(counts) != work.decoded + 1:
        raise RuntimeError(f"{work.decoded + 1} tokens were asked for, but got {sum(counts)}")
    return float(sum(counts[1:]) / (times[-1] - times[0]))


def load_bitlathe(path: str, device: str, vocabulary: int, loading: dict[str, Any]) -> Callable[[Work], float]:
    import bitlathe as bl

    llm = bl.LLM(path, device=device, **loading)

    def generate(prompts: list[list[int]], count: int) -> list[Any]:
        if len(prompts) == 1:
            return [llm.generate(prompts[0], max_tokens=count, ignore_eos=True).tokens]
        return [output.tokens for output in llm.generate_batch(prompts, max_tokens=count, ignore_eos=True)]

    def speed(work: Work) -> float:
        if work.decoded and work.prompt >= LONG_PROMPT:
            return streaming_speed(llm, work, vocabulary)
        return generation_speed(generate, work, vocabulary)

    return speed


def load_vllm(path: str, vocabulary: int, loading: dict[str, Any]) -> Callable[[Work], float]:
    import vllm

    llm = vllm.LLM(path, skip_tokenizer_init=True, max_model_len=LONG_PROMPT, **loading)

    def generate(prompts: list[list[int]], count: int) -> list[Any]:
        sampling = vllm.SamplingParams(max_tokens=count, ignore_eos=True, temperature=0, detokenize=False)
        results = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], sampling, use_tqdm=False)
        return [result.outputs[0].token_ids for result in results]

    return lambda work: generation_speed(generate, work, vocabulary)


def serve(
    engine: str, path: str, device: str, vocabulary: int, repeats: int, works: list[list[int]], loading: dict[str, Any]
) -> None:
    """Prints a result after each work, so that a failure keeps the earlier ones."""
    speed = (
        load_vllm(path, vocabulary, loading) if engine == "vllm" else load_bitlathe(path, device, vocabulary, loading)
    )
    for work in map(Work._make, works):
        speed(work._replace(decoded=min(work.decoded, 128)))  # to warm up
        speeds = [speed(work) for _ in range(repeats)]
        peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        print(RESULT_MARK + json.dumps([statistics.median(speeds), peak_bytes]), flush=True)


if __name__ == "__main__":
    serve(**json.loads(sys.argv[1]))
