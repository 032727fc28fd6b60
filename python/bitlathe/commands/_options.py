"""The flags that several subcommands have. Each is named after an argument of `bl.LLM` or of its `generate`."""

import argparse
from typing import Any

from bitlathe.errors import InvalidValue

SAMPLING = {
    "temperature": (float, "0 takes the likeliest token"),
    "top_k": (int, "Sample from so many of the likeliest tokens; 0 for all"),
    "top_p": (float, "Sample from the likeliest tokens that have this probability together"),
    "min_p": (float, "Leave out tokens that are less likely than this share of the likeliest"),
    "repetition_penalty": (float, "Divides the logits of all tokens so far; 1 for none"),
    "presence_penalty": (float, "Is taken from the logits of the new tokens so far"),
    "frequency_penalty": (float, "The same, for each time that one came"),
    "seed": (int, "Makes sampling repeatable"),
    "logprobs": (int, "For --json: each token's log-probability, and those of so many of the likeliest"),
}


def count(word: str) -> int:
    if not word.strip().isdecimal() or not 0 < int(word) < 2**31:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1 to {2**31 - 1}, not {word!r}")
    return int(word)


def _activations(word: str) -> str | None:
    return None if word.strip().lower() == "none" else word


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="MODEL", help="A folder, a GGUF file, or on the hub owner/model or owner/model/file.gguf"
    )
    add = parser.add_argument_group("loading").add_argument
    add("--device", help="cpu, cuda:N, hip:N, opencl:N or sycl [the best there is]")
    add("--weights", metavar="FORMAT", help="A format to round the layers' float matrices to, such as int4")
    add("--context", type=count, metavar="N", help="The most tokens in a sequence [the model's own limit]")
    types = "none never rounds them; int8; float16 or bfloat16 on a GPU [auto]"
    add("--activations", type=_activations, default="auto", metavar="TYPE", help=types)
    add("--cache-limit", metavar="SIZE", help="The most memory for keys and values, such as 2GB")
    add("--kv-cache", metavar="TYPE", help="int8 halves the memory for keys and values")
    add("--memory-limit", metavar="SIZE", help="The most memory for the weights. The rest of them are offloaded")
    add("--batch-invariant", action="store_true", help="Give a sequence the same tokens in any batch")
    add("--draft", metavar="MODEL", help="Decode speculatively, with a smaller model's path or with ngram")
    unknown = "A setting or tensor that is not understood, and changes nothing"
    add("--ignore", action="append", default=[], metavar="NAME", help=unknown)


def loading(options: argparse.Namespace) -> dict[str, Any]:
    names = "device weights context activations cache_limit ignore kv_cache batch_invariant draft memory_limit"
    return {name: getattr(options, name) for name in names.split()}


def add_sampling(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("sampling, by default as the checkpoint says")
    for name, (kind, meaning) in SAMPLING.items():
        group.add_argument("--" + name.replace("_", "-"), type=kind, metavar="N" if kind is int else "X", help=meaning)


def sampling(options: argparse.Namespace) -> dict[str, Any]:
    return {name: value for name in SAMPLING if (value := getattr(options, name)) is not None}


def add_answering(parser: argparse.ArgumentParser, max_tokens: int) -> None:
    add = parser.add_argument
    add("--system", metavar="TEXT", help="A system message")
    add("--max-tokens", type=count, default=max_tokens, metavar="N", help="The most tokens in an answer [%(default)s]")
    add("--stop", action="append", default=[], metavar="TEXT", help="End an answer before this text; may be repeated")
    add("--ignore-eos", action="store_true", help="Go on past the model's own stop tokens")
    add_sampling(parser)


def answering(options: argparse.Namespace) -> dict[str, Any]:
    if options.logprobs is not None and not options.json:
        raise InvalidValue("--logprobs needs --json, as plain text has no place for them")
    return sampling(options) | {name: getattr(options, name) for name in ("max_tokens", "stop", "ignore_eos")}
