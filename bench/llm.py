"""Whole language models: `bl.LLM` with default settings, beside llama.cpp and vLLM on the same file.

    python bench/llm.py --device cuda --llama-cpp llama.cpp/build/bin --vllm marlin machete
    python bench/llm.py --device cpu --llama-cpp llama.cpp/build/bin --shapes smollm2-135m llama-3.2-1b

The models have random codes, and are written on first use. A peer runs only if it is named. Each speed is the median
of a few runs after one to warm up. On the CPU everyone gets as many threads as bitlathe takes, which
BITLATHE_NUM_THREADS sets.
"""

import argparse
import fnmatch
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import gguf
import llm_contenders as contenders
import llm_models
from cpu_limits import command_json, read_bandwidth
from cpu_tables import print_head, print_row
from llm_contenders import Result, Setup
from llm_timing import Work

OURS, PLUG_IN, LLAMA_CPP = "bitlathe", "vLLM, bitlathe", "llama.cpp"
KIND_NAMES = {"q4_k_m": "Q4_K_M", "q4_0": "Q4_0", "mxfp4": "MXFP4", "int4": "int4/128"}
START = "start"

Results = dict[str, dict[Work, Result]]  # by contender


class Row(NamedTuple):
    kind: str
    title: str
    work: Work


GPU_ROWS = {
    "q4_k_m-1": Row("q4_k_m", "one sequence", Work(1, 16, 128)),
    "q4_k_m-long": Row("q4_k_m", "after 16,384 tokens", Work(1, 16384, 128)),
    "q4_k_m-32": Row("q4_k_m", "32 sequences", Work(32, 128, 64)),
    "q4_k_m-128": Row("q4_k_m", "128 sequences", Work(128, 128, 64)),
    "q4_k_m-prefill": Row("q4_k_m", "prefill of 4,096", Work(1, 4096, 0)),
    "q4_0-1": Row("q4_0", "one sequence", Work(1, 16, 128)),
    "int4-1": Row("int4", "one sequence", Work(1, 16, 128)),
    "int4-32": Row("int4", "32 sequences", Work(32, 128, 64)),
    "int4-128": Row("int4", "128 sequences", Work(128, 128, 64)),
    "int4-prefill": Row("int4", "prefill of 4,096", Work(1, 4096, 0)),
    "int4-serving": Row("int4", "256 requests of 1,000 in and 1,000 out", Work(256, 1000, 999, with_prefill=True)),
    "mxfp4-1": Row("mxfp4", "one sequence", Work(1, 16, 128)),
    "mxfp4-prefill": Row("mxfp4", "prefill of 4,096", Work(1, 4096, 0)),
}
CPU_ROWS = {
    "q4_k_m-1": Row("q4_k_m", "one sequence", Work(1, 16, 64)),
    "q4_k_m-prefill": Row("q4_k_m", "prefill of 512", Work(1, 512, 0)),
    "q4_0-1": Row("q4_0", "one sequence", Work(1, 16, 64)),
    "q4_0-prefill": Row("q4_0", "prefill of 512", Work(1, 512, 0)),
    "mxfp4-1": Row("mxfp4", "one sequence", Work(1, 16, 64)),
    "mxfp4-prefill": Row("mxfp4", "prefill of 512", Work(1, 512, 0)),
}


def is_published(shape: str, kind: str) -> bool:
    architecture = llm_models.SHAPES[shape].architecture
    return (kind == "mxfp4") == (architecture == "gpt-oss") and (kind != "int4" or architecture == "llama")


def prepare(shape: str, kind: str, threads: int, options: argparse.Namespace) -> Setup:
    """Another process writes the model: the peak memory of this one is inherited by those that it starts."""
    command = [sys.executable, llm_models.__file__, options.models, "--shape", shape, "--kinds", kind]
    layers = ["--layers", str(options.layers)] if options.layers else []
    path = Path(subprocess.check_output(command + layers, text=True).strip())
    loading = {"kv_cache": options.kv_cache, "memory_limit": options.memory_limit}
    return Setup(path, llm_models.SHAPES[shape].vocabulary, options.device, threads, options.repeats, loading)


def measure(setup: Setup, works: list[Work], options: argparse.Namespace) -> Results:
    results = {OURS: contenders.time_bitlathe(setup, works)}
    if setup.model.is_dir():
        results.update(contenders.time_vllm(setup, works, kernel, options.vllm_packages) for kernel in options.vllm)
    elif options.llama_cpp:
        timed = {work: contenders.time_llama_cpp(options.llama_cpp, setup, work) for work in works}
        results[LLAMA_CPP] = {work: result for work, result in timed.items() if result}
    return results


def speed_text(result: Result | None) -> str:
    return "failed" if result is None else f"{result.speed:,.{1 if result.speed < 100 else 0}f}"


def print_speeds(row: Row, results: Results) -> None:
    """The ratio is to the fastest peer."""
    peers = {name: timed.get(row.work) for name, timed in results.items()}
    ours = {name: peers.pop(name) for name in (OURS, PLUG_IN) if name in peers}
    best = max((result.speed for result in peers.values() if result), default=None)
    theirs = "; ".join(f"{name} {speed_text(result)}" for name, result in peers.items())
    for name, result in ours.items():
        ratio = f"{result.speed / best:.2f}" if result and best else ""
        title = f"{KIND_NAMES[row.kind]}, {row.title}{', inside vLLM' if name == PLUG_IN else ''}"
        print_row(title, speed_text(result), theirs, ratio)


def print_cpu_limits(shape: llm_models.Shape, setup: Setup, results: Results, bandwidth: float) -> None:
    """Decoding reads every tensor once for each token, except the other experts and an embedding that is no head."""
    tensors = gguf.GGUFReader(setup.model).tensors
    sizes = {each.name: each.n_bytes * (shape.top_k / shape.experts if "_exps" in each.name else 1) for each in tensors}
    read_bytes = sum(sizes.values()) - (0 if shape.tied else sizes["token_embd.weight"])
    file_bytes = setup.model.stat().st_size
    title = f"{setup.model.name}: {file_bytes / 1e6:,.0f} MB. Reading ran at {bandwidth / 1e9:.1f} GB/s."
    print_head(title, "Engine", "Decode, of the read bandwidth", "Peak memory, MB", "Times the file", "MB beyond it")
    for name, timed in results.items():
        if timed:
            shares = [f"{result.speed * read_bytes / bandwidth:.0%}" for work, result in timed.items() if work.decoded]
            peak = max(result.peak_bytes for result in timed.values())
            memory = f"{peak / 1e6:,.0f}", f"{peak / file_bytes:.2f}", f"{(peak - file_bytes) / 1e6:,.0f}"
            print_row(name, ", ".join(shares), *memory)


def print_start(setup: Setup, llama_cpp: Path | None) -> None:
    with setup.model.open("rb", buffering=0) as file:  # into the page cache
        buffer = bytearray(1 << 22)
        while file.readinto(buffer):
            pass
    print_head(f"{setup.model.name}: from the start of a process to the first token", "Engine", "Seconds")
    cold, warm = contenders.bitlathe_start_seconds(setup)
    times = {f"{OURS}, no kernels cached": cold, f"{OURS}, kernels cached": warm}
    if llama_cpp:
        times[LLAMA_CPP] = contenders.llama_cpp_start_seconds(llama_cpp, setup)
    for name, seconds in times.items():
        print_row(name, f"{seconds:.2f}" if seconds else "failed")


def run_rows(shape: str, rows: list[Row], threads: int, options: argparse.Namespace) -> None:
    measured = []
    print_head(f"{shape}, in tokens a second", "Work", OURS, "Peer", "Ratio")
    for kind in dict.fromkeys(row.kind for row in rows if is_published(shape, row.kind)):
        setup, kind_rows = prepare(shape, kind, threads, options), [row for row in rows if row.kind == kind]
        results = measure(setup, [row.work for row in kind_rows], options)
        for row in kind_rows:
            print_speeds(row, results)
        measured.append((setup, results))
    if options.device == "cpu":
        bandwidth = read_bandwidth(14336, 4096)
        for setup, results in measured:
            print_cpu_limits(llm_models.SHAPES[shape], setup, results, bandwidth)


def parse_options() -> argparse.Namespace:
    rows = f"Rows on a GPU: {' '.join(GPU_ROWS)} {START}\nRows on the CPU: {' '.join(CPU_ROWS)} {START}"
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, epilog=rows, formatter_class=formatter)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--shapes", nargs="+", choices=list(llm_models.SHAPES), default=["llama-3-8b"])
    parser.add_argument("--layers", type=int, help="in place of the published number")
    parser.add_argument("--rows", nargs="+", default=["*"], help="names, or patterns such as 'int4-*'")
    parser.add_argument("--kv-cache", help="for bitlathe alone")
    parser.add_argument("--memory-limit", help="likewise")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--models", type=Path, default=Path(tempfile.gettempdir(), "bitlathe-bench-models"))
    parser.add_argument("--llama-cpp", type=Path, metavar="FOLDER", help="has llama-bench and llama-batched-bench")
    kernels = list(contenders.VLLM_KERNELS)
    parser.add_argument("--vllm", nargs="+", choices=kernels, default=[], help="starts vLLM once for each kernel")
    parser.add_argument("--vllm-packages", type=Path, metavar="FOLDER", help="has vLLM, if it is not installed")
    options = parser.parse_args()
    names = [*(CPU_ROWS if options.device == "cpu" else GPU_ROWS), START]
    if unknown := [pattern for pattern in options.rows if not fnmatch.filter(names, pattern)]:
        parser.error(f"no row is called {unknown[0]}; on {options.device} there are {', '.join(names)}")
    if options.llama_cpp and not (options.llama_cpp / "llama-bench").exists():
        parser.error(f"{options.llama_cpp} has no llama-bench")
    options.rows = {name for pattern in options.rows for name in fnmatch.filter(names, pattern)}
    return options


def main() -> None:
    options = parse_options()
    devices = {device["name"]: device for device in command_json("info")["devices"]}
    threads = devices["cpu"]["processors"]
    device = devices.get(options.device) or devices.get(f"{options.device}:0")
    if device is None:
        sys.exit(f"There is no device {options.device}; there are {', '.join(devices)}")
    print(f"{device['model']} ({device['target']}), {threads} threads")
    rows = [row for name, row in (CPU_ROWS if options.device == "cpu" else GPU_ROWS).items() if name in options.rows]
    for shape in options.shapes:
        if START in options.rows:
            print_start(prepare(shape, "q4_k_m", threads, options), options.llama_cpp)
        if rows:
            run_rows(shape, rows, threads, options)


if __name__ == "__main__":
    main()
