"""Compiled models beside onnxruntime on the CPU with as many threads, after checking each result."""

import argparse
import os
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import bitlathe as bl
import numpy as np
import onnxruntime
from cpu_timing import wait_for_idle_threads
from onnx_exports import EXPORTS, FILES, QUANTIZED, Arrays, located, shortened

ROUNDS = 7
TITLES = [*EXPORTS, *FILES, *QUANTIZED]


def milliseconds(call: Callable[[], object]) -> float:
    wait_for_idle_threads()
    times = []
    for _ in range(4):
        start = time.perf_counter()
        call()
        times.append(1e3 * (time.perf_counter() - start))
    return min(times)


def error_of(results: Arrays, expected: list[Any]) -> float:
    """The worst output's root mean square, as a share of its own."""
    pairs = zip(results.values(), expected, strict=True)
    return max(float(np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)) for ours, theirs in pairs)


def measure(title: str, options: argparse.Namespace) -> float:
    path, inputs = located(title, options.folder, not options.traced)
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = options.threads, 3
    session = onnxruntime.InferenceSession(path, settings)
    start = time.perf_counter()
    model = bl.compile_model(path)
    model.run(shortened(title, inputs))  # so that lengths which vary in use are timed as variables
    first = time.perf_counter() - start
    error = error_of(model.run(inputs), session.run(None, inputs))
    calls = partial(model.run, inputs), partial(session.run, None, inputs)
    rounds = [[milliseconds(call) for call in calls] for _ in range(options.rounds)]
    ours, peer = map(statistics.median, zip(*rounds, strict=True))
    print(f"| {title} | {ours:.1f} | {peer:.1f} | {peer / ours:.2f} | {first:.1f} | {error:.0e} |", flush=True)
    return float(peer / ours)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=TITLES, choices=TITLES)
    parser.add_argument("--traced", action="store_true", help="take PyTorch's older exporter")
    parser.add_argument("--folder", type=Path, default=Path("build/models"))
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    options = parser.parse_args()
    os.environ["BITLATHE_NUM_THREADS"] = str(options.threads)
    print("| Model | ms | onnxruntime, ms | Speed-up | First run, s | Error |\n" + "|---" * 6 + "|")
    gains = {title: measure(title, options) for title in options.models}
    if floats := [gain for title, gain in gains.items() if "int8" not in title]:
        print(f"Geometric mean in float32: {statistics.geometric_mean(floats):.2f}")


if __name__ == "__main__":
    main()
