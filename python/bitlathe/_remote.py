"""A folder that fsspec reaches, as the core reads it. A failure comes back as text, and the core tries again."""

import math
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, TypeVar
from urllib.parse import unquote

from bitlathe.errors import InvalidValue, SystemFailure

Result = TypeVar("Result")
VERSIONS = (
    "ETag",
    "etag",
    "generation",
    "blob_id",
    "mtime",
    "LastModified",
    "Last-Modified",
    "created",
    "Content-MD5",
    "Digest",
)


def _patience() -> float:
    given = os.environ.get("BITLATHE_REMOTE_TIMEOUT") or "60"
    try:
        if 0 < (seconds := float(given)) < math.inf:
            return seconds
    except ValueError:
        pass
    raise InvalidValue(f"BITLATHE_REMOTE_TIMEOUT is {given!r} but must be a number of seconds above 0")


def _is_absent(error: FileNotFoundError) -> bool:
    """fsspec's HTTP raises it for any failure, with the real one as its cause."""
    cause = error.__cause__
    status = getattr(cause, "status", None) or getattr(getattr(cause, "response", None), "status_code", None)
    is_http = type(cause).__module__.startswith(("aiohttp", "asyncio", "builtins")) and cause is not None
    return status in (400, 401, 403, 404, 410) or not is_http or isinstance(cause, FileNotFoundError)


class Remote:
    """`url` is the folder's, and `name` that of the file that was asked for, if any."""

    def __init__(self, url: str) -> None:
        self._patience = _patience()
        if url.startswith("file://") and not os.path.lexists(url.removeprefix("file://")):
            url = unquote(url, errors="surrogateescape")  # as `Path.as_uri` writes it; fsspec takes it as it stands
        address, mark, query = url.partition("?") if url.startswith("http") else (url, "", "")
        is_file = address.lower().endswith((".safetensors", ".json", ".gguf"))
        self.url, _, self.name = address.rpartition("/") if is_file else (address.rstrip("/"), "", "")
        if url.startswith("file://") and not url.startswith("file:///"):
            raise InvalidValue(f"{url!r} must have a whole path, as in file:///data/model; or leave out file://")
        self._query = mark + query  # a signed link's, which no message shows
        try:
            import fsspec

            self._system, self._folder = fsspec.url_to_fs(self.url)
        except (ImportError, ValueError) as error:
            raise SystemFailure(f"cannot open {self.url!r}, which needs fsspec and its back end: {error}") from None

    def _in_time(self, step: Callable[[str], Result], name: str) -> Result | str:
        """fsspec has no timeout that all back ends take, so a call that stalls is left behind in its thread."""
        future: Future[Result | str] = Future()

        def run() -> None:
            try:
                future.set_result(step(f"{self._folder.rstrip('/')}/{name}{self._query}"))
            except Exception as error:  # each back end has its own kinds
                cause = error.__cause__ or error
                future.set_result(f"{type(cause).__name__}: {cause}".replace(self._query or "\0", ""))

        threading.Thread(target=run, daemon=True).start()
        return future.result() if wait([future], self._patience).done else f"it stalled for {self._patience:g} s"

    def _describe(self, path: str) -> tuple[int, str] | None:
        try:
            self._system.invalidate_cache(path)
            facts: dict[str, Any] = self._system.info(path)
        except FileNotFoundError as error:
            if _is_absent(error):
                return None
            raise
        if facts.get("size") is None:
            raise OSError("the server does not say how long it is")
        return int(facts["size"]), " ".join(str(facts[key]) for key in VERSIONS if facts.get(key) is not None)

    def find(self, name: str) -> tuple[int, str] | str | None:
        return self._in_time(self._describe, name)

    def read(self, name: str, start: int, size: int) -> bytes | str:
        return self._in_time(lambda path: bytes(self._system.cat_file(path, start=start, end=start + size)), name)
