"""int4 at M = 1 on OpenCL, beside a dense float32 kernel on the same device and int4 on the native back end.

    python bench/opencl.py [--native cuda]

Each is timed with x and y on the host, as `bl.matmul` takes them, and on the device, as inside a compiled model.
"""

import argparse
import itertools
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import bitlathe as bl
import bitlathe.lang as T
import numpy as np
from bitlathe import _core
from bitlathe._arrays import DeviceArray, borrow

CPU_SHAPES = [(4096, 4096), (14336, 4096), (4096, 14336)]
GPU_SHAPES = [(4096, 4096), (6144, 4096), (28672, 4096), (4096, 14336), (8192, 8192), (57344, 8192), (8192, 28672)]
COLD_BYTES = 200 << 20
CALLS, ROUNDS = 24, 7


@bl.kernel
def dense(
    x: T.Dense[T.float32, 2], w: T.Dense[T.float32, 2], y: T.Dense[T.float32, 2], rows: T.const, threads: T.const
) -> None:
    """A block takes some rows, and its threads take turns along them."""
    lanes = T.target.vector_size // 4
    with T.grid(len(w) // rows, threads=threads) as block:
        thread, vector = T.thread_index(), T.float32[lanes]
        sums, shared = [vector(0) for _ in range(rows)], T.shared((rows, threads), T.float32)
        for k in range(lanes * thread, T.int32(w.shape[1]), lanes * threads):
            own = T.load(x[0, k], vector)
            sums = [total + own * T.load(w[block * rows + i, k], vector) for i, total in enumerate(sums)]
        for i in T.unroll(rows):
            shared[i, thread] = sum(sums[i])
        T.barrier()
        for i in range(thread, rows, threads):
            y[0, block * rows + i] = sum([shared[i, other] for other in range(threads)])


Call = Callable[[object, object], object]  # of x and y


def resident(array: Any) -> DeviceArray:
    return DeviceArray(_core.resident(borrow("array", array), "opencl"))


def seconds(calls: list[Call], x: Any, y: Any, on_host: tuple[object, object]) -> float:
    """A call on the host's arrays waits for the queue. So each run ends with one, and its time is taken off."""

    def run(count: int) -> float:
        start = time.perf_counter()
        for call in itertools.islice(itertools.cycle(calls), count):
            call(x, y)
        calls[0](*on_host)
        return time.perf_counter() - start

    return statistics.median((run(2 * CALLS) - run(CALLS)) / CALLS for _ in range(ROUNDS))


def microseconds(calls: list[Call], x: Any, expected: Any) -> list[float]:
    y = np.zeros((1, len(expected)), np.float32)
    on_host = borrow("x", x), borrow("y", y)
    calls[0](*on_host)
    np.testing.assert_allclose(y[0], expected, atol=1e-3 * np.abs(expected).max())
    on_device = borrow("x", resident(x)), borrow("y", resident(y))
    return [1e6 * seconds(calls, *arrays, on_host) for arrays in (on_host, on_device)]


def call_int4(w: bl.Weight, x: object, y: object) -> None:
    _core.matmul(x, w._handle, y, None, None, False, 0, None, None, 0, None, False, None)


def call_dense(w: object, tile: tuple[int, int], x: object, y: object) -> None:
    dense._run((("rows", tile[0]), ("threads", tile[1])), (("x", x), ("w", w), ("y", y)), "opencl", 0, ())


def native_microseconds(device: str, n: int, k: int) -> float:
    words = ["bench", "--device", device, "--activations", "none", "-m", "1", "--shape", f"{n}x{k}", "--json"]
    report = json.loads(subprocess.check_output([sys.executable, "-m", "bitlathe", *words]))
    return float(report["results"][0]["microseconds"])


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--native", default="cpu", help="the same hardware's own device")
    native = parser.parse_args().native
    tiles = [(1, 1), (4, 1), (8, 1)] if native == "cpu" else [(1, 128), (2, 128), (4, 128), (4, 256)]
    print(
        "N x K | int4, host | dense, host | ratio | int4, device | dense, device | ratio | native | share of its speed"
    )
    for n, k in CPU_SHAPES if native == "cpu" else GPU_SHAPES:
        rng = np.random.default_rng(0)
        a, x = np.resize(rng.standard_normal(1_000_003, np.float32), (n, k)), rng.standard_normal((1, k), np.float32)
        w = bl.quantize(a, "int4", group_size=128, search=False)
        packed: list[Call] = [partial(call_int4, w.to("opencl")) for _ in range(COLD_BYTES // w.nbytes + 1)]
        ours = microseconds(packed, x, bl.matmul(x, w)[0])
        plain = [borrow("w", resident(a)) for _ in range(COLD_BYTES // a.nbytes + 1)]
        floats = np.min([microseconds([partial(call_dense, m, t) for m in plain], x, a @ x[0]) for t in tiles], axis=0)
        own = native_microseconds(native, n, k)
        cells = [f"{ours[i]:.0f} | {floats[i]:.0f} | {floats[i] / ours[i]:.2f}" for i in (0, 1)]
        print(f"{n} x {k} | {' | '.join(cells)} | {own:.1f} | {own / ours[1]:.2f}", flush=True)


if __name__ == "__main__":
    main()
