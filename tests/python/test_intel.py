"""Intel's GPUs, with none at hand: its offline compiler, and its runtime for CPUs in their place."""

import re
import subprocess

import bitlathe as bl
import numpy as np
import pytest
from conftest import ROOT, again, command, need, needs_programs
from kernel_text import kernel_source, run
from reference import Case
from test_targets import HEAVY

needs_ocloc = needs_programs("ocloc", "iga64")
CARDS = {"pvc": "xehpc", "dg2": "xehpg"}


def disassembled(path, card):
    """The listing, and whether there is scratch memory (token 18) or private memory (the fourth word of token 38)."""
    folder = path.with_name(f"parts{len(list(path.parent.iterdir()))}")
    subprocess.run(
        ["ocloc", "disasm", "-file", path, "-device", card, "-dump", folder], check=True, capture_output=True
    )
    listing = subprocess.check_output(["iga64", "-d", f"-p={CARDS[card]}", *folder.glob("*KernelHeap.dat")], text=True)
    tokens = dict(re.findall(r"Token (\d+)\n.*\n\s*Hex (.*)", (folder / "PTM.txt").read_text()))
    return listing, "18" in tokens or set(tokens["38"].split()[12:16]) != {"0"}


def compiled(file, card, folder, *options):
    done = command("compile", file, "--target", f"intel:{card}", "--emit", "binary", "-o", folder / "k", *options)
    assert done.returncode == 0, done.stderr
    return disassembled(folder / "k", card)


@needs_ocloc
@pytest.mark.parametrize("card", CARDS)
def test_the_library_s_kernels_use_dpas_and_no_scratch_memory(card, tmp_path):
    for case, dtype in [(Case(k=1024), "float16"), *HEAVY[: None if card == "pvc" else 1]]:
        w, _ = case.make(f"sim:{card}")
        for m in (1, 300):
            (plan,) = bl._core.plans(w._handle, m, dtype, False)
            (tmp_path / "k").write_bytes(bl._core.compile_plan(w._handle, plan, dtype, f"intel:{card}"))
            listing, has_scratch = disassembled(tmp_path / "k", card)
            assert "dpas" in listing and not has_scratch, (case, m)


@needs_ocloc
def test_scratch_memory_would_be_seen(tmp_path):
    body = "own = T.local(4096, T.int32)\nfor i in range(x[0]):\n    own[i] = x[i]\nx[0] = own[x[1] + T.thread_index()]"
    (tmp_path / "k.py").write_text(kernel_source(body))
    assert compiled(tmp_path / "k.py", "pvc", tmp_path)[1]


@needs_ocloc
@pytest.mark.parametrize("card", CARDS)
def test_a_tile_product_uses_dpas(card, tmp_path):
    assert "dpas" in compiled(ROOT / "examples/linear.py", card, tmp_path, "--native-only")[0]


@needs_programs("ocloc", "iga64", "clang-15", "llvm-spirv-15")
def test_visa_reaches_the_machine_code_through_spirv(tmp_path):
    file = ROOT / "examples/custom_instruction.py"
    command("compile", file, "--target", "intel:pvc", "--emit", "spirv", "--strip", "-o", tmp_path / "k.spv")
    assert b"SPV_INTEL_inline_assembly" in (tmp_path / "k.spv").read_bytes()
    words = [
        "ocloc",
        "compile",
        "-spirv_input",
        "-file",
        "k.spv",
        "-device",
        "pvc",
        "-output",
        "k",
        "-output_no_suffix",
    ]
    subprocess.run(words, cwd=tmp_path, check=True, capture_output=True)
    assert "cbit" in disassembled(tmp_path / "k", "pvc")[0]


@pytest.mark.parametrize("card", CARDS)
def test_on_the_simulator(card):
    again(f"sim:{card}", "nf4-40 or int6-40-256-16 or 2-33-129 or dequant_matmul")


def test_dg2_has_no_float64_and_needs_none_for_a_sine():
    x, floats = np.float32([0.5]), "x: T.Tensor[T.float32, 1]"
    run(kernel_source("x[0] = T.sin(x[0])", floats, "1"), "sim:dg2", x)
    np.testing.assert_allclose(x, np.sin(0.5), 1e-6)
    with pytest.raises(ValueError, match="needs float64"):
        run(kernel_source("x[0] = T.float64(x[0]) / 3", floats, "1"), "sim:dg2", x)


def test_the_same_text_with_sub_groups_on_a_cpu():
    """Assembly would be skipped there without a word, and so spoil the custom instruction's result."""
    need("opencl")
    if "lacks Intel's sub-groups" in command("info", BITLATHE_TARGET="intel:pvc").stdout:
        pytest.skip("the OpenCL device has no sub-groups")
    again("opencl", "(strides_of_x and broadcast) or custom_instruction", BITLATHE_TARGET="intel:pvc")
