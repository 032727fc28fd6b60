"""An answer as it streams in: its text, its speed and its report."""

import time
from collections.abc import Iterable
from typing import Any

from bitlathe._llm import LLM, Completion
from bitlathe.commands._terminal import note, write

Messages = list[dict[str, str]]


def has_template(llm: LLM) -> bool:
    return llm.tokenizer._chat["chat_template"] is not None


def system_messages(text: str | None) -> Messages:
    return [] if text is None else [{"role": "system", "content": text}]


def _tokens(count: int) -> str:
    return "1 token" if count == 1 else f"{count} tokens"


class Answer:
    """It keeps what has come, also if `take` is interrupted."""

    def __init__(self, llm: LLM, prompt_tokens: int) -> None:
        self._llm, self._prompt_tokens = llm, prompt_tokens
        self._pieces: list[Completion] = []
        self._start = self._first = self._last = time.perf_counter()

    def take(self, pieces: Iterable[Completion], shows_text: bool) -> None:
        try:
            for piece in pieces:
                self._last = time.perf_counter()
                if not self._pieces:
                    self._first = self._last
                self._pieces.append(piece)
                if shows_text:
                    write(piece.text or "")
        finally:
            if shows_text and self._pieces:
                write("\n")

    @property
    def text(self) -> str:
        return "".join(piece.text or "" for piece in self._pieces)

    def report(self) -> dict[str, Any]:
        tokens = [token for piece in self._pieces for token in piece.tokens]
        decoded = sum(len(piece.tokens) for piece in self._pieces[1:])
        report: dict[str, Any] = {
            "text": self.text,
            "tokens": tokens,
            "finish_reason": self._pieces[-1].finish_reason if self._pieces else None,
            "device": self._llm.device,
            "prompt_tokens": self._prompt_tokens,
            "first_token_seconds": self._first - self._start if tokens else None,
            "tokens_per_second": decoded / (self._last - self._first) if decoded else None,
        }
        if any(piece.logprobs is not None for piece in self._pieces):
            report["logprobs"] = [scores._asdict() for piece in self._pieces for scores in piece.logprobs or ()]
        return report

    def show_speed(self) -> None:
        report = self.report()
        if not (count := len(report["tokens"])):
            return
        line = f"prompt: {_tokens(self._prompt_tokens)} in {report['first_token_seconds']:.2f} s; "
        line += f"answer: {_tokens(count)}"
        if report["tokens_per_second"]:
            line += f" at {report['tokens_per_second']:.1f} tokens/s"
        if report["finish_reason"] == "length":
            is_full = self._prompt_tokens + count >= self._llm.context
            line += f"; cut off by the context of {self._llm.context}" if is_full else "; cut off by --max-tokens"
        note(f"[{line}]")
