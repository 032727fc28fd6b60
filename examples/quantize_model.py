"""Quantizes a language model's linear layers to 4 bits, and prints size, error and speed beside the original layers."""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import bitlathe as bl
import torch
import transformers

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"]
PROMPT = "The capital of France is"


@dataclass
class Layer:
    module: Any
    dense: Any  # [N, K]
    packed: bl.Weight
    x: Any = None  # what the layer is given when the model reads the prompt


def load(names: list[str], random_weights: bool) -> tuple[str, Any]:
    reasons = []
    for name in names:
        try:
            if random_weights:
                return name, transformers.AutoModelForCausalLM.from_config(
                    transformers.AutoConfig.from_pretrained(name)
                )
            return name, transformers.AutoModelForCausalLM.from_pretrained(name)
        except (OSError, ValueError) as error:
            reasons.append(f"cannot load {name}: {error}")
    sys.exit("\n".join(reasons))


def best_device() -> str:
    return "cuda" if torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 0) else "cpu"


def quantized_layers(model: Any, name: str, group_size: int) -> list[Layer]:
    """All linear layers but the output's, which most models share with their embedding."""
    layers = []
    for module in model.modules():
        transposed = isinstance(module, transformers.Conv1D)
        if (transposed or isinstance(module, torch.nn.Linear)) and module is not model.get_output_embeddings():
            dense = module.weight.T.contiguous() if transposed else module.weight
            layers.append(Layer(module, dense, bl.quantize(dense, name, group_size)))
    return layers


def record_inputs(model: Any, tokens: Any, layers: list[Layer]) -> None:
    def keep(layer: Layer, _module: Any, inputs: Any) -> None:
        layer.x = inputs[0].reshape(-1, inputs[0].shape[-1]).clone()

    hooks = [layer.module.register_forward_pre_hook(partial(keep, layer)) for layer in layers]
    model(tokens)
    for hook in hooks:
        hook.remove()


def relative_error(got: Any, wanted: Any) -> float:
    return float((got.double() - wanted.double()).norm() / wanted.double().norm().clamp_min(1e-30))


def milliseconds(calls: list[Callable[[], object]], device: str) -> float:
    """The median time of one pass over all layers. On a GPU the pass is a CUDA graph, as it is in a server."""

    def run_all() -> None:
        for call in calls:
            call()

    run: Callable[[], object] = run_all
    run()
    if device != "cpu":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            run_all()
        run = lambda: (graph.replay(), torch.cuda.synchronize())  # noqa: E731
    times = []
    for _ in range(15):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)


def print_comparison(layers: list[Layer], name: str, device: str, activations: str | None) -> None:
    def mean_error(got: Callable[[Layer], Any], wanted: Callable[[Layer], Any]) -> str:
        return f"{statistics.mean(relative_error(got(layer), wanted(layer)) for layer in layers):.2%}"

    def product(layer: Layer) -> Any:
        return bl.matmul(layer.x, layer.packed, activations=activations)

    def values(layer: Layer) -> Any:
        return torch.from_dlpack(layer.packed.dequantize())

    sizes = sum(layer.dense.nbytes for layer in layers) / 1e6, sum(layer.packed.nbytes for layer in layers) / 1e6
    times = (
        milliseconds([partial(torch.nn.functional.linear, each.x[-1:], each.dense) for each in layers], device),
        milliseconds([partial(bl.matmul, each.x[-1:], each.packed, None, activations) for each in layers], device),
    )
    print(f"\n{'':26}{str(layers[0].dense.dtype).removeprefix('torch.'):>10}{name:>10}")
    print(f"{'size, MB':26}{sizes[0]:10.1f}{sizes[1]:10.1f}   {sizes[0] / sizes[1]:.1f}x smaller")
    print(f"{'time for a token, ms':26}{times[0]:10.2f}{times[1]:10.2f}   {times[0] / times[1]:.1f}x the speed")
    print(f"{'error of weights':36}{mean_error(values, lambda layer: layer.dense):>10}")
    print(f"{'error of outputs':36}{mean_error(product, lambda layer: layer.x @ layer.dense.T):>10}")
    print(f"{'  from the kernel alone':36}{mean_error(product, lambda layer: layer.x.float() @ values(layer).T):>10}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help=f"a name on the Hugging Face hub, or a folder [{', else '.join(MODELS)}]")
    parser.add_argument("--device", default=best_device(), help="cpu or cuda [the best there is]")
    parser.add_argument("--format", default="uint4")
    parser.add_argument("--group-size", type=int, default=32)
    parser.add_argument("--random-weights", action="store_true", help="read only the model's config.json")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()

    name, model = load([options.model] if options.model else MODELS, options.random_weights)
    on_cpu = options.device == "cpu"
    activations = "int8" if on_cpu else None
    model = model.to(options.device, torch.float32 if on_cpu else torch.bfloat16).eval()
    tokenizer = None if options.random_weights else transformers.AutoTokenizer.from_pretrained(name)
    tokens = (tokenizer(PROMPT, return_tensors="pt").input_ids if tokenizer else torch.arange(8)[None]).to(
        options.device
    )
    layers = quantized_layers(model, options.format, options.group_size)
    record_inputs(model, tokens, layers)
    layers = [layer for layer in layers if layer.x is not None]
    if not layers:
        sys.exit(f"{name} has no linear layers")
    print(f"{name}: {len(layers)} linear layers on {options.device}, in groups of {options.group_size}")
    print_comparison(layers, options.format, options.device, activations)

    def complete() -> str:
        return (
            repr(tokenizer.decode(model.generate(tokens, max_new_tokens=16, do_sample=False)[0])) if tokenizer else ""
        )

    if tokenizer:
        print(f"\noriginal:  {complete()}")
        for layer in layers:
            layer.module.forward = partial(bl.matmul, w=layer.packed, bias=layer.module.bias, activations=activations)
        print(f"quantized: {complete()}")


if __name__ == "__main__":
    try:
        with torch.no_grad():
            main()
    except bl.Error as error:
        sys.exit(f"bitlathe: {error}")
