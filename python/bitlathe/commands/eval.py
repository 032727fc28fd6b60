"""Measures a model's perplexity on a text, and how far its predictions are from those of a reference model."""

import argparse
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TextIO

import numpy as np
from bitlathe._llm import LLM
from bitlathe.commands import _options
from bitlathe.commands._loading import check_text_libraries, load
from bitlathe.commands._terminal import show_status, write, write_json
from bitlathe.errors import InvalidValue
from bitlathe.text._files import opened
from bitlathe.text._tokenizer import Tokenizer

WINDOW = 512
PIECE = 1 << 18  # characters to encode at once; the tokenizer takes over 100 bytes for each
BLOCK = 1 << 18  # logits to hold in float64 at once
LINES = {
    "tokens": "tokens scored         {}",
    "perplexity": "perplexity            {:.4f}",
    "reference_perplexity": "reference perplexity  {:.4f}",
    "kl_divergence": "KL divergence         {:.6f}",
    "top_token_agreement": "same top token        {:.2%}",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _options.add_model(parser)
    add = parser.add_argument
    add("--text", required=True, metavar="FILE", help="A text file, or - for standard input")
    add("--reference", metavar="FLOAT_MODEL", help="A model to compare with, which runs with nothing rounded")
    add("--window", type=_options.count, metavar="N", help=f"How many tokens the model sees at once [{WINDOW}]")
    add("--max-tokens", type=_options.count, metavar="N", help="How much of the text to read [all]")


def _tokens_in(file: TextIO, tokenizer: Tokenizer) -> Iterator[int]:
    while piece := file.read(PIECE) + file.readline(PIECE):
        yield from tokenizer.encode(piece, add_special=False)


def _windows(tokens: Iterator[int], tokenizer: Tokenizer, size: int) -> Iterator[list[int]]:
    """Each starts as a text does, with the model's first token if it has one."""
    pairs = zip(tokenizer.encode(""), tokenizer.encode("a"), strict=False)
    start = [token for token, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)]
    while len(window := [*start, *itertools.islice(tokens, max(size - len(start), 0))]) > max(len(start), 1):
        yield window


def _log_softmax(logits: Any) -> Any:
    shifted = np.subtract(logits, logits.max(1, keepdims=True), dtype=np.float64)
    return shifted - np.log(np.exp(shifted).sum(1, keepdims=True))


@dataclass
class Totals:
    """Sums over the tokens that were predicted. Losses and the divergence are in nats."""

    tokens: int = 0
    loss: float = 0
    reference_loss: float = 0
    divergence: float = 0
    agreements: int = 0

    def add(self, targets: list[int], logits: Any, reference_logits: Any) -> None:
        step = max(BLOCK // logits.shape[1], 1)
        for first in range(0, len(targets), step):
            rows = slice(first, first + step)
            ours = _log_softmax(logits[rows])
            chosen = np.arange(len(ours)), targets[rows]
            self.tokens += len(ours)
            self.loss -= float(ours[chosen].sum())
            if reference_logits is not None:
                theirs = _log_softmax(reference_logits[rows])
                self.reference_loss -= float(theirs[chosen].sum())
                self.divergence += float((np.exp(theirs) * (theirs - ours)).sum())
                self.agreements += int((ours.argmax(1) == theirs.argmax(1)).sum())

    def _perplexity(self, loss: float) -> float:
        return math.exp(loss / self.tokens) if loss / self.tokens < 709 else math.inf  # where float64 ends

    def figures(self, has_reference: bool) -> dict[str, float]:
        figures = {"tokens": self.tokens, "perplexity": self._perplexity(self.loss)}
        if has_reference:
            figures["reference_perplexity"] = self._perplexity(self.reference_loss)
            figures["kl_divergence"] = self.divergence / self.tokens
            figures["top_token_agreement"] = self.agreements / self.tokens
        return figures


def _check_same_tokens(llm: LLM, reference: LLM, window: list[int]) -> None:
    """Forms of one tokenizer may differ in the spaces that they decode to."""
    advice = "give the model that this one was made from"
    if reference.vocabulary != llm.vocabulary:
        raise InvalidValue(f"the model has {llm.vocabulary} tokens, but the reference {reference.vocabulary}; {advice}")
    if (other := reference._tokenizer) is not None:
        ours, theirs = ("".join(each._decode_generated(window).split()) for each in (llm.tokenizer, other))
        if ours != theirs:
            raise InvalidValue(f"the reference has another tokenizer than the model; {advice}")


def _window_size(given: int | None, context: int) -> int:
    size = given or min(WINDOW, context)
    if not 2 <= size <= context:
        raise InvalidValue(f"--window is {size}, but must be from 2 to the context of {context}")
    return size


def run(options: argparse.Namespace) -> None:
    check_text_libraries()
    totals, reference = Totals(), None
    with opened(options.text) as file:
        llm = load(options.model, **_options.loading(options))
        tokenizer = llm.tokenizer
        if options.reference is not None:
            reference = load(options.reference, device=llm.device, activations=None, ignore=options.ignore)
        size = _window_size(options.window, min(llm.context, (reference or llm).context))
        for window in _windows(itertools.islice(_tokens_in(file, tokenizer), options.max_tokens), tokenizer, size):
            if reference is not None:
                _check_same_tokens(llm, reference, window)
            rows = slice(len(window) - 1)  # the last token goes in too, so that the engine checks its id
            totals.add(window[1:], llm.logits(window)[rows], reference and reference.logits(window)[rows])
            show_status("{tokens} tokens so far, with a perplexity of {perplexity:.3f}".format(**totals.figures(False)))
    if not totals.tokens:
        raise InvalidValue("the text is too short: it must have a token to predict, and one before it")
    show_status("")
    figures = totals.figures(reference is not None)
    if options.json:
        write_json({"model": options.model, "device": llm.device, "window": size} | figures)
    else:
        write("".join(LINES[name].format(value) + "\n" for name, value in figures.items()))
