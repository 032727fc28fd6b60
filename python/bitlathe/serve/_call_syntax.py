"""How each family of models writes a tool call, and a parser that separates the calls from the text as it comes."""

import json
import re
from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

from bitlathe.text._detokenizer import certain_length
from bitlathe.text._reasoning import HARMONY_CALL, is_harmony

SPACE = re.compile(r"\s*")
NAME_BEFORE_ARGUMENTS = re.compile(r"([\w.-]+)(?:\[CALL_ID\]\w+)?\[ARGS\]\s*")

NAME_BEFORE_MESSAGE = re.compile(r"([\w.-]+)<\|message\|>\s*")
XML_FUNCTION = re.compile(r"\s*<function=([^<>\n]+)>")
XML_PARAMETER = re.compile(
    r"\s*<parameter=([^<>\n]+)>\n?(.*?)\n?</parameter>(?=\s*<(?:parameter=|/function>))", re.DOTALL
)
GEMMA_CALL = re.compile(r'\s*call:([\w.-]+)(\{(?:<\|"\|>(?:(?!<\|"\|>).)*<\|"\|>|[^<])*)(?:<tool_call\|>|$)', re.DOTALL)
GEMMA_PIECE = re.compile(r'<\|"\|>(.*?)<\|"\|>|(?<=[{,])\s*([^\s:,{}\[\]<"][^:,{}\[\]<"]*):|\bNone\b', re.DOTALL)
MOST_MALFORMED = 32  # calls in an answer, as each may be searched to the end
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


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


def _matched(pattern: re.Pattern[str], text: str, start: int) -> re.Match[str]:
    if match := pattern.match(text, start):
        return match
    raise ValueError("there is no call here")


def _read_named(text: str, named: re.Match[str]) -> tuple[list[Call], int]:
    arguments, end = json.JSONDecoder().raw_decode(text, named.end())
    return [_call_of({"name": named[1], "arguments": arguments})], end


def _read_harmony(text: str, start: int) -> tuple[list[Call], int]:
    """to=functions.f<|message|>{}"""
    return _read_named(text, _matched(NAME_BEFORE_MESSAGE, text, start))


def _read_xml(text: str, start: int) -> tuple[list[Call], int]:
    """<tool_call><function=f><parameter=a>text</parameter></function></tool_call>"""
    named = _matched(XML_FUNCTION, text, start)
    arguments, end = {}, named.end()
    while not text.startswith("</function>", _after(text, end)):
        parameter = _matched(XML_PARAMETER, text, end)
        arguments[parameter[1]], end = parameter[2], parameter.end()
    return [Call(named[1], arguments)], _after(text, _after(text, end, "</function>"), "</tool_call>")


def _read_gemma(text: str, start: int) -> tuple[list[Call], int]:
    """<|tool_call>call:f{a:<|"|>text<|"|>,b:[1]}<tool_call|>"""

    def as_json(piece: re.Match[str]) -> str:
        return f"{json.dumps(piece[2].strip())}:" if piece[2] else json.dumps(piece[1])

    call = _matched(GEMMA_CALL, text, start)
    return [_call_of({"name": call[1], "arguments": json.loads(GEMMA_PIECE.sub(as_json, call[2]))})], call.end()


def _types_of(schema: Any, root: Any, seen: set[str]) -> set[str]:
    """The JSON types that a schema names. Of its constants, only strings and null matter here."""
    if not isinstance(schema, dict):
        return set()
    lists = {key: value if isinstance(value, list) else [value] for key, value in schema.items()}
    constants = lists.get("enum", []) + lists.get("const", [])
    types = {"string" if isinstance(each, str) else "null" if each is None else "other" for each in constants}
    choices = [choice for key in ("anyOf", "oneOf", "allOf") for choice in lists.get(key, [])]
    if isinstance(target := schema.get("$ref"), str) and target not in seen:
        seen.add(target)
        choices.append(reduce(_member, target.split("/")[1:], root))
    return types.union(map(str, lists.get("type", [])), *(_types_of(choice, root, seen) for choice in choices))


def _member(schema: Any, key: str) -> Any:
    return schema.get(key) if isinstance(schema, dict) else None


def _typed(text: str, key: str, parameters: Any) -> Any:
    """XML writes 3 and "3" alike, so the parameter's schema decides."""
    types = _types_of(reduce(_member, ("properties", key), parameters), parameters, set())
    try:
        value = json.loads(PYTHON_WORDS.get(text.strip(), text))
    except ValueError:
        return text
    return text if "string" in types and not (value is None and "null" in types) else value


def _read_mistral(text: str, start: int) -> tuple[list[Call], int]:
    """[TOOL_CALLS][{"name": "f", "arguments": {}}], or in later models [TOOL_CALLS]f[ARGS]{}"""
    named = NAME_BEFORE_ARGUMENTS.match(text, _after(text, start))
    return _read_named(text, named) if named else _read_json(text, start)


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
XML = Syntax("<tool_call>", _read_xml)
GEMMA = Syntax("<|tool_call>", _read_gemma)
HARMONY = Syntax(HARMONY_CALL, _read_harmony)
BARE = Syntax(None, _read_bare)  # Llama 3's, and what a schema makes any model write


def syntax_of(template: str) -> Syntax | None:
    if is_harmony(template):
        return HARMONY
    if "<|tool_call>" in template:
        return GEMMA
    if "<tool_call>" in template:
        return XML if "<function=" in template else None if "<arg_key>" in template else HERMES
    if "[TOOL_CALLS]" in template:
        return MISTRAL
    return BARE if "<|start_header_id|>" in template and "ipython" in template else None


class CallParser:
    """It holds back all from the first possible call on. What turns out to be no acceptable call stays text."""

    def __init__(self, syntax: Syntax, accepts: Callable[[Call], bool], schemas: dict[str, Any] | None = None) -> None:
        """`schemas` has that of each function's parameters."""
        self._syntax, self._accepts, self._schemas = syntax, accepts, schemas or {}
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
        start = held.find(marker) if self._is_in_calls else certain_length(held, [marker])
        return len(held[:start].rstrip())

    def finish(self) -> tuple[str, list[Call]]:
        """The rest of the text, and the calls."""
        held, marker = self._held, self._syntax.marker
        if marker is None:
            calls, _ = self._calls_at(0)
            return "" if calls else held, calls
        text, calls, position, failures = "", [], 0, 0
        while failures < MOST_MALFORMED and (start := held.find(marker, position)) >= 0:
            found, end = self._calls_at(start + len(marker))
            text += held[position:start].rstrip() if found else held[position:end]
            calls, position, failures = calls + found, end, failures + (not found)
        return text + held[position:], calls

    def _calls_at(self, start: int) -> tuple[list[Call], int]:
        try:
            calls, end = self._syntax.read(self._held, start)
            for name, arguments in calls if self._syntax is XML else ():
                arguments.update({key: _typed(text, key, self._schemas.get(name)) for key, text in arguments.items()})
            json.dumps(calls, allow_nan=False, ensure_ascii=False).encode()  # Python reads more than JSON allows
        except (ValueError, RecursionError):
            return [], start
        return (calls, end) if all(map(self._accepts, calls)) else ([], start)
