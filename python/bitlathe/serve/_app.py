"""The routes."""

import time
from importlib import resources

from bitlathe.serve import _prompts
from bitlathe.serve._access import Access, Guard
from bitlathe.serve._bodies import ChatBody, CompletionBody
from bitlathe.serve._completions import Endpoint, Service
from bitlathe.serve._errors import ApiError
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; connect-src 'self'; style-src 'unsafe-inline'; "
    "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
}


def _file(path: str, name: str, media_type: str) -> Route:
    content = resources.files("bitlathe.serve").joinpath(name).read_bytes()

    async def page(_: Request) -> Response:
        return Response(content, headers=PAGE_HEADERS, media_type=media_type)

    return Route(path, page)


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, ApiError):
        return error.response()
    if not isinstance(error, HTTPException):  # uvicorn logs it
        return ApiError(f"the server failed with {type(error).__name__}", status=500).response()
    response = ApiError(f"{request.method} {request.url.path}: {error.detail}", status=error.status_code).response()
    response.headers.update(error.headers or {})
    return response


def application(service: Service, access: Access) -> Starlette:
    card = {"id": service.name, "object": "model", "created": int(time.time()), "owned_by": "bitlathe"}
    card["max_model_len"] = service.llm.context  # as vLLM names it
    service.metrics.sequences.set_function(lambda: service.sequences)

    async def models(_: Request) -> Response:
        return JSONResponse({"object": "list", "data": [card]})

    async def model(request: Request) -> Response:
        service.check_model(request.path_params["name"])
        return JSONResponse(card)

    async def health(_: Request) -> Response:
        return JSONResponse({"status": "ok"})

    def metrics(_: Request) -> Response:  # in a worker thread, as it takes the engine's lock
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    routes = [
        Route("/v1/chat/completions", Endpoint(service, ChatBody, _prompts.for_chat), methods=["POST"]),
        Route("/v1/completions", Endpoint(service, CompletionBody, _prompts.for_completion), methods=["POST"]),
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", model),
        Route("/health", health),
        Route("/metrics", metrics),
        _file("/", "page.html", "text/html"),
        _file("/page.js", "page.js", "text/javascript"),
    ]
    # A browser's preflight request has no key, so it is answered before the guard.
    cors = Middleware(CORSMiddleware, access.origins, allow_methods=["GET", "POST"], allow_headers=["*"])
    return Starlette(
        routes=routes,
        middleware=[*([cors] if access.origins else []), Middleware(Guard, access)],
        exception_handlers=dict.fromkeys((ApiError, HTTPException, Exception), _error_response),
    )
