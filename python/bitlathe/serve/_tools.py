"""A request's tools: which may be called, and the schema that forces a call."""

import json
from typing import Any

import llguidance
from bitlathe.serve._bodies import ChatBody, Function, Object
from bitlathe.serve._call_syntax import BARE, Call, CallParser, syntax_of
from bitlathe.serve._errors import ApiError


def _moved(schema: Any, place: str) -> Any:
    """A schema's references start at its root, so they must follow it into a larger schema."""
    if isinstance(schema, list):
        return [_moved(item, place) for item in schema]
    if not isinstance(schema, dict):
        return schema
    moved = {key: _moved(value, place) for key, value in schema.items()}
    if isinstance(target := schema.get("$ref"), str) and target.startswith("#"):
        moved["$ref"] = place + target[1:]
    return moved


def _call_schema(function: Function, place: str) -> Object:
    arguments = {"type": "object"} | function.parameters
    if not arguments.get("properties", True):  # a function with no parameters
        arguments = {"additionalProperties": False} | arguments
    properties = {"name": {"const": function.name}, "arguments": _moved(arguments, f"{place}/properties/arguments")}
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def _matcher(function: Function) -> llguidance.LLMatcher:
    grammar = llguidance.LLMatcher.grammar_from_json_schema(json.dumps(function.parameters))
    matcher = llguidance.LLMatcher(llguidance.LLTokenizer("byte"), grammar, log_level=0)
    if matcher.is_error():
        raise ApiError(f"the strict tool {function.name!r} has an unsupported schema: {matcher.get_error()}", "tools")
    return matcher


def callable_functions(body: ChatBody) -> list[Function]:
    functions, choice = [tool.function for tool in body.tools], body.tool_choice
    if (choice.type == "function") != (choice.function is not None):
        raise ApiError("tool_choice must name a function if its type is 'function', or else none", "tool_choice")
    if choice.function is not None:
        functions = [function for function in functions if function.name == choice.function.name]
    if not functions and choice.type in ("required", "function"):
        wanted = "any" if choice.function is None else repr(choice.function.name)
        raise ApiError(f"tool_choice asks for a call, but tools does not have {wanted}", "tool_choice")
    return [] if choice.type == "none" else functions


class Tools:
    """`schema` is what the whole answer must match, if anything: a call, or the response format where that may come."""

    def __init__(self, body: ChatBody, functions: list[Function], template: str) -> None:
        self._functions = {function.name: function for function in functions}
        self.most_calls = None if body.parallel_tool_calls else 1
        self.schema: Object | None = None
        is_forced, text_schema = body.tool_choice.type != "auto", body.response_format.as_schema()
        if is_forced or text_schema is not None:
            choices = [_call_schema(function, f"#/anyOf/{i}") for i, function in enumerate(functions)]
            if not is_forced:
                choices.append(_moved(text_schema, f"#/anyOf/{len(choices)}"))
            self.schema = {"anyOf": choices}
        if (syntax := BARE if self.schema else syntax_of(template)) is None:
            raise ApiError(
                "the model's chat template writes tool calls in none of the forms that the server reads (Hermes, "
                "Qwen, Llama 3, Mistral, Gemma 4, gpt-oss); set tool_choice to 'required' or to a function",
                "tool_choice",
            )
        self._syntax = syntax
        self._matchers = {each.name: _matcher(each) for each in functions if each.strict and not is_forced}

    def parser(self) -> CallParser:
        schemas = {name: function.parameters for name, function in self._functions.items()}
        return CallParser(self._syntax, self._accepts, schemas)

    def _accepts(self, call: Call) -> bool:
        if call.name not in self._matchers:
            return call.name in self._functions
        order = self._functions[call.name].parameters.get("properties", ())  # a matcher takes no other
        arguments = {name: call.arguments[name] for name in order if name in call.arguments} | call.arguments
        matcher = self._matchers[call.name].deep_copy()
        return (
            matcher.consume_tokens(list(json.dumps(arguments, ensure_ascii=False).encode())) and matcher.is_accepting()
        )
