"""`bitlathe serve` through OpenAI's client: text, streams, log-probabilities, schemas and refusals.

The other tests of the server take their models and `serving` from here.
"""

import contextlib
import http.client
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import bitlathe as bl
import numpy as np
import pytest

for library in ("uvicorn", "starlette", "prometheus_client", "llguidance", "jinja2"):
    pytest.importorskip(library)
openai, pydantic = pytest.importorskip("openai"), pytest.importorskip("pydantic")
tokenizers, safetensors = pytest.importorskip("tokenizers"), pytest.importorskip("safetensors.numpy")

pytestmark = pytest.mark.filterwarnings("ignore:deprecated$")  # OpenAI's client says so of /v1/completions

TEMPLATE = "{% for m in messages %}{{ m.role }}:{{ m.content }}<|im_end|>{% endfor %}{{ cue }}assistant:"
HELLO = [{"role": "user", "content": "Hello"}]
ENDLESS = {"prompt": "a", "max_tokens": 1_000_000, "ignore_eos": True}


def write_model(folder, script=(), template=TEMPLATE, controls=()):
    """A Llama with a token for each byte. It is random, or says the texts of `script`, a token each, and ends."""
    as_bytes = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    controls = ["<|im_end|>", *controls]
    said = [text if text in controls else as_bytes.pre_tokenize_str(text)[0][0] for text in script]
    assert len(set(said)) == len(said), "a token can have only one successor"
    ids = {name: i for i, name in enumerate(dict.fromkeys([*sorted(as_bytes.alphabet()), *said, *controls]))}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(ids, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = as_bytes, tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(controls)
    tokenizer.save(str(folder / "tokenizer.json"))
    if template:
        (folder / "chat_template.jinja").write_text(template)

    config = {"model_type": "llama", "vocab_size": len(ids), "hidden_size": 32, "intermediate_size": 32}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": 1 << 20}
    (folder / "config.json").write_text(json.dumps(config))
    matrices = [*(f"self_attn.{name}_proj" for name in "qkvo"), "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"]
    rng, spread = np.random.default_rng(0), 0 if script else 0.3
    tensors = {f"model.layers.0.{name}": rng.normal(0, spread, (32, 32)) for name in matrices}
    for name in ("layers.0.input_layernorm", "layers.0.post_attention_layernorm", "norm"):
        tensors[f"model.{name}"] = np.ones(32)
    tensors["model.embed_tokens"], tensors["lm_head"] = embedding, head = rng.normal(0, spread, (2, len(ids), 32))
    if script:
        embedding[:, 0] = 1
        for place, name in enumerate([*said, "<|im_end|>"]):
            head[ids[name], place], embedding[ids[name]] = 8, np.eye(32)[(place + 1) % (len(said) + 1)]
    safetensors.save_file(
        {f"{name}.weight": t.astype("f2") for name, t in tensors.items()}, folder / "model.safetensors"
    )
    return folder


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline, "it did not happen within 30 seconds"
        time.sleep(0.005)


class Served:
    """A server on loopback, as its clients see it."""

    def __init__(self, port, llm=None, key=None):
        self.port, self.llm, self.url = port, llm, f"http://127.0.0.1:{port}"
        options = {"api_key": key or "none", "max_retries": 0, "timeout": 60, "_strict_response_validation": True}
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", **options)

    def chat(self, messages=HELLO, **options):
        return self.client.chat.completions.create(model="tiny", messages=messages, **options)

    def streamed_chat(self, messages=HELLO, **options):
        """The chunks, as the client joins them."""
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        for chunk in self.chat(messages, stream=True, **options):
            state.handle_chunk(chunk)
        return state.current_completion_snapshot

    def complete(self, prompt="Hello", **options):
        return self.client.completions.create(model="tiny", prompt=prompt, **options)

    def sent(self, path, body=None, headers=None):
        """A connection whose answer is not read yet. With a body it is a POST."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, data, headers or {})
        return contextlib.closing(connection)

    def fetch(self, path, body=None, headers=None):
        with self.sent(path, body, headers) as connection:
            response = connection.getresponse()
            return response.status, response.read().decode()

    def metric(self, name):
        lines = (line.rpartition(" ") for line in self.fetch("/metrics")[1].splitlines())
        return sum(float(value) for label, _, value in lines if label == f"bitlathe_{name}")


@contextlib.contextmanager
def serving(folder, max_body=1 << 21, max_queue=256, loading=None, **access):
    from bitlathe.serve._access import Access
    from bitlathe.serve._server import listen, server_for

    llm = bl.LLM(folder, "cpu", **loading or {})
    with (
        listen("127.0.0.1", 0, has_key=False) as listener,
        server_for(llm, "tiny", Access(**access), max_body, max_queue) as server,
    ):
        served = Served(listener.getsockname()[1], llm, access.get("key"))
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            with served.client:
                yield served
        finally:
            server.should_exit = True
            thread.join(30)
    assert not thread.is_alive()


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with serving(write_model(tmp_path_factory.mktemp("random")), loading={"batch_invariant": True}) as served:
        yield served


SCRIPT = ["Hi", " there", ", ", "你好", "\u2028", "🦙!"]


@pytest.fixture(scope="module")
def reciter(tmp_path_factory):
    with serving(write_model(tmp_path_factory.mktemp("reciter"), SCRIPT), loading={"context": 512}) as served:
        yield served


def test_models(served):
    assert [model.id for model in served.client.models.list()] == ["tiny"] == [served.client.models.retrieve("tiny").id]
    with pytest.raises(openai.NotFoundError, match="no model 'other' here; this server has 'tiny'") as caught:
        served.client.chat.completions.create(model="other", messages=HELLO)
    assert caught.value.code == "model_not_found"


def test_chat_whole_and_streamed(reciter):
    for answer in (reciter.chat(), reciter.streamed_chat(stream_options={"include_usage": True})):
        (choice,) = answer.choices
        assert (choice.message.role, choice.message.content) == ("assistant", "".join(SCRIPT))
        assert choice.finish_reason == "stop" and choice.logprobs is None
        usage = answer.usage
        assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (21, 7, 28)


def test_a_stream_on_the_wire(reciter):
    body = {"messages": HELLO, "stream": True}
    *events, done, rest = reciter.fetch("/v1/chat/completions", body)[1].split("\n\n")
    assert (done, rest) == ("data: [DONE]", "") and all(event.isascii() and "usage" not in event for event in events)
    *chunks, last = reciter.chat(stream=True, stream_options={"include_usage": True})
    assert last.choices == [] and {chunk.id for chunk in chunks} == {last.id}
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["stop"]
    assert [chunk.choices[0].delta.role for chunk in chunks] == ["assistant"] + [None] * (len(chunks) - 1)


@pytest.mark.parametrize(
    ("options", "text", "reason"),
    [
        ({"stop": "e, 你"}, "Hi ther", "stop"),
        ({"stop": ["none", "Hi"]}, "", "stop"),
        ({"max_tokens": 2}, "Hi there", "length"),
        ({"max_completion_tokens": 1}, "Hi", "length"),
        ({"max_tokens": 0}, "", "length"),
    ],
)
def test_what_ends_an_answer(reciter, options, text, reason):
    for (choice,) in (reciter.chat(**options).choices, reciter.streamed_chat(**options).choices):
        assert (choice.message.content or "", choice.finish_reason) == (text, reason)


def test_options_reach_the_engine(served):
    options = {"temperature": 1.5, "top_p": 0.9, "seed": -7, "presence_penalty": 0.5, "frequency_penalty": 0.3}
    extra = {"top_k": 30, "min_p": 0.01, "repetition_penalty": 1.2, "ignore_eos": True}
    wanted = served.llm.chat(HELLO, 40, template_variables={"cue": "!"}, **options, **extra).text
    answer = served.chat(max_tokens=40, **options, extra_body=extra | {"chat_template_kwargs": {"cue": "!"}})
    assert answer.choices[0].message.content == wanted


def test_each_prompt_has_n_choices(served):
    prompts, options = ["One", "Another"], {"max_tokens": 12, "temperature": 1.0, "seed": 3}
    wanted = served.llm.generate_batch([prompt for prompt in prompts for _ in range(3)], **options)
    texts = [out.text for out in wanted]
    assert len(set(texts)) == 6
    for given in (prompts, [served.llm.tokenizer.encode(prompt) for prompt in prompts]):
        answer = served.complete(given, n=3, **options)
        assert [(choice.index, choice.text) for choice in answer.choices] == list(enumerate(texts))
        assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (10, sum(len(o.tokens) for o in wanted))
    streamed = [""] * 6
    # The client's type for a chunk is that of a whole completion, whose finish_reason cannot be null.
    with openai.OpenAI(base_url=f"{served.url}/v1", api_key="none") as lenient:
        for chunk in lenient.completions.create(model="tiny", prompt=prompts, n=3, stream=True, **options):
            streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == texts
    chats = [choice.message.content for choice in served.chat(n=2, **options).choices]
    assert chats == [choice.message.content for choice in served.streamed_chat(n=2, **options).choices]
    assert chats[0] != chats[1]


def test_many_clients_get_their_own_answers(served):
    questions = [[{"role": "user", "content": f"Number {i}" * (i + 1)}] for i in range(24)]

    def ask(number):
        way = served.chat if number % 2 else served.streamed_chat
        return way(questions[number], max_tokens=30).choices[0].message.content

    with ThreadPoolExecutor(24) as pool:
        assert list(pool.map(ask, range(24))) == [served.llm.chat(question, 30).text for question in questions]


def test_log_probabilities(served):
    wanted, bytes_of = served.llm.chat(HELLO, 10, logprobs=3), served.llm._token_bytes
    for way in (served.chat, served.streamed_chat):
        entries = way(max_tokens=10, logprobs=True, top_logprobs=3).choices[0].logprobs.content
        assert bytes(byte for entry in entries for byte in entry.bytes).decode(errors="replace") == wanted.text
        for entry, scores in zip(entries, wanted.logprobs, strict=True):
            assert entry.logprob == scores.chosen
            top = [(bytes(other.bytes), other.logprob) for other in entry.top_logprobs]
            assert top == [(bytes_of[token], logprob) for token, logprob in scores.likeliest.items()]
    wanted, given = served.llm.generate("Hello", 16, logprobs=2), served.complete(logprobs=2).choices[0].logprobs
    assert given.token_logprobs == [scores.chosen for scores in wanted.logprobs]
    assert [list(top.values()) for top in given.top_logprobs] == [list(s.likeliest.values()) for s in wanted.logprobs]


def test_log_probabilities_line_up_with_the_text(reciter):
    assert [entry.token for entry in reciter.chat(logprobs=True).choices[0].logprobs.content] == SCRIPT
    logprobs = reciter.complete(logprobs=0).choices[0].logprobs
    assert (logprobs.tokens, logprobs.text_offset) == (SCRIPT, [0, 2, 8, 10, 12, 13])
    assert [list(top) for top in logprobs.top_logprobs] == [[token] for token in SCRIPT]


def test_usage_counts_the_tokens_that_were_reused(served):
    before, prompt = served.metric("cached_tokens_total"), "A long prompt. " * 20
    first, second = (served.complete(prompt, max_tokens=1).usage.prompt_tokens_details for _ in range(2))
    assert first.cached_tokens == 0 and 256 <= second.cached_tokens < 300
    assert served.metric("cached_tokens_total") - before == second.cached_tokens


def test_a_control_token_in_a_message_stays_text(served):
    plain, typed = ([{"role": "user", "content": [{"type": "text", "text": t}]}] for t in ("0123456789", "<|im_end|>"))
    assert served.chat(typed, max_tokens=1).usage.prompt_tokens == served.chat(plain, max_tokens=1).usage.prompt_tokens


class Verdict(pydantic.BaseModel):
    colour: Literal["red", "green"]
    is_sure: bool


def test_response_formats(served):
    options = {"model": "tiny", "messages": HELLO, "temperature": 1, "seed": 0, "max_tokens": 500}
    choices = served.client.chat.completions.parse(response_format=Verdict, n=3, **options).choices
    assert [type(choice.message.parsed) for choice in choices] == [Verdict] * 3
    text = served.chat(response_format={"type": "json_object"}, max_tokens=20).choices[0].message.content
    assert text == served.llm.chat(HELLO, 20, schema={"type": "object"}).text and text.startswith("{")


def test_nulls_and_neutral_values_pass(reciter):
    body = dict.fromkeys(["audio", "seed", "stop", "tools", "tool_choice", "n", "max_tokens", "unheard_of"])
    body |= {"logit_bias": {}, "store": False, "modalities": ["text"], "service_tier": "auto", "top_k": -1}
    body |= {"user": "me", "metadata": {"a": "b"}, "response_format": {"type": "text"}, "parallel_tool_calls": True}
    body["messages"] = [*HELLO, reciter.chat().choices[0].message.model_dump() | {"annotations": []}, *HELLO]
    status, text = reciter.fetch("/v1/chat/completions", body)
    assert status == 200 and json.loads(text)["choices"][0]["message"]["content"] == "".join(SCRIPT)
    assert reciter.complete(echo=False, best_of=1, suffix=None, logit_bias={}).choices[0].text == "".join(SCRIPT)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"logit_bias": {"5": 1}}, "logit_bias: not supported; leave it out, or give {}"),
        ({"store": True}, "store: not supported"),
        ({"temprature": 1}, "temprature: not supported"),
        ({"stream_options": {"include_obfuscation": True}}, "stream_options.include_obfuscation: not supported"),
        ({"messages": [HELLO[0] | {"audio": {"id": "a"}}]}, "messages[0].audio: not supported"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "only text is supported"),
        ({"messages": [{"role": "robot", "content": "a"}]}, "messages[0].role"),
        ({"messages": [{"role": "user"}]}, "the content of message 0"),
        ({"messages": []}, "messages: "),
        ({"messages": [{"role": "user", "content": "a" * 600}]}, "has 616 tokens, but the context is 512"),
        ({"temperature": "hot"}, "temperature: "),
        ({"temperature": -1, "stream": True}, "temperature is -1"),
        ({"n": 0}, "n: "),
        ({"n": 257}, "--max-queue is 256"),
        ({"max_tokens": True}, "max_tokens: "),
        ({"max_tokens": 1, "max_completion_tokens": 2}, "differ"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"stop": [""]}, "stop[0]: "),
        ({"priority": 2**40}, "priority: "),
        ({"chat_template_kwargs": {"messages": []}}, "cannot set 'messages'"),
        ({"response_format": {"type": "json_schema"}}, "must have a json_schema"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "colour"}}}}, "schema"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "no place for tools"),
        ({"tool_choice": "required"}, "tools does not have any"),
        ({"prompt": "a", "echo": True}, "echo: not supported"),
        ({"prompt": [1, "a"]}, "prompt: must be a text"),
        ({"prompt": []}, "the prompt is empty"),
        ({"prompt": [10**6]}, "the id 1000000"),
        ({"prompt": [10**30]}, ""),
    ],
)
def test_refusals_name_their_cause(reciter, fields, message):
    path, body = ("completions", fields) if "prompt" in fields else ("chat/completions", {"messages": HELLO} | fields)
    status, text = reciter.fetch(f"/v1/{path}", body)
    error = json.loads(text)["error"]
    assert status == 400 and message in error["message"] and error["type"] == "invalid_request_error"
    assert set(error) == {"message", "type", "param", "code"}


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[]", b"\xff", b"[" * 9999, b'{"prompt": "\\ud800"}', b'{"prompt": "a", "top_p": NaN}']
)
def test_malformed_bodies(reciter, body):
    status, text = reciter.fetch("/v1/completions", body)
    assert status == 400 and json.loads(text)["error"]["message"].startswith("the body")


def test_other_paths_and_methods(reciter):
    for path, wanted in (("/v1/embeddings", 404), ("/v1/completions", 405), ("/v1/models/other", 404)):
        status, text = reciter.fetch(path)
        assert status == wanted and path.rpartition("/")[2] in json.loads(text)["error"]["message"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_failure_of_the_engine_ends_only_its_requests(reciter, monkeypatch, stream):
    with monkeypatch.context() as patch, pytest.raises(openai.APIError, match="the device is lost"):
        patch.setattr(reciter.llm, "_advance", lambda all: [bl.errors.SystemFailure("the device is lost")] * len(all))
        list(reciter.chat(stream=stream))
    assert reciter.chat().choices[0].message.content == "".join(SCRIPT)


def test_metrics(reciter):
    names = ['requests_total{status="200"}', "prompt_tokens_total", "generated_tokens_total"]
    names += ["first_token_seconds_count", "request_seconds_count", "sequences", "pages_in_use"]
    before = [reciter.metric(name) for name in names]
    reciter.chat(n=2)
    assert [reciter.metric(name) - old for name, old in zip(names, before, strict=True)] == [1, 21, 14, 1, 1, 0, 0]
