"""What the CPU benchmark asks of a contender, and what it gets back."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

DENSE = "float32"
GROUP_SIZES = {"int4": 32, "int8": 32, "uint2": 16, "ternary": 256, "mxfp4": 32}

# A weight repeats this many rows, which makes it quick to quantize and to check. A prime, so that misplaced tiles show.
DISTINCT_ROWS = 251

Array = NDArray[Any]
Call = Callable[[], Any]  # multiplies x by one copy of a weight, and returns y


@dataclass
class Case:
    format: str
    n: int
    k: int
    threads: int
    cold_bytes: int
    ggml_folder: Path | None
    cleanup: ExitStack  # frees what Python's collector cannot

    def random_rows(self) -> Array:
        return np.random.default_rng(0).standard_normal((DISTINCT_ROWS, self.k), np.float32) / 64

    def random_codes(self, levels: int) -> tuple[Array, Array]:
        """Codes of the distinct rows, and float16 scales that differ enough to show a mix-up."""
        rng = np.random.default_rng(0)
        scales = rng.uniform(0.5, 1.5, (DISTINCT_ROWS, math.ceil(self.k / GROUP_SIZES[self.format]))) / (16 * levels)
        return rng.integers(0, levels, (DISTINCT_ROWS, self.k), np.uint8), scales.astype(np.float16)

    def repeated(self, rows: Array) -> Array:
        return rows[np.arange(self.n) % DISTINCT_ROWS]

    def copies(self, nbytes: int) -> range:
        return range(math.ceil(self.cold_bytes / nbytes))


@dataclass
class Packed:
    """The copies of a weight, as one library wants them."""

    rows: Array  # the values of its distinct rows
    nbytes: int  # of one copy
    calls: Callable[[Array], list[Call]]  # for a float32 x, one for each copy
    setting: str = "default"


class Absent(Exception):
    """The library is not installed."""
