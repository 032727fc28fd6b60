"""The way of one completion request, from its body to its last byte, within the server's limits."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Coroutine, Iterator
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any, Generic

from bitlathe._llm import LLM, _Request
from bitlathe.errors import Error, InvalidType, InvalidValue
from bitlathe.serve._bodies import AnyBody, parse
from bitlathe.serve._driver import Driver, Job
from bitlathe.serve._errors import ApiError, server_error
from bitlathe.serve._metrics import Metrics
from bitlathe.serve._prompts import Work
from bitlathe.serve._replies import Reply
from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

BODY_SECONDS = 60  # or a client that stalls would hold up a shutdown
CLIENT_LEFT = 499  # nginx's status, for the metrics alone


@dataclass
class Service:
    """What the endpoints share. Only the event loop changes it."""

    llm: LLM
    name: str
    driver: Driver
    metrics: Metrics
    max_body: int  # in bytes
    max_queue: int  # in sequences, running or waiting
    sequences: int = 0

    def check_model(self, asked: str | None) -> None:
        if asked not in (None, "", self.name, PurePath(self.name).name):
            message = f"there is no model {asked!r} here; this server has {self.name!r}"
            raise ApiError(message, "model", status=404, code="model_not_found")

    @contextlib.contextmanager
    def room_for(self, sequences: int) -> Iterator[None]:
        limit = f"the server's --max-queue is {self.max_queue}"
        if sequences > self.max_queue:
            raise ApiError(f"n times the prompts makes {sequences} sequences, but {limit}", "n")
        if self.sequences + sequences > self.max_queue:
            message = f"{self.sequences} sequences run or wait, and {limit}; try again later"
            raise ApiError(message, status=429, code="queue_full")
        self.sequences += sequences
        try:
            yield
        finally:
            self.sequences -= sequences


async def _read(request: Request, limit: int) -> bytes:
    too_large = ApiError(f"the body has more than the server's --max-body of {limit} bytes", status=413)
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    body = bytearray()
    async for part in request.stream():
        body += part
        if len(body) > limit:
            raise too_large
    return bytes(body)


async def _unless_client_leaves(sending: Coroutine[Any, Any, int], receive: Receive) -> int:
    """After the body, the only message that can come is the disconnect."""
    answer, disconnect = asyncio.create_task(sending), asyncio.ensure_future(receive())
    try:
        await asyncio.wait((answer, disconnect), return_when=asyncio.FIRST_COMPLETED)
        return answer.result() if answer.done() else CLIENT_LEFT
    finally:
        answer.cancel()
        disconnect.cancel()


@dataclass
class Endpoint(Generic[AnyBody]):
    """An ASGI application. Starlette's responses would not notice a client that leaves before the answer is whole."""

    service: Service
    kind: type[AnyBody]
    prepare: Callable[[LLM, AnyBody], Work]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        arrival, metrics = time.monotonic(), self.service.metrics
        try:
            body = await self._body_of(Request(scope, receive))
            with self.service.room_for(body.sequences):
                status = await self._answer(body, arrival, receive, send)
        except ClientDisconnect:
            status = CLIENT_LEFT
        except ApiError as error:
            status = error.status
            await error.response()(scope, receive, send)
        metrics.requests.labels(status).inc()
        if status == 200:
            metrics.request_seconds.observe(time.monotonic() - arrival)

    async def _body_of(self, request: Request) -> AnyBody:
        try:
            body = parse(self.kind, await asyncio.wait_for(_read(request, self.service.max_body), BODY_SECONDS))
        except asyncio.TimeoutError:
            raise ApiError(f"the body did not come within {BODY_SECONDS} seconds", status=408) from None
        self.service.check_model(body.model)
        return body

    def _submit(self, body: AnyBody) -> tuple[Work, list[_Request]]:
        llm = self.service.llm
        try:
            work = self.prepare(llm, body)
            prompts = [prompt for prompt in work.prompts for _ in range(work.n)]
            return work, llm._submit(prompts, work.max_tokens, work.options, starts_a_text=work.is_chat)
        except (InvalidValue, InvalidType) as error:
            raise ApiError(str(error)) from None
        except Error as error:
            raise server_error(error) from None

    async def _answer(self, body: AnyBody, arrival: float, receive: Receive, send: Send) -> int:
        service = self.service
        work, requests = await asyncio.to_thread(self._submit, body)
        job = Job(requests, body.stream, arrival)
        reply = Reply(service.llm, service.name, work, job)
        service.driver.start(job)
        try:
            usage = body.stream_options.include_usage
            sending = reply.send_stream(send, usage) if body.stream else reply.send_whole(send)
            return await _unless_client_leaves(sending, receive)
        finally:
            if job.unfinished:
                service.driver.cancel(job)
            service.metrics.prompt_tokens.inc(reply.prompt_tokens)
            service.metrics.cached_tokens.inc(reply.cached_tokens)
