"""`bitlathe quantize` with calibration. tests/cpp/calibration_test.cpp checks its kernels."""

import json
import re
import signal
import subprocess
import sys

import bitlathe as bl
import numpy as np
import pytest
import safetensors
from checkpoint_files import safetensors_bytes
from conftest import COMMAND, command
from gguf_models import gguf, write_gguf
from llm_files import MODELS, logits_of, random_model, random_tokens, smallest_model, torch, using_all_experts
from reference import to_host

DOCUMENT = random_tokens(1024)
HELD_OUT = [2, *DOCUMENT[128:255]]  # the second of its eight sequences, after the models' first token
WIDE = {"hidden_size": 288, "intermediate_size": 256, "num_hidden_layers": 1, "head_dim": 32}


def quantize(source, output, *options, ids=DOCUMENT, device="cpu", **environment):
    if ids is not None:
        (file := output.parent / "ids.txt").write_text("\ufeff" + "\r\n".join(map(str, ids)))
        options = (*options, "--calibration-ids", file)
    done = command("quantize", source, "-o", output, "--json", "--device", device, *options, **environment)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def refusal(source, output, *options):
    done = command("quantize", source, "-o", output, *options)
    assert done.returncode != 0 and not output.exists()
    return done.stderr


def left_in_floats(report):
    """But for what only so small a model has a hundredth of its bytes in."""
    return [name for name in report["large_in_floats"] if not re.search(r"per_layer_model|conv|bias|\.gate\.", name)]


def divergence(reference, logits):
    wanted, given = (torch.from_numpy(np.asarray(each)).double().log_softmax(-1) for each in (reference, logits))
    return float((wanted.exp() * (wanted - given)).sum(-1).mean())


def loss_of(path, model, tokens=HELD_OUT):
    return divergence(logits_of(model, tokens), bl.LLM(path, "cpu", activations=None).logits(tokens))


def with_correlated_inputs(model):
    """As a trained model has them, which is what feedback gains from."""
    for name, tensor in model.state_dict().items():
        if name.endswith(("embed_tokens.weight", "o_proj.weight", "down_proj.weight")):
            matrix = tensor if "embed" in name else tensor.T
            basis = torch.linalg.qr(torch.randn(matrix.shape[1], 12, generator=torch.Generator().manual_seed(0)))[0]
            matrix.copy_(0.1 * matrix + 3 * matrix @ basis @ basis.T)
    return model


@pytest.fixture
def wide(tmp_path):
    model = with_correlated_inputs(random_model("llama", **WIDE))
    model.save_pretrained(tmp_path / "floats")
    return model


@pytest.mark.parametrize("name", MODELS)
def test_the_reported_divergence_is_that_of_transformers(name, tmp_path):
    (model := random_model(name, **using_all_experts(name))).save_pretrained(tmp_path / "floats")
    ids, held_out = (DOCUMENT, HELD_OUT) if name != "phi3" else (DOCUMENT[:24] * 43, [2, *DOCUMENT[:23]])
    report = quantize(tmp_path / "floats", tmp_path / "out", "--bits", 5, ids=ids[:1032])
    ours = bl.nn.from_pretrained(tmp_path / "out", dtype="float32").requires_grad_(False)
    loss = divergence(logits_of(model, held_out), logits_of(ours, held_out))
    assert report["kl_divergence"] == pytest.approx(loss, rel=0.02) and 0 < loss < 0.15
    assert loss_of(tmp_path / "out", model, held_out) == pytest.approx(loss, rel=0.02)
    assert 4.8 < report["bits"] <= 5
    assert not left_in_floats(report)


def test_calibration_beats_a_search_without_data(device, wide, tmp_path):
    if device not in ("cpu", "cuda", "opencl"):
        pytest.skip("the simulator is too slow for a whole run; the C++ tests have its kernels")
    losses = []
    for ids, options in ((DOCUMENT, []), (None, ["--no-calibration"])):
        words = ("--format", "int3", "--group-size", 48, *options)
        report = quantize(tmp_path / "floats", tmp_path / "out", *words, ids=ids, device=device)
        losses.append(loss_of(tmp_path / "out", wide))
        assert report["kl_divergence"] == (pytest.approx(losses[0], rel=0.1) if ids else None)
    assert losses[0] < 0.4 * losses[1]


@pytest.mark.parametrize("name", ["llama", "qwen3_moe", "gemma4", "qwen3_5"])
def test_the_model_writes_its_text_and_each_run_gives_the_same_bytes(device, name, tmp_path):
    if device != "cuda" and (device, name) != ("cpu", "qwen3_moe"):
        pytest.skip("one model is enough for the CPU, and the simulator is too slow")
    (model := random_model(name)).save_pretrained(tmp_path / "floats")
    files = []
    for threads in "13":
        words = (tmp_path / "floats", tmp_path / "out", "--calibration-tokens", 1024, "--bits", 6)
        report = quantize(*words, ids=None, device=device, BITLATHE_NUM_THREADS=threads)
        files.append((tmp_path / "out/model.safetensors").read_bytes())
    assert files[0] == files[1] and (report["calibration_tokens"], report["held_out_tokens"]) == (1024, 128)
    assert report["kl_divergence"] < 0.1 and loss_of(tmp_path / "out", model) < 0.1


def test_bits_go_where_they_matter(wide, tmp_path):
    wide.model.layers[0].self_attn.o_proj.weight *= 1e-3
    wide.save_pretrained(tmp_path / "floats")
    losses = []
    for bits in (1.3, 2.6, 4.5, 9):
        report = quantize(tmp_path / "floats", tmp_path / "out", "--bits", bits)
        weights = {name: w for name, w in bl.load(tmp_path / "out").items() if isinstance(w, bl.Weight)}
        with safetensors.safe_open(tmp_path / "out/model.safetensors", "np") as file:
            size = sum(
                file.get_tensor(name).nbytes for name in file.offset_keys() if name.endswith(("codes", "scales"))
            )
        assert 8 * size / sum(np.prod(w.shape) for w in weights.values()) == pytest.approx(report["bits"])
        assert report["bits"] <= bits and len(weights) == 9
        widths = {name.split(".")[-1]: int(width) for name, width in report["bits_by_layer"].items()}
        assert bits not in (2.6, 4.5) or widths["o_proj"] == 1 < widths["down_proj"]
        losses.append(loss_of(tmp_path / "out", wide))
    assert all(later < earlier / 3 for earlier, later in zip(losses, losses[1:], strict=False))
    assert "need 1.2" in refusal(tmp_path / "floats", tmp_path / "other", "--bits", 1)


@pytest.mark.parametrize("name", ["llama", "mixtral"])
def test_degenerate_statistics_give_a_sound_model(name, tmp_path):
    """One token again and again: the Hessians have rank 1, and most experts see nothing."""
    model = random_model(name, bos_token_id=None)
    layer = model.model.layers[0]
    layer.input_layernorm.weight[:5] = 0
    layer.self_attn.v_proj.weight.zero_()
    model.model.layers[1].self_attn.q_proj.weight *= 1e-7
    model.save_pretrained(tmp_path / "floats")
    assert quantize(tmp_path / "floats", tmp_path / "out", "--bits", 7, ids=[7] * 1024)["kl_divergence"] < 0.01
    assert loss_of(tmp_path / "out", model) < 0.02
    tiny = to_host(bl.load(tmp_path / "out")["model.layers.1.self_attn.v_proj"].dequantize())
    assert np.abs(tiny - model.model.layers[1].self_attn.v_proj.weight.numpy()).max() < 0.1


def test_what_cannot_be_calibrated_is_still_quantized(tmp_path):
    model = smallest_model(source := tmp_path / "floats")
    (source / "LICENSE").write_text("terms")
    model.model.layers[0].extra = torch.nn.Linear(32, 32, bias=False)
    model.save_pretrained(source)
    assert "extra.weight" in quantize(source, tmp_path / "out", ids=None)["not_calibrated_because"]
    assert quantize(source, tmp_path / "out", "--ignore", "*.extra.weight")["kl_divergence"] > 0
    assert bl.LLM(tmp_path / "out", ignore="*.extra.weight") and (tmp_path / "out/LICENSE").exists()
    assert "keep their codes" in refusal(tmp_path / "out", tmp_path / "again", "--bits", 3, "--skip", "extra")
    del model.model.layers[0].extra
    model.model.save_pretrained(source)
    assert "lm_head" in quantize(source, tmp_path / "headless", ids=None)["not_calibrated_because"]


@pytest.mark.parametrize(("name", "pattern"), [("mixtral", "experts.0.w1"), ("gpt_oss", "down_proj")])
def test_a_part_of_the_experts_is_refused(name, pattern, tmp_path):
    smallest_model(tmp_path / "floats", name)
    assert "all of a layer's experts" in refusal(tmp_path / "floats", tmp_path / "out", "--skip", pattern)


def test_refusals(tmp_path):
    model, source, out = smallest_model(tmp_path / "floats"), tmp_path / "floats", tmp_path / "out"
    for text, cause in (("5 " * 1000, "has 1000 tokens"), ("5 " * 1024 + "203", "token 203"), ("5 a", "word 2")):
        (tmp_path / "ids").write_text(text)
        assert cause in refusal(source, out, "--calibration-ids", tmp_path / "ids")
    assert "python -m bitlathe" in refusal(source, out, "--calibration", tmp_path / "ids")
    assert "excludes" in refusal(source, out, "--bits", 4, "--format", "int4")
    assert "--bits" in refusal(source, out, "--bits", "nan")
    assert "OUT.gguf" in refusal(source, out, "--format", "Q4_K")
    assert "only from a GGUF" in refusal(source, tmp_path / "out.gguf")
    (tmp_path / "ids").write_text("5 " * 1024)
    model.model.layers[0].mlp.up_proj.weight[3, 4] = float("inf")
    model.save_pretrained(source)
    for options in (["--calibration-ids", tmp_path / "ids"], ["--no-calibration"], []):
        assert "up_proj.weight'" in refusal(source, out, *options)
    (source / "config.json").write_text('{"model_type": "bert"}')
    assert "a model that the engine runs" in refusal(source, out, "--calibration-ids", tmp_path / "ids")


@pytest.mark.parametrize("scale", [1e-9, 1, 1e7])
@pytest.mark.parametrize(
    "options",
    [
        ["--bits", 4.4],
        *(
            ["--format", name]
            for name in ["int2", "uint1", "uint4", "binary", "ternary", "nf4", "e4m3", "mxfp4", "nvfp4"]
        ),
    ],
    ids=lambda options: options[1],
)
def test_the_search_without_data_beats_plain_rounding(options, scale, tmp_path):
    matrix = np.float32(np.random.default_rng(0).normal(size=(37, 304 if options[0] == "--format" else 288)) * scale)
    (source := tmp_path / "m.safetensors").write_bytes(safetensors_bytes({"a.weight": matrix}))
    report = quantize(source, tmp_path / "out.safetensors", *options, ids=None)
    assert "config.json" in report["not_calibrated_because"]
    plain = bl.quantize(matrix, options[1] if options[0] == "--format" else "int4")
    ours, theirs = (np.linalg.norm(to_host(w.dequantize()) - matrix) for w in (bl.load(report["output"])["a"], plain))
    assert ours < 1.02 * theirs


def test_each_instruction_set_gives_as_good_a_model(wide, tmp_path):
    info = json.loads(command("info", "--json").stdout)
    native = next(device["target"] for device in info["devices"] if device["name"] == "cpu")
    targets = {native, "cpu:scalar"} | ({"cpu:avx2"} if "avx" in native or "amx" in native else set())
    words = (tmp_path / "floats", tmp_path / "out", "--bits", 4.4)
    losses = [quantize(*words, BITLATHE_TARGET=target, CXX="false")["kl_divergence"] for target in targets]
    assert max(losses) < 1.3 * min(losses)


def test_an_interrupted_run_keeps_the_earlier_result(tmp_path):
    random_model("llama").save_pretrained(tmp_path / "floats")
    quantize(tmp_path / "floats", out := tmp_path / "out")
    before = {path: path.read_bytes() for path in out.iterdir()}
    words = [COMMAND, "quantize", tmp_path / "floats", "-o", out, "--calibration-tokens", "1000000", "--device", "cpu"]
    with subprocess.Popen(words, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)) as process:
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(0.5)
        process.send_signal(signal.SIGINT)
    assert process.returncode == -signal.SIGINT and before == {path: path.read_bytes() for path in out.iterdir()}


def test_a_text_as_users_save_it(tmp_path):
    tokenizers = pytest.importorskip("tokenizers")
    smallest_model(source := tmp_path / "floats")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({chr(i): i for i in range(128)}, []))
    tokenizer.save(str(source / "tokenizer.json"))
    text = "".join(f"line {i} of the text\n" for i in range(60))
    quantize(source, tmp_path / "wanted", ids=[ord(letter) for letter in text])
    for encoding, words in (
        ("utf-8-sig", ["--calibration", tmp_path / "text", source, tmp_path / "out"]),
        ("utf-16", ["-o", tmp_path / "out", "--force", source, f"--calibration={tmp_path / 'text'}"]),
    ):
        (tmp_path / "text").write_text(text, encoding, newline="\r\n")
        done = subprocess.run(
            [sys.executable, "-m", "bitlathe", "quantize", *words, "--device=cpu"], capture_output=True
        )
        assert b"KL divergence" in done.stdout, done.stderr
        assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in ("out", "wanted")}) == 1


def values_in(path):
    """By ggml's own decoder."""
    return {t.name: (t.tensor_type.name, gguf.dequantize(t.data, t.tensor_type)) for t in gguf.GGUFReader(path).tensors}


@pytest.mark.parametrize(
    "name", ["Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "IQ4_NL"]
)
def test_each_of_ggmls_types(name, tmp_path):
    model = random_model("llama", **WIDE)
    source = write_gguf(tmp_path / "floats.gguf", model, lambda name: "Q8_0" if "k_proj" in name else "F16")
    report = quantize(source, out := tmp_path / "out.gguf", "--format", name.lower())
    assert report["kl_divergence"] == pytest.approx(loss_of(out, model, DOCUMENT[128:256]), rel=0.02)
    before, after = values_in(source), values_in(out)
    assert after["blk.0.ffn_down.weight"][0] == name and after["output.weight"][0] == "Q8_0"
    assert before.keys() == after.keys() and report["converted"] == ["blk.0.attn_k"]
    for tensor, (_, values) in after.items():
        bits = report["bits_by_layer"].get(tensor.removesuffix(".weight"), 99)
        assert np.linalg.norm(values - before[tensor][1]) <= 3 * 2.0**-bits * np.linalg.norm(values), tensor
    keys = [set(gguf.GGUFReader(path).fields) for path in (source, out)]
    assert keys[1] - keys[0] == {"general.file_type", "general.quantization_version", "quantize.tool"}


@pytest.mark.parametrize("name", ["llama", "phi3", "gpt_oss", "qwen3_5_moe", "gemma4_moe"])
@pytest.mark.parametrize("output", ["out.gguf", "out"])
def test_from_gguf(name, output, tmp_path):
    changes = {"rope_scaling": None, "original_max_position_embeddings": 1024} if name == "phi3" else {}
    model = random_model(name, **using_all_experts(name) | changes)
    source = write_gguf(tmp_path / "floats.gguf", model, lambda _: "F32", joins=True)
    for _ in range(2 if name == "llama" else 1):  # the second replaces the first
        report = quantize(source, tmp_path / output, "--bits", 6)
    assert report["kl_divergence"] == pytest.approx(loss_of(tmp_path / output, model, DOCUMENT[128:256]), rel=0.02)
    assert report["kl_divergence"] < 0.1 and not left_in_floats(report)
