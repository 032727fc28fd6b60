"""Who may use the server.

Any web page can make a browser send requests to loopback. Its Origin header gives it away, or its Host header if it
has pointed its own name at loopback (DNS rebinding).
"""

import hashlib
import hmac
import ipaddress
import re
from dataclasses import dataclass, field

from bitlathe.serve._errors import ApiError
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

OPEN_PATHS = ("/", "/page.js", "/health")  # need no key
HOST_AND_PORT = re.compile(r"(?:\[([^\]]+)\]|([^:]+))(?::\d+)?")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _digest(key: str) -> bytes:
    """To compare digests hides the key's length too."""
    return hashlib.sha256(key.encode()).digest()


@dataclass(frozen=True)
class Access:
    key: str | None = field(default=None, repr=False)
    hosts: tuple[str, ...] | None = ()  # in lower case, beside loopback's; None allows all
    origins: tuple[str, ...] = ()  # in lower case, beside the server's own

    def check_host(self, headers: Headers) -> None:
        parts = HOST_AND_PORT.fullmatch(host := headers.get("host", "").lower())
        name = parts[1] or parts[2] if parts else ""
        if self.hosts is not None and name not in self.hosts and not is_loopback(name):
            raise ApiError(f"the Host {host!r} is not this server's name; add it with --allow-host", status=403)

    def check_origin(self, headers: Headers) -> None:
        origin, host = headers.get("origin"), headers.get("host", "").lower()
        if origin is not None and origin.lower() not in (f"http://{host}", f"https://{host}", *self.origins):
            raise ApiError(f"the Origin {origin!r} is another site; add it with --allow-origin", status=403)

    def check_key(self, headers: Headers) -> None:
        if self.key is None:
            return
        scheme, _, given = headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not hmac.compare_digest(_digest(given.strip()), _digest(self.key)):
            message = "the API key is missing or wrong; send it as 'Authorization: Bearer KEY'"
            raise ApiError(message, status=401, code="invalid_api_key")


class Guard:
    """ASGI middleware. It answers before any of the body is read."""

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._access = app, access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        try:
            self._access.check_host(headers)
            self._access.check_origin(headers)
            if scope["path"] not in OPEN_PATHS:
                self._access.check_key(headers)
        except ApiError as error:
            await error.response()(scope, receive, send)
        else:
            await self._app(scope, receive, send)
