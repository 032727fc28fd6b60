"""What requantizing the weights to int8 adds to a model's KL divergence, beside rounding x alone.

    python bench/requantizing_error.py HuggingFaceTB/SmolLM2-135M-Instruct TEXT

PyTorch does a GPU's roundings on the CPU. tests/python/test_activations.py checks that the kernels round alike.
"""

import argparse
from pathlib import Path

import bitlathe as bl
import torch
import transformers
from cpu_tables import print_head, print_row
from torch import Tensor


def in_int8(matrix: Tensor) -> Tensor:
    steps = matrix.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
    return (matrix / steps).round() * steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("--format", default="int4")
    parser.add_argument("--tokens", type=int, default=2048)
    options = parser.parse_args()
    torch.set_grad_enabled(False)
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    ids = transformers.AutoTokenizer.from_pretrained(options.model)(options.text.read_text()[: 20 * options.tokens])
    windows = torch.tensor(ids["input_ids"][: options.tokens]).split(512)
    layers = [layer for layer in model.base_model.modules() if isinstance(layer, torch.nn.Linear)]

    def predictions() -> Tensor:
        return torch.cat([model(window[None]).logits[0].log_softmax(-1) for window in windows])

    def report(title: str) -> None:
        print_row(title, f"{(exact.exp() * (exact - predictions())).sum(-1).mean():.4f}")

    exact = predictions()
    print_head(f"{options.model}: KL divergence from float32", "Rounded", "KL")
    for layer in layers:
        layer.weight.copy_(torch.from_numpy(bl.quantize(layer.weight.numpy(), options.format).dequantize()))
    report(f"The weights, to {options.format}")
    for layer in layers:
        layer.register_forward_pre_hook(lambda _, inputs: in_int8(inputs[0]))
    report("And x, to int8")
    for layer in layers:
        layer.weight.copy_(in_int8(layer.weight))
    report("And the weights again, to int8")


if __name__ == "__main__":
    main()
