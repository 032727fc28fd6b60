"""Even a random model writes JSON that fits a schema."""

import json

import bitlathe as bl
import pytest
from conftest import need
from llm_files import bytes_of_pages, pages_in_use, smallest_model

tokenizers = pytest.importorskip("tokenizers")
pytest.importorskip("llguidance")

FIELDS = {"name": {"type": "string", "maxLength": 5}, "age": {"type": "integer", "minimum": 0, "maximum": 99}}
FIELDS |= {"pet": {"enum": ["cat", "🦙"]}}
PERSON = {"type": "object", "properties": FIELDS, "required": list(FIELDS), "additionalProperties": False}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The model has more tokens than the tokenizer, and more than one chunk of the sampler's."""
    smallest_model(folder := tmp_path_factory.mktemp("model"), vocab_size=1100, eos_token_id=256)
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({letter: i for i, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|endoftext|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def assert_person(out):
    person = json.loads(out.text)
    assert out.finish_reason == "stop" and list(person) == list(FIELDS)
    assert len(person["name"]) <= 5 and 0 <= person["age"] <= 99 and person["pet"] in ("cat", "🦙")


@pytest.mark.parametrize("place", ["cpu", "cuda"])
@pytest.mark.parametrize(
    "options", [{}, {"temperature": 1}, {"top_k": 40, "top_p": 0.9}, {"min_p": 0.1, "repetition_penalty": 1.3}]
)
def test_each_way_to_sample(folder, place, options):
    llm = bl.LLM(folder, need(place), draft="ngram" if options else None)
    outs = llm.generate_batch(["a", "b", "b"], 600, schema=PERSON, seed=0, **options)
    for out in outs:
        assert_person(out)
    pieces = llm.stream("a", 600, schema=json.dumps(PERSON), seed=0, **options)
    assert json.loads("".join(piece.text for piece in pieces)).keys() == FIELDS.keys()


def test_more_requests_than_are_awaited_at_once(folder):
    outs = bl.LLM(folder, "cpu").generate_batch(["a"] * 600, schema={"enum": [1, 2]}, temperature=1, seed=0)
    assert {out.text for out in outs} == {"1", "2"}


def test_a_stream_that_nobody_reads_gives_way(folder):
    llm = bl.LLM(folder, "cpu", activations=None, cache_limit=bytes_of_pages(5))
    first = next(stream := llm.stream("a" * 130, 500, schema=PERSON))
    assert len(llm.generate("b" * 600, 3, ignore_eos=True).tokens) == 3
    assert_person(bl._llm._joined([first, *stream]))
    assert pages_in_use(llm) == 0


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"schema": {"type": "text"}}, "cannot be used.*text"),
        ({"schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"schema": {"type": "integer", "minimum": 3, "maximum": 2}}, "cannot be used"),
        ({"schema": "{"}, "no JSON object"),
        ({"schema": {"enum": [object()]}}, "no JSON object"),
        ({"schema": [1]}, "not list"),
        ({"schema": PERSON, "ignore_eos": True}, "ignore_eos"),
    ],
)
def test_a_schema_that_cannot_be_followed(folder, options, words):
    with pytest.raises(bl.Error, match=words):
        bl.LLM(folder, "cpu").generate("a", **options)
