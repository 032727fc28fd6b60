"""Text as people save it: with any line ends, in UTF-8, or in UTF-16 with a byte-order mark."""

import codecs
import contextlib
import io
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from bitlathe.errors import InvalidValue, SystemFailure


def _name_of(path: str) -> str:
    return "standard input" if path == "-" else f"'{path}'"


@contextlib.contextmanager
def opened(path: str) -> Iterator[TextIO]:
    """The path "-" is standard input."""
    if path == "-" and sys.stdin is None:  # its descriptor may be another file's by now
        raise SystemFailure("cannot read standard input, which is closed")
    try:
        file = open(0 if path == "-" else os.path.expanduser(path), "rb", closefd=path != "-")  # noqa: SIM115
    except OSError as error:
        raise SystemFailure(f"cannot read {_name_of(path)}: {error.strerror}") from None
    is_utf16 = file.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    with io.TextIOWrapper(file, "utf-16" if is_utf16 else "utf-8-sig") as text:
        try:
            yield text
        except UnicodeDecodeError as error:
            raise InvalidValue(f"{_name_of(path)} is not text in {error.encoding.upper()}: {error.reason}") from None


def read_text(file: Path) -> str:
    with opened(str(file.absolute())) as text:
        return text.read()


def read_object(file: Path) -> dict[str, Any]:
    """Of a JSON file."""
    try:
        value = json.loads(read_text(file))
    except json.JSONDecodeError as error:
        raise InvalidValue(f"'{file}' is not JSON: {error}") from None
    if not isinstance(value, dict):
        raise InvalidValue(f"'{file}' must hold a JSON object")
    return value
