"""A gated MLP with its residual, as two fused calls, beside its two bare matmuls. The weights are int4, and cold."""

import argparse
from functools import partial

import bitlathe as bl
import torch
from cold_calls import copies_for, microseconds
from torch import Tensor

SIZES = [(4096, 14336), (2048, 8192)]  # hidden and intermediate, of Llama 3's 8B and 1B


def bare(x: Tensor, inner: Tensor, gate_up: bl.Weight, down: bl.Weight) -> None:
    bl.matmul(x, gate_up)
    bl.matmul(inner, down)


def fused(x: Tensor, gate_up: bl.Weight, down: bl.Weight) -> Tensor:
    y: Tensor = bl.matmul(bl.matmul(x, gate_up, activation="silu", gated=True), down, residual=x)
    return y


def checked_inner(x: Tensor, gate_up: bl.Weight, down: bl.Weight) -> Tensor:
    both = bl.matmul(x, gate_up).float()
    inner = (torch.nn.functional.silu(both[:, ::2]) * both[:, 1::2]).to(x.dtype)
    torch.testing.assert_close(fused(x, gate_up, down), bl.matmul(inner, down) + x, rtol=0.01, atol=0.01)
    return inner


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("-m", type=int, nargs="+", default=[1, 16, 128, 1024])
    options = parser.parse_args()
    random = partial(torch.randn, device=options.device, dtype=torch.float16)
    print("| Hidden x intermediate | M | Bare | Fused | Ratio |\n|---|---|---|---|---|")
    for hidden, wide in SIZES:
        floats = [random(n, k) / k**0.5 for n, k in [(2 * wide, hidden), (hidden, wide)]]
        count = copies_for(3 * wide * hidden // 2)
        layers = [[bl.quantize(matrix, "int4") for matrix in floats] for _ in range(count)]
        for m in options.m:
            x = random(m, hidden)
            inner = checked_inner(x, *layers[0])
            apart, together = microseconds(
                [
                    [partial(bare, x, inner, *layer) for layer in layers],
                    [partial(fused, x, *layer) for layer in layers],
                ],
                options.device,
            )
            print(f"| {hidden} x {wide} | {m} | {apart:.1f} | {together:.1f} | {together / apart:.2f} |", flush=True)


if __name__ == "__main__":
    main()
