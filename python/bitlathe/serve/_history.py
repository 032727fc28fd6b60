"""OpenAI's messages in the form that chat templates expect, which is transformers'."""

import hashlib
import json
import re
from itertools import takewhile

import pydantic_core
from bitlathe.serve._bodies import Message, Object, ToolCall
from bitlathe.serve._call_syntax import GEMMA, HERMES, MISTRAL, syntax_of
from bitlathe.serve._errors import ApiError
from bitlathe.text._chat import checked
from bitlathe.text._reasoning import is_harmony


def _id_for(template: str, given: str) -> str:
    """Mistral's templates take nine letters and digits, and no other id."""
    if syntax_of(template) is MISTRAL and not re.fullmatch("[a-zA-Z0-9]{9}", given):
        return hashlib.sha256(given.encode()).hexdigest()[:9]
    return given


def _function_of(call: ToolCall, param: str) -> Object:
    """OpenAI's arguments are a string of JSON, which a template would quote again."""
    try:
        arguments = pydantic_core.from_json(call.function.arguments or "{}")
    except ValueError:
        arguments = None
    if not isinstance(arguments, dict):
        raise ApiError(f"{param}: the arguments of {call.function.name!r} must be a JSON object, in a string", param)
    return {"name": call.function.name, "arguments": arguments}


def _with_calls(turn: Object, calls: list[ToolCall], template: str, param: str) -> Object:
    if len({call.id for call in calls}) < len(calls):
        raise ApiError(f"{param}: two calls have the same id, so their results cannot be told apart", param)
    listed = [
        {"id": _id_for(template, call.id), "type": "function", "function": _function_of(call, param)} for call in calls
    ]
    if "tool_calls" in template:
        return turn | {"tool_calls": listed}
    if syntax_of(template) is not HERMES:
        raise ApiError(f"{param}: the model's chat template has no place for tool calls", param)
    # SmolLM3's template expects them in the text, as the model wrote them.
    said = _text_of(turn | {"tool_calls": listed})
    written = [f"<tool_call>\n{json.dumps(call['function'], ensure_ascii=False)}\n</tool_call>" for call in listed]
    return turn | {"content": "\n".join([said, *written]).removeprefix("\n")}


def _text_of(turn: Object) -> str:
    return str(checked([turn])[0]["content"])


def _with_one_system_message(turns: list[Object]) -> list[Object]:
    """Templates refuse a second one, or drop it."""
    leading = list(takewhile(lambda turn: turn["role"] == "system", turns))
    if len(leading) < 2:
        return turns
    return [{"role": "system", "content": "\n\n".join(map(_text_of, leading))}, *turns[len(leading) :]]


def _with_text_as_reasoning(turn: Object, key: str) -> Object:
    """After calls with text beside them, Gemma 4's template would end the model's turn. gpt-oss's takes only one."""
    if not turn.get("tool_calls"):
        return turn
    reasoning = "\n\n".join(filter(None, (turn.get("reasoning_content"), _text_of(turn))))
    return turn | {"content": ""} | ({key: reasoning} if reasoning else {})


def _with_a_call_a_turn(turns: list[Object]) -> list[Object]:
    """gpt-oss's template shows only a message's first call, and takes each result for that of the latest."""
    split = []
    waiting: dict[str, Object] = {}  # calls that are yet to be shown
    for turn in turns:
        if (call := waiting.pop(turn.get("tool_call_id", ""), None)) is not None:
            split.append(call)
        elif turn["role"] != "tool":
            split += waiting.values()
            waiting = {}
        if turn["role"] == "system" and split:
            raise ApiError("the model's chat template takes system messages only at the start", "messages")
        for i, call in enumerate(turn.get("tool_calls", ())):
            waiting[call["id"]] = (turn if i == 0 else {"role": "assistant", "content": ""}) | {"tool_calls": [call]}
        if not turn.get("tool_calls"):
            split.append(turn)
    return [*split, *waiting.values()]


def for_template(messages: list[Message], template: str) -> list[Object]:
    turns = []
    names: dict[str, str] = {}  # of functions, by their calls' ids
    for number, message in enumerate(messages):
        turn = message.model_dump(exclude={"tool_calls"}, exclude_none=True)
        if message.role == "developer":
            turn["role"] = "system"
        if message.tool_calls:
            turn = _with_calls(turn, message.tool_calls, template, f"messages[{number}].tool_calls")
            names |= {call.id: call.function.name for call in message.tool_calls}
        if message.tool_call_id is not None:
            turn["tool_call_id"] = _id_for(template, message.tool_call_id)
            if message.tool_call_id in names:
                turn.setdefault("name", names[message.tool_call_id])
        turns.append(turn)
    turns = _with_one_system_message(turns)
    if is_harmony(template):
        return _with_a_call_a_turn([_with_text_as_reasoning(turn, "thinking") for turn in turns])
    if syntax_of(template) is GEMMA:
        return [_with_text_as_reasoning(turn, "reasoning_content") for turn in turns]
    return turns
