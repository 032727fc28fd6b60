"""Sends a job's answer: as one JSON object, or as server-sent events."""

import asyncio
import json
import secrets
import time

from bitlathe._llm import LLM, Completion
from bitlathe.serve._bodies import Object
from bitlathe.serve._choices import ChatChoice, TextChoice
from bitlathe.serve._driver import Job
from bitlathe.serve._errors import ApiError
from bitlathe.serve._prompts import Work
from starlette.types import Send

# In ASCII, as some clients end a line at U+2028.
_to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode

STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
]


def _event(value: Object) -> str:
    return f"data: {_to_json(value)}\n\n"


class Reply:
    def __init__(self, llm: LLM, model: str, work: Work, job: Job) -> None:
        self._work, self._job = work, job
        kind = ChatChoice if work.is_chat else TextChoice
        self._choices = [kind(llm, work, index) for index in range(len(job.requests))]
        chat_object = "chat.completion.chunk" if job.streams else "chat.completion"
        self._head = {
            "id": f"{'chatcmpl' if work.is_chat else 'cmpl'}-{secrets.token_hex(12)}",
            "object": chat_object if work.is_chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }

    @property
    def prompt_tokens(self) -> int:
        """A prompt counts once, however many choices it has."""
        return sum(map(len, self._work.prompts))

    @property
    def cached_tokens(self) -> int:
        return sum(choice.cached_tokens for choice in self._choices[:: self._work.n])

    def _usage(self) -> Object:
        new_tokens = sum(choice.tokens for choice in self._choices)
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": new_tokens,
            "total_tokens": self.prompt_tokens + new_tokens,
            "prompt_tokens_details": {"cached_tokens": self.cached_tokens},
        }

    async def send_whole(self, send: Send) -> int:
        """Gives the status. A failure is raised, as nothing has been sent by then."""
        pieces: list[list[Completion]] = [[] for _ in self._choices]
        while self._job.unfinished:
            for index, run in (await self._job.take()).items():
                pieces[index] += run

        def encoded() -> bytes:
            choices = [choice.whole(run) for choice, run in zip(self._choices, pieces, strict=True)]
            return _to_json(self._head | {"choices": choices, "usage": self._usage()}).encode()

        body = encoded() if self._work.options["logprobs"] is None else await asyncio.to_thread(encoded)
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": body})
        return 200

    async def send_stream(self, send: Send, includes_usage: bool) -> int:
        """Gives the status to count. The client has had its 200, so a failure is the last event."""
        await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
        head = self._head | {"usage": None} if includes_usage else self._head
        before = f'data: {_to_json(head)[:-1]},"choices":['  # what all chunks share is encoded once
        try:
            while self._job.unfinished:
                taken = (await self._job.take()).items()
                events = "".join([f"{before}{_to_json(self._choices[i].chunk(run))}]}}\n\n" for i, run in taken])
                await send({"type": "http.response.body", "body": events.encode(), "more_body": True})
        except ApiError as error:
            await send({"type": "http.response.body", "body": _event(error.body()).encode()})
            return error.status
        usage = _event(head | {"choices": [], "usage": self._usage()}) if includes_usage else ""
        await send({"type": "http.response.body", "body": f"{usage}data: [DONE]\n\n".encode()})
        return 200
