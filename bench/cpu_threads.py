"""How bl.matmul scales with threads, and what it costs to take turns with PyTorch's own pool."""

import argparse
import itertools
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable

import bitlathe as bl
import torch

COLD_BYTES = 400e6
CELLS = {"1024x1024 M=1": (1024, 1024, 1), "14336x4096 M=1": (14336, 4096, 1), "14336x4096 M=512": (14336, 4096, 512)}


def microseconds(call: Callable[[], object]) -> float:
    """The median of five turns, after the other pool has gone to sleep."""
    time.sleep(0.1)
    turns = []
    for _ in range(6):
        calls, started = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - started) < 0.04:
            call()
            calls += 1
        turns.append(elapsed / calls * 1e6)
    return statistics.median(turns[1:])


def matmul_call(n: int, k: int, m: int) -> Callable[[], object]:
    """The smallest layer stays in the cache, so that it shows the cost of starting threads."""
    codes, scales = torch.randint(16, (n, k), dtype=torch.uint8), torch.rand(n, k // 32).half()
    copies = 1 if n * k <= 1 << 20 or m > 1 else int(COLD_BYTES // (n * k // 2))
    weights = itertools.cycle([bl.Weight.from_codes(codes, "int4", scales, group_size=32) for _ in range(copies)])
    x, y = torch.randn(m, k), torch.empty(m, n)
    return lambda: bl.matmul(x, next(weights), activations="int8", out=y)


def print_row(threads: int) -> None:
    torch.set_num_threads(threads)
    calls = [matmul_call(*cell) for cell in CELLS.values()]
    alone = [microseconds(call) for call in calls]
    values = torch.randn(threads << 16)  # enough for PyTorch to use each thread
    theirs = microseconds(values.exp)
    by_turns = microseconds(lambda: (calls[1](), values.exp()))
    print(f"| {threads} |", *[f"{each:.0f} |" for each in alone], f"{by_turns / (alone[1] + theirs):.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("threads", type=int, nargs="+")
    counts = parser.parse_args().threads
    if [str(count) for count in counts] == [os.environ.get("BITLATHE_NUM_THREADS")]:
        print_row(counts[0])
        return
    print("| Threads |", *[f"{name} |" for name in CELLS], "By turns with PyTorch / apart |", flush=True)
    for count in map(str, counts):
        subprocess.run([sys.executable, __file__, count], env=os.environ | {"BITLATHE_NUM_THREADS": count}, check=True)


if __name__ == "__main__":
    main()
