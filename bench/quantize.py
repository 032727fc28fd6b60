"""Times `bitlathe quantize`, and then decodes with its result beside a plain model of that size.

    python bench/quantize.py MODEL --device cuda

The plain one has int4 in groups of 32 throughout, which is 4.5 bits too. Other options go to the timed command.
"""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import bitlathe as bl

TOKENS = 128
ROUNDS = 5


def quantize(model: str, output: Path, *options: str) -> str:
    words = [sys.executable, "-m", "bitlathe", "quantize", model, "-o", str(output), "--json", *options]
    return subprocess.run(words, check=True, stdout=subprocess.PIPE, text=True).stdout


def rate(llm: bl.LLM, sequences: int, length: int, new_tokens: int, first: int) -> float:
    """Tokens a second: the new ones, or with only one of those the prompt's."""
    prompts = [[first + i] * length for i in range(sequences)]
    start = time.perf_counter()
    llm.generate_batch(prompts, max_tokens=new_tokens, temperature=0, ignore_eos=True)
    return sequences * (new_tokens if new_tokens > 1 else length) / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--device", default="cpu")
    options, more = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        ours, plain, start = Path(folder, "ours"), Path(folder, "plain"), time.perf_counter()
        report = json.loads(quantize(options.model, ours, "--device", options.device, *more))
        peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024
        print(f"{time.perf_counter() - start:.0f} s, with at most {peak / 1e6:.0f} MB of the host's memory")
        print(f"{report['bytes_before'] / 1e6:.0f} MB became {report['bytes_after'] / 1e6:.0f}")
        quantize(options.model, plain, "--no-search", "--group-size=32", "--only=*")
        models = [bl.LLM(path, options.device, context=2048) for path in (ours, plain)]
        for name, *work in ("One sequence", 1, 1, TOKENS), ("32 sequences", 32, 1, TOKENS), ("Prefill", 1, 1024, 1):
            rounds = [[rate(llm, work[0], work[1], work[2], 100 * i) for llm in models] for i in range(ROUNDS + 1)]
            mixed, uniform = (statistics.median(rates) for rates in zip(*rounds[1:], strict=True))
            print(f"{name}: {mixed:.0f} tokens a second, and the plain one {uniform:.0f}: {mixed / uniform:.2f}")


if __name__ == "__main__":
    main()
