"""What a request may hold. A null is as good as a missing field, and any field that is not listed here is refused."""

import json
from typing import Annotated, Any, ClassVar, Literal, TypeVar

import pydantic_core
from bitlathe.serve._errors import ApiError
from pydantic import BaseModel, BeforeValidator, ConfigDict, FailFast, Field, ValidationError, model_validator

Item = TypeVar("Item")
List = Annotated[list[Item], FailFast()]  # or a million bad items make a million errors
Count = Annotated[int, Field(ge=0, lt=2**31)]
Alternatives = Annotated[int, Field(ge=0, le=20)]
Object = dict[str, Any]

# The thread that runs the engine's steps searches for the stop strings.
MOST_STOPS, LONGEST_STOP = 16, 256
Stop = Annotated[str, Field(min_length=1, max_length=LONGEST_STOP)]


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


class _Fields(BaseModel):
    model_config = ConfigDict(strict=True)

    neutral: ClassVar[dict[str, list[Any]]] = {}  # fields that are not honoured, and the values that ask for nothing
    labels: ClassVar[tuple[str, ...]] = ()  # fields that never change an answer

    @model_validator(mode="before")
    @classmethod
    def _refuse_others(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            raise ValueError("must be a JSON object")
        given = {name: value for name, value in given.items() if value is not None and name not in cls.labels}
        known = {field.alias or name for name, field in cls.model_fields.items()}
        for name, value in given.items():
            if name not in known and value not in (allowed := cls.neutral.get(name, [])):
                advice = f"leave it out, or give {json.dumps(allowed[0])}" if allowed else "leave it out"
                raise pydantic_core.PydanticCustomError("unsupported", f"not supported; {advice}", {"name": name})
        return given


class Function(_Fields):
    name: str = Field(min_length=1)
    description: str = ""
    parameters: Object = {"type": "object", "properties": {}}
    strict: bool = False


class Tool(_Fields):
    type: Literal["function"] = "function"
    function: Function


class FunctionName(_Fields):
    name: str


class ToolChoice(_Fields):
    type: Literal["none", "auto", "required", "function"]
    function: FunctionName | None = None


class FunctionCall(_Fields):
    labels = ("parsed_arguments",)  # OpenAI's client adds this copy

    name: str
    arguments: str = ""


class ToolCall(_Fields):
    labels = ("index",)

    id: str
    type: Literal["function"] = "function"
    function: FunctionCall


class Message(_Fields):
    neutral = {"annotations": [[]], "refusal": [""]}
    labels = ("parsed",)

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Any = None  # `encode_chat` checks it
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: List[ToolCall] = []
    tool_call_id: str | None = None


class JsonSchema(_Fields):
    labels = ("name", "description", "strict")  # a schema is always enforced

    definition: Object = Field({"type": "object"}, alias="schema")


class ResponseFormat(_Fields):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema | None = None

    def as_schema(self) -> Object | None:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ApiError(
                "response_format must have a json_schema if its type is that, or else none", "response_format"
            )
        if self.json_schema is not None:
            return self.json_schema.definition
        return None if self.type == "text" else {"type": "object"}


class StreamOptions(_Fields):
    neutral = {"include_obfuscation": [False], "continuous_usage_stats": [False]}

    include_usage: bool = False


class Body(_Fields):
    """What both endpoints take. The engine checks the ranges of the sampling options."""

    neutral = {"logit_bias": [{}], "best_of": [1], "echo": [False], "suffix": [""], "store": [False]}
    labels = ("user", "metadata", "safety_identifier", "prompt_cache_key")

    model: str | None = None
    n: int = Field(1, ge=1)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat = ResponseFormat()
    stop: Annotated[List[Stop], Field(max_length=MOST_STOPS), BeforeValidator(_listed)] = []
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    temperature: float | None = None
    top_p: float | None = None
    presence_penalty: float = 0
    frequency_penalty: float = 0
    # These are not OpenAI's.
    top_k: int | None = Field(None, ge=-1, lt=2**31)  # vLLM's clients send -1 for all
    min_p: float | None = None
    repetition_penalty: float | None = None
    ignore_eos: bool = False
    priority: int = Field(0, ge=-(2**31), lt=2**31)

    @property
    def sequences(self) -> int:
        return self.n


class ChatBody(Body):
    neutral = Body.neutral | {
        "modalities": [["text"]],
        "service_tier": ["auto", "default"],
        "verbosity": ["medium"],
        "prompt_cache_retention": ["in_memory"],
        "functions": [[]],
        "function_call": ["none", "auto"],
    }

    messages: List[Message] = Field(min_length=1)
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tools: List[Tool] = []
    tool_choice: Annotated[
        ToolChoice, BeforeValidator(lambda choice: {"type": choice} if isinstance(choice, str) else choice)
    ] = ToolChoice(type="auto")
    parallel_tool_calls: bool = True
    reasoning_effort: Literal["low", "medium", "high"] | None = None
    chat_template_kwargs: Object = {}


def _prompts(given: Any) -> Any:
    """One prompt becomes a list of one."""
    prompts = given if isinstance(given, list) and given and not isinstance(given[0], int) else [given]
    for prompt in prompts:
        if not isinstance(prompt, str) and not (isinstance(prompt, list) and all(type(i) is int for i in prompt)):
            raise ValueError("must be a text, a list of token ids, or a list of either")
    return prompts


class CompletionBody(Body):
    prompt: Annotated[list[Any], BeforeValidator(_prompts)]
    max_tokens: Count = 16
    logprobs: Alternatives | None = None

    @property
    def sequences(self) -> int:
        return self.n * len(self.prompt)


AnyBody = TypeVar("AnyBody", bound=Body)


def parse(kind: type[AnyBody], data: bytes) -> AnyBody:
    try:
        return kind.model_validate(pydantic_core.from_json(data, allow_inf_nan=False))
    except ValidationError as errors:
        error = errors.errors(include_input=False)[0]
        path, code = list(error["loc"]), None
        if error["type"] == "unsupported":
            path, code = [*path, error["ctx"]["name"]], "unsupported_parameter"
        param = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path)[1:]
        message = f"{param or 'the body'}: {error['msg'].removeprefix('Value error, ')}"
        raise ApiError(message, param or None, code=code) from None
    except ValueError as error:
        raise ApiError(f"the body is not JSON: {error}") from None
