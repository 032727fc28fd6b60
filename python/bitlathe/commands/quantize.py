"""Does for the C++ `quantize` what takes Python's libraries: it fetches a model, and tokenizes a text."""

import os
from typing import NoReturn

from bitlathe._checkpoint import WEIGHT_FILES, located
from bitlathe.commands import PROGRAM
from bitlathe.commands._loading import check_text_libraries
from bitlathe.errors import InvalidValue
from bitlathe.text._files import opened
from bitlathe.text._tokenizer import Tokenizer

FLAGS = ("--", "--json", "--force", "--no-search", "--no-calibration")
COMPANIONS = ("*.txt", "*.model", "*.jinja", "*.tiktoken", "LICEN[CS]E*", "NOTICE*")
LONGEST_TEXT = 1 << 22  # characters, which is more than the most tokens that calibration takes


def _places(words: list[str]) -> tuple[int | None, int | None]:
    """Of the source, and of --calibration."""
    operands, calibration, is_value = [], None, False
    for place, word in enumerate(words):
        if not is_value and word.partition("=")[0] == "--calibration":
            calibration = place
        if not is_value and not word.startswith("-"):
            operands.append(place)
        is_value = not is_value and (word == "-o" or (word.startswith("--") and "=" not in word and word not in FLAGS))
    return operands[0] if operands else None, calibration


def _file_of_ids(model: str, path: str) -> str:
    """The file is in memory, and the program inherits its descriptor."""
    check_text_libraries()
    with opened(path) as file:
        text = file.read(LONGEST_TEXT)
    ids = Tokenizer(model).encode(text, add_special=False)
    descriptor = os.memfd_create("tokens", 0)
    with open(descriptor, "w", closefd=False) as file:
        file.write(" ".join(map(str, ids)))
    return f"/proc/self/fd/{descriptor}"


def start(words: list[str]) -> NoReturn:
    source, calibration = _places(words)
    if source is not None and not {"-h", "--help"} & set(words):
        words[source] = os.fsdecode(located(words[source], (*WEIGHT_FILES, *COMPANIONS)))
        if calibration is not None:
            if rival := {"--no-calibration", "--no-search", "--calibration-ids"} & {w.split("=")[0] for w in words}:
                raise InvalidValue(f"--calibration excludes {min(rival)}")
            model = words[source]
            words[calibration : calibration + 1] = words[calibration].split("=", 1)
            if calibration + 1 < len(words):  # or else the program says that the file is missing
                words[calibration : calibration + 2] = "--calibration-ids", _file_of_ids(model, words[calibration + 1])
    os.execv(PROGRAM, ["bitlathe", "quantize", *words])
