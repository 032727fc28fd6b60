"""A mixture of experts with a quarter of its weights resident, one token at a time.

python bench/tiered_experts.py [--device cuda]

The layers have the shapes of Qwen3-30B-A3B. A layer's n-th most popular expert has the odds 1 / n^skew.
"""

import argparse
import tempfile
import time
from pathlib import Path
from typing import Any

import bitlathe as bl
import numpy as np
import torch
from tiers import MB

EXPERTS, TOP_K, WIDTH, INNER = 128, 8, 2048, 768
LEARNING, TIMED = 300, 100  # tokens


def random_weight(*shape: int) -> bl.Weight:
    codes = np.random.default_rng(0).integers(1, 16, shape, np.uint8)
    scales = np.full((*shape[:-1], shape[-1] // 128), 0.23 / shape[-1] ** 0.5, np.float16)
    return bl.Weight.from_codes(codes, "uint4", scales=scales, zeros=np.full_like(scales, 8), group_size=128)


def save_model(path: Path, layers: int) -> int:
    shapes = {"attention": (WIDTH, WIDTH), "a": (EXPERTS, 2 * INNER, WIDTH), "b": (EXPERTS, WIDTH, INNER)}
    layer = {name: random_weight(*shape) for name, shape in shapes.items()}
    bl.save(path, {f"{i}.{name}": w for i in range(layers) for name, w in layer.items()})
    return layers * sum(w.nbytes for w in layer.values())


def random_routes(layers: int, skew: float) -> Any:
    """[tokens, layers, 1, top_k]"""
    random = torch.Generator().manual_seed(0)
    odds = torch.stack([(torch.randperm(EXPERTS, generator=random) + 1.0) ** -skew for _ in range(layers)])
    return torch.stack([torch.multinomial(odds, TOP_K, generator=random) for _ in range(LEARNING + TIMED)])[:, :, None]


def decode(weights: dict[str, Any], routes: Any) -> tuple[float, Any]:
    """Milliseconds a token, and the last result."""
    first, factors = (torch.ones(1, n, dtype=torch.bfloat16, device=routes.device) for n in (WIDTH, TOP_K))
    start = time.perf_counter()
    for token in routes:
        x = first
        for i, ids in enumerate(token):
            inner = bl.experts(bl.matmul(x, weights[f"{i}.attention"]), weights[f"{i}.a"], ids)
            x = bl.experts(inner[..., :INNER].contiguous(), weights[f"{i}.b"], ids, factors / 3)
        result = x.cpu()
    return 1e3 * (time.perf_counter() - start) / len(routes), result


def fetched(weights: dict[str, Any]) -> int:
    return sum(tier["bytes_read"] for name, tier in weights["0.a"].tier_counters().items() if name != "device")


def best_fixed_misses(routes: Any, resident: int) -> float:
    """The share of uses that are not of the experts which turn out to be used most."""
    uses = torch.cat([layer.flatten().bincount(minlength=EXPERTS) for layer in routes.cpu().unbind(1)])
    return float(1 - uses.topk(resident).values.sum() / uses.sum())


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    device = parser.parse_args().device
    layers = 12 if device == "cuda" else 4
    with tempfile.TemporaryDirectory() as folder:
        total = save_model(path := Path(folder, "model.safetensors"), layers)
        for skew in (0.0, 1.0):
            routes = random_routes(layers, skew).to(device)
            start = time.perf_counter()
            weights = bl.load(path, device, memory_limit=total // 4)
            loading = time.perf_counter() - start
            early, _ = decode(weights, routes[:LEARNING])
            before = fetched(weights)
            own, result = decode(weights, routes[LEARNING:])
            moved = (fetched(weights) - before) / TIMED
            best = best_fixed_misses(routes[LEARNING:], layers * EXPERTS // 4)
            print(
                f"{total / MB:.0f} MB, skew {skew}: loaded in {loading:.1f} s; "
                f"{early:.2f} ms a token at first, then {own:.2f}; fetches {moved / MB:.0f} MB a token, "
                f"{moved * EXPERTS / TOP_K / total:.0%} of what it uses (the best fixed quarter: {best:.0%})"
            )
            del weights
        weights = bl.load(path, device)
        decode(weights, routes[:2])
        resident, expected = decode(weights, routes[LEARNING:])
        print(f"all resident: {resident:.2f} ms a token; the same bits: {torch.equal(result, expected)}")


if __name__ == "__main__":
    main()
