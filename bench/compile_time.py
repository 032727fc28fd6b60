"""From a kernel's text to a cubin for sm_90, beside Triton; or with --run, to the end of its first launch on the GPU.

Each figure is from a new process with empty caches, and leaves out imports and the making of a CUDA context.
"""

import argparse
import importlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

SQUARE, HEADS, ROWS = (256, 256), (1, 1, 256, 128), (1, 4096)
# name: the arrays' shapes, our numbers, Triton's numbers, and its stages
KERNELS: dict[str, tuple[list[tuple[int, ...]], tuple[float, ...], tuple[int, ...], int]] = {
    "matmul": ([SQUARE] * 3, (), (256, 256, 256), 3),
    "flash_attention": ([HEADS] * 4, (), (256,), 2),
    "rms_norm": ([ROWS, (4096,), ROWS], (1e-6,), (4096,), 1),
    "softmax": ([ROWS] * 2, (), (4096,), 1),
}


def ours(name: str, arrays: list[Any], run: bool) -> Callable[[], object]:
    sys.path.append(str(Path(__file__).parents[1] / "examples"))
    kernel = getattr(importlib.import_module(name), name)
    return partial(kernel if run else partial(kernel.compile, target="cuda:sm_90"), *arrays, *KERNELS[name][1])


def tritons(name: str, arrays: list[Any], run: bool) -> Callable[[], object]:
    import triton
    from triton.backends.compiler import GPUTarget

    kernel, (_, _, numbers, stages) = getattr(importlib.import_module("triton_kernels"), name), KERNELS[name]
    options = {"num_warps": 8, "num_stages": stages}
    if run:
        return partial(kernel[(1,)], *arrays, *numbers, **options)
    types = dict(zip(kernel.arg_names, ["*fp16"] * len(arrays) + ["i32"] * len(numbers), strict=True))
    aligned = {(position,): [["tt.divisibility", 16]] for position in range(len(types))}
    source = triton.compiler.ASTSource(kernel, types, attrs=aligned)
    return partial(triton.compile, source, GPUTarget("cuda", 90, 32), options)


def time_here(contender: str, name: str, run: bool) -> None:
    """Prints the seconds of a small kernel, which also starts the compiler, and then those of the named one."""
    import torch

    for kernel in ("softmax" if name != "softmax" else "rms_norm", name):
        arrays = [
            torch.ones(shape, dtype=torch.float16, device="cuda" if run else "cpu") for shape in KERNELS[kernel][0]
        ]
        call = (ours if contender == "bitlathe" else tritons)(kernel, arrays, run)
        start = time.perf_counter()
        call()
        arrays[0].cpu()
        print(time.perf_counter() - start)


def time_apart(contender: str, name: str, run: bool) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        caches = {"BITLATHE_CACHE_DIR": folder, "TRITON_CACHE_DIR": folder, "CUDA_CACHE_DISABLE": "1"}
        words = [sys.executable, "-Wignore", __file__, "--one", contender, name, *["--run"] * run]
        return [float(word) for word in subprocess.check_output(words, env=os.environ | caches).split()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--run", action="store_true")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--one", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        time_here(options.one[0], options.one[1], options.run)
        return
    rounds = {
        name: [[time_apart(who, name, options.run) for who in ("bitlathe", "triton")] for _ in range(options.rounds)]
        for name in KERNELS
    }
    rows = {"softmax, as a process's first kernel": (rounds["matmul"], 0)} | {n: (rounds[n], 1) for n in KERNELS}
    print("| Kernel | bitlathe, ms | Triton, ms | Ratio |\n|---|---|---|---|")
    for title, (times, position) in rows.items():
        own, other = (1e3 * statistics.median(pair[who][position] for pair in times) for who in (0, 1))
        print(f"| {title} | {own:.0f} | {other:.0f} | {other / own:.1f} |")


if __name__ == "__main__":
    main()
