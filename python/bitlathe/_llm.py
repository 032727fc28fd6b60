"""`bl.LLM`. The engine is in C++, and this adds the text."""

import enum
import functools
import inspect
import itertools
import operator
import os
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, SupportsIndex, TypedDict, TypeVar, cast, overload

from bitlathe import _core
from bitlathe._arrays import DeviceArray, device_name, to_numpy
from bitlathe._checkpoint import WEIGHT_FILES, AnyPath, Patterns, Size, located, patterns, reached
from bitlathe.errors import Error, InvalidType, InvalidValue
from bitlathe.text._detokenizer import Detokenizer, TokenBytes
from bitlathe.text._tokenizer import FILES, Tokenizer

if TYPE_CHECKING:
    from bitlathe.text._schema import Constraint, Schemas
    from typing_extensions import Unpack

Prompt = str | Iterable[SupportsIndex]
Stops = str | int | Iterable[str | int] | None
Method = TypeVar("Method", bound=Callable[..., Any])

MOST_AWAITED = 512  # of a batch's requests at a time. The engine runs the oldest, and fewer than this.


class Until(enum.IntEnum):
    """As in src/llm/step_loop.hpp."""

    ANY_TOKEN, ALL_FINISH, ONE_STEP, NOW = range(4)


class Counters(NamedTuple):
    pages_in_use: int
    pauses: int
    drafted_tokens: int
    accepted_tokens: int


class LogProbabilities(NamedTuple):
    """By the model's own logits, before any penalty or temperature."""

    chosen: float
    likeliest: dict[int, float]  # by token, from the likeliest on


@dataclass
class Completion:
    """New tokens, and their text if the model has a tokenizer.

    `finish_reason` is "stop", "length" for `max_tokens` or the end of the context, or None if more pieces will come.
    What stopped it is among the tokens, but not in the text.
    """

    text: str | None = None
    tokens: list[int] = field(default_factory=list)
    finish_reason: str | None = None
    logprobs: list[LogProbabilities] | None = None
    cached_tokens: int = field(default=0, compare=False)  # of the prompt, which an earlier request had computed


Pieces = Generator[Completion, None, None]


class Options(TypedDict, total=False):
    """What every method that generates takes after `max_tokens`. `LLM.generate` says what they mean."""

    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    seed: int | None
    stop: Stops
    ignore_eos: bool
    logprobs: int | None
    schema: Any
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    priority: int


DEFAULTS = cast(Options, dict.fromkeys(Options.__annotations__) | {"stop": (), "ignore_eos": False, "priority": 0})


def _with_options(method: Method) -> Method:
    """Turns `**options` into a parameter for each, which `help` shows. The method always gets them all."""
    own = inspect.signature(method)
    options = [
        inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD, default=DEFAULTS.get(name), annotation=kind)
        for name, kind in Options.__annotations__.items()
    ]
    *others, _ = own.parameters.values()
    signature = own.replace(parameters=sorted(others + options, key=lambda parameter: parameter.kind))

    @functools.wraps(method)
    def call(*arguments: Any, **named: Any) -> Any:
        try:
            bound = signature.bind(*arguments, **named)
        except TypeError as error:
            raise InvalidType(f"{method.__name__}({', '.join(list(signature.parameters)[1:])}): {error}") from None
        bound.apply_defaults()
        return method(**bound.arguments)

    cast(Any, call).__signature__ = signature
    return cast(Method, call)


def _ids(tokens: Any) -> tuple[int, ...]:
    try:
        if isinstance(tokens, bytes | bytearray | Mapping):
            raise TypeError(f"it is {type(tokens).__name__}")
        return tuple(map(operator.index, tokens.tolist() if hasattr(tokens, "tolist") else tokens))
    except TypeError as error:
        raise InvalidType(
            f"a prompt must be text, or a flat sequence of token ids: {error}. `chat` takes messages, and "
            "`generate_batch` several prompts"
        ) from None


def _strings_and_tokens(stop: Any) -> tuple[list[str], list[int]]:
    stop = stop.tolist() if hasattr(stop, "tolist") else () if stop is None else stop
    stops: list[Any] = list(stop) if isinstance(stop, Iterable) and not isinstance(stop, str | bytes) else [stop]
    for item in stops:
        if isinstance(item, bool) or not isinstance(item, str | SupportsIndex):
            raise InvalidType(f"stop must be a string, a token id or a list of those, but has {item!r}")
    strings = [item for item in stops if isinstance(item, str)]
    if "" in strings:
        raise InvalidValue("a stop string is empty, and would end every text at once")
    return strings, [operator.index(item) for item in stops if not isinstance(item, str)]


class _Request:
    """The engine works on it for as long as its handle lives."""

    def __init__(
        self,
        engine: object,
        handle: object,
        text: Detokenizer | None,
        constraint: "Constraint | None",
        has_logprobs: bool,
    ) -> None:
        self._engine, self.handle, self._text, self._constraint = engine, handle, text, constraint
        self._has_logprobs = has_logprobs
        self.sees_each_step = constraint is not None or (text is not None and bool(text.stops))
        self._allow_after(())

    def _allow_after(self, tokens: Sequence[int]) -> None:
        if self._constraint is not None:
            _core.llm_allow(self._engine, self.handle, self._constraint.allowed_after(tokens))

    def end(self) -> None:
        self._engine = self.handle = None

    def piece(self, tokens: Sequence[int], scores: Sequence[Any], reason: str | None, cached: int) -> Completion:
        """From what the engine has given. A stop string may cut it short."""
        text, count = None, len(tokens)
        if self._text is not None:
            text, used = self._text.add(tokens[:-1] if reason == "stop" else tokens, is_last=reason is not None)
            if self._text.has_stopped:
                count, reason = used, "stop"
        if reason is not None:
            self.end()
        elif tokens:
            self._allow_after(tokens)
        logprobs = [LogProbabilities(chosen, dict(likeliest)) for chosen, likeliest in scores[:count]]
        return Completion(text, list(tokens[:count]), reason, logprobs if self._has_logprobs else None, cached)


def _joined(pieces: list[Completion]) -> Completion:
    last = pieces[-1]
    return Completion(
        None if last.text is None else "".join(piece.text or "" for piece in pieces),
        [token for piece in pieces for token in piece.tokens],
        last.finish_reason,
        None if last.logprobs is None else [scores for piece in pieces for scores in piece.logprobs or ()],
        last.cached_tokens,
    )


class LLM:
    """A language model, from a folder, a GGUF file, a name on the hub or a URL. Calls from threads are batched.

    device       By default the best one present.
    weights      A format, such as "int4", to round the layers' float matrices to.
    context      The most tokens in a sequence. By default the model's own limit, or as many as the cache can hold.
    activations  "auto" is int8 in blocks on a CPU, and 16 bits on a GPU. None never rounds them.
    kv_cache     "int8" halves the cache.
    memory_limit The most memory for the weights, such as "10GB". Those that do not fit are offloaded.
    batch_invariant  A sequence's logits then do not depend on the batch, to the last bit. It is slower.
    draft        For speculative decoding: "ngram", or a smaller model with the same tokenizer.
    cache_limit  The most memory for keys and values, such as "2GB". Sequences that do not fit in it wait their turn.
    ignore       Names or patterns of settings and tensors that are not understood, but change nothing.
    progress     Is called while the weights load, with the bytes so far and the bytes in all.
    """

    device: str
    vocabulary: int
    context: int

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
        with reached(path, (*WEIGHT_FILES, *FILES)) as (found, remote), ThreadPoolExecutor(1) as background:
            early = None if remote else background.submit(Tokenizer, found)  # a remote's files come with the weights
            self._handle, self.device, self.vocabulary, self.context, self._bytes_read, self._ends = _core.open_llm(
                found,
                None if device is None else device_name(device),
                weights,
                context,
                "float32" if activations is None else activations,
                None if cache_limit is None else str(cache_limit),
                patterns(ignore),
                progress,
                remote,
                batch_invariant,
                None if draft is None else located(draft),
                kv_cache,
                None if memory_limit is None else str(memory_limit),
            )
            tokenizer = early or background.submit(Tokenizer, found)
        self._path = os.fsdecode(path)
        self._tokenizer: Tokenizer | None = None
        # To raise the error here would tie it to this frame in a cycle, which would keep the weights in memory.
        if isinstance(error := tokenizer.exception(), Error):
            reason = str(error).replace(os.fsdecode(found).rstrip("/"), self._path) if remote else str(error)
            self._no_tokenizer = type(error), reason
        else:
            self._tokenizer = tokenizer.result()

    def __repr__(self) -> str:
        return f"LLM({self._path!r}, device={self.device!r}, context={self.context})"

    @property
    def tokenizer(self) -> Tokenizer:
        """Raises the reason if the checkpoint has none that can be read."""
        if self._tokenizer is None:
            kind, reason = self._no_tokenizer
            raise kind(f"text needs a tokenizer, and token ids do not: {reason}")
        return self._tokenizer

    def logits(self, tokens: Prompt) -> Any:
        """float32 [len(tokens), vocabulary]. Row i is for the token that follows tokens[i]."""
        return to_numpy(DeviceArray(_core.llm_logits(self._handle, self._encoded(tokens))))

    @_with_options
    def generate(self, prompt: Prompt, max_tokens: int = 256, **options: "Unpack[Options]") -> Completion:
        """Continues text or token ids. Options that are left at None follow the checkpoint's generation settings.

        temperature          0 takes the likeliest token.
        top_k, top_p, min_p  Applied in this order, after the temperature. To turn one on is to ask for sampling.
        seed                 The same one gives the same tokens.
        stop                 Strings and token ids that end it, beside the model's own end tokens.
        ignore_eos           The model's own end tokens do not.
        logprobs             Gives each token's log-probability, and those of so many of the likeliest: 0 to 20.
        repetition_penalty   Divides the logits of all tokens so far, the prompt's too. 1 changes nothing.
        presence_penalty     Is taken from the logits of the new tokens so far.
        frequency_penalty    The same, for each time that one came.
        schema               A JSON schema. The text is JSON that fits it, unless something cuts it short.
        priority             Higher ones go first.
        """
        return self._completed(self._submit([self._encoded(prompt)], max_tokens, options))[0]

    @_with_options
    def generate_batch(
        self, prompts: Iterable[Prompt], max_tokens: int = 256, **options: "Unpack[Options]"
    ) -> list[Completion]:
        """`generate` for each prompt, batched continuously. Each repeat of a prompt gets another seed."""
        if isinstance(prompts, str | Mapping) or not isinstance(prompts, Iterable):
            raise InvalidType(f"prompts must be a list of prompts, not {type(prompts).__name__}")
        return self._completed(self._submit([self._encoded(prompt) for prompt in prompts], max_tokens, options))

    @_with_options
    def stream(self, prompt: Prompt, max_tokens: int = 256, **options: "Unpack[Options]") -> Pieces:
        """`generate` in pieces, of which the last has the finish reason. Dropping the iterator cancels the rest."""
        (request,) = self._submit([self._encoded(prompt)], max_tokens, options)
        return self._pieces(request)

    @overload
    def chat(
        self,
        messages: Any,
        max_tokens: int = ...,
        *,
        stream: Literal[False] = ...,
        template_variables: Mapping[str, Any] | None = ...,
        **options: "Unpack[Options]",
    ) -> Completion: ...

    @overload
    def chat(
        self,
        messages: Any,
        max_tokens: int = ...,
        *,
        stream: Literal[True],
        template_variables: Mapping[str, Any] | None = ...,
        **options: "Unpack[Options]",
    ) -> Pieces: ...

    @overload
    def chat(
        self,
        messages: Any,
        max_tokens: int = ...,
        *,
        stream: bool,
        template_variables: Mapping[str, Any] | None = ...,
        **options: "Unpack[Options]",
    ) -> Completion | Pieces: ...

    @_with_options
    def chat(
        self,
        messages: Any,
        max_tokens: int = 256,
        *,
        stream: bool = False,
        template_variables: Mapping[str, Any] | None = None,
        **options: "Unpack[Options]",
    ) -> Completion | Pieces:
        """The assistant's next message, through the model's own template. With `stream`, in pieces.

        `messages` is like [{"role": "user", "content": "Hello"}]. The template also gets `template_variables`, such as
        {"enable_thinking": False}. The options are those of `generate`.
        """
        prompt = tuple(self.tokenizer.encode_chat(messages, **(template_variables or {})))
        requests = self._submit([prompt], max_tokens, options, starts_a_text=True)
        return self._pieces(requests[0]) if stream else self._completed(requests)[0]

    @functools.cached_property
    def _token_bytes(self) -> TokenBytes:
        return TokenBytes(self.tokenizer)

    @functools.cached_property
    def _all_ends(self) -> list[int]:
        ends = {*self._ends, *(self._tokenizer._ends if self._tokenizer else ())}
        return sorted(token for token in ends if 0 <= token < self.vocabulary)

    @functools.cached_property
    def _schemas(self) -> "Schemas":
        from bitlathe.text._schema import Schemas

        return Schemas(self.tokenizer, self.vocabulary, self._all_ends)

    def _counters(self) -> Counters:
        return Counters(*_core.llm_counters(self._handle))

    def _load_kernels(self) -> None:
        _core.llm_load_kernels(self._handle)

    def _encoded(self, prompt: Prompt) -> tuple[int, ...]:
        return tuple(self.tokenizer.encode(prompt)) if isinstance(prompt, str) else _ids(prompt)

    def _submit(
        self, prompts: list[tuple[int, ...]], max_tokens: int, options: Options, starts_a_text: bool = False
    ) -> list[_Request]:
        options = DEFAULTS | options
        stop_strings, stop_tokens = _strings_and_tokens(options["stop"])
        token_bytes = self._token_bytes if self._tokenizer is not None or stop_strings else None
        has_schema = options["schema"] is not None
        if has_schema and options["ignore_eos"]:
            raise InvalidValue("a schema ends its text with an end token, so it cannot go with ignore_eos")
        constraints = (
            self._schemas.constraints(options["schema"], len(prompts)) if has_schema else [None] * len(prompts)
        )
        stop_tokens += [] if options["ignore_eos"] else self._all_ends
        sampling = options["temperature"], options["top_k"], options["top_p"], options["min_p"]
        penalties = options["repetition_penalty"], options["presence_penalty"], options["frequency_penalty"]
        rest = options["seed"], tuple(stop_tokens), options["ignore_eos"], options["logprobs"], options["priority"]
        handles = _core.llm_submit(self._handle, tuple(prompts), (max_tokens, *sampling, *penalties, *rest), has_schema)
        return [
            _Request(
                self._handle,
                handle,
                None if token_bytes is None else Detokenizer(token_bytes, stop_strings, starts_a_text),
                constraint,
                has_logprobs=options["logprobs"] is not None,
            )
            for handle, constraint in zip(handles, constraints, strict=True)
        ]

    def _take(self, requests: Sequence[_Request], until: Until) -> tuple[Any, ...]:
        return _core.llm_take(self._handle, tuple(request.handle for request in requests), until)

    def _advance(self, requests: Sequence[_Request]) -> list[Completion | Error | None]:
        """Runs a step, for a server. Gives each request's new piece or its failure, if it has either."""

        def outcome(request: _Request, taken: Any) -> Completion | Error | None:
            try:
                tokens, scores, reason, cached = taken or self._take([request], Until.NOW)[0]
                return request.piece(tokens, scores, reason, cached) if tokens or reason else None
            except Error as error:
                request.end()
                return error

        try:
            everything = self._take(requests, Until.ONE_STEP)
        except Error:  # nothing was taken
            everything = (None,) * len(requests)
        return list(map(outcome, requests, everything))

    def _pieces(self, request: _Request) -> Pieces:
        try:
            while request.handle is not None:
                yield request.piece(*self._take([request], Until.ANY_TOKEN)[0])
        finally:
            request.end()  # a traceback may keep the request

    def _completed(self, requests: list[_Request]) -> list[Completion]:
        pieces: dict[_Request, list[Completion]] = {request: [] for request in requests}
        # Only Python can find a stop string or follow a schema.
        sees_each_step = any(request.sees_each_step for request in requests)
        later = iter(requests)
        awaited = list(itertools.islice(later, MOST_AWAITED if sees_each_step else None))
        try:
            while awaited:
                taken = self._take(awaited, Until.ANY_TOKEN if sees_each_step else Until.ALL_FINISH)
                for request, (tokens, scores, reason, cached) in zip(awaited, taken, strict=True):
                    if tokens or reason:
                        pieces[request].append(request.piece(tokens, scores, reason, cached))
                awaited = [request for request in awaited if request.handle is not None]
                awaited += itertools.islice(later, MOST_AWAITED - len(awaited))
        finally:
            for request in requests:
                request.end()
        return [_joined(parts) for parts in pieces.values()]
