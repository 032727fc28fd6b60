"""`bitlathe chat`, `generate`, `bench MODEL` and `eval`, and the limits on a chat template."""

import contextlib
import io
import json
import os
import pty
import re
import select
import signal
import subprocess
import sys
import tempfile
import time

import bitlathe as bl
import numpy as np
import pytest
from bitlathe.commands import _main, needs_python
from bitlathe.errors import InvalidValue
from conftest import command, python

tokenizers, safetensors = pytest.importorskip("tokenizers"), pytest.importorskip("safetensors.numpy")

LETTERS = ["\n", "\x1b", "é", *map(chr, range(32, 127))]
TEMPLATE = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }};{% endfor %}a:"
TEXT = "The rays of light\nare bent, café\n\n" * 9
ENDLESS = ["--max-tokens=1000000"]


def write_model(folder, template=TEMPLATE, letters=LETTERS, first=None):
    """A random Llama with a token for each letter, and none that stops it."""
    folder.mkdir()
    config = {"model_type": "llama", "vocab_size": len(letters), "hidden_size": 32, "intermediate_size": 64}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": 1 << 20}
    (folder / "config.json").write_text(json.dumps(config))
    shapes = {f"self_attn.{name}_proj": (32, 32) for name in "qkvo"}
    shapes |= {"mlp.gate_proj": (64, 32), "mlp.up_proj": (64, 32), "mlp.down_proj": (32, 64)}
    shapes |= {"input_layernorm": (32,), "post_attention_layernorm": (32,)}
    shapes = {f"model.layers.0.{name}": shape for name, shape in shapes.items()}
    shapes |= {"model.embed_tokens": (len(letters), 32), "lm_head": (len(letters), 32), "model.norm": (32,)}
    rng = np.random.default_rng(0)
    tensors = {f"{name}.weight": rng.normal(len(shape) == 1, 0.3, shape).astype("f2") for name, shape in shapes.items()}
    safetensors.save_file(tensors, folder / "model.safetensors")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({letter: i for i, letter in enumerate(letters)}, []))
    tokenizer.decoder = tokenizers.decoders.Fuse()
    if first:
        special = [(first, letters.index(first))]
        tokenizer.post_processor = tokenizers.processors.TemplateProcessing(f"{first} $A", special_tokens=special)
    tokenizer.save(str(folder / "tokenizer.json"))
    if template:
        (folder / "chat_template.jinja").write_text(template)
    return folder


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    write_model(folder / "chat"), write_model(folder / "base", None, first="^")
    write_model(folder / "reversed", letters=LETTERS[::-1]), write_model(folder / "smaller", letters=LETTERS[:-1])
    (write_model(folder / "mute") / "tokenizer.json").unlink()
    (folder / "text").write_text(TEXT, "utf-8"), (folder / "latin").write_text(TEXT, "latin-1")
    (folder / "short").write_text("a")
    return folder


@pytest.fixture(scope="module")
def llm(models):
    return bl.LLM(models / "chat", "cpu")


@pytest.fixture
def run(models, monkeypatch):
    """Runs a command in this process, on the CPU. Gives its status, standard output and standard error."""
    monkeypatch.chdir(models)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setenv("TQDM_DELAY", "1")

    def run(name, *words, typed=b""):
        out, err, status, saved = io.StringIO(), io.StringIO(), 0, {number: os.dup(number) for number in (0, 1)}
        with tempfile.TemporaryFile() as file, contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            file.write(typed), file.seek(0), os.dup2(file.fileno(), 0)
            try:
                _main.run([name, "--device=cpu", *map(str, words)])
            except SystemExit as exit:
                status = exit.code
            finally:
                for number, copy in saved.items():
                    os.dup2(copy, number), os.close(copy)
        return status, out.getvalue(), err.getvalue()

    return run


@contextlib.contextmanager
def started(*words, **streams):
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
    words = [sys.executable, "-m", "bitlathe", *words, "--device=cpu"]
    with subprocess.Popen(words, **streams, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)) as process:
        try:
            yield process
        finally:
            process.kill()


def user(text):
    return {"role": "user", "content": text}


@pytest.mark.parametrize(
    ("words", "in_python"),
    [
        ("", False),
        ("--help", False),
        ("inspect chat", False),
        ("bench", False),
        ("bench --help", False),
        ("bench --device cpu --format int4 --group-size 32 --dtype float16 --activations none --json", False),
        ("bench --shape 1x2 3x4 -m 1 8 --tokens=2 3", False),
        ("bench 7b", True),
        ("bench --json m", True),
        ("bench --device cpu m --help", True),
        ("bench --device=cpu m", True),
        ("eval", True),
    ],
)
def test_which_program_runs(words, in_python):
    assert needs_python(words.split()) == in_python


def test_the_entry_point_hands_over():
    done = subprocess.run([sys.executable, "-m", "bitlathe", "bench", "--shape", "12"], capture_output=True, text=True)
    assert done.returncode == 1 and "not '12'" in done.stderr


@pytest.mark.parametrize("name", ["chat", "generate", "bench", "eval"])
def test_the_cpp_program_lists_them_and_says_where_they_are(name):
    assert re.search(rf"\n +{name} .*language model", command("--help").stdout)
    done = command(name, "model", "--weights", "int4")
    assert done.returncode == 1 and f"python -m bitlathe {name}" in done.stderr


@pytest.mark.parametrize("name", ["chat", "generate", "bench", "eval"])
def test_help(run, name):
    status, out, _ = run(name, "model", "--help")
    assert status == 0 and "--weights" in out and "--json" in out


def test_generate_uses_a_template_if_there_is_one(run, llm):
    status, out, err = run("generate", "chat", "Hi", "--max-tokens=9", "--system=Be brief")
    assert (status, out) == (0, llm.chat([{"role": "system", "content": "Be brief"}, user("Hi")], 9).text + "\n")
    assert re.search(r"prompt: 18 tokens .* answer: 9 tokens at [\d.]+ tokens/s; cut off by --max-tokens", err)
    assert run("generate", "chat", "Hi", "--max-tokens=9", "--raw")[1] == llm.generate("Hi", 9).text + "\n"
    assert run("generate", "base", "Hi", "--max-tokens=9")[1] == llm.generate("^Hi", 9).text + "\n"
    assert "cut off by the context of 12" in run("generate", "chat", "Hi", "--context=012")[2]


def test_flags_reach_the_engine(run, models):
    options = {"temperature": 1.5, "top_k": 30, "top_p": 0.95, "min_p": 0.01, "seed": 7, "logprobs": 2}
    options |= {"repetition_penalty": 1.2, "presence_penalty": 0.5, "frequency_penalty": 0.1, "max_tokens": 40}
    llm = bl.LLM(models / "chat", "cpu", weights="int4", activations=None)
    options["stop"] = llm.generate("a\nb", **options).text[20:23]
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    flags += ["--weights=int4", "--activations=None", "--cache-limit=1MB", "--ignore=x", "--ignore-eos", "--raw"]
    report = json.loads(run("generate", "chat", "-", "--json", *flags, typed=b"\xef\xbb\xbfa\r\nb")[1])
    wanted = llm.generate("a\nb", **options)
    assert (report["text"], report["tokens"], report["finish_reason"]) == (wanted.text, wanted.tokens, "stop")
    assert [scores["chosen"] for scores in report["logprobs"]] == [scores.chosen for scores in wanted.logprobs]
    assert report["prompt_tokens"] == 3 and report["tokens_per_second"] > 0


def test_a_chat_remembers(run, llm):
    status, out, _ = run("chat", "chat", "--json", "--max-tokens=6", typed=b"\xef\xbb\xbfHi\r\n\r\nOne\\\r\ntwo")
    first, second = (json.loads(line)["text"] for line in out.splitlines())
    assert status == 0 and first == llm.chat([user("Hi")], 6).text
    assert second == llm.chat([user("Hi"), {"role": "assistant", "content": first}, user("One\ntwo")], 6).text


def test_a_chat_that_outgrows_the_context_forgets_its_oldest_turns(run, llm):
    words = ["--json", "--max-tokens=6", "--context=36", "--system=S"]
    status, out, err = run("chat", "chat", *words, typed=b"one\ntwo\nsix\n" + b"x" * 40)
    reports = [json.loads(line) for line in out.splitlines()]
    assert [report["prompt_tokens"] for report in reports] == [12, 27, 27] and err.count("2 oldest messages") == 1
    kept = [{"role": "system", "content": "S"}, user("two"), {"role": "assistant", "content": reports[1]["text"]}]
    assert reports[2]["text"] == llm.chat([*kept, user("six")], 6).text
    assert status == 1 and "49 tokens by itself, but the context is 36" in err


def read_until(terminal, pattern):
    seen, deadline = b"", time.monotonic() + 60
    while not re.search(pattern, seen, re.DOTALL):
        assert select.select([terminal], [], [], max(deadline - time.monotonic(), 0))[0], seen
        seen += os.read(terminal, 1 << 16)
    return seen


def test_a_chat_on_a_terminal(models):
    """Ctrl-C stops only the answer, a bad message only itself, and Ctrl-D the chat."""
    terminal, far_end = pty.openpty()
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], far_end)
    with started("chat", models / "chat", *ENDLESS, "--temperature=100", "--seed=0", **streams) as process:
        assert b"Loading [###" in read_until(terminal, rb"leaves.*> ")
        os.write(terminal, b"Hi\n")
        assert b"\x1b" not in read_until(terminal, rb".{2000}").partition(b"\n")[2][20:]  # past readline's own
        process.send_signal(signal.SIGINT)
        read_until(terminal, rb"tokens/s\].*> ")
        os.write(terminal, b"\xff and more\n")
        read_until(terminal, rb"bitlathe: .*no character.*> ")
        os.write(terminal, b"\x04")
        assert process.wait(60) == 0
    os.close(terminal), os.close(far_end)


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGPIPE])
def test_ctrl_c_and_a_closed_pipe_end_it_quietly(models, ending):
    with started("generate", models / "chat", "Hi", *ENDLESS) as process:
        assert process.stdout.read(1)
        process.send_signal(ending) if ending == signal.SIGINT else process.stdout.close()
        assert process.wait(60) == -ending and process.stderr.read().count(b"\n") == 1


def test_a_closed_standard_input(run, monkeypatch):
    monkeypatch.setattr(sys, "stdin", None)
    assert "standard input, which is closed" in run("chat", "chat")[2]


def test_a_full_disk(models):
    with open("/dev/full", "w") as full, started("generate", models / "chat", "Hi", stdout=full) as process:
        assert process.wait(60) == 1 and process.stderr.read().endswith(b"standard output: No space left on device\n")


@pytest.mark.parametrize(
    ("absent", "model"), [("tokenizers", "chat"), ("jinja2", "chat"), ("huggingface_hub", "owner/model")]
)
def test_a_missing_library(run, monkeypatch, absent, model):
    monkeypatch.setitem(sys.modules, absent, None)
    status, _, err = run("generate", model, "Hi")
    assert status == 1 and absent in err and "extra 'text'" in err


def test_nothing_heavy_is_imported(models):
    done = python(f"""
        import sys
        from bitlathe.__main__ import main
        sys.argv = ["bitlathe", "generate", {str(models / "chat")!r}, "Hi", "--max-tokens=1", "--device=cpu"]
        main()
        assert not {{"torch", "transformers", "huggingface_hub", "tqdm"}} & set(sys.modules)
    """)
    assert done.returncode == 0, done.stderr


def test_names_on_the_hub(run, models, llm, monkeypatch, tmp_path):
    hub, llm_files = pytest.importorskip("huggingface_hub"), pytest.importorskip("llm_files")
    monkeypatch.setattr(hub, "snapshot_download", lambda name, **_: {"owner/model": models / "chat"}[name])
    assert run("generate", "owner/model", "Hi", "--max-tokens=4")[1] == llm.chat([user("Hi")], 4).text + "\n"
    file = pytest.importorskip("gguf_models").write_gguf(
        tmp_path / "m.gguf", llm_files.random_model("llama"), lambda _: "Q8_0"
    )
    monkeypatch.setattr(hub, "hf_hub_download", lambda *name: {("owner/model", "m.gguf"): file}[name])
    monkeypatch.setattr("bitlathe.commands.bench._read_speed", lambda _: 1e10)
    assert "decode" in run("bench", "owner/model/m.gguf", "--runs=1", "--context=8")[1]


def test_bench(run, llm):
    """It needs no tokenizer."""
    status, out, err = run("bench", "mute", "--json", "--prompt-tokens=5,40", "--sequences=1,3", "--max-tokens=4")
    assert status == 0, err
    report = json.loads(out)
    work = [(result["work"], result["sequences"], result["tokens"]) for result in report["results"]]
    assert work == [("prefill", 1, 5), ("prefill", 1, 40), ("decode", 1, 4), ("decode", 3, 4)]
    assert report["bytes_per_token"] == llm._bytes_read and 0.1 < report["read_gigabytes_per_second"] < 1e4
    steps = report["results"][3]["tokens_per_second"] / 3
    wanted = steps * report["bytes_per_token"] / 1e9 / report["read_gigabytes_per_second"]
    assert report["results"][3]["fraction_of_read"] == pytest.approx(wanted)


@pytest.mark.parametrize(("name", "start"), [("chat", ""), ("base", "^")])
def test_eval_beside_its_definition(run, models, monkeypatch, name, start):
    monkeypatch.setattr("bitlathe.commands.eval.PIECE", 20), monkeypatch.setattr("bitlathe.commands.eval.BLOCK", 700)
    words = ["--text=text", "--reference=mute", "--weights=int3", "--window=50", "--max-tokens=270", "--json"]
    report = json.loads(run("eval", name, *words)[1])
    step = 50 - len(start)
    windows = [[LETTERS.index(letter) for letter in start + TEXT[:270][i : i + step]] for i in range(0, 270, step)]
    targets = [token for window in windows for token in window[1:]]
    chances = []
    for options in ({"weights": "int3"}, {"activations": None}):
        llm = bl.LLM(models / name, "cpu", **options)
        powers = np.exp(np.concatenate([llm.logits(window)[:-1] for window in windows]).astype(float))
        chances.append(powers / powers.sum(1, keepdims=True))
    ours, theirs = chances
    perplexities = [np.exp(-np.log(each[range(len(targets)), targets]).mean()) for each in chances]
    assert report["tokens"] == len(targets) == (270 if start else 264)
    assert [report["perplexity"], report["reference_perplexity"]] == pytest.approx(perplexities)
    assert report["kl_divergence"] == pytest.approx((theirs * np.log(theirs / ours)).sum(1).mean())
    assert report["top_token_agreement"] == (ours.argmax(1) == theirs.argmax(1)).mean() < 1


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\n"), ("utf-8", "\r\n"), ("utf-16", "\r\n")])
def test_a_text_as_people_save_it(run, monkeypatch, tmp_path, encoding, newline):
    model = write_model(tmp_path / "model", letters=[*LETTERS, "\r", "\ufeff"])
    (tmp_path / "saved").write_text(TEXT, encoding, newline=newline)
    monkeypatch.setenv("HOME", str(tmp_path))
    clean = run("eval", model, "--text", "text")[1]
    assert "perplexity" in clean and run("eval", model, "--text=~/saved")[1] == clean
    assert run("eval", model, "--text=-", typed=(tmp_path / "saved").read_bytes())[1] == clean


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("generate absent Hi", "absent"),
        ("generate mute Hi", "holds no tokenizer.json"),
        ("generate chat Hello --context=8", "the prompt has 10 tokens, but the context is 8"),
        ("generate base Hi --system=S", "the model has none"),
        ("generate chat Hi --system=S --raw", "--raw leaves it out"),
        ("generate chat Hi --logprobs=1", "needs --json"),
        ("generate chat Hi --max-tokens=-1", "not '-1'"),
        ("generate chat Hi --weights=int44", "'int44'"),
        ("generate chat Hi --kv-cache int4", "must be 'int8' or None"),
        ("generate chat Hi --memory-limit=1", "memory_limit is 1 bytes, but must be at least"),
        ("chat base", "no chat template"),
        ("chat chat --top-p=2", "top_p is 2"),
        ("bench chat --context=8 --prompt-tokens=8", "--prompt-tokens is 8, but must be less than the context of 8"),
        ("bench chat --device=sim:sm_90 --context=8", "the simulator's speed says nothing"),
        ("eval chat --text=absent", "cannot read 'absent'"),
        ("eval chat --text=latin", "'latin' is not text in UTF-8"),
        ("eval chat --text=short", "too short"),
        ("eval chat --text=text --context=8 --window=9", "--window is 9"),
        ("eval chat --text=text --reference=smaller", "has 98 tokens, but the reference 97"),
        ("eval chat --text=text --reference=reversed", "another tokenizer"),
    ],
)
def test_a_refusal_names_its_cause(run, words, message):
    status, out, err = run(*words.split())
    assert status != 0 and message in err and not out


LONG = "{% set s = 'a' * 1000000 %}"
DOUBLING = "{% set n = namespace(x=START) %}{% for i in range(25) %}{% set n.x = n.x JOIN n.x %}{% endfor %}"


@pytest.mark.parametrize(
    ("template", "words"),
    [
        ("{% set r = range(99999) %}{% for i in r %}{% for j in r %}{% endfor %}{% endfor %}", "seconds"),
        ("{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(40) }}", "seconds"),
        ("{{ 'a' | slice(999999999) | max }}", "seconds"),
        (LONG + "{% for i in range(11) %}{{ s }}{% endfor %}", "characters"),
        (LONG + "{% set t %}{% for i in range(11) %}{{ s }}{% endfor %}{% endset %}", "characters"),
        ("{{ (20000000 * 'a') | length }}", "characters"),
        (DOUBLING.replace("START", "'a'").replace("JOIN", "~"), "characters"),
        (DOUBLING.replace("START", "'a'").replace("JOIN", "+"), "characters"),
        (DOUBLING.replace("START", "3").replace("JOIN", "*"), "bits"),
        ("{{ 9 ** (9 ** 7) > 0 }}", "bits"),
    ],
)
def test_a_template_has_limits(tmp_path, monkeypatch, template, words):
    if words == "seconds":
        monkeypatch.setattr("bitlathe.text._chat.MOST_SECONDS", 0.1)
    tracer = sys.gettrace()
    with pytest.raises(InvalidValue, match=f"chat template .* more than .* {words}"):
        bl.Tokenizer(write_model(tmp_path / "model", template)).encode_chat([user("Hi")])
    assert sys.gettrace() is tracer


def test_the_limits_change_no_result(tmp_path):
    template = "{{ messages[0].content ~ 1 ~ none ~ absent ~ 'x' * 2 }}"
    template += "{{ 2 ** 3 * 1.5 + 1 }}{{ [1] + [2] * 2 }}{{ 'a' + messages[0].role }}"
    tokenizer = bl.Tokenizer(write_model(tmp_path / "model", template))
    assert tokenizer.decode(tokenizer.encode_chat([user("Hi")])) == "Hi1Nonexx13.0[1, 2, 2]auser"
