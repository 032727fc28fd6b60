"""Runs `bl.LLM`, llama.cpp and vLLM, each in a process of its own. One that fails is reported, and the run goes on."""

import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import llm_timing
from llm_timing import RESULT_MARK, Work

START_PROMPT = 16
FIRST_TOKEN = f"""
import sys, bitlathe as bl
llm = bl.LLM(sys.argv[1], device=sys.argv[2])
print({RESULT_MARK!r}, llm.generate(list(range({START_PROMPT})), max_tokens=1, ignore_eos=True).tokens, flush=True)
"""
VLLM_KERNELS = {"machete": {}, "marlin": {"VLLM_DISABLED_KERNELS": "MacheteLinearKernel"}, "bitlathe": {}}
VLLM_ENVIRONMENT = {  # no traffic beyond loopback, and no need for FlashInfer
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
}


class Setup(NamedTuple):
    model: Path
    vocabulary: int
    device: str
    threads: int
    repeats: int
    loading: dict[str, str | None]  # the engine's options


class Result(NamedTuple):
    speed: float  # tokens a second
    peak_bytes: int  # the process's resident memory


class Run(NamedTuple):
    results: list[str]
    first_result_seconds: float | None
    peak_bytes: int
    log: str


def run(command: Sequence[object], mark: str, environment: dict[str, str] | None = None) -> Run:
    """The results are the lines of standard output that start with `mark`."""
    arguments, results, first_result_seconds = list(map(str, command)), [], None
    with tempfile.TemporaryFile("a+", buffering=1, errors="replace") as log:
        start = time.perf_counter()
        variables = os.environ | (environment or {})
        with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=log, text=True, env=variables) as process:
            for line in process.stdout or ():
                if line.startswith(mark):
                    first_result_seconds = first_result_seconds or time.perf_counter() - start
                    results.append(line)
                else:
                    log.write(line)
            _, status, usage = os.wait4(process.pid, 0)
        log.seek(0)
        text = log.read()
    if status or not results:
        code = os.waitstatus_to_exitcode(status)
        print(f"{' '.join(arguments)} ended with status {code}:\n{text[-8000:]}", file=sys.stderr, flush=True)
    return Run(results, first_result_seconds, usage.ru_maxrss * 1024, text)


def time_engine(
    engine: str, setup: Setup, works: list[Work], environment: dict[str, str]
) -> tuple[dict[Work, Result], str]:
    request = {"path": str(setup.model), "device": setup.device, "vocabulary": setup.vocabulary, "works": works}
    argument = json.dumps(request | {"engine": engine, "repeats": setup.repeats, "loading": setup.loading})
    environment = environment | {"PYTHONSAFEPATH": "1"}  # or vLLM would import this folder's triton_kernels.py
    done = run([sys.executable, llm_timing.__file__, argument], RESULT_MARK, environment)
    results = [Result(*json.loads(line.removeprefix(RESULT_MARK))) for line in done.results]
    return dict(zip(works, results, strict=False)), done.log


def time_bitlathe(setup: Setup, works: list[Work]) -> dict[Work, Result]:
    return time_engine("bitlathe", setup, works, {})[0]


def bitlathe_start_seconds(setup: Setup) -> list[float | None]:
    """From the start of a process to its first token: with an empty cache of kernels, and then with a warm one."""
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, "-c", FIRST_TOKEN, setup.model, setup.device]
        environment = {"BITLATHE_CACHE_DIR": cache, "CUDA_CACHE_DISABLE": "1"}
        return [run(command, RESULT_MARK, environment).first_result_seconds for _ in range(2)]


def time_vllm(setup: Setup, works: list[Work], kernel: str, packages: Path | None) -> tuple[str, dict[Work, Result]]:
    """Its name, with the kernel that its log says it chose, and its results."""
    paths = os.pathsep.join(filter(None, [str(packages or ""), os.environ.get("PYTHONPATH")]))
    setup = setup._replace(loading={"quantization": "bitlathe"} if kernel == "bitlathe" else {})
    results, log = time_engine("vllm", setup, works, VLLM_ENVIRONMENT | VLLM_KERNELS[kernel] | {"PYTHONPATH": paths})
    chosen = re.search(r"Using (\w+)LinearKernel", log)
    return f"vLLM, {chosen[1] if chosen else kernel}", results


def llama_cpp_options(setup: Setup) -> list[object]:
    """On a GPU, batches larger than the default make its prefill faster."""
    placement = ["-ngl", 0] if setup.device == "cpu" else ["-ngl", 99, "-fa", "on", "-ub", 2048, "-b", 4096]
    return ["-m", setup.model, "-t", setup.threads, *placement]


def llama_bench(folder: Path, setup: Setup, *options: object) -> Run:
    return run([folder / "llama-bench", *llama_cpp_options(setup), "-o", "jsonl", *options], "{")


def time_llama_cpp(folder: Path, setup: Setup, work: Work) -> Result | None:
    """Its benchmarks feed random tokens and sample none, which is a little less work than the others do."""
    if work.sequences == 1:
        lengths = ["-p", 0, "-d", work.prompt] if work.decoded else ["-p", work.prompt]
        done = llama_bench(folder, setup, *lengths, "-n", work.decoded, "-r", setup.repeats)
        speeds = [speed for line in done.results for speed in json.loads(line)["samples_ts"]]
    else:
        batches = ",".join([str(work.sequences)] * (1 + setup.repeats))
        lengths = ["-c", work.sequences * (work.prompt + work.decoded), "-npp", work.prompt, "-ntg", work.decoded]
        options = [*llama_cpp_options(setup), *lengths, "-npl", batches, "--output-format", "jsonl"]
        done = run([folder / "llama-batched-bench", *options], "{")
        speeds = [json.loads(line)["speed_tg"] for line in done.results[1:]]
    return Result(statistics.median(speeds), done.peak_bytes) if speeds else None


def llama_cpp_start_seconds(folder: Path, setup: Setup) -> float | None:
    return llama_bench(folder, setup, "-p", START_PROMPT, "-n", 0, "-r", 1, "--no-warmup").first_result_seconds
