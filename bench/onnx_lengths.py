"""Compiled models at a new length beside a repeated one, and the process's memory.

SmolLM2's cache grows in place, which concerns a third of its kernels. MiniLM's sentences concern all, and are shuffled.
"""

import argparse
import random
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import bitlathe as bl
import torch
from onnx_exports import located

Call = tuple[dict[str, torch.Tensor], dict[str, torch.Tensor]]  # the inputs, and `out`
LONGEST_SENTENCE = 512
ROW = 250  # lengths


def resident_megabytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) >> 8


def steps(model: bl.Model, lengths: int, device: str) -> Iterator[Call]:
    cache = torch.ones(len(model.outputs) - 1, 1, 3, lengths, 64, device=device)
    ids, mask = (torch.ones(1, count, dtype=torch.int64, device=device) for count in (1, lengths))
    for past in range(lengths):
        given = dict(zip(model.inputs[2:], cache[..., :past, :], strict=True))
        out = dict(zip(model.outputs[1:], cache[..., : past + 1, :], strict=True))
        yield {"ids": ids, "mask": mask[:, : past + 1], **given}, out


def sentences(model: bl.Model, lengths: int, device: str) -> Iterator[Call]:
    for length in random.Random(0).choices(range(2, LONGEST_SENTENCE + 1), k=lengths):
        yield {name: torch.ones(1, length, dtype=torch.int64, device=device) for name in model.inputs}, {}


CASES: dict[str, Callable[[bl.Model, int, str], Iterator[Call]]] = {"smollm2-growing": steps, "minilm": sentences}


def seconds(model: bl.Model, call: Call) -> float:
    start = time.perf_counter()
    model.run(*call)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=list(CASES), choices=CASES)
    parser.add_argument("--folder", type=Path, default=Path("build/models"))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--weights")
    parser.add_argument("--dtype")
    parser.add_argument("--lengths", type=int, default=1000)
    options = parser.parse_args()
    print("| Model | Runs | New, ms | Repeated, ms | Ratio | Lengths that were planned | MB |\n" + "|---" * 7 + "|")
    for title in options.models:
        model = bl.compile_model(located(title, options.folder)[0], options.device, options.weights, options.dtype)
        pairs = []
        for count, call in enumerate(CASES[title](model, options.lengths, options.device), 1):
            if options.device != "cpu":
                torch.cuda.synchronize()
            pairs.append((seconds(model, call), seconds(model, call)))
            if count % ROW == 0 or count == options.lengths:
                new, repeated = (1e3 * statistics.median(times) for times in zip(*pairs, strict=True))
                ratio = statistics.median(one / other for one, other in pairs)
                planned = sum(one > 5 * other for one, other in pairs)
                cells = title, count, f"{new:.3f}", f"{repeated:.3f}", f"{ratio:.2f}", planned, resident_megabytes()
                print("|", " | ".join(map(str, cells)), "|", flush=True)
                pairs.clear()


if __name__ == "__main__":
    main()
