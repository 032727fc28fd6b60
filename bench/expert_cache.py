"""`bl.LLM` on CUDA with only some of its experts resident, beside all resident and the copy of what it missed.

    python bench/expert_cache.py MODEL --memory-limits 5GB 17GB

llm_models.py writes models whose routers spread their tokens.
"""

import argparse
import time

import bitlathe as bl
import torch
from cpu_tables import print_head, print_row
from tiers import MB

PROMPT, LEARNING, TIMED = list(range(16)), 300, 200  # tokens


def decode(llm: bl.LLM) -> tuple[float, float, list[int]]:
    """Milliseconds and fetched bytes for each token, and the tokens."""
    learnt = llm.generate(PROMPT, LEARNING, temperature=1.0, seed=0, ignore_eos=True).tokens
    before, start = bl._core.llm_fetched_bytes(llm._handle), time.perf_counter()
    tokens = llm.generate(learnt[-1:], TIMED, temperature=1.0, seed=1, ignore_eos=True).tokens
    taken = time.perf_counter() - start
    return 1e3 * taken / TIMED, (bl._core.llm_fetched_bytes(llm._handle) - before) / TIMED, tokens


def copy_bandwidth() -> float:
    """Bytes a millisecond, in one large copy from pinned memory."""
    host = torch.zeros(1 << 30, dtype=torch.uint8, pin_memory=True)
    card, start = host.cuda(), time.perf_counter()
    card.copy_(host)
    return len(host) / (time.perf_counter() - start) / 1e3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--memory-limits", nargs="+", required=True)
    options = parser.parse_args()
    bandwidth = copy_bandwidth()
    resident, _, expected = decode(bl.LLM(options.model, "cuda"))
    title = f"All resident: {resident:.2f} ms a token. A copy runs at {bandwidth / 1e6:.1f} GB/s."
    print_head(title, "Limit", "Milliseconds", "MB fetched", "Their copy", "The rest, over all resident", "Same tokens")
    for limit in options.memory_limits:
        taken, fetched, tokens = decode(bl.LLM(options.model, "cuda", memory_limit=limit))
        copy = fetched / bandwidth
        figures = taken, fetched / MB, copy, (taken - copy) / resident
        print_row(limit, *(f"{figure:.2f}" for figure in figures), str(tokens == expected))


if __name__ == "__main__":
    main()
