"""Hands over to the `bitlathe` command, which is a C++ program in this package."""

import os
import sys
from pathlib import Path

from bitlathe import _core


def main() -> None:
    os.execv(Path(_core.__file__).parent / "bin" / "bitlathe", ["bitlathe", *sys.argv[1:]])


if __name__ == "__main__":
    main()
