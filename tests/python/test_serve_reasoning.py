"""A model's reasoning is kept apart from its answer."""

import pytest
from bitlathe.text._reasoning import splitter_for
from hypothesis import given
from hypothesis import strategies as st
from test_serve import serving, write_model
from test_serve_tools import HARMONY, SHOWS_ALL, prompt_of

THINKS, CHANNELS = "{# <think> #}" + SHOWS_ALL, "{# <|channel>thought #}" + SHOWS_ALL
ANALYSIS, FINAL = "<|channel|>analysis<|message|>", "<|start|>assistant<|channel|>final<|message|>"


@pytest.mark.parametrize(
    ("template", "prompt", "text", "wanted"),
    [
        (THINKS, "", "<think>\na < b</think>\n\nSo <think>\n", ("a < b", "So <think>\n")),
        (THINKS, "<think>\n", "a</thin</think>\nb", ("a</thin", "b")),
        (THINKS, "<think>\n", "cut short </thi", ("cut short </thi", "")),
        (THINKS, "<think></think>", "\n <th </think>", ("", "\n <th </think>")),
        (THINKS, "", "<thi", ("", "<thi")),
        (CHANNELS, "", "<|channel>thought\na<channel|>b", ("a", "b")),
        (HARMONY, "", f"{ANALYSIS}a <<|end|>{FINAL}b <", ("a <", "b <")),
        (HARMONY, "", f"{ANALYSIS}a<|end|><|start|>assi", ("a", "")),
        (HARMONY, "", " to=functions.f<|channel|>analysis<|message|>{}", ("", "to=functions.f<|message|>{}")),
        (HARMONY, "", f"<|channel|>commentary<|message|>a<|end|>{FINAL}b", ("", "a\n\nb")),
        (HARMONY, "", "no header", ("", "no header")),
        (SHOWS_ALL, "", "<think>a</think>", ("", "<think>a</think>")),
    ],
)
@given(cuts=st.lists(st.integers(0, 90)))
def test_however_the_text_is_cut(template, prompt, text, wanted, cuts):
    for edges in (sorted(cuts), range(len(text))):
        splitter, spans = splitter_for(template, prompt), zip([0, *edges], [*edges, None], strict=True)
        splits = [splitter.add(text[start:end], end is None) for start, end in spans]
        assert tuple(map("".join, zip(*splits, strict=True))) == wanted


@pytest.mark.parametrize(
    ("template", "script", "skipping"),
    [
        (THINKS + "<think>", ["Hmm", "</think>", "Yes"], "<think>\n</think>\n\n"),
        (HARMONY, [ANALYSIS, "Hmm", "<|end|>", FINAL, "Yes", "<|return|>", "No"], ":<|channel|>final<|message|>"),
    ],
    ids=["tags", "harmony"],
)
def test_through_the_server(tmp_path, monkeypatch, template, script, skipping):
    with serving(write_model(tmp_path, script, template, ["<|end|>", "<|return|>"])) as served:
        for way in (served.chat, served.streamed_chat):
            (choice,) = way().choices
            assert (choice.message.reasoning_content, choice.message.content) == ("Hmm", "Yes")
        messages, as_json = [{"role": "user", "content": "Hi"}], {"type": "json_object"}
        assert prompt_of(served, monkeypatch, messages, response_format=as_json).endswith(skipping)
