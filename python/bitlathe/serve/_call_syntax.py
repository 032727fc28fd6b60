"""How each family of models writes a tool call, and a parser that separates the calls from the text as it comes."""

import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple

SPACE = re.compile(r"\s*")
NAME_BEFORE_ARGUMENTS = re.compile(r"([\w.-]+)(?:\[CALL_ID\]\w+)?\[ARGS\]\s*")


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]


# Given a text and the position after a marker, gives the calls there and their end. Raises ValueError if there is none.
Reader = Callable[[str, int], tuple[list[Call], int]]


def _after(text: str, position: int, optional: str = "") -> int:
    """Skips white space, and the optional word with the white space that follows it."""
    position += len(match[0]) if (match := SPACE.match(text, position)) else 0
    return _after(text, position + len(optional)) if optional and text.startswith(optional, position) else position


def _call_of(value: Any) -> Call:
    match value:
        case {"name": str(name), "arguments": dict(arguments)} | {"name": str(name), "parameters": dict(arguments)}:
            return Call(name, arguments)
    raise ValueError("this JSON is no call")


def _read_json(text: str, start: int) -> tuple[list[Call], int]:
    value, end = json.JSONDecoder().raw_decode(text, _after(text, start))
    return [_call_of(item) for item in (value if isinstance(value, list) and value else [value])], end


def _read_hermes(text: str, start: int) -> tuple[list[Call], int]:
    """<tool_call>{"name": "f", "arguments": {}}</tool_call>"""
    calls, end = _read_json(text, start)
    return calls, _after(text, end, "</tool_call>")


def _read_mistral(text: str, start: int) -> tuple[list[Call], int]:
    """[TOOL_CALLS][{"name": "f", "arguments": {}}], or in later models [TOOL_CALLS]f[ARGS]{}"""
    if not (named := NAME_BEFORE_ARGUMENTS.match(text, _after(text, start))):
        return _read_json(text, start)
    arguments, end = json.JSONDecoder().raw_decode(text, named.end())
    return [_call_of({"name": named[1], "arguments": arguments})], end


def _read_bare(text: str, start: int) -> tuple[list[Call], int]:
    """The whole answer is {"name": "f", "parameters": {}}, or several of those separated by semicolons."""
    calls: list[Call] = []
    end = _after(text, start, "<|python_tag|>")
    while end < len(text) or not calls:
        found, end = _read_json(text, end)
        calls, end = calls + found, _after(text, end, ";")
    return calls, end


class Syntax(NamedTuple):
    marker: str | None  # that starts a call. With none, calls are the whole answer.
    read: Reader


HERMES = Syntax("<tool_call>", _read_hermes)
MISTRAL = Syntax("[TOOL_CALLS]", _read_mistral)
BARE = Syntax(None, _read_bare)  # Llama 3's, and what a schema makes any model write


def syntax_of(template: str) -> Syntax | None:
    if "<tool_call>" in template:
        return None if "<function=" in template or "<arg_key>" in template else HERMES  # those have XML within
    if "[TOOL_CALLS]" in template:
        return MISTRAL
    return BARE if "<|start_header_id|>" in template and "ipython" in template else None


class CallParser:
    """It holds back all from the first possible call on. What turns out to be no acceptable call stays text."""

    def __init__(self, syntax: Syntax, accepts: Callable[[Call], bool]) -> None:
        self._syntax, self._accepts = syntax, accepts
        self._held = ""
        self._is_plain = self._is_in_calls = False

    def add(self, text: str) -> str:
        """The text that is certainly no part of a call."""
        if self._is_plain:
            return text
        self._held += text
        if self._is_in_calls:
            return ""
        count = self._count_plain()
        text, self._held = self._held[:count], self._held[count:]
        return text

    def _count_plain(self) -> int:
        """White space before a call belongs to the call."""
        held, marker = self._held, self._syntax.marker
        if marker is None:
            self._is_in_calls = held.lstrip().startswith(("{", "<|python_tag|>"))
            self._is_plain = not self._is_in_calls and not "<|python_tag|>".startswith(held.lstrip())
            return len(held) if self._is_plain else 0
        self._is_in_calls = marker in held
        start = held.find(marker) if self._is_in_calls else held.rfind(marker[0])
        if start < 0 or not marker.startswith(held[start : start + len(marker)]):
            start = len(held)
        return len(held[:start].rstrip())

    def finish(self) -> tuple[str, list[Call]]:
        """The rest of the text, and the calls."""
        held, marker = self._held, self._syntax.marker
        if marker is None:
            calls, _ = self._calls_at(0)
            return "" if calls else held, calls
        text, calls, position = "", [], 0
        while (start := held.find(marker, position)) >= 0:
            found, end = self._calls_at(start + len(marker))
            text += held[position:start].rstrip() if found else held[position:end]
            calls, position = calls + found, end
        return text + held[position:], calls

    def _calls_at(self, start: int) -> tuple[list[Call], int]:
        try:
            calls, end = self._syntax.read(self._held, start)
            json.dumps(calls, allow_nan=False, ensure_ascii=False).encode()  # Python reads more than JSON allows
        except (ValueError, RecursionError):
            return [], start
        return (calls, end) if all(map(self._accepts, calls)) else ([], start)
