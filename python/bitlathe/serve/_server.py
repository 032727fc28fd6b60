"""The socket, and uvicorn on it."""

import contextlib
import socket
from collections.abc import Iterator

import uvicorn
from bitlathe._llm import LLM
from bitlathe.errors import InvalidValue, SystemFailure
from bitlathe.serve._access import Access, is_loopback
from bitlathe.serve._app import application
from bitlathe.serve._completions import Service
from bitlathe.serve._driver import Driver
from bitlathe.serve._metrics import Metrics

KEEP_ALIVE_SECONDS = 75  # longer than clients keep an idle connection, or they would send on one that is closing


def listen(host: str, port: int, has_key: bool) -> socket.socket:
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda item: item[0] != socket.AF_INET)
        if not has_key and not is_loopback(str(address[0])):
            raise InvalidValue(f"other machines can reach {host}, so it needs an API key; set BITLATHE_API_KEY")
        listener = socket.create_server(address, family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        raise SystemFailure(f"cannot listen on {host} port {port}: {error}; give another --host or --port") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it, and tokens are small
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


@contextlib.contextmanager
def server_for(llm: LLM, name: str, access: Access, max_body: int, max_queue: int) -> Iterator[uvicorn.Server]:
    """Its `run(sockets)` serves until a signal or `should_exit`, and then finishes the requests that it has."""
    metrics = Metrics(llm)
    with Driver(llm, metrics) as driver:
        app = application(Service(llm, name, driver, metrics, max_body, max_queue), access)
        config = uvicorn.Config(
            app,
            ws="none",
            lifespan="off",
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
        )
        yield uvicorn.Server(config)
