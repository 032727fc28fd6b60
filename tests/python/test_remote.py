import json
import struct
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import bitlathe as bl
import numpy as np
import pytest
from checkpoint_files import gguf_bytes
from reference import random_x
from test_tiers import SIDE, layers_of, save_layers, through, tiers_of


class Files(BaseHTTPRequestHandler):
    """Serves ranges of the server's folder. Each of its `faults` spoils one."""

    def do_GET(self):
        path, wanted = self.server.folder / self.path.partition("?")[0].lstrip("/"), self.headers["Range"]
        fault = self.server.faults.pop() if wanted and self.server.faults else None
        if fault == "stalls":
            self.server.ended.wait()
            return
        if fault == "fails" or not path.is_file():
            self.send_error(503 if fault else self.server.absence)
            return
        if fault == "is replaced":
            path.with_name("newer").replace(path)
        data = path.read_bytes()
        if wanted and fault != "ignores ranges":
            first, last = map(int, wanted.removeprefix("bytes=").split("-"))
            data = data[first : last + (fault != "short")]
        self.send_response(206 if wanted else 200)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data if self.command == "GET" else b"")

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Files) as own:
        own.folder, own.faults, own.ended, own.absence = tmp_path, [], threading.Event(), 404
        own.url = f"http://127.0.0.1:{own.server_port}"
        threading.Thread(target=own.serve_forever, args=[0.01]).start()
        yield own
        own.ended.set()
        own.shutdown()


@pytest.mark.parametrize(
    ("fault", "words"), [("fails", "503"), ("stalls", "stalled"), ("short", "short"), ("ignores ranges", "ignores")]
)
def test_a_read_is_retried_and_then_reported(server, monkeypatch, fault, words):
    monkeypatch.setenv("BITLATHE_REMOTE_TIMEOUT", "1" if fault == "stalls" else "60")
    path, x = save_layers(server.folder / "m.safetensors", 4), random_x((1, SIDE), "float32")
    weights = bl.load(f"{server.url}/m.safetensors?key=secret", memory_limit=layers_of(path, 1), disk_limit=0)
    assert tiers_of(weights) == {"source"}
    server.faults += [fault] * 5
    with pytest.raises(bl.Error, match=f"m.safetensors' in 4 attempts: .*{words}") as caught:
        through(weights, x)
    np.testing.assert_array_equal(through(weights, x), through(bl.load(path), x))
    assert not server.faults and "secret" not in str(caught.value)
    path.write_bytes(path.read_bytes()[:-9000] + bytes(9000))
    with pytest.raises(bl.Error, match=f"{server.url}/m.safetensors' has changed"):
        through(weights, x)


@pytest.mark.parametrize("absence", [400, 401, 403, 404])
def test_shards_and_what_is_not_there(server, absence):
    server.absence = absence
    for name in "ab":
        bl.save(server.folder / f"{name}.safetensors", {name: np.full(5000, ord(name))})
    index = server.folder / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"a": "a.safetensors", "b": "b.safetensors"}}))
    for url in (server.url, f"file://{server.folder}/"):
        assert {name: set(array) for name, array in bl.load(url).items()} == {"a": {97}, "b": {98}}
    (server.folder / "b.safetensors").write_bytes(b"too short to be right")
    for name, words in [("", f"{server.url}/b.safetensors' has 21"), ("c", "has no model"), ("c.gguf", "no c.gguf")]:
        with pytest.raises(bl.Error, match=words):
            bl.load(f"{server.url}/{name}")
    index.write_text(json.dumps({"weight_map": {"a": "../a.safetensors"}}))
    with pytest.raises(ValueError, match="no file beside it"):
        bl.load(server.url)


def test_gguf_in_shards_with_a_long_header(server):
    key = struct.pack("<Q13sIQ", 13, b"general.notes", 8, 300_000) + bytes(300_000)
    for i in (1, 2):
        tensors = {f"{i}.weight": (8, (1, 32), np.float16(i).tobytes() + bytes(range(32)))}
        (path := server.folder / f"m-0000{i}-of-00002.gguf").write_bytes(gguf_bytes(tensors, key, 1))
    url = f"{server.url}/m-00001-of-00002.gguf"
    weights = bl.load(url, memory_limit=bl.load(path)["1"].nbytes, disk_limit=0)
    assert {name: (w.tier, w.dequantize()[0, 3]) for name, w in weights.items()} == {
        "1": ("source", 3),
        "2": ("source", 6),
    }
    for content, words in [
        (path.read_bytes()[:200_000], "truncated"),
        (gguf_bytes({}, struct.pack("<Q", 2**62), 1), "key 0.*past the end"),
        (b"<html>" * 99, "not start with GGUF"),
    ]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match=f"(?=.*{server.url}/m-00002).*{words}"):
            bl.load(url)
    path.unlink()
    with pytest.raises(OSError, match="m-00002-of-00002.gguf' is missing"):
        bl.load(url)
    with pytest.raises(ValueError, match="a whole path"):
        bl.load("file://m.gguf")


def test_a_model_of_transformers(server):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2, "num_hidden_layers": 4}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=16, **sizes))
    bl.nn.quantize_model(model, "int4")
    model.save_pretrained(server.folder)
    tokens = torch.arange(8)[None]
    expected = bl.nn.from_pretrained(server.folder)(tokens).logits
    for path in (server.folder, server.url):
        limited = bl.nn.from_pretrained(path, memory_limit="80kB")
        assert {m.weight.tier for m in limited.modules() if isinstance(m, bl.nn.Linear)} == {"device", "disk"}
        assert torch.equal(limited(tokens).logits, expected)


def test_a_language_model(server):
    from test_llm_commands import write_model

    folder, url = write_model(server.folder / "m"), f"{server.url}/m"
    local, remote = bl.LLM(folder, "cpu"), bl.LLM(url, "cpu")
    np.testing.assert_array_equal(remote.logits([3, 4]), local.logits([3, 4]))
    assert remote.chat(messages := [{"role": "user", "content": "a"}], 4) == local.chat(messages, 4)
    (folder / "tokenizer.json").unlink()
    with pytest.raises(ValueError, match=f"needs a tokenizer.*{url}"):
        bl.LLM(url, "cpu").generate("a")
    (folder / "config.json").write_text('{"model_type": "bert"}')
    with pytest.raises(ValueError, match=f"{url}/config.json.*bert"):
        bl.LLM(url, "cpu")


def test_a_file_that_changes_while_it_loads_with_no_validator(server):
    path, newer = save_layers(server.folder / "m.safetensors", 8), server.folder / "newer"
    bl.save(newer, {f"layers.{i}": bl.quantize(random_x((SIDE, SIDE), "float32", 99 + i), "int4") for i in range(8)})
    server.faults += ["none"] * 1000
    bl.load(f"{server.url}/m.safetensors")
    reads = 1000 - len(server.faults)
    assert newer.stat().st_size == path.stat().st_size
    server.faults[:] = ["is replaced"] + ["none"] * (reads // 2)
    with pytest.raises(bl.Error, match="m.safetensors' has changed"):
        bl.load(f"{server.url}/m.safetensors")


@pytest.mark.parametrize("name", ["a model", "100%25", "modèle #1"])
def test_a_path_as_a_uri(name, tmp_path):
    (tmp_path / name).mkdir()
    path = save_layers(tmp_path / name / f"{name}.safetensors", 1)
    assert list(bl.load(path.as_uri())) == list(bl.load(f"file://{path}")) == ["layers.0"]


def test_the_hub_gives_every_shard_of_a_gguf(tmp_path, monkeypatch):
    hub = pytest.importorskip("huggingface_hub")
    names = [f"Q8/m-0000{i}-of-00002.gguf" for i in (1, 2)]

    def download(repository, name, revision="commit"):
        (path := tmp_path / revision / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(gguf_bytes({f"layer{names.index(name)}.weight": (8, (1, 32), bytes(34))}))
        return str(path)

    monkeypatch.setattr(hub, "hf_hub_download", download)
    assert sorted(bl.load(f"owner/model/{names[0]}")) == ["layer0", "layer1"]
