"""Who may use `bitlathe serve`, its limits, clients that leave, and the command's start and end."""

import contextlib
import http.client
import importlib.util
import json
import os
import signal
import socket
import subprocess
import sys
import threading

import pytest
from bitlathe.commands import _main
from test_serve import ENDLESS, HELLO, Served, openai, serving, wait_until, write_model

pytestmark = pytest.mark.filterwarnings("ignore:deprecated$")  # OpenAI's client says so of /v1/completions

KEY = "a-key-for-tests"
WITH_KEY = {"Authorization": f"Bearer {KEY}"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("random"))


@pytest.fixture(scope="module")
def guarded(model):
    with serving(model, key=KEY, hosts=("proxy.example",), origins=("https://app.example",)) as served:
        yield served


@pytest.fixture(scope="module")
def small(model):
    with serving(model, max_body=1000, max_queue=3) as served:
        yield served


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:1"}, 200),
        ({"Host": "[::1]:1"}, 200),
        ({"Host": "Proxy.Example", "Origin": "https://proxy.example"}, 200),
        ({"Host": "localhost:1", "Origin": "http://localhost:1"}, 200),
        ({"Origin": "https://app.example"}, 200),
        ({"Host": "rebound.example", "Origin": "http://rebound.example"}, 403),
        ({"Host": "localhost.rebound.example"}, 403),
        ({"Host": "localhost:1@rebound.example"}, 403),
        ({"Host": ""}, 403),
        ({"Origin": "https://other.example"}, 403),
        ({"Host": "localhost:1", "Origin": "http://localhost:2"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_host_and_origin(guarded, headers, status):
    assert guarded.fetch("/v1/completions", {"prompt": "a"}, WITH_KEY | headers)[0] == status
    assert guarded.fetch("/", None, headers)[0] == status


def test_only_an_allowed_site_passes_a_preflight(guarded):
    for origin, allowed in (("https://app.example", "https://app.example"), ("https://other.example", None)):
        asked = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", guarded.port)) as connection:
            connection.request("OPTIONS", "/v1/completions", headers=asked | {"Origin": origin})
            assert connection.getresponse().getheader("Access-Control-Allow-Origin") == allowed


def test_the_key(guarded):
    assert guarded.chat(max_tokens=3).usage.completion_tokens == 3
    for wrong in (KEY[:-1], KEY + "s"):
        with pytest.raises(openai.AuthenticationError) as caught:
            guarded.client.with_options(api_key=wrong).models.list()
        assert caught.value.code == "invalid_api_key" and wrong not in str(caught.value)
    assert guarded.fetch("/v1/models", None, {"Authorization": "Bearer é"})[0] == 401
    paths = ("/", "/page.js", "/health", "/metrics", "/v1/models", "/other")
    assert [guarded.fetch(path)[0] for path in paths] == [200, 200, 200, 401, 401, 401]


def test_the_size_of_a_body(small):
    body = b'{"prompt": "a"}'
    assert small.fetch("/v1/completions", body.ljust(1000))[0] == 200
    for too_large in (body.ljust(1001), iter([body, b" " * 1000])):  # the second has no Content-Length
        status, text = small.fetch("/v1/completions", too_large)
        assert status == 413 and "--max-body of 1000" in json.loads(text)["error"]["message"]


def test_a_body_that_stalls(small, monkeypatch):
    monkeypatch.setattr("bitlathe.serve._completions.BODY_SECONDS", 0.05)
    assert small.fetch("/v1/completions", b"{", {"Content-Length": "9"})[0] == 408


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_and_a_client_that_leaves(small, stream):
    left = small.metric('requests_total{status="499"}')
    with small.sent("/v1/completions", ENDLESS | {"n": 2, "stream": stream}):
        wait_until(lambda: small.metric("pages_in_use") >= 2)
        with pytest.raises(openai.RateLimitError, match="2 sequences run or wait") as caught:
            small.complete(n=2)
        assert caught.value.response.headers["Retry-After"] == "1"
        assert len(small.complete().choices) == 1
    wait_until(lambda: small.metric("pages_in_use") == small.metric("sequences") == 0)
    assert small.metric('requests_total{status="499"}') == left + 1
    assert len(small.complete(n=3).choices) == 3


def test_a_slow_template_holds_up_no_other_request(small, monkeypatch):
    has_begun, may_end, encode_chat = threading.Event(), threading.Event(), small.llm.tokenizer.encode_chat

    def slowly(messages):
        has_begun.set(), may_end.wait(30)
        return encode_chat(messages)

    monkeypatch.setattr(small.llm.tokenizer, "encode_chat", slowly)
    with small.sent("/v1/chat/completions", {"messages": HELLO, "ignore_eos": True}):
        assert has_begun.wait(30)
        assert small.complete(max_tokens=3, timeout=10).usage.completion_tokens == 3
    may_end.set()  # its client has left by now
    wait_until(lambda: small.metric("sequences") == 0 and small.metric("pages_in_use") == 0)


def test_a_higher_priority_overtakes(model):
    """The batch has more sequences than run at once, and none of them ends."""
    with serving(model) as served, served.sent("/v1/completions", ENDLESS | {"n": 100}):
        wait_until(lambda: served.metric("pages_in_use") >= 64)
        with served.sent("/v1/completions", {"prompt": "a", "max_tokens": 1}):
            wait_until(lambda: served.metric("sequences") == 101)
            assert served.chat(max_tokens=5, extra_body={"priority": 1}).usage.completion_tokens == 5
            assert served.metric("sequences") == 101


def test_sigterm_finishes_what_is_running(model):
    words = [sys.executable, "-m", "bitlathe", "serve", model, "--device=cpu", "--port=0", "--name=tiny", "--json"]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(words, env=os.environ | {"BITLATHE_API_KEY": KEY}, **streams) as process:
        try:
            host, _, port = json.loads(process.stdout.readline())["url"].rpartition(":")
            served = Served(int(port), key=KEY)
            assert host == "http://127.0.0.1" and served.fetch("/v1/models")[0] == 401

            def is_closed():
                with socket.socket() as probe:
                    return probe.connect_ex(("127.0.0.1", served.port)) != 0

            body = json.dumps(ENDLESS | {"max_tokens": 300}).encode()
            with served.sent("/v1/completions", body[:-1], WITH_KEY | {"Content-Length": len(body)}) as unfinished:
                options = {"stream_options": {"include_usage": True}, "extra_body": {"ignore_eos": True}}
                chunks = served.chat(max_tokens=2000, stream=True, **options)
                process.send_signal(signal.SIGTERM)
                wait_until(is_closed)
                unfinished.send(body[-1:])
                assert json.load(unfinished.getresponse())["usage"]["completion_tokens"] == 300
                assert list(chunks)[-1].usage.completion_tokens == 2000
            out, err = process.communicate(timeout=30)
        finally:
            process.kill()
    assert process.returncode == 0 and KEY not in out + err and "Traceback" not in err


@pytest.fixture
def refusal(monkeypatch, capfd):
    """The message of a command that does not start. There is no model to load."""
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(os, "dup2", lambda *_: None)
    monkeypatch.delenv("BITLATHE_API_KEY", raising=False)

    def refusal(*words):
        with pytest.raises(SystemExit) as caught:
            _main.run(["serve", "/no/model", *words])
        assert caught.value.code != 0
        return capfd.readouterr().err

    return refusal


def test_what_the_command_refuses(refusal, small, monkeypatch):
    assert "0.0.0.0, so it needs an API key" in refusal("--host=0.0.0.0")
    assert "cannot be empty" in refusal("--api-key=")
    assert "secret" not in refusal("--api-key=a secret")
    assert f"cannot listen on 127.0.0.1 port {small.port}" in refusal(f"--port={small.port}")
    assert "from 0 to 65535" in refusal("--port=65536")
    assert "like https://example.com" in refusal("--allow-origin=*")
    assert "with no port" in refusal("--allow-host=proxy.example:80")
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "uvicorn" else name)
    assert "needs uvicorn; install bitlathe with its extra 'serve'" in refusal()
