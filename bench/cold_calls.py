"""Times several lists of calls in turns, on the CPU or as CUDA graphs."""

import statistics
import time
from collections.abc import Callable

from gpu import Timer, timer_of

COLD_BYTES = 256e6  # the copies of a weight add up to at least this
ROUNDS = 15

Calls = list[Callable[[], object]]


def copies_for(size: int) -> int:
    return 1 + int(COLD_BYTES // size)


def host_timer(calls: Calls) -> Timer:
    def run() -> list[float]:
        start = time.perf_counter()
        for call in calls:
            call()
        return [(time.perf_counter() - start) * 1e6 / len(calls)]

    return run


def microseconds(contenders: list[Calls], device: str) -> list[float]:
    """The median time of a call, for each list."""
    timers = [(host_timer if device == "cpu" else timer_of)(calls) for calls in contenders]
    rounds = [[statistics.median(timer()) for timer in timers] for _ in range(ROUNDS)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]
