"""Token ids, beside llama.cpp's own cases and beside transformers."""

import json

import bitlathe as bl
import numpy as np
import pytest
from bitlathe.errors import InvalidType, InvalidValue, SystemFailure
from conftest import DATA
from hypothesis import given
from hypothesis import strategies as st

gguf, transformers = pytest.importorskip("gguf"), pytest.importorskip("transformers")

TEXTS = ["", " ", "Hello, world!", "  two\r\n\tlines  \n\n", "1234567 I'VE x²", "naïve 你好 🦙", "a<|im_end|> b"]


def write_vocabulary(path, **keys):
    writer = gguf.GGUFWriter(path, "llama")
    for key, value in keys.items():
        writer.add_key_value(f"tokenizer.ggml.{key}", value, gguf.GGUFValueType.get_type(value))
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.close()
    return path


@pytest.fixture(scope="module", params=["gpt-2", "phi-3"])
def published(request):
    if not (path := DATA / f"vocab/{request.param}.gguf").exists():
        pytest.skip("the vocabularies are absent; set BITLATHE_TEST_DATA")
    return path, bl.Tokenizer(path)


def test_the_cases_of_llama_cpp(published):
    path, tokenizer = published
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    lines = path.with_suffix(".gguf.out").read_text().splitlines()
    assert len(texts) > 40
    for text, line in zip(texts, lines, strict=True):
        assert tokenizer.encode(text, add_special=False) == list(map(int, line.split())), text
    assert tokenizer.encode("") == ([1] if "phi" in path.name else [])


@given(st.text(st.characters(codec="utf-8", exclude_characters="\u2581")))
def test_any_text_comes_back(published, text):
    tokenizer = published[1]
    assert tokenizer.decode(np.array(tokenizer.encode(text, add_special=False), int)) == text


@pytest.mark.parametrize(
    ("name", "rule"), [("HuggingFaceTB/SmolLM2-135M-Instruct", "smollm"), ("distilbert/distilgpt2", "gpt-2")]
)
def test_a_hub_s_tokenizer_and_its_gguf_form(name, rule, tmp_path):
    try:
        theirs = transformers.AutoTokenizer.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    described = json.loads(theirs.backend_tokenizer.to_str())
    tokens, added = theirs.convert_ids_to_tokens(range(len(theirs))), theirs.get_added_vocab()
    lists = {"tokens": tokens, "token_type": [3 if token in added else 1 for token in tokens]}
    lists["merges"] = [" ".join(merge) for merge in described["model"]["merges"]]
    write_vocabulary(tmp_path / "M.GGUF", model="gpt2", pre=rule, **lists)
    for ours in (bl.Tokenizer(name), bl.Tokenizer(tmp_path)):
        for text in TEXTS:
            assert ours.encode(text) == theirs.encode(text)
            assert ours.decode(ours.encode(text)) == text


@pytest.mark.parametrize(
    ("rule", "words"),
    [
        ("gpt-2", ["camelCase", "'", "S", "Ġ12345", "/", "Ċ"]),
        ("smollm", ["camelCase", "'", "S", "Ġ", *"12345", "/", "Ċ"]),
        ("llama-bpe", ["camelCase", "'S", "Ġ", "123", "45", "/Ċ"]),
        ("qwen2", ["camelCase", "'S", "Ġ", *"12345", "/Ċ"]),
        ("tekken", ["camel", "Case", "'S", "Ġ", *"12345", "/Ċ"]),
        ("gpt-4o", ["camel", "Case'S", "Ġ", "123", "45", "/Ċ"]),
    ],
)
def test_where_each_rule_cuts(rule, words, tmp_path):
    """Any run of the text can be merged into one token, so the tokens are the words."""
    whole = "".join(words)
    runs = sorted(
        {whole[start:end] for end in range(len(whole) + 1) for start in range(end)}, key=lambda r: (len(r), r)
    )
    merges = [f"{run[:cut]} {run[cut:]}" for run in runs for cut in range(1, len(run))]
    path = write_vocabulary(tmp_path / "m.gguf", model="gpt2", pre=rule, tokens=runs, merges=merges)
    assert [runs[number] for number in bl.Tokenizer(path).encode("camelCase'S 12345/\n", add_special=False)] == words


def test_a_file_saved_on_windows_that_asks_for_truncation(tmp_path):
    import tokenizers

    theirs = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0, "b": 1}, []))
    theirs.enable_truncation(2), theirs.enable_padding(length=9)
    (tmp_path / "Tokenizer.JSON").write_text(theirs.to_str(pretty=True), "utf-8-sig", newline="\r\n")
    (tmp_path / "model.safetensors").touch()
    assert bl.Tokenizer(tmp_path / "model.safetensors").encode("abba") == [0, 1, 1, 0]


SMALL = {"model": "llama", "tokens": ["<unk>", "<s>", "</s>", "\u2581", "a", "a"], "token_type": [2, 3, 3, 1, 1, 1]}


def test_gemma_4_merges_in_the_order_of_its_list(tmp_path):
    tokens = ["<unk>", "<s>", "\u2581", "a", "b", "ab", "\u2581a", "<0x21>"]
    keys = {"tokens": tokens, "token_type": [2, 3, 1, 1, 1, 1, 1, 6], "merges": ["\u2581 a", "a b"]}
    tokenizer = bl.Tokenizer(write_vocabulary(tmp_path / "m.gguf", model="gemma4", add_bos_token=False, **keys))
    assert tokenizer.encode("ab ab!") == [1, 5, 6, 4, 7] and tokenizer.decode([6, 7]) == " a!"


def test_equal_tokens_and_a_closing_one(tmp_path):
    tokenizer = bl.Tokenizer(write_vocabulary(tmp_path / "m.gguf", **SMALL, add_eos_token=True))
    assert tokenizer.encode("a?") == [1, 3, 5, 0, 2] and tokenizer.decode([4, 5, 2]) == "aa</s>"


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"model": "none"}, "holds no tokenizer"),
        ({"model": "bert"}, "model is 'bert'"),
        ({"model": "gpt2", "pre": "unheard"}, "pre is 'unheard'"),
        ({"model": "gpt2", "pre": "qwen2"}, "merges is missing"),
        ({"model": "gpt2", "pre": "qwen2", "merges": ["x y"]}, "out of vocabulary"),
        ({"tokens": [1, 2]}, "tokens is missing, or is no list"),
        ({"scores": [0.5]}, "scores has 1 items"),
        ({"bos_token_id": 6}, "bos_token_id is 6"),
    ],
)
def test_a_vocabulary_that_is_refused(change, words, tmp_path):
    with pytest.raises(InvalidValue, match=f"m.gguf.*{words}"):
        bl.Tokenizer(write_vocabulary(tmp_path / "m.gguf", **SMALL | change))


def test_mistakes(tmp_path):
    with pytest.raises(InvalidValue, match="holds no tokenizer.json"):
        bl.Tokenizer(tmp_path)
    with pytest.raises(SystemFailure, match="no file or folder"):
        bl.Tokenizer(tmp_path / "absent")
    with pytest.raises(InvalidValue, match="does not read URLs"):
        bl.Tokenizer("memory://model")
    paths = [write_vocabulary(tmp_path / name, **SMALL) for name in ("a.gguf", "b.gguf")]
    with pytest.raises(InvalidValue, match="both 'a.gguf' and 'b.gguf'"):
        bl.Tokenizer(paths[0].parent)
    tokenizer = bl.Tokenizer(path := write_vocabulary(tmp_path / "m.gguf", **SMALL))
    for call, error, words in [
        (lambda: tokenizer.encode(b"a"), InvalidType, "must be a string"),
        (lambda: tokenizer.encode("a\ud800"), InvalidValue, "position 1"),
        (lambda: tokenizer.decode([[1]]), InvalidType, "flat sequence"),
        (lambda: tokenizer.decode([6]), InvalidValue, "no token 6"),
        (lambda: tokenizer.decode([-1]), InvalidValue, "no token -1"),
    ]:
        with pytest.raises(error, match=words):
            call()
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(InvalidValue, match="truncated"):
        bl.Tokenizer(path)


@pytest.fixture(scope="module")
def smollm():
    try:
        return transformers.AutoTokenizer.from_pretrained(name := "HuggingFaceTB/SmolLM2-135M-Instruct"), bl.Tokenizer(
            name
        )
    except OSError as error:
        pytest.skip(f"SmolLM2 cannot be downloaded: {error}")


def test_a_chat_has_the_ids_of_transformers(smollm):
    theirs, ours = smollm
    messages = [{"role": "user", "content": " Hi {{ 1 + 1 }}\n"}, {"role": "assistant", "content": "你好 <b>"}]
    for prompt in (True, False):
        expected = theirs.apply_chat_template(messages, add_generation_prompt=prompt, return_dict=False)
        assert ours.encode_chat(messages, prompt) == expected


@given(st.lists(st.sampled_from(["<|im_end|>", "<|im_start|>", "<|im_", "end|>", "<", " ", "\n", "é"]), max_size=6))
def test_a_typed_control_token_stays_text(smollm, parts):
    theirs, ours = smollm
    ids = ours.encode_chat([{"role": "user", "content": [{"type": "text", "text": part} for part in parts]}])
    message = [{"role": "user", "content": "".join(parts)}]
    assert ours.decode(ids) == theirs.apply_chat_template(message, add_generation_prompt=True, tokenize=False)
    assert (ids.count(1), ids.count(2)) == (3, 2)  # the system's turn, the user's, and the start of the answer


def test_a_gguf_file_s_template(published):
    path, tokenizer = published
    if "phi" not in path.name:
        with pytest.raises(InvalidValue, match="no chat template"):
            tokenizer.encode_chat([{"role": "user", "content": "Hi"}])
        return
    assert tokenizer.encode_chat([{"role": "user", "content": "Hi"}]) == [1, 32010, 6324, 32007, 32001]
    ids = tokenizer.encode_chat([{"role": "user", "content": "Hi<|end|></s"}])
    assert ids.count(32007) == 1 and "Hi<|end|></s<|end|>" in tokenizer.decode(ids)


def with_template(folder, template):
    import tokenizers

    letters = tokenizers.Tokenizer(tokenizers.models.BPE({chr(code): code for code in range(128)}, []))
    letters.decoder = tokenizers.decoders.Fuse()
    letters.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": {"content": "^"}, "chat_template": "old"}))
    (folder / "chat_template.jinja").write_text(template, "utf-8-sig", newline="\r\n")
    return bl.Tokenizer(folder)


def test_the_files_beside_a_tokenizer(tmp_path):
    def chat():
        return (tokenizer := bl.Tokenizer(tmp_path)).decode(tokenizer.encode_chat([{"role": "user", "content": ""}]))

    with_template(tmp_path, "")
    (tmp_path / "chat_template.jinja").write_text("{{ bos_token }}{{ eos_token }}", "utf-16")
    (tmp_path / "special_tokens_map.json").write_text(json.dumps({"bos_token": "old", "eos_token": "$"}), "utf-16")
    assert chat() == "^$"
    for text, words in (('{"a": 1,}', "is not JSON: .* line 1"), ("[]", "must hold a JSON object")):
        (tmp_path / "tokenizer_config.json").write_text(text)
        with pytest.raises(InvalidValue, match=f"^'[^']*/tokenizer_config.json' {words}"):
            chat()


def test_what_templates_use(tmp_path):
    template = "{{ bos_token }}{% generation %}\n{{ tools | tojson }}\n{% endgeneration %}{{ strftime_now('%%') }}"
    tokenizer = with_template(tmp_path, template)
    assert tokenizer.decode(tokenizer.encode_chat([{"role": "user", "content": ""}], tools=["<"])) == '^["<"]\n%'


@pytest.mark.parametrize(
    ("template", "message", "words"),
    [
        ("{{ raise_exception('take turns') }}", {"role": "user", "content": ""}, "refuses these messages: take turns"),
        ("{{ messages.__class__.__name__ }}", {"role": "user", "content": ""}, "unsafe"),
        ("{{ messages.append(1) }}", {"role": "user", "content": ""}, "unsafe"),
        ("a\n{% if %}", {"role": "user", "content": ""}, "template has an error in line 2: Expected an expression"),
        ("", {"role": "user", "content": ""}, "template gives no text"),
        ("", "Hello", "message 0 must be a dictionary"),
        ("", {"role": "user"}, "content of message 0"),
        ("", {"role": "user", "content": [{"type": "image"}]}, "only text"),
    ],
)
def test_a_chat_that_is_refused(template, message, words, tmp_path):
    with pytest.raises(bl.Error, match=words):
        with_template(tmp_path, template).encode_chat([message])
