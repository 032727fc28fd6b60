"""bl.matmul beside ggml, onnxruntime, torch and NumPy on the CPU, on cold weights, after checking each result.

Everyone gets as many threads as bitlathe takes, which BITLATHE_NUM_THREADS sets.
"""

import argparse
import contextlib
import importlib.metadata
import itertools
import json
import os
import platform
import re
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import bitlathe as bl
import numpy as np
from cpu_case import DENSE, GROUP_SIZES, Absent, Case
from cpu_contenders import CONTENDERS, OURS
from cpu_ggml import describe_build
from cpu_limits import command_json, int8_peak, read_bandwidth
from cpu_tables import LARGE_M, Cell, Limits, label, notes_on, number, print_means, print_times, print_times_head
from cpu_timing import measure, wait_for_idle_threads

SHAPES = [(4096, 4096), (14336, 4096), (4096, 14336)]
PEERS = ["ggml", "onnxruntime", "torch", "numpy"]
QUANTIZED_SHAPE = (4096, 14336)
MOST_COLD_MEGABYTES = 512


def restart_with_blas_threads(threads: int) -> None:
    """NumPy's BLAS takes its number of threads from the environment, and only while it loads."""
    wanted = dict.fromkeys(["OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"], str(threads))
    if not wanted.items() <= os.environ.items():
        os.execve(sys.executable, sys.orig_argv, os.environ | wanted)


def cold_megabytes() -> int:
    """Four times the last-level caches of our cores. sysconf may count those of a whole chip instead."""
    sizes = {}
    for core in os.sched_getaffinity(0):
        if caches := sorted(Path(f"/sys/devices/system/cpu/cpu{core}/cache").glob("index*/size")):
            sharers = caches[-1].with_name("shared_cpu_list").read_text()
            sizes[sharers] = int(caches[-1].read_text().strip().removesuffix("K")) // 1024
    return min(4 * max(sum(sizes.values()), 32), MOST_COLD_MEGABYTES) if sizes else MOST_COLD_MEGABYTES


def processor_name() -> str:
    found = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    return found[1] if found else platform.machine()


def versions(options: argparse.Namespace) -> dict[str, str]:
    found = {OURS: bl.__version__}
    for name in options.peers:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError, Absent):
            found[name] = describe_build(options.ggml) if name == "ggml" else importlib.metadata.version(name)
    return found


def quantize_seconds(name: str) -> float:
    layer = np.random.default_rng(0).standard_normal(QUANTIZED_SHAPE, np.float32)
    seconds = []
    wait_for_idle_threads()
    for _ in range(3):
        started = time.perf_counter()
        bl.quantize(layer, name, GROUP_SIZES[name])
        seconds.append(time.perf_counter() - started)
    return statistics.median(seconds)


def shape(text: str) -> tuple[int, int]:
    n, k = text.split("x")
    return int(n), int(k)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-m", type=int, nargs="+", default=[1, 8, LARGE_M])
    parser.add_argument("--shape", type=shape, nargs="+", default=SHAPES, metavar="NxK")
    parser.add_argument(
        "--formats",
        nargs="+",
        choices=list(CONTENDERS),
        default=list(CONTENDERS),
        help=f"{DENSE} runs from M = {LARGE_M} on; bl.quantize is timed on the first of the others",
    )
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    parser.add_argument("--ggml", type=Path, metavar="FOLDER", help="of libggml-cpu.so [llama-cpp-python's]")
    parser.add_argument("--cold", type=int, default=cold_megabytes(), metavar="MB", help="of copies [%(default)s]")
    parser.add_argument("--json", type=Path, metavar="FILE", help="gets the limits, and each cell with its turns")
    options = parser.parse_args()
    if options.ggml and not (options.ggml / "libggml-cpu.so").exists():
        parser.error(f"{options.ggml} has no libggml-cpu.so")
    if min(options.cold, *options.m, *itertools.chain(*options.shape)) < 1:
        parser.error("-m, --shape and --cold take positive numbers")
    return options


def main() -> None:
    options = parse_options()
    started = time.monotonic()
    device = next(device for device in command_json("info")["devices"] if device["name"] == "cpu")
    target, threads = device["target"], device["processors"]
    restart_with_blas_threads(threads)
    report: dict[str, Any] = {"device": processor_name(), "target": target, "threads": threads}
    report |= {"versions": versions(options), "cold_megabytes": options.cold}
    print(f"{report['device']} ({target}), {threads} threads, {options.cold} MB of copies of each weight")
    print(", ".join(f"{name} {version}" for name, version in report["versions"].items()), flush=True)

    bandwidth, peak = read_bandwidth(*max(options.shape, key=np.prod)), int8_peak(target, threads)
    limits: Limits = {"bytes_per_second": bandwidth, "operations_per_second": peak}
    print(f"Reading: {bandwidth / 1e9:.1f} GB/s. The int8 peak: {number(peak and peak / 1e9, '.0f')} GOP/s.")
    for name in [name for name in options.formats if name != DENSE][:1]:
        report["quantize"] = {"format": name, "shape": QUANTIZED_SHAPE, "seconds": (seconds := quantize_seconds(name))}
        print(f"bl.quantize of {QUANTIZED_SHAPE[0]} x {QUANTIZED_SHAPE[1]} to {label(name)}: {seconds:.2f} s.")

    names = [OURS, *options.peers]
    cells: list[Cell] = []
    print_times_head(names)
    for name, (n, k) in itertools.product(options.formats, options.shape):
        if ms := [m for m in options.m if name != DENSE or m >= LARGE_M]:
            with contextlib.ExitStack() as cleanup:
                case = Case(name, n, k, threads, options.cold << 20, options.ggml, cleanup)
                found = list(measure(case, [each for each in names if each in CONTENDERS[name]], ms))
            print_times(found, names, limits)
            cells += found
        if options.json:
            options.json.write_text(json.dumps(report | {"limits": limits, "results": cells}, indent=1))
    print_means(cells, options.m, limits)
    print("", *notes_on(cells, threads), f"This took {time.monotonic() - started:.0f} s.", sep="\n")
    if any(cell["contender"] == OURS and "missing" in cell for cell in cells):
        sys.exit(1)


if __name__ == "__main__":
    main()
