"""A compiled SmolLM2 as its cache grows in place: a new length beside a repeated one, and the process's memory."""

import argparse
import statistics
import time
from pathlib import Path

import bitlathe as bl
import numpy as np
from onnx_exports import located


def resident_megabytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) >> 8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("build/models"))
    parser.add_argument("--weights")
    parser.add_argument("--lengths", type=int, default=1000)
    options = parser.parse_args()
    path, inputs = located("smollm2-growing", options.folder)
    model = bl.compile_model(path, weights=options.weights)
    cache = np.ones((len(model.outputs) - 1, 1, 3, options.lengths + 2, 64), np.float32)

    def seconds(past: int) -> float:
        given = dict(zip(model.inputs[2:], cache[..., :past, :], strict=True))
        out = dict(zip(model.outputs[1:], cache[..., : past + 1, :], strict=True))
        start = time.perf_counter()
        model.run({"ids": inputs["ids"], "mask": np.ones((1, past + 1), np.int64), **given}, out)
        return time.perf_counter() - start

    print("| Lengths up to | New, ms | Repeated, ms | Ratio | Lengths that were planned | MB |\n" + "|---" * 6 + "|")
    for first in range(0, options.lengths, 250):
        pairs = [(seconds(past), seconds(past)) for past in range(first, min(first + 250, options.lengths))]
        new, repeated = (1e3 * statistics.median(times) for times in zip(*pairs, strict=True))
        planned = sum(one > 5 * other for one, other in pairs)
        cells = first + len(pairs), f"{new:.2f}", f"{repeated:.2f}", f"{new / repeated:.2f}", planned
        print("|", " | ".join(map(str, (*cells, resident_megabytes()))), "|", flush=True)


if __name__ == "__main__":
    main()
