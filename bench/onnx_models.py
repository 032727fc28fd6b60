"""Compiled models beside onnxruntime on the CPU with as many threads, after checking each result.

The models are exported from the Hugging Face hub into a folder, once.
"""

import argparse
import os
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import bitlathe as bl
import numpy as np
import onnxruntime
from bitlathe import _core
from cpu_timing import wait_for_idle_threads

ROUNDS = 7
rng = np.random.default_rng(0)


def export(name: str, path: Path) -> None:
    import torch
    import transformers

    class Logits(torch.nn.Module):  # type: ignore[misc]
        def __init__(self, model: Any) -> None:
            super().__init__()
            self.model = model

        def forward(self, x: Any) -> Any:
            more = {"use_cache": False, "attention_mask": torch.ones_like(x)} if "gpt2" in name else {}
            return self.model(x, **more).logits

    auto = transformers.AutoModelForCausalLM if "gpt2" in name else transformers.AutoModelForImageClassification
    x = torch.ones(2, 8, dtype=torch.long) if "gpt2" in name else torch.ones(1, 3, 224, 224)
    axes = {"x": {0: "batch", 1: "tokens"} if "gpt2" in name else {0: "batch"}}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = Logits(auto.from_pretrained(name, attn_implementation="eager")).eval()
        torch.onnx.export(model, (x,), path, input_names=["x"], dynamic_axes=axes, dynamo=False)


def located(name: str, folder: Path) -> Path:
    if name.startswith("Xenova/"):
        import huggingface_hub

        return Path(huggingface_hub.hf_hub_download(name, "onnx/model.onnx"))
    path = folder / f"{name.partition('/')[2]}.onnx"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        export(name, path)
    return path


def sentence(tokens: int) -> dict[str, Any]:
    ones = np.ones((1, tokens), np.int64)
    return {"input_ids": rng.integers(0, 30000, ones.shape), "attention_mask": ones, "token_type_ids": 0 * ones}


IMAGE = {"x": rng.standard_normal((1, 3, 224, 224), np.float32)}
# title: the model, its inputs, and the format of our weights
CASES: dict[str, tuple[str, dict[str, Any], str | None]] = {
    "resnet50": ("microsoft/resnet-50", IMAGE, None),
    "minilm": ("Xenova/all-MiniLM-L6-v2", sentence(128), None),
    "vit": ("google/vit-base-patch16-224", IMAGE, None),
    "gpt2": ("openai-community/gpt2", {"x": np.array([[464]])}, None),
    "gpt2-int4": ("openai-community/gpt2", {"x": np.array([[464]])}, "int4"),
}


def milliseconds(call: Callable[[], object]) -> float:
    wait_for_idle_threads()
    times = []
    for _ in range(4):
        start = time.perf_counter()
        call()
        times.append(1e3 * (time.perf_counter() - start))
    return min(times)


def share_of_range(result: Any, expected: Any) -> float:
    return float(np.abs(result - expected).max() / np.ptp(expected))


def divergence(result: Any, expected: Any) -> float:
    """Kullback and Leibler's, of one token's logits. Rounded weights may move them all alike, which changes nothing."""
    ours, theirs = (logits - np.logaddexp.reduce(logits, axis=None) for logits in (result, expected))
    return float((np.exp(theirs) * (theirs - ours)).sum())


def measure(title: str, folder: Path, threads: int) -> None:
    name, inputs, weights = CASES[title]
    path, options = located(name, folder), onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    calls = [partial(onnxruntime.InferenceSession(path, options).run, None, inputs)]
    expected, firsts, errors = calls[0]()[0], [], []
    error_of, most = (share_of_range, 1e-3) if weights is None else (divergence, 0.3)
    for fuses, propagates in ((True, True), (True, False), (False, True)):
        start = time.perf_counter()
        model = bl.Model(*_core.compile_model(os.fsencode(path), "cpu", weights, "float32", fuses, propagates))
        errors.append(error_of(model.run(inputs)[model.outputs[0]], expected))
        firsts.append(time.perf_counter() - start)
        calls.append(partial(model.run, inputs))
    if not max(errors) < most:
        raise ArithmeticError(f"{title} has an error of {max(errors):.2g}")
    rounds = [[milliseconds(call) for call in calls] for _ in range(ROUNDS)]
    peer, ours, *others = map(statistics.median, zip(*rounds, strict=True))
    cells = [title, f"{ours:.1f}", f"{peer:.1f}", f"{peer / ours:.2f}", *(f"{other / ours:.2f}" for other in others)]
    print(f"| {' | '.join(cells)} | {firsts[0]:.1f} | {errors[0]:.1e} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=list(CASES), choices=CASES)
    parser.add_argument("--folder", type=Path, default=Path("build/models"))
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    options = parser.parse_args()
    print(
        "| Model | ms | onnxruntime, ms | Speed-up | Time with no propagation | With no fusion | First run, s | Error |"
    )
    print("|---" * 8 + "|")
    with tempfile.TemporaryDirectory() as cache:
        os.environ |= {"BITLATHE_CACHE_DIR": cache, "BITLATHE_NUM_THREADS": str(options.threads)}
        for title in options.models:
            measure(title, options.folder, options.threads)


if __name__ == "__main__":
    main()
