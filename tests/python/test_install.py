"""The installed package, as C and C++ programs and the demo use it."""

import subprocess
import sys
from pathlib import Path

import bitlathe as bl
import pytest
from conftest import ROOT


def test_find_package(tmp_path):
    prefix = Path(bl._core.__file__).parent
    subprocess.run(["cmake", "-S", ROOT / "examples/cpp", "-B", tmp_path, f"-DCMAKE_PREFIX_PATH={prefix}"], check=True)
    subprocess.run(["cmake", "--build", tmp_path], check=True)
    for program in ("matmul_cpp", "matmul_c"):
        assert subprocess.run([tmp_path / program], capture_output=True, text=True).stdout == "y[0] = -64\n"


@pytest.mark.parametrize("architecture", ["Llama", "GPT2"])
def test_the_demo_on_a_tiny_model(tmp_path, architecture):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 96}
    getattr(transformers, f"{architecture}Config")(vocab_size=50, **sizes).save_pretrained(tmp_path)
    words = [sys.executable, ROOT / "examples/quantize_model.py", "--model", tmp_path, "--random-weights"]
    done = subprocess.run(words, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    ratios = {line[:18].strip(): float(line.split()[-1][:-1]) for line in done.stdout.splitlines()[3:]}
    assert ratios["memory, MB"] < 1 and 0.95 < ratios["perplexity"] < 1.05
