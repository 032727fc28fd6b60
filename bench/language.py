"""The examples of the tile language beside their peers, after checking each result. The best setting counts."""

import argparse
import random
import statistics
import time
from collections.abc import Callable

import torch
from cpu_timing import wait_for_idle_threads
from gpu import describe, timer_of
from language_cases import ANYWHERE, KINDS, Call, Case

ROUNDS = 9


def cpu_timer(calls: list[Call]) -> Callable[[], list[float]]:
    def timer() -> list[float]:
        wait_for_idle_threads()
        calls[0]()
        start = time.perf_counter()
        calls[0]()
        return [1e6 * (time.perf_counter() - start)]

    return timer


def checked(case: Case) -> dict[str, Call]:
    """The calls that run, and that give the right result if it is the same as ours."""
    calls = {}
    for name, call in (case.ours | case.peers).items():
        try:
            case.result.fill_(-9)
            call()
            error = float((case.result.float() - case.expected).norm() / case.expected.float().norm())
            if (name in case.ours or name.startswith("Triton")) and not error < case.tolerance:
                raise ArithmeticError(f"the relative error is {error:.2g}")
            calls[name] = call
        except Exception as failure:
            print(f"{case.name}, {name}: {describe(failure)}")
    return calls


def report(case: Case, calls: dict[str, Call], on_gpu: bool) -> None:
    timers = {name: (timer_of if on_gpu else cpu_timer)([call]) for name, call in calls.items()}
    # A card that has just run hot lowers its clock, so no contender may always follow the same one.
    orders = [random.Random(seed).sample(list(timers), len(timers)) for seed in range(ROUNDS)]
    rounds = [{name: statistics.median(timers[name]()) for name in order} for order in orders]
    times = {name: statistics.median(each[name] for each in rounds) / case.repeats for name in timers}
    best = min((times[name] for name in case.ours if name in times), default=torch.nan)
    print(case.name + (f": {case.bytes_read / best / 1e6:.2f} TB/s" if case.bytes_read else ""))
    shown = set()
    for name in sorted(times, key=lambda name: (name in case.peers, times[name])):
        if name in case.ours:
            print(f"  {name}: {times[name]:.1f} us")
        elif (peer := name.partition(":")[0]) not in shown:
            shown.add(peer)
            print(f"  {name}: {times[name]:.1f} us, so ours is {times[name] / best:.2f} times as fast", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--kernels", nargs="+", choices=KINDS)
    options = parser.parse_args()
    on_gpu = options.device == "cuda"
    torch.set_default_device(options.device)
    torch.manual_seed(0)
    for kind in options.kernels or (KINDS if on_gpu else ANYWHERE):
        for case in KINDS[kind](on_gpu):
            report(case, checked(case), on_gpu)


if __name__ == "__main__":
    main()
