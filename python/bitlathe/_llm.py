"""`bl.LLM`. The engine is in C++, and this adds the text."""

import operator
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple, SupportsIndex

from bitlathe import _core
from bitlathe._arrays import DeviceArray, device_name, to_numpy
from bitlathe._checkpoint import AnyPath, Patterns, Size, located, patterns
from bitlathe.errors import Error, InvalidType, InvalidValue
from bitlathe.text._detokenizer import Detokenizer
from bitlathe.text._tokenizer import FILES, Tokenizer

Prompt = str | Iterable[SupportsIndex]
Stops = str | int | Iterable[str | int] | None


class LogProbabilities(NamedTuple):
    chosen: float
    likeliest: dict[int, float]  # by token, from the likeliest on


@dataclass
class Completion:
    """New tokens, and their text if the model has a tokenizer. `finish_reason` is "stop", "length" or None."""

    text: str | None = None
    tokens: list[int] = field(default_factory=list)
    finish_reason: str | None = None
    logprobs: list[LogProbabilities] | None = None


def _ids(tokens: Any) -> tuple[int, ...]:
    try:
        if isinstance(tokens, bytes | bytearray):
            raise TypeError("it is bytes")
        return tuple(map(operator.index, tokens.tolist() if hasattr(tokens, "tolist") else tokens))
    except TypeError as error:
        raise InvalidType(f"a prompt must be text, or a flat sequence of token ids: {error}") from None


def _refuse(**given: object) -> None:
    for name, value in given.items():
        if value is not None and value is not False:
            raise InvalidValue(f"{name} is {value!r}, but the engine does not support {name} yet; leave it out")


class _Request:
    def __init__(self, handle: object, text: Detokenizer | None, has_logprobs: bool) -> None:
        self.handle, self._text, self._has_logprobs = handle, text, has_logprobs

    def piece(self, tokens: Sequence[int], scores: Sequence[Any], reason: str | None) -> Completion:
        text, count = None, len(tokens)
        if self._text is not None:
            text, used = self._text.add(tokens[:-1] if reason == "stop" else tokens, reason is not None)
            if self._text.has_stopped:
                count, reason = used, "stop"
        logprobs = [LogProbabilities(chosen, dict(likeliest)) for chosen, likeliest in scores[:count]]
        return Completion(text, list(tokens[:count]), reason, logprobs if self._has_logprobs else None)


class LLM:
    """A language model, from a folder, a GGUF file or a name on the hub. Calls from several threads are batched."""

    def __init__(
        self,
        path: AnyPath,
        device: Any = None,
        *,
        weights: str | None = None,
        context: int | None = None,
        activations: str | None = "auto",
        kv_cache: str | None = None,
        batch_invariant: bool = False,
        draft: AnyPath | None = None,
        memory_limit: Size = None,
        cache_limit: Size = None,
        ignore: Patterns = (),
        progress: Callable[[int, int], object] | None = None,
    ) -> None:
        _refuse(kv_cache=kv_cache, batch_invariant=batch_invariant, draft=draft, memory_limit=memory_limit)
        found = located(path, ("*.safetensors", "*.json", *FILES))
        self.device: str
        self.vocabulary: int
        self.context: int
        with ThreadPoolExecutor(1) as beside:
            tokenizer = beside.submit(Tokenizer, found)
            self._handle, self.device, self.vocabulary, self.context, self._bytes_read = _core.open_llm(
                found,
                None if device is None else device_name(device),
                weights,
                context,
                "float32" if activations is None else activations,
                None if cache_limit is None else str(cache_limit),
                patterns(ignore),
                progress,
            )
        self._path = os.fsdecode(path)
        self._tokenizer: Tokenizer | None = None
        try:
            self._tokenizer = tokenizer.result()
        except Error as error:
            self._no_tokenizer = type(error), f"text needs a tokenizer, and token ids do not: {error}"

    def __repr__(self) -> str:
        return f"LLM({self._path!r}, device={self.device!r}, context={self.context})"

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            kind, reason = self._no_tokenizer
            raise kind(reason)
        return self._tokenizer

    def logits(self, tokens: Prompt) -> Any:
        """float32 [len(tokens), vocabulary]. Row i is for the token that follows tokens[i]."""
        return to_numpy(DeviceArray(_core.llm_logits(self._handle, self._encoded(tokens))))

    def generate(self, prompt: Prompt, max_tokens: int = 256, *more: Any, **options: Any) -> Completion:
        """Continues text or token ids. The options are those of `generate_batch`."""
        return self.generate_batch([prompt], max_tokens, *more, **options)[0]

    def generate_batch(self, prompts: Iterable[Prompt], *more: Any, **options: Any) -> list[Completion]:
        """A completion for each prompt. Options that are left at None follow the checkpoint's own settings.

        They are max_tokens, temperature, top_k, top_p, min_p, seed, stop, ignore_eos and logprobs, and by name also
        repetition_penalty, presence_penalty and frequency_penalty.
        """
        if isinstance(prompts, str) or not isinstance(prompts, Iterable):
            raise InvalidType(f"prompts must be a list of prompts, not {type(prompts).__name__}")
        return self._completed(*self._submit([self._encoded(prompt) for prompt in prompts], True, *more, **options))

    def stream(self, prompt: Prompt, *more: Any, **options: Any) -> Iterator[Completion]:
        """The completion in pieces, of which the last has the finish reason. Dropping the iterator cancels the rest."""
        return self._pieces(self._submit([self._encoded(prompt)], True, *more, **options)[0][0])

    def chat(
        self, messages: Any, *more: Any, stream: bool = False, template_variables: Any = None, **options: Any
    ) -> Any:
        """The assistant's next message, through the model's own template. With `stream`, in pieces."""
        prompt = tuple(self.tokenizer.encode_chat(messages, **(template_variables or {})))
        requests, has_strings = self._submit([prompt], False, *more, **options)
        return self._pieces(requests[0]) if stream else self._completed(requests, has_strings)[0]

    def _encoded(self, prompt: Prompt) -> tuple[int, ...]:
        return tuple(self.tokenizer.encode(prompt)) if isinstance(prompt, str) else _ids(prompt)

    def _submit(
        self,
        prompts: list[tuple[int, ...]],
        continues: bool,
        /,
        max_tokens: int = 256,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        seed: int | None = None,
        stop: Stops = (),
        ignore_eos: bool = False,
        logprobs: int | None = None,
        schema: Any = None,
        *,
        repetition_penalty: float | None = None,
        presence_penalty: float = 0,
        frequency_penalty: float = 0,
    ) -> tuple[list[_Request], bool]:
        """The requests, and whether their text decides where they stop."""
        _refuse(schema=schema)
        stops = (
            list(stop) if isinstance(stop, Iterable) and not isinstance(stop, str) else [] if stop is None else [stop]
        )
        strings = [item for item in stops if isinstance(item, str)]
        if "" in strings:
            raise InvalidValue("a stop string is empty, and would end every text at once")
        tokens = [item for item in stops if not isinstance(item, str)]
        tokenizer = self.tokenizer if strings else self._tokenizer
        if tokenizer is not None and not ignore_eos:
            tokens += [token for token in tokenizer._ends if token < self.vocabulary]
        sampling = (temperature, top_k, top_p, min_p, repetition_penalty, presence_penalty, frequency_penalty, seed)
        options = (max_tokens, *sampling, tuple(tokens), ignore_eos, logprobs)
        handles = _core.llm_submit(self._handle, tuple(prompts), options)
        texts = [
            tokenizer and Detokenizer(tokenizer._decode_generated, strings, prompt[-1:] if continues else ())
            for prompt in prompts
        ]
        return [_Request(*both, logprobs is not None) for both in zip(handles, texts, strict=True)], bool(strings)

    def _take(self, requests: Sequence[_Request], until_all_finish: bool) -> list[Completion]:
        taken = _core.llm_take(self._handle, tuple(request.handle for request in requests), until_all_finish)
        return [request.piece(*fresh) for request, fresh in zip(requests, taken, strict=True)]

    def _completed(self, requests: list[_Request], has_strings: bool) -> list[Completion]:
        pieces: dict[_Request, list[Completion]] = {request: [] for request in requests}
        try:
            while requests:
                for request, piece in zip(requests, self._take(requests, not has_strings), strict=True):
                    if piece.tokens or piece.finish_reason:
                        pieces[request].append(piece)
                    if piece.finish_reason:
                        request.handle = None  # which cancels it, if a stop string has ended it
                requests = [request for request in requests if request.handle is not None]
        finally:
            for request in requests:
                request.handle = None
        return [_joined(parts) for parts in pieces.values()]

    def _pieces(self, request: _Request) -> Iterator[Completion]:
        try:
            while request.handle is not None:
                (piece,) = self._take([request], False)
                if piece.finish_reason:
                    request.handle = None
                yield piece
        finally:
            request.handle = None


def _joined(pieces: list[Completion]) -> Completion:
    last = pieces[-1]
    return Completion(
        None if last.text is None else "".join(piece.text or "" for piece in pieces),
        [token for piece in pieces for token in piece.tokens],
        last.finish_reason,
        None if last.logprobs is None else [scores for piece in pieces for scores in piece.logprobs or ()],
    )
