"""Tool calls through `bitlathe serve`: read from a model's text, forced by a schema, and given back in the history."""

import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from test_serve import HELLO, Verdict, openai, pydantic, serving, write_model

# Each template has what the server knows its family by, and shows all that it is given.
SHOWS_ALL = "{% if tools %}{{ tools | tojson }}{% endif %}{{ messages | tojson }}{# tool_calls #}:"
HERMES, MISTRAL = "{# <tool_call> #}" + SHOWS_ALL, "{# [TOOL_CALLS] #}" + SHOWS_ALL
LLAMA = "{# <|start_header_id|>ipython #}" + SHOWS_ALL
XML, GEMMA = "{# <tool_call><function= #}" + SHOWS_ALL, "{# <|tool_call> #}" + SHOWS_ALL
HARMONY = "{# <|channel|>final #}" + SHOWS_ALL

CITY = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Now", "parameters": CITY}}]
TOOLS += [{"type": "function", "function": {"name": "time"}}]
WEATHER, TIME = '{"name": "weather", "arguments": {"city": "Köln"}}', '{"name": "time", "arguments": {}}'
BOTH = [("weather", {"city": "Köln"}), ("time", {})]


def calls_of(choice):
    return [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls or ()]


def prompt_of(served, monkeypatch, messages, **options):
    """The text that the engine gets."""
    prompts, submit = [], served.llm._submit
    with monkeypatch.context() as patch:
        patch.setattr(served.llm, "_submit", lambda *a, **named: prompts.extend(a[0]) or submit(*a, **named))
        served.chat(messages, max_tokens=1, **options)
    return served.llm.tokenizer.decode(prompts[0])


@pytest.mark.parametrize(
    ("template", "script", "content"),
    [
        (
            HERMES,
            ["Wait.", "\n<tool", "_call>\n", WEATHER, "\n</tool_call>\n<tool_call>", TIME, "</tool_call>"],
            "Wait.",
        ),
        (MISTRAL, ["[TOOL_CALLS]", " [", WEATHER, ", ", TIME + "]"], None),
        (LLAMA, ["<|python_tag|>", WEATHER.replace("arguments", "parameters"), "; ", TIME, "<|eom_id|>", "No"], None),
    ],
    ids=["hermes", "mistral", "llama"],
)
def test_calls_are_read_in_the_templates_form(tmp_path, template, script, content):
    with serving(write_model(tmp_path, script, template, ["[TOOL_CALLS]", "<|python_tag|>", "<|eom_id|>"])) as served:
        for way in (served.chat, served.streamed_chat):
            (choice,) = way(tools=TOOLS).choices
            assert (choice.message.content, calls_of(choice), choice.finish_reason) == (content, BOTH, "tool_calls")
            assert len({call.id for call in choice.message.tool_calls}) == 2
            assert served.chat([*HELLO, choice.message], tools=TOOLS).choices[0].finish_reason == "tool_calls"
        assert calls_of(served.chat(tools=TOOLS, parallel_tool_calls=False).choices[0]) == BOTH[:1]
        for options in ({}, {"tools": TOOLS, "tool_choice": "none"}):
            (choice,) = served.chat(**options).choices
            assert (choice.message.content, calls_of(choice), choice.finish_reason) == ("".join(script), [], "stop")


@pytest.mark.parametrize(
    ("template", "script"),
    [
        (
            XML,
            [
                "<tool_call>\n<function=weather>\n<parameter=city>\n7\n</parameter>\n",
                "<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>",
            ],
        ),
        (GEMMA, ['<|tool_call>call:weather{city:<|"|>7<|"|>,days:2}<tool_call|>', "<|tool_response>", "No"]),
        (
            HARMONY,
            [
                "<|channel|>commentary to=functions.weather <|constrain|>json<|message|>",
                '{"city": "7", "days": 2}',
                "<|call|>",
                "No",
            ],
        ),
    ],
    ids=["xml", "gemma", "harmony"],
)
def test_calls_whose_form_is_not_json(tmp_path, template, script):
    with serving(write_model(tmp_path, script, template, ["<|tool_response>", "<|call|>"])) as served:
        for way in (served.chat, served.streamed_chat):
            (choice,) = way(tools=TOOLS).choices
            assert (choice.message.content, calls_of(choice)) == (None, [("weather", {"city": "7", "days": 2})])


TRICKY = {"city": "</tool_call> <tool_call>"}
TEXTS = [
    (
        "HERMES",
        f"<tool_call>{json.dumps({'name': 'weather', 'arguments': TRICKY})}</tool_call>",
        "",
        [("weather", TRICKY)],
    ),
    ("HERMES", f"a < b <tool_call> c\n<tool_call>{TIME}</tool_call> d", "a < b <tool_call> cd", BOTH[1:]),
    ("HERMES", f"<tool_call>\n{TIME}", "", BOTH[1:]),
    ("HERMES", f"So\n<tool_call>{WEATHER[:-9]}", None, []),
    ("HERMES", 'So <tool_call>{"name": "unknown", "arguments": {}}</tool_call>\n', None, []),
    ("HERMES", '<tool_call>{"name": "time", "arguments": {"a": NaN}}</tool_call>', None, []),
    ("HERMES", " text <tool_ \n", None, []),
    ("MISTRAL", '[TOOL_CALLS]weather[ARGS]{"city": "Köln"}[TOOL_CALLS]time[CALL_ID]a1[ARGS]{}', "", BOTH),
    ("MISTRAL", "[1] [TOOL_CALLS][]", None, []),
    (
        "XML",
        "<tool_call>\n<function=f>\n<parameter=a>\n</parameter>\nb\n</parameter>\n<parameter=c>\nTrue\n</parameter></function>",
        "",
        [("f", {"a": "</parameter>\nb", "c": True})],
    ),
    ("XML", "<tool_call>\n<function=f>\n<parameter=a>\ncut", None, []),
    (
        "GEMMA",
        'So<|tool_call>call:f{a b:<|"|>{x:"1",None}<|"|>,c:{d:[1.5,true,None,<|"|><|"|>]}}<tool_call|>',
        "So",
        [("f", {"a b": '{x:"1",None}', "c": {"d": [1.5, True, None, ""]}})],
    ),
    ("GEMMA", '<|tool_call>call:f{a:<|"|>cut', None, []),
    ("HARMONY", "it to=functions.f does not to=functions.f<|message|>{}", "it to=functions.f does not", [("f", {})]),
    ("BARE", f" {TIME}\n", "", BOTH[1:]),
    ("BARE", '{"answer": 4}', None, []),
    ("BARE", f"{TIME} is a call", None, []),
    ("BARE", f"<b> {TIME}", None, []),
]


@pytest.mark.parametrize(("syntax", "text", "content", "calls"), TEXTS)
@given(cuts=st.lists(st.integers(0, 120)))
def test_the_parser_loses_no_text_however_it_is_cut(syntax, text, content, calls, cuts):
    from bitlathe.serve import _call_syntax

    for edges in (sorted(cuts), range(len(text))):
        parser = _call_syntax.CallParser(getattr(_call_syntax, syntax), lambda call: call.name != "unknown")
        early = "".join(parser.add(text[start:end]) for start, end in zip([0, *edges], [*edges, None], strict=True))
        rest, found = parser.finish()
        assert (early + rest, found) == (text if content is None else content, calls)


def test_text_is_not_held_back_for_long():
    from bitlathe.serve._call_syntax import BARE, HERMES, CallParser

    for syntax, wanted in ((HERMES, ["", "<b>", " c"]), (BARE, ["", "<b>", " c <t"])):
        assert list(map(CallParser(syntax, bool).add, ["<", "b>", " c <t"])) == wanted


def test_a_strict_tool_gets_only_arguments_that_fit(tmp_path):
    def tool(**changes):
        parameters = CITY | {"properties": CITY["properties"] | changes, "additionalProperties": False}
        return [{"type": "function", "function": {"name": "weather", "parameters": parameters, "strict": True}}]

    script = ["<tool_call>", '{"name": "weather", "arguments": {"days": 2, "city": "Köln"}}', "</tool_call>"]
    with serving(write_model(tmp_path, script, HERMES)) as served:
        assert calls_of(served.chat(tools=tool()).choices[0]) == [("weather", {"days": 2, "city": "Köln"})]
        (choice,) = served.chat(tools=tool(days={"type": "string"})).choices
        assert (choice.message.content, calls_of(choice)) == ("".join(script), [])
        with pytest.raises(openai.BadRequestError, match="'weather' has an unsupported schema"):
            served.chat(tools=tool(days={"type": "colour"}))


class Report(pydantic.BaseModel):
    verdict: Verdict  # its schema has a $ref


def test_a_schema_forces_a_call(tmp_path):
    tools = [openai.pydantic_function_tool(Report), TOOLS[1]]
    options = {"tools": tools, "temperature": 2, "seed": 0, "n": 12, "max_tokens": 900}

    def names_called(choices):
        calls = [call for choice in choices for call in calls_of(choice)]
        assert all(Report(**arguments) if name == "Report" else arguments == {} for name, arguments in calls)
        assert len(calls) == [choice.finish_reason for choice in choices].count("tool_calls")
        return sorted(name for name, _ in calls)

    with serving(write_model(tmp_path, template=SHOWS_ALL)) as served:
        names = names_called(served.chat(tool_choice="required", **options).choices)
        assert len(names) == 12 and set(names) == {"Report", "time"}
        named = {"type": "function", "function": {"name": "Report"}}
        assert names_called(served.streamed_chat(tool_choice=named, **options).choices) == ["Report"] * 12

        form = {"type": "json_schema", "json_schema": {"name": "report", "schema": Report.model_json_schema()}}
        choices = served.chat(response_format=form, **options | {"n": 40}).choices
        reports = [Report.model_validate_json(choice.message.content) for choice in choices if choice.message.content]
        assert 0 < len(reports) == 40 - len(names_called(choices)) < 40

        with pytest.raises(openai.BadRequestError, match="none of the forms that the server reads"):
            served.chat(tools=tools)
        with pytest.raises(openai.BadRequestError, match="tools does not have 'Report'"):
            served.chat(tools=TOOLS, tool_choice=named)


CALL = {"id": "call_1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Köln"}'}}
HISTORY = [{"role": "developer", "content": "Be brief"}, {"role": "assistant", "content": None, "tool_calls": [CALL]}]
HISTORY += [{"role": "tool", "tool_call_id": "call_1", "content": [{"type": "text", "text": "Rain"}]}]


@pytest.mark.parametrize(
    ("template", "ids"), [(HERMES, "call_1"), (MISTRAL, r"[a-z0-9]{9}")], ids=["hermes", "mistral"]
)
def test_the_history_reaches_the_template(tmp_path, monkeypatch, template, ids):
    with serving(write_model(tmp_path, template=template)) as served:
        text = prompt_of(served, monkeypatch, HISTORY, tools=TOOLS[:1])
        broken = {"role": "assistant", "tool_calls": [CALL | {"function": {"name": "weather", "arguments": "{"}}]}
        with pytest.raises(openai.BadRequestError, match=r"messages\[1\].tool_calls: the arguments of 'weather'"):
            served.chat([*HELLO, broken])
        with pytest.raises(openai.BadRequestError, match="two calls have the same id"):
            served.chat([*HELLO, {"role": "assistant", "tool_calls": [CALL, CALL]}])
    tools, end = json.JSONDecoder().raw_decode(text)
    system, assistant, result = json.loads(text[end:-1])
    assert tools == TOOLS[:1] and system == {"role": "system", "content": "Be brief"}
    assert re.fullmatch(ids, identifier := result["tool_call_id"])
    assert assistant["tool_calls"] == [{"id": identifier, "type": "function", "function": json.loads(WEATHER)}]
    assert result == {"role": "tool", "content": "Rain", "tool_call_id": identifier, "name": "weather"}


def test_templates_with_no_place_for_calls(tmp_path, monkeypatch):
    """The one for tools takes calls in the text, and the default knows of none."""
    plain = "{% for message in messages %}{{ message.content }};{% endfor %}"
    named = [{"name": "default", "template": plain}]
    named += [{"name": "tool_use", "template": "{# <tool_call> #}{{ tools | length }};" + plain}]
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": named}))
    with serving(write_model(tmp_path, template=None)) as served:
        text = prompt_of(served, monkeypatch, HISTORY, tools=TOOLS)
        assert text == f"2;Be brief;<tool_call>\n{WEATHER}\n</tool_call>;Rain;"
        with pytest.raises(openai.BadRequestError, match="no place for tool calls"):
            served.chat(HISTORY)


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "None", None),
        ({"type": ["string", "null"]}, "5", "5"),
        ({"type": "string"}, "null", "null"),
        ({"$ref": "#/$defs/code"}, "5", "5"),
        ({"$ref": "#/properties/a"}, "5", 5),
        ({"const": "5"}, "5", "5"),
        ({"type": "integer"}, "five", "five"),
    ],
)
def test_a_schema_gives_xml_its_types(schema, text, value):
    from bitlathe.serve._call_syntax import XML, CallParser

    parser = CallParser(XML, bool, {"f": {"properties": {"a": schema}, "$defs": {"code": {"enum": ["5"]}}}})
    parser.add(f"<tool_call><function=f><parameter=a>{text}</parameter></function>")
    assert parser.finish() == ("", [("f", {"a": value})])


def test_histories_for_templates_that_would_lose_a_part():
    from bitlathe.serve._bodies import Message
    from bitlathe.serve._history import for_template

    calls = [{"id": name, "function": {"name": name}} for name in "fg"]
    history = [{"role": role, "content": role} for role in ("system", "developer", "user")]
    history += [{"role": "assistant", "content": "Wait.", "tool_calls": calls}]
    history += [{"role": "tool", "content": name, "tool_call_id": name} for name in "gf"]
    messages = list(map(Message.model_validate, history))
    system, _, *rest = for_template(messages, HARMONY)
    assert system["content"] == "system\n\ndeveloper" and rest[2]["thinking"] == "Wait."
    assert [turn["content"] or [call["id"] for call in turn["tool_calls"]] for turn in rest] == [["g"], "g", ["f"], "f"]
    said = for_template(messages, GEMMA)[2]
    assert (said["content"], said["reasoning_content"], len(said["tool_calls"])) == ("", "Wait.", 2)
