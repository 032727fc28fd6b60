"""Separates a model's reasoning from its answer, as the text comes."""

import re
from typing import NamedTuple

from bitlathe.text._detokenizer import certain_length

HARMONY_CALL = "to=functions."  # an answer has a call of gpt-oss as to=functions.NAME<|message|>JSON
PROMPT_END = 16  # tokens, which are enough to show an opening tag


class Split(NamedTuple):
    reasoning: str = ""
    answer: str = ""


class Splitter:
    """This one is for a model that does not reason."""

    skipping = ""  # what a prompt needs at its end for the answer to begin at once

    def __init__(self) -> None:
        self._held = ""

    def add(self, text: str, is_last: bool) -> Split:
        return Split(answer=text)

    def _take_until(self, marker: str, is_last: bool) -> tuple[str, bool]:
        """The text before the marker, and whether that has come. What may be the marker's start is held back."""
        text, found, self._held = self._held.partition(marker)
        if not found and not is_last:
            count = certain_length(text, [marker])
            text, self._held = text[:count], text[count:]
        return text, bool(found)


class Tagged(Splitter):
    """The reasoning comes first, between two tags. The prompt may end in the first."""

    def __init__(self, opening: str, closing: str, prompt: str) -> None:
        super().__init__()
        self._opening, self._closing = opening, closing
        self._is_inside = self._has_begun = self._strips = prompt.rstrip().endswith(opening)
        self.skipping = f"\n{closing}\n\n" if self._is_inside else ""

    def add(self, text: str, is_last: bool) -> Split:
        self._held += text
        if not self._has_begun:
            start = self._held.lstrip()
            if start.startswith(self._opening):
                self._held, self._is_inside, self._strips = start.removeprefix(self._opening), True, True
            elif self._opening.startswith(start) and not is_last:
                return Split()
            self._has_begun = True
        reasoning = ""
        if self._is_inside:
            reasoning, has_ended = self._take_until(self._closing, is_last)
            reasoning = self._stripped(reasoning)
            if not has_ended:
                return Split(reasoning)
            self._is_inside, self._strips = False, True
        answer, self._held = self._held, ""
        return Split(reasoning, self._stripped(answer))

    def _stripped(self, text: str) -> str:
        """Of the line ends after a tag."""
        text = text.lstrip("\n") if self._strips else text
        self._strips = self._strips and not text
        return text


class Harmony(Splitter):
    """gpt-oss writes a run of messages, each as HEADER<|message|>TEXT<|end|>."""

    skipping = "<|channel|>final<|message|>"

    def __init__(self) -> None:
        super().__init__()
        self._is_reasoning: bool | None = None  # None within a header
        self._has_answered = False

    def add(self, text: str, is_last: bool) -> Split:
        self._held += text
        reasoning = answer = ""
        while self._is_reasoning is not None or "<|message|>" in self._held:
            if self._is_reasoning is None:
                header, _, self._held = self._held.partition("<|message|>")
                called = re.search(rf"{re.escape(HARMONY_CALL)}[\w.-]+", header)
                self._is_reasoning = not called and "<|channel|>analysis" in header
                if not self._is_reasoning:
                    answer += "\n\n" * self._has_answered + (f"{called[0]}<|message|>" if called else "")
                    self._has_answered = True
            text, has_ended = self._take_until("<|end|>", is_last)
            reasoning, answer = (reasoning + text, answer) if self._is_reasoning else (reasoning, answer + text)
            if not has_ended:
                return Split(reasoning, answer)
            self._is_reasoning = None
        is_plain = is_last and "<|" not in self._held  # and no header that was cut short
        return Split(reasoning, answer + (self._held if is_plain else ""))


def is_harmony(template: str) -> bool:
    return "<|channel|>final" in template


def splitter_for(template: str, prompt: str) -> Splitter:
    """The end of the prompt is enough."""
    if is_harmony(template):
        return Harmony()
    for opening, closing in (("<think>", "</think>"), ("<|channel>thought", "<channel|>")):
        if opening in template or closing in template:
            return Tagged(opening, closing, prompt)
    return Splitter()
