"""Failures in OpenAI's shape."""

import logging
from typing import Any

from bitlathe.errors import Error
from starlette.responses import JSONResponse

TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error", 500: "server_error"}
HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class ApiError(Exception):
    """`param` is the field at fault, and `code` is what OpenAI's clients look for."""

    def __init__(self, message: str, param: str | None = None, *, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.param, self.status, self.code = param, status, code

    def body(self) -> dict[str, Any]:
        kind = TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> JSONResponse:
        return JSONResponse(self.body(), self.status, HEADERS.get(self.status))


def server_error(cause: BaseException) -> ApiError:
    """Only the engine's own messages are meant for clients."""
    is_ours = isinstance(cause, Error)
    logging.getLogger("uvicorn.error").error("a request failed: %s", cause, exc_info=None if is_ours else cause)
    return ApiError(str(cause) if is_ours else f"the server failed with {type(cause).__name__}", status=500)
