"""The subcommands that run a language model. Each module has `add_arguments(parser)` and `run(options)`.

`quantize` only prepares its words for the C++ program.
"""

from pathlib import Path

from bitlathe import _core

PROGRAM = Path(_core.__file__).parent / "bin" / "bitlathe"  # in C++, with all other subcommands and the list of them


def _has_operand(words: list[str]) -> bool:
    """Whether a word is neither an option of the C++ `bench` nor the value of one."""
    values_left = 0
    for word in words:
        if word.startswith("-"):
            is_complete = word in ("--", "--json", "--help", "-h", "--batch-invariant") or "=" in word
            is_list = word.startswith(("--shape", "--tokens", "-m"))
            values_left = len(words) if is_list else 0 if is_complete else 1
        elif (values_left := values_left - 1) < 0:
            return True
    return False


def needs_python(words: list[str]) -> bool:
    """`bench` with no model times matmuls."""
    name = words[0] if words else None
    return name in ("chat", "generate", "serve", "eval", "quantize") or (name == "bench" and _has_operand(words[1:]))
