"""Quantizes a language model to 4 bits, and prints its text, speed, memory and perplexity before and after."""

import argparse
import math
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import bitlathe as bl
import torch
import transformers

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"]
NEW_TOKENS, WINDOW = 32, 256


def load(names: list[str], random_weights: bool) -> tuple[str, Any]:
    reasons, auto = [], transformers.AutoModelForCausalLM
    for name in names:
        try:
            config = transformers.AutoConfig.from_pretrained(name)
            return name, auto.from_config(config) if random_weights else auto.from_pretrained(name)
        except (OSError, ValueError) as error:
            reasons.append(f"cannot load {name}: {error}")
    sys.exit("\n".join(reasons))


def best_device() -> str:
    return "cuda" if torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 0) else "cpu"


def megabytes(model: Any) -> float:
    weights = [module.weight for module in model.modules() if isinstance(getattr(module, "weight", None), bl.Weight)]
    return float(sum(each.nbytes for each in [*model.parameters(), *weights])) / 1e6


def perplexity(model: Any, tokens: Any) -> float:
    windows = [window for window in tokens.split(WINDOW, 1) if window.shape[1] > 1]
    losses = [float(model(window, labels=window).loss) * (window.shape[1] - 1) for window in windows]
    return math.exp(sum(losses) / sum(window.shape[1] - 1 for window in windows))


def measure(model: Any, prompt: Any, text: Any) -> tuple[Any, dict[str, float]]:
    """What it generates, and its figures."""
    speeds = []
    for _ in range(3):
        start = time.perf_counter()
        answer = model.generate(prompt, min_new_tokens=NEW_TOKENS, max_new_tokens=NEW_TOKENS, do_sample=False).cpu()
        speeds.append(NEW_TOKENS / (time.perf_counter() - start))
    return answer[0], {
        "tokens a second": max(speeds),
        "memory, MB": megabytes(model),
        "perplexity": perplexity(model, text),
    }


def inputs_for(name: str, options: argparse.Namespace) -> tuple[Any, Any, Any]:
    """The tokenizer, the prompt and the text."""
    if options.random_weights:
        return None, torch.arange(8)[None], torch.arange(32)[None]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    text = options.text.read_text("utf-8-sig") if options.text else " ".join(topics["execmodel"].split())
    prompt, tokens = (tokenizer(each, return_tensors="pt").input_ids for each in (options.prompt, text))
    if prompt.shape[1] < 1 or tokens.shape[1] < 2:
        sys.exit("the prompt needs a token, and the text two")
    return tokenizer, prompt, tokens[:, : options.tokens]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help=f"a name on the Hugging Face hub, or a folder [{', else '.join(MODELS)}]")
    parser.add_argument("--device", default=best_device(), help="cpu or cuda [the best there is]")
    parser.add_argument("--format", default="uint4")
    parser.add_argument("--group-size", type=int, default=32)
    parser.add_argument("--prompt", default="The capital of France is")
    parser.add_argument("--text", type=Path, help="a UTF-8 file, for the perplexity [a chapter of Python's manual]")
    parser.add_argument("--tokens", type=int, default=1024, help="how much of the text to read [%(default)s]")
    parser.add_argument("--random-weights", action="store_true", help="read only the model's config.json")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()

    name, model = load([options.model] if options.model else MODELS, options.random_weights)
    on_cpu = options.device == "cpu"
    floats = "float32" if on_cpu else "bfloat16"
    model = model.to(options.device, getattr(torch, floats)).eval()
    tokenizer, *inputs = inputs_for(name, options)
    prompt, text = (tokens.to(options.device) for tokens in inputs)
    print(f"{name} on {options.device}; the embedding and the output layer stay in {floats}\n", flush=True)

    first, before = measure(model, prompt, text)
    bl.nn.quantize_model(model, options.format, options.group_size, activations="int8" if on_cpu else None, search=True)
    second, after = measure(model, prompt, text)
    print(f"{'':18}{floats:>10}{options.format:>10}")
    for figure, value in before.items():
        print(f"{figure:18}{value:10.2f}{after[figure]:10.2f}   {after[figure] / value:.2f}x")
    if tokenizer:
        print(f"\nbefore: {tokenizer.decode(first)!r}\nafter:  {tokenizer.decode(second)!r}")


if __name__ == "__main__":
    try:
        with torch.no_grad():
            main()
    except (bl.Error, OSError, UnicodeError) as error:
        sys.exit(f"bitlathe: {error}")
