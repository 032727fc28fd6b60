"""`bitlathe serve`: its rate through HTTP beside the engine's own, or a soak test.

    python bench/serve.py MODEL --device cuda
    python bench/serve.py MODEL --soak 600

The server is a process of its own on loopback. It starts once the engine in this process has been timed, or has given
the right answers, and is gone. A model's folder with no tokenizer, such as llm_models.py writes, gets a made-up one.
"""

import argparse
import asyncio
import collections
import contextlib
import json
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
import bitlathe as bl
import tokenizers

PROMPT_TOKENS = 16
SOAK_CASES, SOAK_CLIENTS, SOAK_CONTEXT = 48, 24, 2048
MALFORMED = [b"", b"{", b"[]", b"\xff\xfe", b"[" * 9999, b'{"prompt": 1.5}', b'{"prompt": "a", "n": -1}']


@contextlib.contextmanager
def with_tokenizer(model: str) -> Iterator[str]:
    if not Path(model, "config.json").is_file() or Path(model, "tokenizer.json").is_file():
        yield model
        return
    with tempfile.TemporaryDirectory() as folder:
        for file in Path(model).resolve().iterdir():
            Path(folder, file.name).symlink_to(file)
        words = {f"w{i}": i for i in range(json.loads(Path(model, "config.json").read_text())["vocab_size"])}
        tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0")).save(f"{folder}/tokenizer.json")
        yield folder


@contextlib.asynccontextmanager
async def server(model: str, *flags: str) -> AsyncIterator[aiohttp.ClientSession]:
    words = [sys.executable, "-m", "bitlathe", "serve", model, "--port=0", "--json", *flags]
    environment = {name: value for name, value in os.environ.items() if name != "BITLATHE_API_KEY"}
    with subprocess.Popen(words, stdout=subprocess.PIPE, env=environment) as process:
        try:
            if process.stdout is None or not (line := process.stdout.readline()):
                sys.exit("the server did not start")
            connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(sock_read=300)
            async with aiohttp.ClientSession(json.loads(line)["url"], connector=connector, timeout=timeout) as session:
                yield session
        finally:
            process.terminate()


async def raw_answer(session: aiohttp.ClientSession, body: dict[str, Any]) -> bytes:
    async with session.post("/v1/completions", json=body | {"stream_options": {"include_usage": True}}) as response:
        if response.status != 200:
            raise RuntimeError(f"status {response.status}: {await response.text()}")
        return await response.read()


def text_and_tokens(answer: bytes) -> tuple[str, int]:
    parts = [json.loads(part) for part in re.findall(rb"^(?:data: )?(\{.*)$", answer, re.MULTILINE)]
    return "".join(c["text"] for part in parts for c in part["choices"]), parts[-1]["usage"]["completion_tokens"]


def random_prompts(vocabulary: int, count: int) -> list[list[int]]:
    return [random.choices(range(vocabulary), k=PROMPT_TOKENS) for _ in range(count)]


def engine_seconds(llm: bl.LLM, clients: int, options: argparse.Namespace) -> float:
    prompts, start = random_prompts(llm.vocabulary, clients), time.perf_counter()
    llm.generate_batch(prompts, options.max_tokens, ignore_eos=True)
    return time.perf_counter() - start


async def http_seconds(session: aiohttp.ClientSession, prompts: list[list[int]], tokens: int, stream: bool) -> float:
    body, start = {"max_tokens": tokens, "ignore_eos": True, "stream": stream}, time.perf_counter()
    answers = await asyncio.gather(*(raw_answer(session, body | {"prompt": prompt}) for prompt in prompts))
    seconds = time.perf_counter() - start
    if (counts := {text_and_tokens(answer)[1] for answer in answers}) != {tokens}:
        sys.exit(f"the answers have {sorted(counts)} tokens, but should have {tokens}")
    return seconds


async def compare_rates(model: str, options: argparse.Namespace) -> None:
    """Each is the median of some runs, after one to warm up."""
    llm, runs = bl.LLM(model, options.device), range(1 + options.runs)
    own = {n: statistics.median([engine_seconds(llm, n, options) for _ in runs][1:]) for n in options.clients}
    device, vocabulary = llm.device, llm.vocabulary
    del llm
    async with server(model, f"--device={device}") as session:
        print("| Clients | Answers | Engine, tokens/s | HTTP, tokens/s | HTTP / engine |\n|---|---|---|---|---|")
        for clients in options.clients:
            for stream in (True, False):
                rounds = [random_prompts(vocabulary, clients) for _ in runs]
                times = [await http_seconds(session, prompts, options.max_tokens, stream) for prompts in rounds]
                engine, http = (clients * options.max_tokens / t for t in (own[clients], statistics.median(times[1:])))
                kind = "streamed" if stream else "whole"
                print(f"| {clients} | {kind} | {engine:,.0f} | {http:,.0f} | {http / engine:.0%} |", flush=True)


class Case(NamedTuple):
    body: dict[str, Any]
    answer: tuple[str, int]  # the engine's own text, and its count of tokens


def soak_cases(llm: bl.LLM) -> list[Case]:
    """Their prompts start alike, so that pages are shared."""
    start, cases = random.choices(range(llm.vocabulary), k=llm.context // 4), []
    for seed in range(SOAK_CASES):
        prompt = start[: random.randrange(len(start))] + random_prompts(llm.vocabulary, 1)[0]
        body: dict[str, Any] = {"prompt": prompt, "max_tokens": random.randint(1, 64), "seed": seed}
        body |= {"temperature": seed % 2, "stop": ["e "] if seed % 3 else []}
        out = llm.generate(**body)
        cases.append(Case(body, (out.text or "", len(out.tokens))))
    return cases


class Soak:
    """Each kind of client says whether the server did right by it."""

    def __init__(self, session: aiohttp.ClientSession, cases: list[Case]) -> None:
        self._session, self._cases = session, cases
        self.outcomes: collections.Counter[tuple[str, bool]] = collections.Counter()

    async def ordinary(self) -> bool:
        case, manner = random.choice(self._cases), {"stream": random.random() < 0.5, "priority": random.randint(0, 2)}
        return text_and_tokens(await raw_answer(self._session, case.body | manner)) == case.answer

    async def dropped(self) -> bool:
        endless = {"max_tokens": SOAK_CONTEXT, "ignore_eos": True, "n": 2, "stream": random.random() < 0.5}
        with contextlib.suppress(asyncio.TimeoutError):
            answer = raw_answer(self._session, random.choice(self._cases).body | endless)
            await asyncio.wait_for(answer, random.uniform(0, 0.2))
        return True  # a refusal raises, and its pages are counted at the end

    async def malformed(self) -> bool:
        return await self._is_refused(random.choice(MALFORMED), None)

    async def overlong(self) -> bool:
        return await self._is_refused(json.dumps({"prompt": [0] * SOAK_CONTEXT}).encode(), "context_length_exceeded")

    async def _is_refused(self, body: bytes, code: str | None) -> bool:
        async with self._session.post("/v1/completions", data=body) as response:
            return response.status == 400 and (await response.json())["error"]["code"] == code

    async def load_until(self, deadline: float) -> None:
        while time.monotonic() < deadline:
            (kind,) = random.choices([self.ordinary, self.dropped, self.malformed, self.overlong], [6, 2, 1, 1])
            self.outcomes[kind.__name__, await kind()] += 1

    async def metrics(self) -> dict[str, float]:
        async with self._session.get("/metrics") as response:
            return {name: float(value) for name, value in re.findall(r"^(\w+) (\S+)$", await response.text(), re.M)}


async def soak(model: str, options: argparse.Namespace) -> None:
    """With `batch_invariant`, so that every answer must be the engine's own to the letter."""
    llm = bl.LLM(model, options.device, batch_invariant=True, context=SOAK_CONTEXT)
    cases, flags = soak_cases(llm), [f"--device={llm.device}", "--batch-invariant", f"--context={llm.context}"]
    del llm
    async with server(model, *flags) as session:
        test, start = Soak(session, cases), time.monotonic()
        clients = asyncio.gather(*(test.load_until(start + options.soak) for _ in range(SOAK_CLIENTS)))
        while not clients.done():
            await asyncio.wait([clients], timeout=options.soak / 10)
            memory = (await test.metrics())["process_resident_memory_bytes"] / 1e6
            print(f"{time.monotonic() - start:6.0f} s {test.outcomes.total():9} requests {memory:8.1f} MB", flush=True)
        await clients
        await asyncio.sleep(2)  # the last dropped requests end with the step that is under way
        metrics = await test.metrics()
    for (kind, is_right), count in sorted(test.outcomes.items()):
        print(f"{kind}: {count} {'right' if is_right else 'WRONG'}")
    left = metrics["bitlathe_sequences"], metrics["bitlathe_pages_in_use"]
    print(f"left over: {left[0]:.0f} sequences, {left[1]:.0f} pages")
    if any(left) or not all(is_right for _, is_right in test.outcomes):
        sys.exit("the soak test failed")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--device")
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 128])
    parser.add_argument("--max-tokens", type=int, default=256)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--soak", type=float, metavar="SECONDS", help="Run a mixed load, and check its answers")
    options = parser.parse_args()
    random.seed(0)
    with with_tokenizer(options.model) as model:
        asyncio.run((soak if options.soak else compare_rates)(model, options))


if __name__ == "__main__":
    main()
