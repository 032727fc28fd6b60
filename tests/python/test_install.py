"""The installed package, as C and C++ programs, the command and the demo use it."""

import os
import subprocess
import sys
from pathlib import Path

import bitlathe as bl
import pytest
from conftest import ROOT
from test_llm_commands import write_model


def test_find_package(tmp_path):
    prefix = Path(bl._core.__file__).parent
    subprocess.run(["cmake", "-S", ROOT / "examples/cpp", "-B", tmp_path, f"-DCMAKE_PREFIX_PATH={prefix}"], check=True)
    subprocess.run(["cmake", "--build", tmp_path], check=True)
    for program in ("matmul_cpp", "matmul_c"):
        assert subprocess.run([tmp_path / program], capture_output=True, text=True).stdout == "y[0] = -64\n"


def source_for_pip(kind):
    if kind == "git":
        if not os.environ.get("BITLATHE_TEST_BUILD"):
            pytest.skip("it builds the last commit, which takes minutes; set BITLATHE_TEST_BUILD")
        return f"git+{ROOT.as_uri()}"
    return next(ROOT.glob("build/dist/*.whl"), None) or pytest.skip("scripts/setup has left no wheel")


@pytest.mark.parametrize("kind", ["wheel", "git"])
def test_generate_answers_outside_the_checkout(tmp_path, kind):
    """With no PyTorch, and no compiler on the path."""
    words = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-compile", "--target", tmp_path / "site"]
    subprocess.run([*words, source_for_pip(kind)], check=True)
    write_model(tmp_path / "model")
    (tmp_path / "site/torch.py").write_text("raise SystemExit('PyTorch was imported')")
    environment = {"PYTHONPATH": "site", "PATH": "", "CXX": "/nowhere", "BITLATHE_CACHE_DIR": str(tmp_path / "cache")}
    words = ["site/bin/bitlathe", "generate", "model", "Hello", "--device=cpu", "--max-tokens=5"]
    done = subprocess.run(words, cwd=tmp_path, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout.strip() and "tokens/s" in done.stderr, done.stderr


def test_the_demo_on_a_tiny_model(tmp_path):
    if not (ROOT / ".venv/bin/bitlathe").exists():
        pytest.skip("scripts/setup has not run")
    words = [ROOT / "scripts/demo", write_model(tmp_path / "a model"), "--max-tokens", "5"]
    done = subprocess.run(words, env=os.environ | {"BITLATHE_SETUP": "done"}, capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout.strip() and "tokens/s" in done.stderr, done.stderr


@pytest.mark.parametrize("architecture", ["Llama", "GPT2"])
def test_quantizing_a_tiny_model(tmp_path, architecture):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 96}
    getattr(transformers, f"{architecture}Config")(vocab_size=50, **sizes).save_pretrained(tmp_path)
    words = [sys.executable, ROOT / "examples/quantize_model.py", "--model", tmp_path, "--random-weights"]
    done = subprocess.run(words, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    ratios = {line[:18].strip(): float(line.split()[-1][:-1]) for line in done.stdout.splitlines()[3:]}
    assert ratios["memory, MB"] < 1 and 0.95 < ratios["perplexity"] < 1.05
