"""The `bitlathe` command. Language models need Python for their text, and the rest is a C++ program."""

import os
import sys

from bitlathe.commands import PROGRAM, needs_python


def main() -> None:
    words = sys.argv[1:]
    if not needs_python(words):
        os.execv(PROGRAM, ["bitlathe", *words])
    from bitlathe.commands._main import run

    run(words)


if __name__ == "__main__":
    main()
