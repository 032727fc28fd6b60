"""Chats with a model. Each line is a message, unless it ends in a backslash. Ctrl-C stops an answer; Ctrl-D leaves."""

import argparse
import contextlib
import os
import signal
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from bitlathe._llm import LLM
from bitlathe.commands import _options
from bitlathe.commands._answer import Answer, Messages, has_template, system_messages
from bitlathe.commands._loading import check_text_libraries, load
from bitlathe.commands._terminal import note, write_json
from bitlathe.errors import InvalidValue
from bitlathe.text._files import opened
from bitlathe.text._reasoning import PROMPT_END, splitter_for

PROMPT = "> "


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _options.add_model(parser)
    _options.add_answering(parser, max_tokens=4096)


def _typed_lines() -> Iterator[str]:
    has_editor = os.isatty(1)  # `input` writes its prompt to standard output
    if has_editor:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401
    sys.stdin.reconfigure(errors="surrogateescape")  # type: ignore[union-attr]  # the tokenizer refuses that message
    try:
        while True:
            if not has_editor:
                note(PROMPT, end="")
            yield input(PROMPT if has_editor else "")
    except EOFError:
        note("")


def _messages_in(lines: Iterable[str]) -> Iterator[str]:
    message = ""
    for line in lines:
        message += line.removesuffix("\n")
        if message.endswith("\\"):
            message = message[:-1] + "\n"
            continue
        if message.strip():
            yield message
        message = ""
    if message.strip():
        yield message


class Conversation:
    def __init__(self, llm: LLM, system: Messages, settings: dict[str, Any], as_json: bool) -> None:
        self._llm, self._system, self._settings, self._as_json = llm, system, settings, as_json
        self._turns: Messages = []

    def _fitted(self, turns: Messages) -> tuple[Messages, list[int]]:
        """The latest turns that leave room for an answer, and their prompt."""
        context, kept = self._llm.context, turns
        longest = context - max(1, min(self._settings["max_tokens"], context // 4))
        while len(prompt := self._llm.tokenizer.encode_chat(self._system + kept)) > longest and len(kept) > 1:
            kept = kept[2:]
        if (length := len(prompt)) >= context:
            raise InvalidValue(
                f"this message makes a prompt of {length} tokens by itself, but the context is {context} and must "
                "hold an answer too; shorten it, or raise any --context or --cache-limit that you gave"
            )
        if forgotten := len(turns) - len(kept):
            note(f"[the context of {context} tokens is full, so the {forgotten} oldest messages are forgotten]")
        return kept, prompt

    def answer(self, message: str) -> None:
        """An error leaves the conversation as it was. An answer that Ctrl-C stops is kept as far as it came."""
        turns, prompt = self._fitted([*self._turns, {"role": "user", "content": message}])
        answer = Answer(self._llm, len(prompt))
        with contextlib.suppress(KeyboardInterrupt):
            answer.take(self._llm.chat(self._system + turns, stream=True, **self._settings), not self._as_json)
        if self._as_json:
            write_json(answer.report(), indent=None)
        answer.show_speed()
        if answer.report()["tokens"]:
            self._turns = [*turns, {"role": "assistant", "content": self._without_reasoning(answer.text, prompt)}]

    def _without_reasoning(self, text: str, prompt: list[int]) -> str:
        """Templates expect earlier answers so."""
        from bitlathe.text._chat import template_of  # which needs Jinja

        tokenizer = self._llm.tokenizer
        splitter = splitter_for(template_of(tokenizer._chat, has_tools=False), tokenizer.decode(prompt[-PROMPT_END:]))
        return splitter.add(text, is_last=True).answer


def run(options: argparse.Namespace) -> None:
    check_text_libraries()
    settings = _options.answering(options)
    llm = load(options.model, **_options.loading(options))
    if not has_template(llm):
        raise InvalidValue("the model has no chat template; use its instruction-tuned variant, or bitlathe generate")
    llm.generate([0], 0, **_options.sampling(options))  # refuses a bad option at once
    conversation = Conversation(llm, system_messages(options.system), settings, options.json)
    if not os.isatty(0):
        with opened("-") as lines:
            for message in _messages_in(lines):
                conversation.answer(message)
        return
    if signal.getsignal(signal.SIGINT) is signal.SIG_DFL:  # so far, Ctrl-C has ended the process at once
        signal.signal(signal.SIGINT, signal.default_int_handler)
    note("Ctrl-C stops an answer, and Ctrl-D leaves.")
    for message in _messages_in(_typed_lines()):
        try:
            conversation.answer(message)
        except InvalidValue as error:
            note(f"bitlathe: {error}")
