"""A LoRA's training step through PEFT on CUDA, over bitlathe's layers and over bitsandbytes' NF4.

    python bench/llm_models.py FOLDER --shape llama-3-8b --kinds bfloat16
    python bench/lora.py FOLDER/llama-3-8b-bfloat16

Each has adapters of rank 16 on all layers, gradient checkpointing and AdamW. The memory is the peak of PyTorch's
tensors, plus bitlathe's weights, which PyTorch does not count.
"""

import argparse
import gc
import statistics
import time
from typing import Any

import bitlathe as bl
import peft
import torch
import transformers

WARM_UP, STEPS = 1, 5


def adapted(path: str, quantization: Any) -> Any:
    model = transformers.AutoModelForCausalLM.from_pretrained(
        path, quantization_config=quantization, dtype=torch.bfloat16, device_map="cuda"
    )
    model.gradient_checkpointing_enable({"use_reentrant": False})
    return peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear")).train()


def train(model: Any, tokens: int) -> tuple[float, int, float]:
    """A step's seconds, the peak of memory, and the last loss."""
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-4, fused=True)
    ids = torch.randint(model.config.vocab_size, (1, tokens), generator=torch.Generator().manual_seed(0)).cuda()
    torch.cuda.reset_peak_memory_stats()
    times = []
    for _ in range(WARM_UP + STEPS):
        start = time.perf_counter()
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    packed = sum(layer.packed.nbytes for layer in model.modules() if isinstance(layer, bl.nn.Linear))
    return statistics.median(times[WARM_UP:]), torch.cuda.max_memory_allocated() + packed, loss.item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--format", default="int4")
    parser.add_argument("--tokens", type=int, nargs="+", default=[512, 4096])
    options = parser.parse_args()
    nf4 = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": torch.bfloat16}
    for name, quantization in (
        ("bitlathe", bl.nn.Config(options.format)),
        ("bitsandbytes", transformers.BitsAndBytesConfig(load_in_4bit=True, **nf4)),
        (
            "with double quantization",
            transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_use_double_quant=True, **nf4),
        ),
    ):
        model = adapted(options.model, quantization)
        for tokens in options.tokens:
            seconds, peak, loss = train(model, tokens)
            print(f"{name}, {tokens} tokens: {seconds * 1e3:.0f} ms a step, {peak / 1e6:.0f} MB, loss {loss:.3f}")
        del model
        gc.collect()


if __name__ == "__main__":
    main()
