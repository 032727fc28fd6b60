"""A quantized layer's forward and backward pass on CUDA, beside a dense one whose weight needs no gradient."""

import argparse
import statistics
from collections.abc import Callable
from functools import partial

import bitlathe as bl
import torch
from gpu import intervals, shape


def both_passes(layer: Callable[[torch.Tensor], torch.Tensor], x: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
    return torch.autograd.grad(layer(x), x, gradient)[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-m", type=int, default=2048)
    parser.add_argument("--shape", type=shape, default=(8192, 8192), metavar="NxK")
    parser.add_argument("--formats", nargs="+", default=["int4", "nf4"])
    options = parser.parse_args()
    (n, k), random = options.shape, partial(torch.randn, device="cuda", dtype=torch.bfloat16)
    x, gradient = random(options.m, k, requires_grad=True), random(options.m, n)
    for name in options.formats:
        w = bl.quantize(random(n, k) / 64, name)
        layers = (
            partial(bl.matmul, w=w),
            partial(torch.nn.functional.linear, weight=torch.from_dlpack(w.dequantize()).bfloat16()),
        )
        calls = [partial(both_passes, layer, x, gradient) for layer in layers]
        got, expected = (call().float() for call in calls)
        assert (got - expected).norm() < 0.01 * expected.norm()
        rounds = [[statistics.median(intervals(call, 10)) for call in calls] for _ in range(5)]
        ours, dense = map(statistics.median, zip(*rounds, strict=True))
        print(f"{name}: {ours:.0f} microseconds, and dense {dense:.0f}: {ours / dense:.2f} times")


if __name__ == "__main__":
    main()
