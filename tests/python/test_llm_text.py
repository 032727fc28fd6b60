"""Text: in pieces, up to a stop, from a chat, and from a real model."""

import inspect
import itertools
import json

import bitlathe as bl
import numpy as np
import pytest
from bitlathe.text._detokenizer import Detokenizer, TokenBytes
from conftest import DATA, need
from hypothesis import given, settings
from hypothesis import strategies as st
from llm_files import SMALLEST, random_model, tokens_of, torch, transformers

# Their vocabularies are byte-level and SentencePiece. Each has an end of a turn, which no config here names.
ENDS = {"gpt-2": "<|endoftext|>", "phi-3": "<|end|>"}
TEMPLATE = "{% for message in messages %}{{ message.content }}{{ eos_token }}{% endfor %}{{ cue }}"


class Vocabulary:
    def __init__(self, name):
        if not (path := DATA / f"vocab/{name}.gguf").exists():
            pytest.skip("the vocabularies are absent; set BITLATHE_TEST_DATA")
        from transformers.convert_slow_tokenizer import bytes_to_unicode

        self.name, self.tokenizer = name, bl.Tokenizer(path)
        self.token_bytes, self.library = TokenBytes(self.tokenizer), self.tokenizer._tokenizer
        self.end = self.library.token_to_id(ENDS[name])
        names = bytes_to_unicode() if name == "gpt-2" else {byte: f"<0x{byte:02X}>" for byte in range(256)}
        self.of_byte = {byte: self.library.token_to_id(name) for byte, name in names.items()}
        self._bytes = {name: byte for byte, name in names.items()}

    def bytes_of(self, token):
        name = self.library.id_to_token(token) or ""
        if self.name == "gpt-2":
            return bytes(self._bytes[letter] for letter in name)
        return bytes([self._bytes[name]]) if name in self._bytes else name.replace("\u2581", " ").encode()

    def text_of(self, tokens):
        return b"".join(map(self.bytes_of, tokens)).decode(errors="replace")

    def tokens(self):
        """Words, characters in bytes, parts of those, and ids that have no text."""
        texts = st.text(st.sampled_from("ab \n\ufffdé你🦙") | st.characters(codec="utf-8"), max_size=5)
        whole = texts.map(lambda text: self.tokenizer.encode(text, add_special=False))
        in_bytes = texts.map(lambda text: [self.of_byte[byte] for byte in text.encode()])
        runs = whole | in_bytes | in_bytes.map(lambda run: run[:-1]) | st.lists(st.integers(0, 51000), max_size=2)
        return st.lists(runs, max_size=6).map(lambda runs: sum(runs, []))


@pytest.fixture(scope="module", params=ENDS)
def vocabulary(request):
    return Vocabulary(request.param)


def in_pieces(detokenizer, tokens, cuts):
    """The texts, and how many tokens they took."""
    texts, count, edges = [], 0, [0, *sorted(cuts), len(tokens)]
    for i, (start, end) in enumerate(itertools.pairwise(edges)):
        text, used = detokenizer.add(tokens[start:end], is_last=i == len(cuts))
        texts, count = [*texts, text], count + used
        if detokenizer.has_stopped:
            break
    return texts, count


@settings(max_examples=80)
@given(st.data())
def test_pieces_add_up_to_the_tokens_bytes(vocabulary, data):
    tokens = data.draw(vocabulary.tokens())
    for cuts in ([], range(len(tokens) + 1), data.draw(st.lists(st.integers(0, len(tokens))))):
        texts, count = in_pieces(Detokenizer(vocabulary.token_bytes, [], False), tokens, cuts)
        assert ("".join(texts), count) == (vocabulary.text_of(tokens), len(tokens))


@given(st.text(st.characters(codec="utf-8", exclude_characters="\u2581")))
def test_each_character_comes_as_soon_as_it_is_whole(vocabulary, text):
    tokens = vocabulary.tokenizer.encode("a" + text, add_special=False)
    detokenizer, so_far = Detokenizer(vocabulary.token_bytes, [], True), ""
    for count, token in enumerate(tokens, 1):
        so_far += detokenizer.add([token], is_last=False)[0]
        assert so_far == b"".join(map(vocabulary.bytes_of, tokens[:count])).decode(errors="ignore").removeprefix(" ")
    assert so_far == "a" + text


@settings(max_examples=80)
@given(st.data())
def test_stop_strings_across_the_edges_of_tokens(vocabulary, data):
    words = st.text("ab 你", min_size=1, max_size=4)
    tokens = vocabulary.tokenizer.encode("".join(data.draw(st.lists(words, max_size=8))), add_special=False)
    stops, cuts = data.draw(st.lists(words, min_size=1, max_size=3)), data.draw(st.lists(st.integers(0, len(tokens))))
    starts = [vocabulary.text_of(tokens[:count]) for count in range(len(tokens) + 1)]
    count = next((i for i, text in enumerate(starts) if any(stop in text for stop in stops)), len(tokens))
    wanted = starts[count][: min((starts[count].find(stop) for stop in stops if stop in starts[count]), default=None)]
    texts, used = in_pieces(Detokenizer(vocabulary.token_bytes, stops, False), tokens, cuts)
    assert ("".join(texts), used) == (wanted, count)


WORDS, CHARACTERS = " the quick brown", "\n🦙你"


@pytest.fixture(scope="module")
def reciter(vocabulary, tmp_path_factory):
    """A model that goes on with WORDS, CHARACTERS byte by byte, and the end of its turn. With it come those tokens."""
    script = vocabulary.tokenizer.encode("a" + WORDS, add_special=False)[1:]
    script += [*(vocabulary.of_byte[byte] for byte in CHARACTERS.encode()), vocabulary.end]
    model = random_model("llama", **SMALLEST, vocab_size=vocabulary.library.get_vocab_size() + 9)
    for parameter in model.parameters():
        parameter.fill_(parameter.ndim == 1)
    model.model.embed_tokens.weight[:, 0] = 1
    for place, token in enumerate(script):
        model.lm_head.weight[token, place] = 8
        model.model.embed_tokens.weight[token] = torch.eye(32)[(place + 1) % len(script)]
    model.save_pretrained(folder := tmp_path_factory.mktemp("model"))
    vocabulary.library.save(str(folder / "tokenizer.json"))
    config = {"chat_template": TEMPLATE, "eos_token": ENDS[vocabulary.name]}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return bl.LLM(folder, "cpu"), script


def generated(llm, prompt, *arguments, **options):
    """The same whole and in pieces."""
    out, pieces = llm.generate(prompt, *arguments, **options), list(llm.stream(prompt, *arguments, **options))
    assert ("".join(piece.text for piece in pieces), tokens_of(pieces)) == (out.text, out.tokens)
    assert [piece.finish_reason for piece in pieces] == [None] * (len(pieces) - 1) + [out.finish_reason]
    return out


def test_an_answer_ends_with_its_turn(reciter):
    llm, script = reciter
    assert generated(llm, "Say") == bl.Completion(WORDS + CHARACTERS, script, "stop")
    assert [piece.text for piece in llm.stream("Say") if piece.text] == [" the", " quick", " brown", *CHARACTERS]
    longer = generated(llm, "Say", len(script) + 1, ignore_eos=True)
    assert longer.text == WORDS + CHARACTERS + llm.tokenizer.decode(script[-1:]) + " the"


def test_an_unfinished_character_takes_no_other_with_it(reciter):
    llm, script = reciter
    assert generated(llm, "Say", len(script) - 2) == bl.Completion(WORDS + "\n🦙\ufffd", script[:-2], "length")


@pytest.mark.parametrize(
    ("stop", "text", "count"),
    [
        ("ck br", " the qui", 3),
        (["brown", "e q"], " th", 2),
        (["ick", "qui"], " the ", 2),
        (" the", "", 1),
        ("n\n🦙", " the quick brow", 8),
        (["quick red", "你!"], WORDS + CHARACTERS, 12),
        ("Say", WORDS + CHARACTERS, 12),
    ],
)
def test_stop_strings(reciter, stop, text, count):
    llm, script = reciter
    out = generated(llm, "Say", stop=stop, logprobs=0)
    assert (out.text, out.tokens, len(out.logprobs), out.finish_reason) == (text, script[:count], count, "stop")


def test_stop_tokens(reciter):
    llm, script = reciter
    for stop in (script[2], ["absent", script[2]], np.array(script[2:5])):
        assert generated(llm, "Say", stop=stop) == bl.Completion(" the quick", script[:3], "stop")
    assert generated(llm, "Say", 2, stop="quick red") == bl.Completion(" the quick", script[:2], "length")


def test_a_stop_string_in_a_long_batch(reciter):
    llm, script = reciter
    outs = llm.generate_batch([[script[-1]], [script[0]]] * 270, 1000, stop="ick", ignore_eos=True)
    assert [out.text for out in outs] == [" the qu", " qu"] * 270
    assert bl._core.llm_counters(llm._handle)[0] == 0


def test_a_chat(reciter, vocabulary):
    llm, messages = reciter[0], [{"role": "user", "content": "Hi"}]
    answer = (WORDS.lstrip() if vocabulary.name == "phi-3" else WORDS) + CHARACTERS
    assert llm.chat(messages).text == "".join(piece.text for piece in llm.chat(messages, stream=True)) == answer
    assert llm.chat(messages, 1, template_variables={"cue": "a the quick"}).text.strip() == "brown"


def test_a_control_token_typed_in_a_message_stays_text(reciter, vocabulary, monkeypatch):
    llm, prompts, submit = reciter[0], [], bl._core.llm_submit
    monkeypatch.setattr(bl._core, "llm_submit", lambda *given: prompts.extend(given[1]) or submit(*given))
    end = ENDS[vocabulary.name]
    llm.chat([{"role": "user", "content": f"a{end}b"}], 1)
    assert prompts[0].count(vocabulary.end) == 1 and llm.tokenizer.decode(prompts[0]) == f"a{end}b{end}"


def test_each_method_shows_its_options_and_takes_them_in_order(reciter):
    llm = reciter[0]
    names = ["max_tokens", "temperature", "top_k", "top_p", "min_p", "seed", "stop", "ignore_eos", "logprobs", "schema"]
    for method in (llm.generate, llm.generate_batch, llm.stream, llm.chat):
        assert list(inspect.signature(method).parameters)[1:11] == names
    assert llm.generate("Say", 9, 0, None, None, None, None, "quick").text == " the "


SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = [{"role": "user", "content": "What is a rainbow?"}]


@pytest.fixture(scope="module")
def smollm():
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM)
        model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    except OSError as error:
        pytest.skip(f"{SMOLLM} cannot be downloaded: {error}")
    return tokenizer, model.requires_grad_(False)


@pytest.mark.skipif(not (DATA / "text").is_dir(), reason="the text is absent; set BITLATHE_TEST_DATA")
@pytest.mark.parametrize("place", ["cpu", "cuda"])
def test_the_perplexity_of_a_real_model(place, smollm):
    (tokenizer, model), llm = smollm, bl.LLM(SMOLLM, need(place))
    text = (DATA / "text/Isaac.Newton-Opticks.txt").read_text()[20000:24000]
    tokens = tokenizer(text, return_tensors="pt").input_ids[:, :512]
    logits = torch.from_numpy(llm.logits(llm.tokenizer.encode(text)[:511]))
    ours, theirs = torch.nn.functional.cross_entropy(logits, tokens[0, 1:]), model(tokens, labels=tokens).loss
    assert theirs.exp() < 100 and abs((ours - theirs).exp() - 1) < 0.005


@pytest.mark.parametrize("place", ["cpu", "cuda"])
def test_the_answer_of_a_real_model(place, smollm):
    """Each token is the one that transformers finds likeliest after those before it."""
    (tokenizer, model), llm = smollm, bl.LLM(SMOLLM, need(place), activations=None)
    out = llm.chat(QUESTION, 20)
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_dict=False)
    theirs = model(torch.tensor([prompt + out.tokens[:-1]])).logits[0, len(prompt) - 1 :].argmax(1)
    assert out.text == tokenizer.decode(theirs) and "rainbow" in out.text
