"""New tokens as text, piece by piece."""

from collections.abc import Callable, Sequence

BROKEN = "\ufffd"  # what a character's first bytes decode to


class Detokenizer:
    """It holds back what may be the start of a character or of a stop string.

    A token's text can depend on the one before, as SentencePiece drops a first space. So each is decoded after its
    predecessors, and the first after `before`.
    """

    def __init__(self, decode: Callable[[Sequence[int]], str], stops: Sequence[str], before: Sequence[int]) -> None:
        self._decode, self._stops = decode, stops
        self._window = [] if BROKEN in decode(before) else list(before)
        self._fresh = len(self._window)  # where the tokens start whose text is not all known
        self._known = len(decode(self._window))  # how much of the window's text is
        self._held = ""
        self.has_stopped = False

    def add(self, tokens: Sequence[int], is_last: bool) -> tuple[str, int]:
        """The text that is now certain, and how many of the tokens came up to a stop string's end."""
        runs = [[token] for token in tokens] if self._stops else [list(tokens)]
        count = 0
        for run in runs or [[]]:
            count += len(run)
            self._held += self._characters(run, is_last and count == len(tokens))
            if starts := [start for stop in self._stops if (start := self._held.find(stop)) >= 0]:
                self.has_stopped = True
                return self._held[: min(starts)], count
        certain = len(self._held) - (0 if is_last else self._doubtful())
        text, self._held = self._held[:certain], self._held[certain:]
        return text, count

    def _characters(self, tokens: list[int], is_last: bool) -> str:
        self._window += tokens
        whole = self._decode(self._window)
        text = (whole if is_last else whole.rstrip(BROKEN))[self._known :]
        self._known += len(text)
        if text and not whole.endswith(BROKEN):
            self._window = self._window[self._fresh :]
            self._fresh, self._known = len(self._window), len(self._decode(self._window))
        return text

    def _doubtful(self) -> int:
        sizes = (
            size
            for stop in self._stops
            for size in range(1, min(len(stop), len(self._held) + 1))
            if self._held.endswith(stop[:size])
        )
        return max(sizes, default=0)
