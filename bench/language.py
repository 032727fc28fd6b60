"""The examples of the tile language beside PyTorch, after checking each result. The best of a few settings counts."""

import argparse
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from cpu_timing import wait_for_idle_threads
from gpu import describe, timer_of
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

sys.path.append(str(Path(__file__).parents[1] / "examples"))

from flash_attention import flash_attention
from matmul import matmul
from rms_norm import rms_norm
from softmax import softmax

Call = Callable[[], object]
ROUNDS = 9


class Case(NamedTuple):
    name: str
    result: Tensor  # which our calls write
    expected: Tensor
    ours: dict[str, Call]
    peers: dict[str, Call]


def settings(kernel: Any, arguments: tuple[Any, ...], names: str, *choices: tuple[int, ...]) -> dict[str, Call]:
    constants = [dict(zip(names.split(), choice, strict=True)) for choice in choices]
    return {str(each): partial(kernel, *arguments, **each) for each in constants}


def normal(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.float16)


def matmuls(on_gpu: bool) -> Iterator[Case]:
    for size in (4096, 8192) if on_gpu else (1024,):
        a, b, c = (normal(size, size) for _ in range(3))
        ours = settings(matmul, (a, b, c), "BM BN stages", (128, 256, 3), (128, 256, 4), (256, 128, 4), (128, 128, 3))
        peer = partial(torch.matmul, a, b) if on_gpu else partial(torch.matmul, a.float(), b.float())
        yield Case(f"matmul {size}", c, peer(), ours, {"cuBLAS" if on_gpu else "torch in float32": peer})


def attentions(on_gpu: bool) -> Iterator[Case]:
    shape = (4, 32, 4096, 128) if on_gpu else (1, 8, 1024, 128)
    q, k, v, out = (normal(*shape).to(torch.float16 if on_gpu else torch.float32) for _ in range(4))

    def by(back_end: Any) -> Tensor:
        with sdpa_kernel(back_end):
            return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)

    peers: dict[str, Call] = {"torch's flash": partial(by, SDPBackend.FLASH_ATTENTION)}
    if on_gpu:
        peers["cuDNN"] = partial(by, SDPBackend.CUDNN_ATTENTION)
    ours = settings(flash_attention, (q, k, v, out), "BM BN", (128, 128), (128, 64), (64, 64), (192, 64))
    yield Case(f"flash_attention {shape}", out, by(SDPBackend.FLASH_ATTENTION), ours, peers)


def rows(on_gpu: bool) -> Iterator[Case]:
    x, y, w = normal(32768 if on_gpu else 8192, 4096), normal(32768 if on_gpu else 8192, 4096), normal(4096)
    copy = partial(torch.empty_like(x).copy_, x)
    for name, ours, peer in (
        ("rms_norm", partial(rms_norm, x, w, y, 1e-6), partial(torch.rms_norm, x, (4096,), w, 1e-6)),
        ("softmax", partial(softmax, x, y), partial(torch.softmax, x, 1)),
    ):
        yield Case(f"{name} {tuple(x.shape)}", y, peer(), {"default": ours}, {"a copy": copy, "torch": peer})


def cpu_timer(calls: list[Call]) -> Callable[[], list[float]]:
    def timer() -> list[float]:
        wait_for_idle_threads()
        calls[0]()
        start = time.perf_counter()
        calls[0]()
        return [1e6 * (time.perf_counter() - start)]

    return timer


def report(case: Case, on_gpu: bool) -> None:
    timers = {}
    for name, call in (case.ours | case.peers).items():
        try:
            case.result.fill_(torch.nan)
            call()
            error = float((case.result.float() - case.expected).norm() / case.expected.float().norm())
            if name in case.ours and not error < 2e-3:
                raise ArithmeticError(f"the relative error is {error:.2g}")
            timers[name] = (timer_of if on_gpu else cpu_timer)([call])
        except Exception as failure:
            print(f"  {name}: {describe(failure)}")
    # A card that has just run hot lowers its clock, so no contender may always follow the same one.
    orders = [random.Random(seed).sample(list(timers), len(timers)) for seed in range(ROUNDS)]
    rounds = [{name: statistics.median(timers[name]()) for name in order} for order in orders]
    times = {name: statistics.median(each[name] for each in rounds) for name in timers}
    best = min((times[name] for name in case.ours if name in times), default=torch.nan)
    for name, microseconds in times.items():
        ratio = f", so ours is {microseconds / best:.2f} times as fast" if name in case.peers else ""
        print(f"  {name}: {microseconds:.0f} us{ratio}", flush=True)


def main() -> None:
    kinds = {"matmul": matmuls, "attention": attentions, "rows": rows}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--kernels", nargs="+", default=list(kinds), choices=kinds)
    options = parser.parse_args()
    torch.set_default_device(options.device)
    for kind in options.kernels:
        for case in kinds[kind](options.device == "cuda"):
            print(case.name)
            report(case, options.device == "cuda")


if __name__ == "__main__":
    main()
