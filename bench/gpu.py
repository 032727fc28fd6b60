"""bl.matmul beside cuBLAS on a GPU, on cold weights, after checking each result."""

import argparse
import math
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import bitlathe as bl
import torch

SHAPES = [(4096, 4096), (6144, 4096), (28672, 4096), (4096, 14336), (8192, 8192), (57344, 8192), (8192, 28672)]
COLD_BYTES = 256e6  # the copies of a weight add up to at least this, five times an H100's L2


def copies(make: Callable[[], Any]) -> list[Any]:
    first = make()
    return [first, *(make() for _ in range(int(COLD_BYTES // first.nbytes)))]


def microseconds(calls: list[Callable[[], object]]) -> float:
    """The median time of a call, from replays of a CUDA graph that makes them one after another."""
    calls[0]()
    calls *= math.ceil(8 / len(calls))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(10)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return (
        float(statistics.median(a.elapsed_time(b) for a, b in zip(events, events[1:], strict=False))) * 1e3 / len(calls)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-m", type=int, nargs="+", default=[1, 16, 64, 256, 1024, 4096])
    parser.add_argument("--format", default="int4")
    parser.add_argument("--dtype", choices=["float16", "bfloat16"], default="float16")
    parser.add_argument("--activations", choices=["int8", "e4m3"])
    options = parser.parse_args()
    dtype = getattr(torch, options.dtype)
    ratios: dict[int, list[float]] = {m: [] for m in options.m}
    print(f"{torch.cuda.get_device_name()}: microseconds of bitlathe / cuBLAS\n")
    print("| N x K |" + "".join(f" M = {m} |" for m in options.m))
    for n, k in SHAPES:
        weights = copies(partial(bl.quantize, torch.randn(n, k, device="cuda", dtype=dtype) / 64, options.format))
        dense = copies(torch.from_dlpack(weights[0].dequantize()).to(dtype).clone)
        cells = ""
        for m in options.m:
            x = torch.randn(m, k, device="cuda", dtype=dtype)
            y, expected = bl.matmul(x, weights[0], activations=options.activations), (x @ dense[0].T).float()
            tolerance = {"int8": 0.015, "e4m3": 0.04}.get(options.activations, 2 * torch.finfo(dtype).eps)
            assert (y - expected).norm() < tolerance * expected.norm()
            ours = microseconds([partial(bl.matmul, x, w, activations=options.activations, out=y) for w in weights])
            theirs = microseconds([partial(torch.mm, x, w.T, out=y) for w in dense])
            ratios[m].append(theirs / ours)
            cells += f" {ours:.1f} / {theirs:.1f} |"
        print(f"| {n} x {k} |{cells}", flush=True)
    print("| speed-up, geometric mean |" + "".join(f" {statistics.geometric_mean(ratios[m]):.2f} |" for m in options.m))


if __name__ == "__main__":
    main()
