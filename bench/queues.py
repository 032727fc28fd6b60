"""Replaying small dispatches, and the latency of urgent work under a batch load.

python bench/queues.py [--device cuda]
"""

import argparse
import statistics
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

import bitlathe as bl
import bitlathe.lang as T
import numpy as np

DISPATCHES = 100


@bl.kernel
def add_one(count: T.Tensor[T.int32, 1]) -> None:
    with T.grid(1, threads=1):
        count[0] += 1


def chain(device: str, side: int, rows: int, count: int, independent: bool = False) -> Callable[[], None]:
    """Matmuls of which each reads what the one before wrote, unless they are `independent`."""
    w = bl.quantize(np.random.default_rng(0).standard_normal((side, side), np.float32) / side**0.5, "int4").to(device)
    arrays: list[Any] = [np.ones((rows, side), np.float32) for _ in range(count + 1)]
    if device != "cpu":
        import torch

        arrays = [torch.from_numpy(array).to(device, torch.float16) for array in arrays]

    def calls() -> None:
        for i in range(count):
            bl.matmul(arrays[0 if independent else i], w, out=arrays[i + 1])

    calls()
    return calls


def recorded(device: str, calls: Callable[[], None]) -> bl.Commands:
    with bl.record(device) as commands:
        calls()
    return commands


def microseconds(*rivals: Callable[[], object]) -> list[float]:
    """The median of each, in turns."""
    times: list[list[float]] = [[] for _ in rivals]
    for _ in range(300):
        for own, run in zip(times, rivals, strict=True):
            start = time.perf_counter()
            run()
            own.append(1e6 * (time.perf_counter() - start))
    return [statistics.median(own) for own in times]


def replay_on_gpu(side: int, independent: bool) -> None:
    import torch

    calls, graph = chain("cuda", side, 1, DISPATCHES, independent), torch.cuda.CUDAGraph()
    commands = recorded("cuda", calls)
    with torch.cuda.graph(graph):
        calls()
    for depth in (1, 8):

        def ours(depth: int = depth) -> None:
            [commands.submit() for _ in range(depth)][-1].wait()

        def raw(depth: int = depth) -> None:
            for _ in range(depth):
                graph.replay()
            torch.cuda.synchronize()

        own, theirs = (each / depth for each in microseconds(ours, raw))
        kind = "independent" if independent else "chained"
        print(f"{side} squared, {kind}, {depth} at a time: {own:.0f} us, a graph {theirs:.0f}: {own / theirs:.2f}")


def replay_on_cpu() -> None:
    """The kernel does next to nothing, so its whole time is overhead."""
    count = np.zeros(1, np.int32)

    def counts() -> None:
        for _ in range(DISPATCHES):
            add_one(count)

    for name, calls in [("a kernel that adds 1", counts), ("a matmul of 16 x 16", chain("cpu", 16, 1, DISPATCHES))]:
        commands = recorded("cpu", calls)
        own, eager = microseconds(lambda commands=commands: commands.submit().wait(), calls)  # type: ignore[misc]
        print(f"{name}: {own / DISPATCHES:.2f} us a dispatch; called from Python, {eager / DISPATCHES:.2f}")


def under_load(batch: bl.Commands | None, urgent: bl.Commands, priority: int, seconds: float) -> tuple[float, float]:
    """The urgent work's 99th percentile in ms, and batches a second. It arrives at random, and two batches wait."""
    rng, stop, ends = np.random.default_rng(0), threading.Event(), []

    def keep_busy(commands: bl.Commands) -> None:
        events = deque([commands.submit()])
        while not stop.is_set():
            events.append(commands.submit())
            events.popleft().wait()
            ends.append(time.perf_counter())
        events[0].wait()

    thread = threading.Thread(target=keep_busy, args=[batch]) if batch else None
    if thread:
        thread.start()
    submitted, limit = [], time.perf_counter() + seconds
    while time.perf_counter() < limit:
        time.sleep(rng.exponential(seconds / 1000))
        submitted.append(urgent.submit(priority))
    stop.set()
    if thread:
        thread.join()
    submitted[-1].wait()
    rate = (len(ends) - 1) / (ends[-1] - ends[0]) if ends else 0
    return float(np.percentile([event.elapsed_ms for event in submitted], 99)), rate


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    device = parser.parse_args().device
    if device == "cpu":
        replay_on_cpu()
    for side, independent in [(512, False), (4096, False), (512, True)] if device == "cuda" else []:
        replay_on_gpu(side, independent)

    side, rows, seconds = (2048, 128, 10) if device == "cpu" else (4096, 4096, 3)
    batch = recorded(device, chain(device, side, rows, 8 if device == "cpu" else 32))
    urgent = recorded(device, chain(device, side, 1, 1 if device == "cpu" else 4))
    idle, _ = under_load(None, urgent, 0, seconds)
    (in_order, full), (ranked, kept) = (under_load(batch, urgent, priority, seconds) for priority in (0, 1))
    print(f"p99 in ms: idle {idle:.3f}, in order {in_order:.3f}, with priority {ranked:.3f}")
    print(f"{in_order / ranked:.1f} times better, {ranked / idle:.1f} times idle; the batch keeps {kept / full:.0%}")


if __name__ == "__main__":
    main()
