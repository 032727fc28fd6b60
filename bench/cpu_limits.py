"""What the CPU can do at best: the bytes that it reads and the int8 products that it makes in a second."""

import json
import subprocess
import sys
import time
from typing import Any

import bitlathe as bl
import bitlathe.lang as T
import numpy as np

CHAINS = 12  # enough for two multipliers with a latency of five, and few enough for AVX2's registers
TURNS = 200_000
BLOCKS_PER_THREAD = 16
VECTOR_SIZES = {"cpu:avx2": 32, "cpu:avxvnni": 32, "cpu:avx512": 64, "cpu:amx": 64}


def command_json(*arguments: str) -> Any:
    command = [sys.executable, "-m", "bitlathe", *arguments, "--json"]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def read_bandwidth(n: int, k: int) -> float:
    """Bytes a second, for the best kernel that only reads cold int4 weights of this shape."""
    (cell,) = command_json("bench", "--device", "cpu", "-m", "1", "--shape", f"{n}x{k}")["results"]
    return float(cell["bytes"] / cell["read_microseconds"] * 1e6)


@bl.kernel
def multiply_bytes(words: T.Dense[T.int32, 3], turns: T.int64) -> None:
    """A block runs a chain of byte products from each of its rows of `words`. Without VNNI it leaves out the sums."""
    from bitlathe.kernels.instructions.cpu import dot_byte_pairs, dot_bytes  # type: ignore[import-not-found]

    vector = T.int32[T.target.vector_size // 4]
    has_vnni = T.target.has("avx512") or T.target.has("avxvnni")
    with T.grid(words.shape[0]) as block:
        factor = T.load(words[block, CHAINS, 0], vector)
        chains = [T.load(words[block, i, 0], vector) for i in range(CHAINS)]
        for _ in range(turns):
            chains = [dot_bytes(c, factor, factor) if has_vnni else dot_byte_pairs(c, factor) for c in chains]
        T.store(words[block, 0, 0], sum(chains))


def int8_peak(target: str, threads: int) -> float | None:
    """Operations a second, two for each product, in the best of a few runs. It is measured on x86 only."""
    if target not in VECTOR_SIZES:
        return None
    shape = (BLOCKS_PER_THREAD * threads, CHAINS + 1, 16)
    words = np.random.default_rng(0).integers(0, 2**31, shape, np.int32)
    seconds = []
    for _ in range(20):
        started = time.perf_counter()
        multiply_bytes(words, TURNS)
        seconds.append(time.perf_counter() - started)
    return 2 * len(words) * TURNS * CHAINS * VECTOR_SIZES[target] / min(seconds)
