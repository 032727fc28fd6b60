"""Fetches and loads a model, and shows how far that has come."""

import importlib.util
import os
import time
from typing import Any

from bitlathe._llm import LLM
from bitlathe.commands._terminal import note, show_status
from bitlathe.errors import SystemFailure

INSTALL = "install bitlathe with its extra 'text', or run: pip install tokenizers jinja2 huggingface_hub"
BAR_WIDTH = 30


def check_text_libraries() -> None:
    """Before the download and the load, which can take minutes."""
    if missing := [name for name in ("tokenizers", "jinja2") if importlib.util.find_spec(name) is None]:
        raise SystemFailure(f"text needs {' and '.join(missing)}; {INSTALL}")


def _show_progress(done: int, total: int) -> None:
    bar = "#" * (done * BAR_WIDTH // max(total, 1))
    show_status(f"Loading [{bar:{BAR_WIDTH}}] {done / 1e6:.0f}/{total / 1e6:.0f} MB")


def load(path: str, **options: Any) -> LLM:
    os.environ.setdefault("TQDM_DELAY", "1")  # in seconds: the hub's bars are for downloads, not for cached files
    start = time.perf_counter()
    try:
        llm = LLM(path, progress=_show_progress, **options)
    except SystemFailure as error:
        if isinstance(error.__cause__, ImportError):
            raise SystemFailure(f"{error}; {INSTALL}") from None
        raise
    note(f"Loaded {path} on {llm.device} in {time.perf_counter() - start:.1f} s")
    return llm
