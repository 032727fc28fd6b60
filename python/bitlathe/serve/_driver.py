"""The thread that runs the engine's steps, and hands their tokens to the event loop."""

import asyncio
import collections
import queue
import threading
import time
from collections.abc import Iterable

from bitlathe._llm import LLM, Completion, _Request
from bitlathe.serve._errors import server_error
from bitlathe.serve._metrics import Metrics

# The event loop needs the GIL for some tens of microseconds to send a chunk, and so does this thread between two steps.
# For each stream that it has woken, this thread waits so long before it wakes any again. Their tokens coalesce.
SECONDS_PER_CHUNK = 200e-6


class Job:
    """The sequences of one HTTP request. The event loop calls its methods, and the driver fills its inbox."""

    def __init__(self, requests: list[_Request], streams: bool, arrival: float) -> None:
        self.requests, self.streams = requests, streams
        self.arrival: float | None = arrival  # until its first token
        self.inbox: collections.deque[tuple[int, Completion | Exception]] = collections.deque()
        self.has_news = asyncio.Event()
        self.loop = asyncio.get_running_loop()
        self.unfinished = len(requests)

    async def take(self) -> dict[int, list[Completion]]:
        """Waits, and gives all that has come since the last call, by sequence. Raises the failure of any."""
        await self.has_news.wait()
        self.has_news.clear()
        pieces: dict[int, list[Completion]] = {}
        for _ in range(len(self.inbox)):
            index, piece = self.inbox.popleft()
            if isinstance(piece, Exception):
                raise server_error(piece)
            pieces.setdefault(index, []).append(piece)
            self.unfinished -= piece.finish_reason is not None
        return pieces


def _wake(jobs: Iterable[Job]) -> None:
    for job in jobs:
        job.has_news.set()


class Driver:
    """Its thread runs during a `with` block. Other threads reach it through `start` and `cancel` alone."""

    def __init__(self, llm: LLM, metrics: Metrics) -> None:
        self._llm, self._metrics = llm, metrics
        self._orders: queue.SimpleQueue[tuple[Job, bool] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._running: dict[_Request, tuple[Job, int]] = {}
        self._unsent: set[Job] = set()  # streams that have tokens, and were not woken yet
        self._next_send = 0.0

    def __enter__(self) -> "Driver":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._orders.put(None)
        self._thread.join()

    def start(self, job: Job) -> None:
        self._orders.put((job, True))

    def cancel(self, job: Job) -> None:
        self._orders.put((job, False))

    def _run(self) -> None:
        while True:
            while not self._running or not self._orders.empty():
                if (order := self._orders.get()) is None:
                    return
                self._obey(*order)
            self._step()

    def _obey(self, job: Job, starts: bool) -> None:
        for index, request in enumerate(job.requests):
            if starts:
                self._running[request] = job, index
            else:
                self._end(request)
        self._unsent.discard(job)

    def _end(self, request: _Request) -> None:
        self._running.pop(request, None)
        request.end()

    def _advance(self, requests: list[_Request]) -> Iterable[Completion | Exception | None]:
        try:
            return self._llm._advance(requests)
        except Exception as error:  # were this thread to die, every client would wait for ever
            return [error] * len(requests)

    def _step(self) -> None:
        requests, woken, tokens = list(self._running), set(), 0
        pieces, now = self._advance(requests), time.monotonic()
        for request, piece in zip(requests, pieces, strict=True):
            if piece is None:
                continue
            job, index = self._running[request]
            job.inbox.append((index, piece))
            if isinstance(piece, Exception) or piece.finish_reason is not None:
                self._end(request)
                woken.add(job)
            elif job.streams:
                self._unsent.add(job)
            if isinstance(piece, Completion):
                tokens += len(piece.tokens)
                if job.arrival is not None:
                    self._metrics.first_token_seconds.observe(now - job.arrival)
                    job.arrival = None
        self._metrics.generated_tokens.inc(tokens)
        if now >= self._next_send or not self._running:
            self._next_send = now + SECONDS_PER_CHUNK * len(self._unsent)
            woken, self._unsent = woken | self._unsent, set()
        if woken and not (loop := next(iter(woken)).loop).is_closed():
            loop.call_soon_threadsafe(_wake, woken)
