"""Chat templates. They come from strangers' files, so they run in Jinja's sandbox, with limits on time and size."""

import contextlib
import json
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sized
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import Any, NoReturn

from bitlathe.errors import InvalidType, InvalidValue
from bitlathe.text._files import read_object, read_text
from jinja2 import TemplateError, TemplateSyntaxError, meta
from jinja2.compiler import CodeGenerator
from jinja2.ext import Extension
from jinja2.sandbox import ImmutableSandboxedEnvironment

ROLES = ("bos", "eos", "unk", "pad")
MOST_SECONDS = 5
MOST_CHARACTERS = 10_000_000  # over two million tokens
MOST_BITS = 100_000  # of a number


class _OverLimit(BaseException):
    """Jinja swallows an Exception while it folds constants."""


def _check_length(length: int) -> None:
    if length > MOST_CHARACTERS:
        raise _OverLimit(f"makes more than {MOST_CHARACTERS:,} characters")


@contextlib.contextmanager
def _time_limit() -> Iterator[None]:
    """A trace function, unlike an alarm, works in any thread."""
    deadline, earlier = time.monotonic() + MOST_SECONDS, sys.gettrace()

    def check(frame: Any, *_: object) -> Any:
        if time.monotonic() > deadline:
            raise _OverLimit(f"runs for more than {MOST_SECONDS} seconds")
        return check if frame.f_code.co_filename == "<template>" else None  # its lines, and others' calls alone

    sys.settrace(check)
    try:
        yield
    finally:
        sys.settrace(earlier)


class _Compiler(CodeGenerator):
    def visit_Concat(self, node: Any, frame: Any) -> None:
        """`a ~ b` goes through the environment's `concat`, as all output does."""
        self.write("environment.concat(map(str, (")
        for part in node.nodes:
            self.visit(part, frame)
            self.write(", ")
        self.write(")))")


class _Sandbox(ImmutableSandboxedEnvironment):
    """It checks the size of an operator's result beforehand, as the time limit cannot end one long operation."""

    code_generator_class = _Compiler
    intercepted_binops = frozenset(("+", "*", "**"))

    def concat(self, parts: Iterable[str]) -> str:
        kept, length = [], 0
        for part in parts:
            _check_length(length := length + len(part))
            kept.append(part)
        return "".join(kept)

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        a, b = (len(side) if isinstance(side, Sized) else side for side in (left, right))
        if isinstance(a, int) and isinstance(b, int):
            if isinstance(left, Sized) or isinstance(right, Sized):
                _check_length(a + b if operator == "+" else a * b)
            elif a.bit_length() * (b if operator == "**" else 1) > MOST_BITS:
                raise _OverLimit(f"makes a number of more than {MOST_BITS:,} bits")
        return super().call_binop(context, operator, left, right)


class _Generation(Extension):
    """`{% generation %}` marks what a trainer learns from, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _tojson(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _environment() -> _Sandbox:
    extensions: list[Any] = ["jinja2.ext.loopcontrols", _Generation]
    environment = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    environment.filters["tojson"] = _tojson
    environment.globals |= {
        "raise_exception": _raise_exception,
        "strftime_now": lambda form: f"{datetime.now():{form}}",
    }
    return environment


@lru_cache(8)
def _compiled(source: str) -> Any:
    return _environment().from_string(source)


def settings_beside(file: Path) -> dict[str, Any]:
    """The template and the tokens that it may name, from the files beside a tokenizer.json."""
    config: dict[str, Any] = {}
    for beside in (file.with_name("special_tokens_map.json"), file.with_name("tokenizer_config.json")):
        if beside.is_file():
            config |= {key: value for key, value in read_object(beside).items() if value is not None}
    jinja = file.with_name("chat_template.jinja")
    template = read_text(jinja) if jinja.is_file() else config.get("chat_template")
    named = {one["name"]: one["template"] for one in template} if isinstance(template, list) else {"default": template}
    tokens = {f"{role}_token": token for role in ROLES if (token := config.get(f"{role}_token")) is not None}
    tokens = {name: token["content"] if isinstance(token, dict) else token for name, token in tokens.items()}
    return tokens | {"chat_template": named.get("default"), "tool_use_template": named.get("tool_use")}


def _text_of(part: Any, number: int) -> str:
    if not isinstance(part, dict) or part.get("type") != "text" or not isinstance(part.get("text"), str):
        raise InvalidValue(
            f"message {number} has a part that is no {{'type': 'text', 'text': ...}}; only text is supported"
        )
    return str(part["text"])


def checked(messages: Any) -> list[dict[str, Any]]:
    """Each content becomes one string, so that no control token can be made of two parts."""
    if not isinstance(messages, list | tuple) or not messages:
        raise InvalidType("messages must be a list of at least one, such as [{'role': 'user', 'content': 'Hello'}]")
    found = []
    for number, message in enumerate(messages):
        if not isinstance(message, dict) or not isinstance(message.get("role"), str):
            raise InvalidType(f"message {number} must be a dictionary with a 'role' and a 'content'")
        content = message.get("content")
        if isinstance(content, list):
            content = "".join(_text_of(part, number) for part in content)
        if not isinstance(content, str) and not (content is None and message.get("tool_calls")):
            raise InvalidType(f"the content of message {number} must be a string, not {type(content).__name__}")
        found.append(message | {"content": content or ""})
    return found


def with_each_string(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {with_each_string(key, change): with_each_string(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [with_each_string(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def template_of(settings: dict[str, Any], has_tools: bool) -> str:
    """Some models have a second one for conversations with tools."""
    source = (has_tools and settings.get("tool_use_template")) or settings["chat_template"]
    if not isinstance(source, str):
        raise InvalidValue("the model has no chat template; use its instruction-tuned variant, or give it plain text")
    return source


@contextlib.contextmanager
def _running_template() -> Iterator[None]:
    try:
        with _time_limit():
            yield
    except _OverLimit as error:
        raise InvalidValue(f"the model's chat template {error}; shorten the messages, or mend the template") from None
    except TemplateSyntaxError as error:
        raise InvalidValue(f"the model's chat template has an error in line {error.lineno}: {error.message}") from None
    except Exception as error:  # a template can fail as any expression can
        raise InvalidValue(f"the model's chat template refuses these messages: {error}") from None


@lru_cache(8)
def variables_of(source: str) -> frozenset[str]:
    """Those that a template reads. Jinja folds constants to find them, so the limits apply."""
    with _running_template():
        return frozenset(meta.find_undeclared_variables(_environment().parse(source)))


def render(settings: dict[str, Any], variables: dict[str, Any]) -> str:
    source = template_of(settings, bool(variables.get("tools")))
    with _running_template():
        text = str(_compiled(source).render(settings | variables))
    if not text:
        raise InvalidValue("the model's chat template gives no text for these messages; mend the template")
    return text
