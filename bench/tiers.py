"""A model with part of its weights resident: peak memory, and on a GPU a pass beside the copy that it needs.

python bench/tiers.py [--device cuda]
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import bitlathe as bl
import numpy as np

MB = 1e6


def save_model(path: Path, side: int, count: int, stacked: tuple[int, ...] = ()) -> int:
    """Returns a layer's bytes."""
    a = np.random.default_rng(0).standard_normal((*stacked, side, side), np.float32) / side**0.5
    kinds = [bl.quantize(np.roll(a, shift, 0), "int4") for shift in range(3)]
    bl.save(path, {f"layers.{i}": kinds[i % 3] for i in range(count)})
    return kinds[0].nbytes


def through(weights: dict[str, Any], x: Any) -> Any:
    for i in range(len(weights)):
        w = weights[f"layers.{i}"]
        x = bl.matmul(x, w) if len(w.shape) == 2 else bl.experts(x, w, np.arange(w.shape[0])[None]).mean(1)
    return x


def status(field: str) -> int:
    return 1024 * int(Path("/proc/self/status").read_text().partition(field + ":")[2].split()[0])


def measure_peak(path: str, limit: int, side: int) -> None:
    """In a process of its own, once the library's code has been touched."""
    x = np.ones((1, side), np.float32)
    bl.matmul(x, bl.quantize(np.ones((64, side), np.float32), "int4"))
    before = status("VmRSS")
    weights = bl.load(path, memory_limit=limit)
    results = [through(weights, x) for _ in range(3)]
    peak, layer = status("VmHWM") - before, weights["layers.0"].nbytes
    same = all(np.array_equal(y, through(bl.load(path), x)) for y in results[::2])
    print(
        f"{len(weights) * layer / MB:.0f} MB, limit {limit / MB:.0f}: peak {peak / MB:.0f} "
        f"of {(1.1 * limit + layer) / MB:.0f} allowed; the same bits: {same}"
    )


def milliseconds(*runs: Callable[[], object]) -> list[float]:
    """They take turns."""
    import torch

    def time_of(run: Callable[[], object]) -> float:
        start = time.perf_counter()
        for _ in range(5):
            run()
        torch.cuda.synchronize()
        return 1e3 * (time.perf_counter() - start) / 5

    rounds = [[time_of(run) for run in runs] for _ in range(8)]
    return [statistics.median(times) for times in zip(*rounds[1:], strict=True)]


def with_accelerate(side: int, count: int, x: Any) -> float:
    """It cannot offload packed weights, so each layer is a float16 matrix with as many bytes."""
    import accelerate
    import torch

    model = torch.nn.ModuleList(torch.nn.Linear(side, side // 4, False, dtype=torch.float16) for _ in range(count))
    accelerate.dispatch_model(model, {str(i): "cpu" if i % 2 else 0 for i in range(count)})
    with torch.no_grad():
        return milliseconds(lambda: [layer(x) for layer in model])[0]


def on_gpu(path: Path, side: int, count: int) -> None:
    import torch

    total, x = count * save_model(path, side, count), torch.ones(1, side, dtype=torch.float16, device="cuda")
    expected = through(bl.load(path, "cuda"), x)
    host = torch.empty(total // 2, dtype=torch.uint8, pin_memory=True)
    there = host.cuda()
    step = 32 << 20  # of CUDA's memory
    for limit in (-(-(total // 2 + 2 * total // count) // step) * step, total // 2):
        free = torch.cuda.mem_get_info()[0]
        weights = bl.load(path, "cuda", memory_limit=limit)
        own, copy = milliseconds(partial(through, weights, x), lambda: there.copy_(host, non_blocking=True))
        used, resident = free - torch.cuda.mem_get_info()[0], sum(w.tier == "device" for w in weights.values())
        same = torch.equal(through(weights, x), expected)
        print(
            f"{count} x {side} squared, limit {limit / MB:.0f} MB, {used / MB:.0f} used, {resident} resident: "
            f"{own:.2f} ms, {own / copy:.2f} of half's copy and {own / copy * count / 2 / (count - resident):.2f} of "
            f"the rest's; the same bits: {same}"
        )
        del weights
    print(f"Accelerate with half resident: {with_accelerate(side, count, x):.2f} ms")


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--peak", nargs=3, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.peak:
        measure_peak(given.peak[0], int(given.peak[1]), int(given.peak[2]))
        return
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.safetensors")
        for side, count in [(4096, 64), (8192, 32)] if given.device == "cuda" else []:
            on_gpu(path, side, count)
        cases = [(4096, 32, (), 4), (4096, 320, (), 4), (4096, 320, (), 40), (2048, 16, (32,), 4)]
        for side, count, stacked, share in cases if given.device == "cpu" else []:
            limit = count * save_model(path, side, count, stacked) // share
            subprocess.run([sys.executable, __file__, "--peak", path, str(limit), str(side)], check=True)


if __name__ == "__main__":
    main()
