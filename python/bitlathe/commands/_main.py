"""Parses a subcommand's words, runs it, and turns each way that it can end into an exit status."""

import argparse
import importlib
import io
import os
import signal
import sys
from typing import NoReturn

from bitlathe.commands._terminal import note, show_status
from bitlathe.errors import Error


def _end_by(number: signal.Signals) -> NoReturn:
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    sys.exit(128 + number)  # it is blocked


def run(words: list[str]) -> None:
    # Nothing here needs undoing, and a KeyboardInterrupt would wait for the hub's threads to finish their downloads.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    command = importlib.import_module(f"bitlathe.commands.{words[0]}")
    try:
        if words[0] == "quantize":
            command.start(words[1:])
        parser = argparse.ArgumentParser(f"bitlathe {words[0]}", description=command.__doc__, allow_abbrev=False)
        parser.add_argument("--json", action="store_true", help="Print JSON for programs")
        command.add_arguments(parser)
        command.run(parser.parse_args(words[1:]))
    except KeyboardInterrupt:
        _end_by(signal.SIGINT)
    except BrokenPipeError:
        show_status("")
        _end_by(signal.SIGPIPE)
    except (Error, OSError, MemoryError) as error:
        note(f"bitlathe: {str(error) or 'out of memory'}")
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python tries again at exit what could not be written
        sys.exit(1)
