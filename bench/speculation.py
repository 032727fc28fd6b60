"""Speculative decoding and prefix reuse, on a real model and real text.

    python bench/speculation.py --device cpu

Each draft is timed in turns with plain decoding, from the first new token to the last. The texts are Python's own
manual and source.
"""

import argparse
import inspect
import statistics
import textwrap
import time
from pydoc_data.topics import topics

import bitlathe as bl
from cpu_tables import print_head, print_row

PASSAGE = " ".join(topics["truth"].split()[5:] + topics["while"].split()[5:])
CODE = inspect.getsource(textwrap.indent) + inspect.getsource(textwrap.shorten)
TASKS = {
    "Quote a passage": f"Repeat this text exactly.\n\n{PASSAGE}",
    "Edit code": f"Rename `text` to `source` in this code, and give all of it.\n\n```python\n{CODE}```",
    "Write a story": "Write a story about a lighthouse keeper who finds a letter.",
    "Explain": "Why is the sky blue, and why are sunsets red?",
}


def decode_speed(llm: bl.LLM, task: str, count: int) -> float:
    pieces = llm.chat([{"role": "user", "content": task}], count, temperature=0, stream=True)
    next(pieces)
    start = time.perf_counter()
    return sum(len(piece.tokens) for piece in pieces) / (time.perf_counter() - start)


def first_token_seconds(llm: bl.LLM, prompt: list[int]) -> float:
    start = time.perf_counter()
    llm.generate(prompt, 1)
    return time.perf_counter() - start


def print_turns(llm: bl.LLM, length: int) -> None:
    manual = llm.tokenizer.encode(" ".join(" ".join(topics.values()).split()))
    first = first_token_seconds(llm, manual[:length])
    second = first_token_seconds(llm, manual[: length + 40])
    print_head(f"Seconds to the first token, after {length:,} tokens", "First turn", "With 40 more", "Ratio")
    print_row(f"{first:.2f}", f"{second:.3f}", f"{first / second:.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--drafts", nargs="*", default=["ngram", "HuggingFaceTB/SmolLM2-135M-Instruct"])
    parser.add_argument("--device")
    parser.add_argument("--weights")
    parser.add_argument("--max-tokens", type=int, default=160)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--context", type=int, default=8000, help="of the second turn; 0 leaves that out")
    options = parser.parse_args()
    drafts = [None, *options.drafts]
    engines = [bl.LLM(options.model, options.device, weights=options.weights, draft=draft) for draft in drafts]
    print_head(f"{options.model} on {engines[0].device}", "Task", "Tokens a second", *options.drafts)
    for name, task in TASKS.items():
        rounds = [[decode_speed(llm, task, options.max_tokens) for llm in engines] for _ in range(options.repeats)]
        ratios = [statistics.median(each[i] / each[0] for each in rounds) for i in range(1, len(engines))]
        print_row(name, f"{statistics.median(each[0] for each in rounds):.1f}", *(f"{ratio:.2f}" for ratio in ratios))
    if options.context:
        print_turns(engines[0], options.context)


if __name__ == "__main__":
    main()
