"""Times a model's prefill and decoding, beside the speed at which the device can read its weights."""

import argparse
import json
import random
import statistics
import subprocess
import time
from typing import Any

from bitlathe._llm import LLM
from bitlathe.commands import PROGRAM, _options
from bitlathe.commands._loading import load
from bitlathe.commands._terminal import show_status, write, write_json
from bitlathe.errors import InvalidValue, SystemFailure

PROMPT_TOKENS, NEW_TOKENS = 512, 128


def _counts(word: str) -> list[int]:
    return [_options.count(part) for part in word.split(",")]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _options.add_model(parser)
    add = parser.add_argument
    add("--prompt-tokens", type=_counts, metavar="N,...", help=f"The lengths of the prompts to time [{PROMPT_TOKENS}]")
    add("--max-tokens", type=_options.count, metavar="N", help=f"How many tokens each sequence decodes [{NEW_TOKENS}]")
    add("--sequences", type=_counts, default=[1], metavar="N,...", help="How many decode together [1]")
    add("--runs", type=_options.count, default=3, metavar="N", help="How many runs to take the median of [3]")
    _options.add_sampling(parser)


def _read_speed(device: str) -> float:
    """In bytes a second, from the matmul benchmark. A GPU needs a large weight, or its launches would count."""
    weight = ["--format=int8", "--shape=4096x8192"] if device == "cpu" else ["--format=float16", "--shape=16384x8192"]
    words = [str(PROGRAM), "bench", f"--device={device}", *weight, "--tokens=1", "--json"]
    done = subprocess.run(words, capture_output=True, text=True, errors="replace")
    if done.returncode != 0:
        cause = done.stderr.strip().removeprefix("bitlathe: ") or f"it ended with status {done.returncode}"
        raise SystemFailure(f"cannot measure the read limit: {cause}")
    (result,) = json.loads(done.stdout)["results"]
    return float(result["bytes"] / result["read_microseconds"] * 1e6)


def _seconds(llm: LLM, sequences: int, length: int, new_tokens: int, options: argparse.Namespace) -> float:
    """The median, after a run that compiles kernels and grows the cache."""
    times = []
    for _ in range(1 + options.runs):
        prompts = [random.choices(range(llm.vocabulary), k=length) for _ in range(sequences)]
        start = time.perf_counter()
        llm.generate_batch(prompts, new_tokens, ignore_eos=True, **_options.sampling(options))
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def _prefill(llm: LLM, length: int, options: argparse.Namespace) -> dict[str, Any]:
    show_status(f"Timing a prompt of {length} tokens")
    speed = length / _seconds(llm, 1, length, 1, options)
    return {"work": "prefill", "sequences": 1, "tokens": length, "tokens_per_second": speed}


def _decode(llm: LLM, sequences: int, count: int, read_speed: float, options: argparse.Namespace) -> dict[str, Any]:
    """After a prompt of one token every step decodes, and reads the weights once for all sequences."""
    show_status(f"Timing {sequences} x {count} new tokens")
    speed = sequences * count / _seconds(llm, sequences, 1, count, options)
    limit = sequences * read_speed / llm._bytes_read
    result = {"work": "decode", "sequences": sequences, "tokens": count, "tokens_per_second": speed}
    return result | {"read_limit_tokens_per_second": limit, "fraction_of_read": speed / limit}


def _table(report: dict[str, Any]) -> str:
    megabytes, read_speed = report["bytes_per_token"] / 1e6, report["read_gigabytes_per_second"]
    lines = [f"{report['device']}: a token reads {megabytes:.1f} MB of weights, at up to {read_speed:.1f} GB/s", ""]
    lines.append(f"{'work':8}{'sequences':>10}{'tokens':>8}{'tokens/s':>12}{'read limit':>12}{'of read':>9}")
    for result in report["results"]:
        lines.append("{work:8}{sequences:10}{tokens:8}{tokens_per_second:12.1f}".format_map(result))
        if result["work"] == "decode":
            lines[-1] += "{read_limit_tokens_per_second:12.1f}{fraction_of_read:9.0%}".format_map(result)
    return "\n".join(lines) + "\n"


def run(options: argparse.Namespace) -> None:
    llm = load(options.model, **_options.loading(options))
    longest = max(llm.context - 1, 1)
    lengths = options.prompt_tokens or [min(PROMPT_TOKENS, longest)]
    count = options.max_tokens or min(NEW_TOKENS, longest)
    for flag, given in (("--prompt-tokens", max(lengths)), ("--max-tokens", count)):
        if given >= llm.context:
            raise InvalidValue(f"{flag} is {given}, but must be less than the context of {llm.context}")
    llm.generate([0], 0, **_options.sampling(options))  # refuses a bad option at once
    show_status("Measuring the read limit")
    read_speed = _read_speed(llm.device)
    results = [_prefill(llm, length, options) for length in lengths]
    results += [_decode(llm, sequences, count, read_speed, options) for sequences in options.sequences]
    show_status("")
    report = {"model": options.model, "device": llm.device, "bytes_per_token": llm._bytes_read}
    report |= {"read_gigabytes_per_second": read_speed / 1e9, "results": results}
    write_json(report) if options.json else write(_table(report))
