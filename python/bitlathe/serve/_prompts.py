"""From a request's body to what the engine takes. This renders templates and tokenizes, so it is for worker threads."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from bitlathe._llm import LLM, Options
from bitlathe.serve import _history
from bitlathe.serve._bodies import Body, ChatBody, CompletionBody
from bitlathe.serve._errors import ApiError
from bitlathe.serve._tools import Tools, callable_functions
from bitlathe.text import _chat
from bitlathe.text._reasoning import PROMPT_END, Splitter, splitter_for

RESERVED_VARIABLES = ("self", "messages", "tools", "add_generation_prompt")
END_OF_CALL = "<|eom_id|>"  # Llama 3's, which a GGUF file does not list among its end tokens


@dataclass
class Work:
    prompts: list[tuple[int, ...]]  # each is continued `n` times
    n: int
    max_tokens: int
    options: Options
    is_chat: bool = False
    tools: Tools | None = None
    new_splitter: Callable[[], Splitter] = Splitter


def _options(body: Body, logprobs: int | None) -> Options:
    return {
        "temperature": body.temperature,
        "top_k": None if body.top_k is None else max(body.top_k, 0),
        "top_p": body.top_p,
        "min_p": body.min_p,
        "seed": body.seed,
        "stop": body.stop,
        "ignore_eos": body.ignore_eos,
        "logprobs": logprobs,
        "schema": body.response_format.as_schema(),
        "repetition_penalty": body.repetition_penalty,
        "presence_penalty": body.presence_penalty,
        "frequency_penalty": body.frequency_penalty,
        "priority": body.priority,
    }


def _fitting(llm: LLM, tokens: list[int], param: str) -> tuple[int, ...]:
    if len(tokens) >= llm.context:
        message = f"the prompt has {len(tokens)} tokens, but the context is {llm.context} and must hold an answer too"
        raise ApiError(f"{message}; shorten it", param, code="context_length_exceeded")
    return tuple(tokens)


def for_completion(llm: LLM, body: CompletionBody) -> Work:
    encoded = (llm.tokenizer.encode(prompt) if isinstance(prompt, str) else prompt for prompt in body.prompt)
    prompts = [_fitting(llm, tokens, "prompt") for tokens in encoded]
    return Work(prompts, body.n, body.max_tokens, _options(body, body.logprobs))


def _check(body: ChatBody) -> None:
    if body.top_logprobs and not body.logprobs:
        raise ApiError("top_logprobs needs logprobs to be true", "top_logprobs")
    if len({body.max_tokens, body.max_completion_tokens} - {None}) > 1:
        raise ApiError("max_tokens and max_completion_tokens differ; give one of them", "max_tokens")
    for name in RESERVED_VARIABLES:
        if name in body.chat_template_kwargs:
            raise ApiError(f"chat_template_kwargs cannot set {name!r}, which the server sets", "chat_template_kwargs")


def for_chat(llm: LLM, body: ChatBody) -> Work:
    _check(body)
    options = _options(body, body.top_logprobs if body.logprobs else None)
    variables, tools = dict(body.chat_template_kwargs), None
    functions = callable_functions(body)
    template = _chat.template_of(llm.tokenizer._chat, has_tools=bool(functions))
    if body.reasoning_effort is not None:
        if "reasoning_effort" not in template:
            raise ApiError("the model's chat template has no reasoning_effort; leave it out", "reasoning_effort")
        variables["reasoning_effort"] = body.reasoning_effort
    if functions:
        if "tools" not in _chat.variables_of(template):
            raise ApiError("the model's chat template has no place for tools; use a model that calls them", "tools")
        tools = Tools(body, functions, template)
        variables["tools"] = [
            {"type": "function", "function": function.model_dump(exclude={"strict"})} for function in functions
        ]
        ends = [token for token, name in llm.tokenizer._controls.items() if name == END_OF_CALL]
        options["schema"], options["stop"] = tools.schema, [*body.stop, *ends]
    tokens = llm.tokenizer.encode_chat(_history.for_template(body.messages, template), **variables)
    new_splitter: Callable[[], Splitter] = partial(splitter_for, template, llm.tokenizer.decode(tokens[-PROMPT_END:]))
    if options["schema"] is not None:  # it holds from the first token on
        tokens, new_splitter = tokens + llm.tokenizer.encode(new_splitter().skipping, add_special=False), Splitter
    max_tokens = next(
        limit for limit in (body.max_completion_tokens, body.max_tokens, llm.context) if limit is not None
    )
    return Work([_fitting(llm, tokens, "messages")], body.n, max_tokens, options, True, tools, new_splitter)
