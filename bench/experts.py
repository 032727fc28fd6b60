"""bl.experts beside Humming's indexed matmul on a GPU, on cold weights, after checking each result.

Humming gets its pairs sorted beforehand, which is not timed. Ours is timed from the ids.
"""

import argparse
import contextlib
import multiprocessing
import statistics
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import bitlathe as bl
import torch
from bitlathe import _core
from gpu import ROUNDS, describe, timer_of
from peers import words_of
from torch import Tensor

Call = Callable[[], Any]


@dataclass(frozen=True)
class Layer:
    format: str
    experts: int
    top_k: int
    n: int
    k: int
    is_down: bool  # then x has a row for each pair

    @property
    def group_size(self) -> int:
        return 32 if self.format == "mxfp4" else 128

    def random_weight(self) -> tuple[Tensor, Tensor]:
        codes = torch.randint(16, (self.experts, self.n, self.k), dtype=torch.uint8, device="cuda")
        sizes = torch.rand(self.experts, self.n, self.k // self.group_size, device="cuda") / 100 + 0.003
        return codes, sizes.to(torch.float8_e8m0fnu if self.format == "mxfp4" else torch.bfloat16)

    def random_call(self, tokens: int) -> tuple[Tensor, list[Tensor]]:
        """x, and routes that between them visit every expert."""
        x = torch.randn(tokens, *[self.top_k] * self.is_down, self.k, device="cuda", dtype=torch.bfloat16)
        ids = torch.rand(tokens, self.experts, device="cuda").topk(self.top_k).indices
        ids = torch.arange(self.top_k, device="cuda")[None] if tokens == 1 else ids
        return x, [(ids + shift) % self.experts for shift in range(0, self.experts, self.top_k)]


LAYERS = {
    "gpt-oss-20b gate_up": Layer("mxfp4", 32, 4, 5760, 2880, False),
    "gpt-oss-20b down": Layer("mxfp4", 32, 4, 2880, 2880, True),
    "Qwen3-30B-A3B gate_up": Layer("int4", 128, 8, 1536, 2048, False),
    "Qwen3-30B-A3B down": Layer("int4", 128, 8, 2048, 768, True),
}


def humming_weight(layer: Layer, codes: Tensor, scales: Tensor) -> Any:
    from humming.layer import HummingLayer  # type: ignore[import-not-found]

    is_float = layer.format == "mxfp4"
    kind = {"dtype": "float4e2m1", "scale_dtype": "float8e8m0"} if is_float else {"dtype": "uint4"}
    with codes.device:
        weight = HummingLayer(
            layer.n,
            layer.k,
            kind | {"group_size": layer.group_size},
            None,
            128,
            128,
            layer.experts,
            False,
            torch.bfloat16,
        )
    words = words_of((codes if is_float else codes ^ 8).flatten(0, 1)).unflatten(0, codes.shape[:2])
    weight.load_from_tensors({"weight": words, "weight_scale": scales})
    weight.transform()
    return weight


def humming_calls(layer: Layer, weight: Any, x: Tensor, routes: list[Tensor]) -> dict[str, list[Call]]:
    from humming.forward import humming_forward  # type: ignore[import-not-found]
    from humming.testing.data import generate_moe_tensors  # type: ignore[import-not-found]
    from humming.tune import get_heuristics_config  # type: ignore[import-not-found]

    chosen = get_heuristics_config(weight.humming_config, shape_m=routes[0].numel(), gemm_type="indexed")
    lists = [generate_moe_tensors(ids, layer.experts, "indexed", chosen["block_shape"][0])[2:] for ids in routes]
    forward = partial(
        humming_forward,
        *(weight.humming_config, x.flatten(0, -2), weight.weight.data, weight.weight_scale.data),
        weight_scale_2=getattr(weight, "weight_scale_2", None),
        locks=weight.locks,
        top_k=1 if layer.is_down else layer.top_k,
        compute_config={"gemm_type": "indexed"},
    )
    return {
        f"humming {name}": [
            partial(forward, sorted_ids=order, expert_ids=owners, num_tokens_padded=count, tuning_config=tuning)
            for order, owners, count in lists
        ]
        for name, tuning in (("plain", chosen), ("with dependent launch", chosen | {"use_pdl": True}))
    }


def compile_humming(layer: Layer, tokens: int) -> None:
    with contextlib.suppress(Exception):  # errors come again when timing
        weight = humming_weight(layer, *layer.random_weight())
        for calls in humming_calls(layer, weight, *layer.random_call(tokens)).values():
            calls[0]()
    torch.cuda.empty_cache()


def with_plan(x: Tensor, w: bl.Weight, ids: Tensor, plan: tuple[int, ...]) -> Tensor:
    y, stream = x.new_empty((*ids.shape, w.shape[1])), torch.cuda.current_stream().cuda_stream
    borrowed = [torch.to_dlpack(tensor) for tensor in (x, ids, y)]
    _core.experts(borrowed[0], w._handle, borrowed[1], borrowed[2], None, None, None, stream, plan, False)
    return y


def plans_to_try(w: bl.Weight, pairs: int, count: int) -> list[tuple[int, ...]]:
    """The best few for each number of tokens in a block."""
    plans = _core.plans(w._handle, pairs, "bfloat16", False)
    return [plan for i, plan in enumerate(plans) if sum(other[1] == plan[1] for other in plans[:i]) < count]


def microseconds(contenders: dict[str, list[Call]], expected: Tensor) -> dict[str, float]:
    with ThreadPoolExecutor(16) as pool:  # ours compile side by side
        list(pool.map(lambda name: contenders[name][0](), [name for name in contenders if "humming" not in name]))
    timers = {}
    for name, calls in contenders.items():
        error = float((calls[0]().view_as(expected) - expected).norm() / expected.norm())
        if not error < 0.02:
            raise ArithmeticError(f"{name} has a relative error of {error:.2g}")
        timers[name] = timer_of(calls * 4)  # so that the host can keep up
    turns = [{name: statistics.median(timer()) for name, timer in timers.items()} for _ in range(ROUNDS)]
    return {name: statistics.median(turn[name] for turn in turns) for name in timers}


def measure(name: str, options: argparse.Namespace) -> None:
    torch.manual_seed(0)
    layer, peer = LAYERS[name], None
    codes, scales = layer.random_weight()
    w = bl.Weight.from_codes(codes, layer.format, scales, group_size=layer.group_size)
    values = torch.from_dlpack(w.dequantize()).bfloat16()
    try:
        peer = None if options.alone else humming_weight(layer, codes, scales)
    except Exception as error:
        print(f"Humming is {describe(error)}")
    for tokens in options.tokens:
        x, routes = layer.random_call(tokens)
        rows = x if layer.is_down else x[:, None].expand(-1, layer.top_k, -1)
        expected = x.new_empty((tokens, layer.top_k, layer.n), dtype=torch.float32)
        for expert in routes[0].unique():
            expected[routes[0] == expert] = (rows[routes[0] == expert] @ values[expert].T).float()
        contenders: dict[str, list[Call]] = {"ours": [partial(bl.experts, x, w, ids) for ids in routes]}
        for plan in plans_to_try(w, routes[0].numel(), options.plans):
            contenders[str(plan)] = [partial(with_plan, x, w, ids, plan) for ids in routes]
        times = microseconds(contenders | (humming_calls(layer, peer, x, routes) if peer else {}), expected)
        theirs = min((time for key, time in times.items() if "humming" in key), default=float("nan"))
        speed = w.nbytes / layer.experts * len(routes[0].unique()) / times["ours"] / 1e6
        print(
            f"| {name} | {tokens} | {times['ours']:.1f} | {theirs:.1f} | {theirs / times['ours']:.2f} | {speed:.2f} |"
        )
        for key in sorted((key for key in times if key.startswith("(")), key=times.__getitem__):
            print(f"    {key}: {times[key]:.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 4, 16, 64, 256, 1024])
    parser.add_argument("--alone", action="store_true", help="without Humming")
    parser.add_argument("--plans", type=int, default=0, help="also time so many of our plans for each tile of tokens")
    options = parser.parse_args()
    if not options.alone:
        with ProcessPoolExecutor(12, multiprocessing.get_context("spawn")) as pool:
            for tokens in options.tokens:
                for layer in LAYERS.values():
                    pool.submit(compile_humming, layer, tokens)
    print("| Layer | Tokens | bitlathe, us | Humming, us | Speed-up | TB/s of weights |\n" + "|---" * 6 + "|")
    for name in LAYERS:
        measure(name, options)


if __name__ == "__main__":
    main()
