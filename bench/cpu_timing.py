"""Checks the contenders of one case, and times them, interleaved."""

import itertools
import statistics
import time
from collections.abc import Iterator

import numpy as np
from cpu_case import DENSE, Absent, Array, Call, Case, Packed
from cpu_contenders import CONTENDERS
from cpu_tables import Cell

TURN_SECONDS = 0.02
LONG_CALL_SECONDS = 0.1  # beside which the time that threads take to wake does not count
MOST_ROUNDS, FEWEST_ROUNDS = 5, 3
ENOUGH_SECONDS = 0.5  # once the rounds have taken this long, the fewest will do
ROUNDING_TOLERANCE, DENSE_TOLERANCE = 0.015, 1e-5  # rounding x to int8 makes an error of 0.005 to 0.007


def wait_for_idle_threads() -> None:
    """Pools spin after their last job, some for a tenth of a second, and would take cores from the next contender."""
    for _ in range(100):
        used = time.process_time()
        time.sleep(0.01)
        if time.process_time() - used < 0.001:
            return


class Timer:
    """One setting of a contender, for one x."""

    def __init__(self, case: Case, packed: Packed, x: Array) -> None:
        calls = packed.calls(x)
        y = calls[-1]()
        y = y if isinstance(y, np.ndarray) else y.float().numpy()
        expected = case.repeated(packed.rows.astype(np.float64) @ x.T.astype(np.float64)).T
        self.error = float(np.linalg.norm(y - expected) / np.linalg.norm(expected))
        tolerance = DENSE_TOLERANCE if case.format == DENSE else ROUNDING_TOLERANCE
        if not self.error < tolerance:
            raise ArithmeticError(f"the relative error is {self.error:.2g}, but {tolerance:.2g} is allowed")
        self.packed = packed
        self.calls: Iterator[Call] = itertools.cycle(calls)
        self.turns: list[float] = []  # the microseconds of a call in each
        self.cores: list[float] = []  # how many were at work in each

    def take_turn(self) -> None:
        wait_for_idle_threads()
        started, used = time.perf_counter(), time.process_time()
        seconds = self.run(TURN_SECONDS / 2)
        if seconds < LONG_CALL_SECONDS:
            seconds = self.run(TURN_SECONDS)
        self.turns.append(seconds * 1e6)
        self.cores.append((time.process_time() - used) / (time.perf_counter() - started))

    def run(self, duration: float) -> float:
        """The mean seconds of the calls that start within `duration`, at least one."""
        count, started = 0, time.perf_counter()
        while count == 0 or time.perf_counter() - started < duration:
            next(self.calls)()
            count += 1
        return (time.perf_counter() - started) / count

    def median(self) -> float:
        return statistics.median(self.turns)


def time_by_turns(timers: list[Timer]) -> None:
    started = time.monotonic()
    for done in range(1, MOST_ROUNDS + 1):
        for timer in timers:
            timer.take_turn()
        if done >= FEWEST_ROUNDS and time.monotonic() - started > ENOUGH_SECONDS * len(timers):
            return


def describe(error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError | Absent):
        return f"absent: {error}"
    return f"failed: {type(error).__name__}: {' '.join(str(error).split())[:300]}"


def best_of(settings: list[Timer]) -> Cell:
    best = min(settings, key=Timer.median)
    found: Cell = {"microseconds": best.median(), "bytes": best.packed.nbytes, "relative_error": best.error}
    found |= {"setting": best.packed.setting, "cores": statistics.median(best.cores)}
    return found | {"turns": {timer.packed.setting: timer.turns for timer in settings}}


def measure(case: Case, names: list[str], ms: list[int]) -> Iterator[Cell]:
    ready, missing = {}, {}
    for name in names:
        try:
            ready[name] = list(CONTENDERS[case.format][name](case))
        except Exception as error:
            missing[name] = describe(error)
    for m in ms:
        x = np.random.default_rng(1).standard_normal((m, case.k), np.float32)
        timers = {}
        for name, settings in ready.items():
            try:
                timers[name] = [Timer(case, packed, x) for packed in settings]
            except Exception as error:
                missing[name] = describe(error)
        time_by_turns([timer for settings in timers.values() for timer in settings])
        for name in names:
            found = best_of(timers[name]) if name in timers else {"missing": missing[name]}
            yield {"contender": name, "format": case.format, "n": case.n, "k": case.k, "m": m, **found}
