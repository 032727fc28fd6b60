"""bl.matmul beside cuBLAS and other int4 kernels on a GPU, on cold weights, after checking each result."""

import argparse
import contextlib
import importlib.metadata
import itertools
import json
import math
import multiprocessing
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import bitlathe as bl
import torch
from peers import GROUP_SIZE, PEERS, Matmul, Packed, Unsupported
from torch import Tensor

SHAPES = [(4096, 4096), (6144, 4096), (28672, 4096), (4096, 14336), (8192, 8192), (57344, 8192), (8192, 28672)]
COLD_BYTES = 256e6  # the copies of a weight add up to at least this, five times an H100's L2
ROUNDS = 3
OURS, DENSE, FLOOR = "bitlathe", "cublas", "read"
USUAL_PEERS = ["tinygemm", "marlin", "machete", "humming", "gemlite", FLOOR]
COMPILING_PEERS = ("humming", "gemlite", "gemlite-autotuned")

Shape = tuple[int, int]
Timer = Callable[[], list[float]]  # replays a graph a few times, and gives the microseconds of a call in each
Cell = dict[str, Any]  # contender, n, k and m; then microseconds, or else why it is missing


def random_int4(n: int, k: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Codes as a bell curve gives them, and scales that differ enough to show a mix-up."""
    codes = torch.empty(n, k, device="cuda", dtype=torch.float16).normal_(8, 2.8).round_().clamp_(0, 15)
    return codes.to(torch.uint8), ((torch.rand(n, k // GROUP_SIZE, device="cuda") + 0.5) / 180).to(dtype)


def contenders(n: int, k: int, options: argparse.Namespace) -> tuple[Tensor, dict[str, Callable[[], Packed]]]:
    """A random weight's values, and how each contender packs it."""
    dtype = getattr(torch, options.dtype)
    packers: dict[str, Callable[[], Packed]]
    if options.format == "int4" and k % GROUP_SIZE == 0:
        codes, scales = random_int4(n, k, dtype)
        dense = ((codes.to(dtype) - 8).view(n, -1, GROUP_SIZE) * scales[:, :, None]).view(n, k)
        make = partial(bl.Weight.from_codes, codes ^ 8, "int4", scales, group_size=GROUP_SIZE)  # two's complement
        packers = {name: partial(PEERS[name], codes, scales) for name in options.peers if name in PEERS}
    else:
        make = partial(bl.quantize, torch.randn(n, k, device="cuda", dtype=dtype) / 64, options.format)
        dense, packers = torch.from_dlpack(make().dequantize()).to(dtype), {}
    ours: dict[str, Matmul] = {"default": partial(bl.matmul, activations=options.activations)}
    return dense, {
        OURS: lambda: Packed((make(),), lambda m: ours, lambda _: make()),
        DENSE: lambda: Packed((dense,), lambda m: {"default": torch.nn.functional.linear}),
        **packers,
    }


def cold_copies(packed: Packed) -> list[tuple[Any, ...]]:
    more = int(COLD_BYTES // sum(part.nbytes for part in packed.parts))
    return [packed.parts, *(tuple(map(packed.copy, packed.parts)) for _ in range(more))]


def intervals(work: Callable[[], object], count: int) -> list[float]:
    """The microseconds of `count` runs, after one that keeps the GPU busy while they are queued."""
    events = [torch.cuda.Event(enable_timing=True) for _ in range(count + 1)]
    for event in events:
        work()
        event.record()
    torch.cuda.synchronize()
    return [a.elapsed_time(b) * 1e3 for a, b in itertools.pairwise(events)]


def timer_of(calls: list[Callable[[], object]]) -> Timer:
    """Captures a CUDA graph that makes the calls one after another."""
    (estimate,) = intervals(calls[0], 1)
    calls = calls * math.ceil(min(8, 20e3 / estimate) / len(calls))  # slow calls need fewer repeats
    replays = 3 if estimate * len(calls) < 50e3 else 1
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    return lambda: [interval / len(calls) for interval in intervals(graph.replay, replays)]


def describe(error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError):
        return f"absent: {error}"
    if isinstance(error, Unsupported):
        return f"left out: {error}"
    return f"failed: {type(error).__name__}: {' '.join(str(error).split())[:300]}"


def tolerance_of(name: str, options: argparse.Namespace) -> float:
    """Peers get room for adding partial sums in 16 bits. Misplaced scales still make three times that error."""
    eps = float(torch.finfo(getattr(torch, options.dtype)).eps)
    return {"int8": 0.015, "e4m3": 0.04, "int4": 0.25}.get(options.activations, 2 * eps) if name == OURS else 16 * eps


def best_setting(
    packed: Packed, copies: list[tuple[Any, ...]], x: Tensor, expected: Tensor, tolerance: float
) -> tuple[Cell, Timer | None]:
    """Checks each setting, and finds the fastest by a short trial."""
    errors, timers, trials, failures = {}, {}, {}, {}
    for name, matmul in packed.settings(len(x)).items():
        try:
            errors[name] = float((matmul(x, *copies[-1]) - expected).norm() / expected.norm())
            if not errors[name] < tolerance:
                raise ArithmeticError(f"the relative error is {errors[name]:.2g}, but {tolerance:.2g} is allowed")
            timers[name] = timer_of([partial(matmul, x, *parts) for parts in copies])
            trials[name] = statistics.median(timers[name]())
        except Exception as error:
            failures[name] = describe(error)
    if not trials:
        return {"missing": next(iter(failures.values()))}, None
    best = min(trials, key=trials.__getitem__)
    return {"setting": best, "relative_error": errors[best], "trials": trials, "failures": failures}, timers[best]


def measure(n: int, k: int, options: argparse.Namespace) -> Iterator[Cell]:
    dense, packers = contenders(n, k, options)
    ready = {}
    for name, pack in packers.items():
        try:
            packed = pack()
            ready[name] = packed, cold_copies(packed)
        except Exception as error:
            yield from ({"contender": name, "n": n, "k": k, "m": m, "missing": describe(error)} for m in options.m)
    for m in options.m:
        x = torch.randn(m, k, device="cuda", dtype=dense.dtype)
        expected = (x @ dense.T).float()
        timed: list[tuple[Cell, Timer, list[float]]] = []
        for name, (packed, copies) in ready.items():
            try:
                found, timer = best_setting(packed, copies, x, expected, tolerance_of(name, options))
            except Exception as error:
                found, timer = {"missing": describe(error)}, None
            cell = {"contender": name, "n": n, "k": k, "m": m, **found}
            if timer:
                timed.append((cell, timer, []))
            else:
                yield cell
        for _, timer, times in timed * ROUNDS:  # interleaved, so that a hot card slows them all alike
            times += timer()
        yield from (cell | {"microseconds": statistics.median(times)} for cell, _, times in timed)


def read_floor(options: argparse.Namespace) -> dict[Shape, Cell]:
    """From `bitlathe bench`, since a kernel launched from Python may not load before its predecessor ends."""
    command = [sys.executable, "-m", "bitlathe", "bench", "--json", "--device", "cuda:0", "--format", options.format]
    command += ["-m", "1", "--shape", *(f"{n}x{k}" for n, k in options.shape)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode != 0:
        return dict.fromkeys(options.shape, {"missing": f"failed: {done.stderr.strip()[-300:]}"})
    return {(r["n"], r["k"]): {"microseconds": r["read_microseconds"]} for r in json.loads(done.stdout)["results"]}


def run_once(name: str, shape: Shape, m: int, dtype: str) -> None:
    codes, scales = random_int4(*shape, getattr(torch, dtype))
    packed = PEERS[name](codes, scales)
    for matmul in packed.settings(m).values():
        matmul(scales.new_zeros(m, shape[1]), *packed.parts)
    torch.cuda.empty_cache()


def compile_ahead(options: argparse.Namespace) -> None:
    """Fills the disk caches of the peers that compile at first use, on all cores. Errors come again when timing."""
    names = [name for name in options.peers if name in COMPILING_PEERS and options.format == "int4"]
    workers = min(len(os.sched_getaffinity(0)), torch.cuda.mem_get_info()[0] // 2**32, 16)
    with ProcessPoolExecutor(max(workers, 1), multiprocessing.get_context("spawn")) as pool:
        for name, shape, m in itertools.product(names, options.shape, options.m):
            pool.submit(run_once, name, shape, m, options.dtype)


def print_row(*texts: object) -> None:
    print("| " + " | ".join(map(str, texts)) + " |", flush=True)


def times_of(cells: Iterable[Cell]) -> dict[tuple[int, int, int], dict[str, float]]:
    """For each N, K and M, the microseconds of the contenders that ran."""
    times: dict[tuple[int, int, int], dict[str, float]] = {}
    for cell in cells:
        row = times.setdefault((cell["n"], cell["k"], cell["m"]), {})
        if "microseconds" in cell:
            row[cell["contender"]] = cell["microseconds"]
    return times


def best_peer(row: dict[str, float]) -> str | None:
    return min((name for name in row if name in PEERS), key=row.__getitem__, default=None)


def print_times(cells: list[Cell], names: list[str]) -> None:
    for (n, k, m), row in times_of(cells).items():
        best = best_peer(row)
        lead = f"{row[best] / row[OURS]:.2f} ({best})" if best and OURS in row else "-"
        print_row(f"{n} x {k}", m, *(f"{row[name]:.1f}" if name in row else "-" for name in names), lead)


def speedups(cells: list[Cell]) -> dict[str, dict[int, float]]:
    """Geometric means of the shapes, for each M at which a contender ran on all of them."""
    times = times_of(cells)
    for row in times.values():
        if best := best_peer(row):
            row["best peer"] = row[best]
    means: dict[str, dict[int, float]] = {}
    for name in dict.fromkeys([*(cell["contender"] for cell in cells), "best peer"]):
        for m in dict.fromkeys(m for _, _, m in times):
            rows = [row for key, row in times.items() if key[2] == m]
            if name != DENSE and all(name in row and DENSE in row for row in rows):
                means.setdefault(name, {})[m] = statistics.geometric_mean(row[DENSE] / row[name] for row in rows)
    return means


def print_summary(cells: list[Cell], ms: list[int]) -> None:
    means = speedups(cells)
    if OURS in means and "best peer" in means:
        theirs = means["best peer"]
        means[f"{OURS} over the best peer"] = {m: ours / theirs[m] for m, ours in means[OURS].items() if m in theirs}
    print("\nSpeed-up over cuBLAS, geometric mean of the shapes\n")
    print_row("M", *ms)
    print_row(*["---"] * (len(ms) + 1))
    for name, row in means.items():
        print_row(name, *(f"{row[m]:.2f}" if m in row else "-" for m in ms))


def notes_on(cells: list[Cell]) -> list[str]:
    notes = [f"{cell['contender']}: {cell['missing']}" for cell in cells if "missing" in cell]
    notes += [
        f"{cell['contender']} ({name}): {why}" for cell in cells for name, why in cell.get("failures", {}).items()
    ]
    return list(dict.fromkeys(notes))


def versions() -> dict[str, str]:
    found = {"bitlathe": bl.__version__}
    for package in ("torch", "triton", "vllm", "humming-kernels", "gemlite"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found


def shape(text: str) -> Shape:
    n, k = text.split("x")
    return int(n), int(k)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-m", type=int, nargs="+", default=[1, 16, 64, 256, 1024, 4096])
    parser.add_argument("--shape", type=shape, nargs="+", default=SHAPES, metavar="NxK")
    parser.add_argument("--format", default="int4", help="peers run on int4 only")
    parser.add_argument("--dtype", choices=["float16", "bfloat16"], default="float16")
    parser.add_argument("--activations", choices=["int8", "e4m3", "int4"], help="for bitlathe; peers keep 16 bits")
    parser.add_argument(
        "--peers",
        nargs="*",
        choices=[*PEERS, FLOOR],
        default=USUAL_PEERS,
        help=f"what to time besides cuBLAS; '{FLOOR}' only reads the packed bytes [{' '.join(USUAL_PEERS)}]",
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="gets each cell and its setting after each shape")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    started = time.monotonic()
    compile_ahead(options)
    compiling = time.monotonic() - started
    floors = read_floor(options) if FLOOR in options.peers else {}
    names = [OURS, DENSE, *(name for name in options.peers if options.format == "int4" or name == FLOOR)]
    cells: list[Cell] = []
    report = {"device": torch.cuda.get_device_name(), "versions": versions()}
    report |= {"format": options.format, "dtype": options.dtype, "activations": options.activations}
    print(f"{report['device']}: microseconds, with {options.format} weights and {options.dtype} x\n")
    print_row("N x K", "M", *names, f"best peer / {OURS}")
    print_row(*["---"] * (len(names) + 3))
    try:
        for n, k in options.shape:
            first = len(cells)
            cells.extend(measure(n, k, options))
            cells += [{"contender": FLOOR, "n": n, "k": k, "m": m, **floors[n, k]} for m in options.m if floors]
            print_times(cells[first:], names)
            if options.json:
                options.json.write_text(json.dumps(report | {"speedups": speedups(cells), "results": cells}, indent=1))
        print_summary(cells, options.m)
    finally:  # a peer that faults takes the CUDA context with it, and the notes say which it was
        print("", *notes_on(cells), sep="\n")
    print(f"This took {time.monotonic() - started:.0f} s, {compiling:.0f} of them for compiling peers.")
    if any(cell["contender"] == OURS and "missing" in cell for cell in cells):
        sys.exit(1)


if __name__ == "__main__":
    main()
