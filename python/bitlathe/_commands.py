"""`bl.record` and `bl.trace`."""

import atexit
import contextlib
import math
import os
import sys
import threading
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from typing import Any

from bitlathe import _core
from bitlathe._arrays import borrow, device_name, is_borrowed_in_place, is_torch, is_writable
from bitlathe._checkpoint import AnyPath, _encoded
from bitlathe.errors import Error, InvalidType, InvalidValue


class Event:
    """One submission. Dropping it cancels nothing."""

    def __init__(self, handle: object) -> None:
        self._handle = handle

    def wait(self, timeout: float | None = None) -> bool:
        """Whether the work was done within `timeout` seconds. Raises what it, or any that it came `after`, raised."""
        try:
            return _core.wait_for(self._handle, math.inf if timeout is None else timeout)
        finally:
            _pending.prune(self)

    def done(self) -> bool:
        return _core.describe_event(self._handle)[0]

    @property
    def elapsed_ms(self) -> float:
        """From the submission to its end, or to now."""
        return _core.describe_event(self._handle)[1]

    @property
    def missed_deadline(self) -> bool:
        return _core.describe_event(self._handle)[2]


class _Pending:
    """Keeps the arrays of submissions alive until they are done."""

    def __init__(self) -> None:
        self.forget()
        os.register_at_fork(after_in_child=self.forget)
        atexit.register(self.finish)

    def forget(self) -> None:
        self.lock = threading.RLock()
        self.all: OrderedDict[Event, object] = OrderedDict()

    def add(self, event: Event, arrays: object) -> None:
        with self.lock:
            self.prune()
            if self.all:  # so that one long wait holds up no others
                self.all.move_to_end(next(iter(self.all)))
            self.all[event] = arrays

    def prune(self, waited_for: Event | None = None) -> None:
        with self.lock:
            if waited_for is not None and waited_for.done():
                self.all.pop(waited_for, None)
            while self.all and next(iter(self.all)).done():
                self.all.popitem(last=False)

    def finish(self) -> None:
        for event in list(self.all):
            with contextlib.suppress(Error):
                event.wait()


_pending = _Pending()


def _binding(pair: Any) -> tuple[object, object, bool]:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise InvalidType("bind must be a list of pairs: a recorded array, and its replacement")
    if not all(map(is_borrowed_in_place, pair)):
        raise InvalidValue("an array in bind is a view whose bytes are swapped, negated or unevenly spaced")
    replacement = pair[1].detach() if is_torch(pair[1]) else pair[1]
    return borrow("a recorded array", pair[0]), borrow("its replacement", replacement), is_writable(replacement)


class Commands:
    """What `bl.record` has noted. It keeps its arrays and weights alive."""

    def __init__(self, device: Any) -> None:
        self.device = device_name(device)
        self._handle: object = None
        self._length = 0
        self._arrays: list[object] = []
        self._tensors: Any = None

    def __enter__(self) -> "Commands":
        if self._handle is not None:
            raise InvalidValue("this list is recorded already; make another with bl.record")
        self.device = _core.begin_recording(self.device, self._arrays)
        if sys.modules.get("torch") is not None:
            from bitlathe._recorded_tensors import RecordedTensors

            self._tensors = RecordedTensors().__enter__()
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        if self._tensors is not None:
            self._tensors.__exit__(None, None, None)
        if (ended := _core.end_recording(failure is None)) is not None:
            self._handle, self._length = ended

    def __len__(self) -> int:
        return self._length

    def __repr__(self) -> str:
        return f"Commands(device={self.device!r}, dispatches={self._length})"

    def _stream(self) -> int:
        torch, (kind, _, ordinal) = sys.modules.get("torch"), self.device.partition(":")
        if kind not in ("cuda", "hip") or torch is None or not torch.cuda.is_initialized():
            return 0
        return int(torch._C._cuda_getCurrentRawStream(int(ordinal)))

    def submit(
        self,
        priority: int = 0,
        deadline_ms: float | None = None,
        after: Event | Iterable[Event] | None = None,
        bind: Iterable[tuple[Any, Any]] | None = None,
    ) -> Event:
        """Queues the list and returns at once. The higher priority goes first, unless a deadline is at risk.

        `bind` has pairs of a recorded array, and one like it that takes its place this time.
        """
        if self._handle is None:
            raise InvalidValue("a list can be submitted once its `with` block has ended without an error")
        if self._tensors is not None:
            self._tensors.check_unchanged()
        events = () if after is None else tuple(after) if isinstance(after, Iterable) else (after,)
        if not all(isinstance(event, Event) for event in events):
            raise InvalidType("after must be an event from `submit`, or a list of them")
        bindings, handles = tuple(map(_binding, () if bind is None else bind)), tuple(event._handle for event in events)
        event = Event(_core.submit(self._handle, priority, deadline_ms, handles, bindings, self._stream()))
        _pending.add(event, (self, bindings))
        return event


def record(device: Any = "cpu") -> Commands:
    """In a `with` block, this thread's matmuls, kernels and models are checked and noted, but not run."""
    return Commands(device)


@contextlib.contextmanager
def trace(path: AnyPath) -> Iterator[None]:
    """Writes what the queues and the tiers do during a `with` block, as a file that Perfetto opens."""
    _core.start_timeline(_encoded(path))
    try:
        yield
    finally:
        _core.finish_timeline()
