"""Serves a model through OpenAI's API, with a chat page. SIGTERM or Ctrl-C lets the running requests finish."""

import argparse
import gc
import importlib.util
import os
import re
import signal
import sys
from urllib.parse import urlsplit

from bitlathe.commands import _options
from bitlathe.commands._loading import load
from bitlathe.commands._terminal import note, write_json
from bitlathe.errors import InvalidValue, SystemFailure

LIBRARIES = ("uvicorn", "starlette", "pydantic", "prometheus_client", "llguidance", "tokenizers", "jinja2")
SWITCH_SECONDS = 0.0002  # how long the engine's thread may wait for the GIL. Python's 5 ms are several steps on a GPU.


def _port(word: str) -> int:
    if not word.strip().isdecimal() or int(word) > 65535:
        raise argparse.ArgumentTypeError(f"must be a whole number from 0 to 65535, not {word!r}")
    return int(word)


def _origin(word: str) -> str:
    if not re.fullmatch(r"[a-zA-Z][\w+.-]*://[^/*\s]+/?", word):
        raise argparse.ArgumentTypeError(f"must be like https://example.com or http://localhost:3000, not {word!r}")
    return word.lower().removesuffix("/")


def _host_name(word: str) -> str:
    if not re.fullmatch(r"[\w.-]+|\[?[0-9a-fA-F]*:[0-9a-fA-F]*:[0-9a-fA-F:.]*\]?", word):
        raise argparse.ArgumentTypeError(f"must be a name or an address, with no port, not {word!r}")
    return word.lower().strip("[]")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _options.add_model(parser)
    add = parser.add_argument_group("serving").add_argument
    add("--host", default="127.0.0.1", help="The address to listen on; any but loopback needs a key [%(default)s]")
    add("--port", type=_port, default=8000, metavar="N", help="0 takes a free one [%(default)s]")
    add("--name", help="The model's name in the API [MODEL]")
    add("--api-key", metavar="KEY", help="Require this key. BITLATHE_API_KEY does too, and is not shown by ps")
    host = "Another name that clients may call this server by, such as a proxy's"
    add("--allow-host", type=_host_name, action="append", default=[], metavar="NAME", help=host)
    origin = "Another site whose pages may use this server"
    add("--allow-origin", type=_origin, action="append", default=[], metavar="URL", help=origin)
    add("--max-body", type=_options.count, default=4 << 20, metavar="BYTES", help="The largest request [%(default)s]")
    queue = "The most sequences that run or wait [%(default)s]"
    add("--max-queue", type=_options.count, default=1024, metavar="N", help=queue)


def _key(options: argparse.Namespace) -> str | None:
    key: str | None = os.environ.get("BITLATHE_API_KEY") if options.api_key is None else options.api_key
    if key is not None and not re.fullmatch("[!-~]+", key):  # an empty one is likely a variable that was not set
        raise InvalidValue("the API key must be printable ASCII with no spaces, and cannot be empty")
    return key


def _name(model: str) -> str:
    """A URL may hold a password or a token."""
    return urlsplit(model).path.strip("/").rpartition("/")[2] or "model" if "://" in model else model


def run(options: argparse.Namespace) -> None:
    if missing := [name for name in LIBRARIES if importlib.util.find_spec(name) is None]:
        raise SystemFailure(f"serving needs {', '.join(missing)}; install bitlathe with its extra 'serve'")
    from bitlathe.serve._access import Access, is_loopback
    from bitlathe.serve._server import listen, server_for, url_of

    key, name = _key(options), options.name or _name(options.model)
    with listen(options.host, options.port, has_key=key is not None) as listener:  # before a load of minutes
        # Beyond loopback a machine has names that it does not know, and the key keeps out a page that rebinds one.
        checks_host = is_loopback(listener.getsockname()[0]) or options.allow_host
        hosts = (options.host.lower(), *options.allow_host) if checks_host else None
        access = Access(key, hosts, tuple(options.allow_origin))
        llm = load(options.model, **_options.loading(options))
        llm.generate(llm.tokenizer.encode("a")[:1] or [0], 2)  # fails now if there is no tokenizer
        llm._load_kernels()  # or a batch of a new size would hold up every client
        with server_for(llm, name, access, options.max_body, options.max_queue) as server:
            sys.setswitchinterval(SWITCH_SECONDS)
            gc.freeze()  # a full collection of all that was imported would stall every stream
            signal.signal(signal.SIGTERM, server.handle_exit)  # uvicorn raises it again at its end; this makes that a 0
            note(f"Serving {name} at {url_of(listener)}/v1, with a chat page at {url_of(listener)}/")
            if options.json:
                write_json({"url": url_of(listener), "model": name, "device": llm.device}, indent=None)
            server.run([listener])
