"""The kernels of examples/ check themselves, and compile cleanly for real cards."""

import re
import runpy
import sys

import pytest
from conftest import ROOT, command, info

HALVES = {
    name: [f"{tensor}.dtype=float16" for tensor in name.split()]
    for name in ("q k v out", "x w y", "x y", "x w dy dx", "logits", "a b h")
}
# example: its kernels, each with the constants that the command needs
EXAMPLES = {
    "linear": {"linear": []},
    "matmul": {"matmul": []},
    "dequant_matmul": {"dequant_matmul": ["w=int4"]},
    "flash_attention": {"flash_attention": HALVES["q k v out"]},
    "decode_attention": {"attend": [], "join": []},
    "conv2d": {"conv2d": []},
    "rms_norm": {"rms_norm": HALVES["x w y"]},
    "softmax": {"softmax": HALVES["x y"]},
    "transpose": {"transpose": HALVES["x y"]},
    "layer_norm_backward": {"layer_norm_backward": HALVES["x w dy dx"]},
    "topk_sampling": {"topk_sampling": HALVES["logits"]},
    "fp8_matmul": {"fp8_matmul": ["panels=1", "BN=64"]},
    "grouped_matmul": {"grouped_matmul": []},
    "mla_decode": {"mla_decode": ["BN=32"]},
    "chunked_scan": {"chunked_scan": HALVES["a b h"]},
    "custom_format": {"round_to_powers": [], "multiply": []},
    "custom_instruction": {"hamming": []},
}


def run_example(name, device, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setattr(sys, "argv", [name, "--device", device])
    runpy.run_path(str(ROOT / f"examples/{name}.py"), run_name="__main__")


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_matches_numpy(name, device, monkeypatch, capsys):
    if (name, device) == ("topk_sampling", "opencl"):
        pytest.skip("OpenCL 1.2 has no fence between blocks")
    run_example(name, device, monkeypatch)
    assert capsys.readouterr().out == f"{name} on {device} matches NumPy\n"


@pytest.mark.parametrize("card", ["sm_80", "sm_90"])
@pytest.mark.parametrize("name", ["matmul", "flash_attention", "rms_norm"])
def test_an_example_has_no_bank_conflicts(name, card, monkeypatch, capfd):
    monkeypatch.setenv("BITLATHE_LOG", "1")
    run_example(name, f"sim:{card}", monkeypatch)
    assert "bank conflicts" not in capfd.readouterr().err


def test_attention_s_weights_stay_in_registers():
    constants = (f"-D{constant}" for constant in HALVES["q k v out"])
    done = command("compile", ROOT / "examples/flash_attention.py", "--target", "cuda:sm_90", *constants)
    assert "wgmma_registers" in done.stdout


@pytest.mark.skipif("cuda_compiler" not in info(), reason="NVRTC is not installed")
@pytest.mark.parametrize("card", ["sm_80", "sm_90"])
@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_spills_nothing_and_keeps_wgmma_in_flight(name, card, tmp_path):
    for kernel, constants in EXAMPLES[name].items():
        words = ["compile", ROOT / f"examples/{name}.py", "--kernel", kernel, "--target", f"cuda:{card}"]
        words += ["--emit", "binary", "-o", tmp_path / "binary", *(f"-D{constant}" for constant in constants)]
        report = command(*words, BITLATHE_LOG="1", BITLATHE_CACHE_DIR=str(tmp_path)).stderr
        assert set(re.findall(r"(\d+) bytes (?:stack frame|spill)", report)) == {"0"}, report
        assert "serialized" not in report, report
