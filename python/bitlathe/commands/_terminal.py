"""Results go to standard output, and all else to standard error."""

import json
import re
import sys
from typing import Any

from bitlathe.errors import SystemFailure

CLEAR_LINE = "\r\033[K"
CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def write(text: str) -> None:
    """A model's text cannot move a terminal's cursor."""
    if sys.stdout is None:
        raise SystemFailure("cannot write to standard output, which is closed")
    try:
        print(CONTROL_CHARACTERS.sub("", text) if sys.stdout.isatty() else text, end="", flush=True)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise SystemFailure(f"cannot write to standard output: {error.strerror}") from None


def write_json(report: dict[str, Any], indent: int | None = 2) -> None:
    write(json.dumps(report, indent=indent) + "\n")


def show_status(line: str) -> None:
    """On a terminal, a line that the next one replaces. An empty one erases it."""
    if sys.stderr is not None and sys.stderr.isatty():
        print(CLEAR_LINE + line, end="", file=sys.stderr, flush=True)


def note(line: str, end: str = "\n") -> None:
    show_status("")
    if sys.stderr is not None:  # for `print`, None is standard output
        print(line, end=end, file=sys.stderr, flush=True)
