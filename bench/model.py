"""A model of Llama-3-8B's shape with random weights, on a GPU: decoding, loading, and the host's time for a layer."""

import argparse
import copy
import json
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import bitlathe as bl
import torch
import transformers
from safetensors.torch import save_file

SHAPES = [(4096, 4096), (1024, 4096), (1024, 4096), (4096, 4096), (14336, 4096), (14336, 4096), (4096, 14336)]
PROMPT, STEPS = 16, 100


def seconds(work: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def tokens_a_second(model: Any) -> float:
    """Greedy steps after a short prompt, compiled with CUDA graphs, with a static cache."""
    cache = transformers.StaticCache(model.config, max_cache_len=PROMPT + STEPS + 12)

    def step(tokens: Any, positions: Any) -> Any:
        return model(tokens, position_ids=positions, past_key_values=cache).logits[:, -1:].argmax(-1)

    compiled = torch.compile(step, mode="reduce-overhead", fullgraph=True)
    places = torch.arange(PROMPT + STEPS, device="cuda")[None]
    positions = [places[:, i : i + 1].clone() for i in range(PROMPT, PROMPT + STEPS)]

    def rate() -> float:
        cache.reset()
        token = step(places[:, :PROMPT], places[:, :PROMPT])
        return STEPS / seconds(lambda: [token.copy_(compiled(token, position)) for position in positions])

    return statistics.median([rate() for _ in range(5)][2:])


def decode(options: argparse.Namespace) -> None:
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}
    config = transformers.LlamaConfig(num_hidden_layers=options.layers, **sizes)
    with torch.device("cuda"):
        dense = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    rates = {}
    for name in options.models:
        only = ["*"] if name == "int4+head" else []
        model = dense if name == "bfloat16" else bl.nn.quantize_model(copy.deepcopy(dense), "int4", only=only)
        rates[name] = tokens_a_second(model)
        print(
            f"{name}: {rates[name]:.0f} tokens a second, {rates[name] / rates[options.models[0]]:.2f} times the first"
        )


def host(options: argparse.Namespace) -> None:
    """The layer is so small that the GPU keeps up."""
    dense = torch.nn.Linear(1024, 1024, device="cuda", dtype=torch.bfloat16)
    x, layers = dense.bias[None].clone(), [dense, bl.nn.quantize_model(copy.deepcopy(dense), "int4")]

    def call_often(layer: Any) -> float:
        return seconds(lambda: [layer(x) is None for _ in range(1000)]) * 1e3

    theirs, ours = map(
        statistics.median, zip(*[[call_often(layer) for layer in layers] for _ in range(9)], strict=True)
    )
    print(f"An eager call: {ours:.1f} us, against {theirs:.1f} for torch.nn.Linear: {ours / theirs:.2f} times as long")


def load(options: argparse.Namespace) -> None:
    def words(*shape: int) -> Any:
        return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32, device="cuda")

    def gptq(n: int, k: int) -> dict[str, Any]:
        return {
            "qweight": words(k // 8, n),
            "qzeros": words(k // 128, n // 8),
            "scales": torch.rand(k // 128, n).half(),
        }

    layers = SHAPES * (options.layers // 2)
    tensors = {f"{i}.{key}": value for i, shape in enumerate(layers) for key, value in gptq(*shape).items()}
    settings = {"quant_method": "gptq", "checkpoint_format": "gptq_v2", "bits": 4, "group_size": 128}
    with tempfile.TemporaryDirectory() as name:
        theirs, ours = Path(name, "model.safetensors"), Path(name, "ours.safetensors")
        save_file(tensors, theirs)
        Path(name, "config.json").write_text(json.dumps({"quantization_config": settings}))
        bl.save(ours, bl.load(theirs, "cuda"))
        for kind, path in (("GPTQ", theirs), ("bl.save", ours)):
            taken = statistics.median(seconds(partial(bl.load, path, "cuda")) for _ in range(3))
            print(f"Loading {path.stat().st_size / 1e9:.1f} GB of {kind}: {path.stat().st_size / 1e9 / taken:.2f} GB/s")


def main() -> None:
    parts = {"host": host, "load": load, "decode": decode}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=list(parts))
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--models", nargs="+", default=["bfloat16", "int4"], choices=["bfloat16", "int4", "int4+head"])
    options = parser.parse_args()
    with torch.no_grad():
        for part in options.parts:
            parts[part](options)


if __name__ == "__main__":
    main()
