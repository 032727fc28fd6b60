"""What is particular to OpenCL and SPIR-V. The tables of cases run on it through the `device` fixture."""

import json
import subprocess
from pathlib import Path

import bitlathe as bl
import numpy as np
import pytest
from conftest import ROOT, again, command, need, needs_programs, python
from kernel_text import kernel_source, run
from onnx_graphs import Net

POCL = Path("/etc/OpenCL/vendors/pocl.icd")
CUSTOM = ROOT / "examples/custom_instruction.py"
needs_clang = needs_programs("clang-15", "llvm-spirv-15", "spirv-val")


@pytest.mark.skipif(not POCL.exists(), reason="PoCL is not installed")
def test_on_pocl(tmp_path):
    again("opencl", "may_be_x or softmax", OCL_ICD_VENDORS=str(POCL), POCL_CACHE_DIR=str(tmp_path))


@needs_clang
def test_from_spirv(tmp_path):
    need("opencl")
    if "takes no SPIR-V" in command("info", BITLATHE_TARGET="spirv").stdout:
        pytest.skip("the OpenCL device takes no SPIR-V")
    tests = "nf4-40 or int6-40-256-16 or bfloat16-24 or rms_norm or conv2d or (onnxruntime and transformer)"
    again("opencl", tests, BITLATHE_TARGET="spirv", BITLATHE_CACHE_DIR=str(tmp_path))
    entries = [path.read_bytes().partition(b"\n")[2] for path in tmp_path.iterdir()]
    modules = [entry for entry in entries if entry.startswith(b"\x03\x02\x23\x07")]
    assert len(modules) > 10
    for module in modules:
        subprocess.run(["spirv-val", "-"], input=module, check=True)


@needs_clang
def test_a_stripped_module_is_valid_and_has_no_names(tmp_path):
    for options in ([], ["--strip"]):
        command("compile", CUSTOM, "--target", "spirv", "--emit", "binary", "-o", tmp_path / "k", *options)
        subprocess.run(["spirv-val", tmp_path / "k"], check=True)
        listing = subprocess.check_output(["spirv-dis", tmp_path / "k"], text=True)
        assert '"hamming_kernel"' in listing and ("OpName" in listing) == (not options)


def test_the_command_lists_and_forbids_fallbacks():
    for target, kind in (("cuda:sm_90", "native"), ("opencl", "portable")):
        assert json.loads(command("compile", CUSTOM, "--target", target, "--json").stdout)[kind] == ["count_ones"]
        done = command("compile", CUSTOM, "--target", target, "--native-only")
        assert done.returncode == (kind == "portable") and "count_ones" in done.stderr


def test_with_no_driver(tmp_path):
    done = python(
        "import bitlathe as bl, numpy as np; bl.quantize(np.ones((1, 16)), 'int4').to('opencl')",
        OCL_ICD_VENDORS=str(tmp_path),
    )
    assert "OpenCL" in done.stderr.splitlines()[-1] and "SystemFailure" in done.stderr


def test_arrays_that_overlap_do_so_on_the_device_and_gaps_are_left():
    whole = np.arange(24, dtype=np.int32)
    body = "if T.thread_index() == 0:\n    y[1] = 100\n    y[0] = x[3] + y[2]"
    source = kernel_source(body, "x: T.Tensor[T.int32, 1], y: T.Tensor[T.int32, 1]", "1, threads=2")
    run(source, need("opencl"), whole[1:], whole[7::-3])
    assert whole.tolist() == [{4: 100, 7: 101}.get(i, i) for i in range(24)]


def test_a_bad_index_is_an_error_and_the_device_lives_on(tmp_path):
    net = Net(tmp_path)
    table = net.normal(5, 64)
    rows = net.Softmax(net.Gather(table, net.input("i", np.int64([1, 2]))))
    model = bl.compile_model(net.save(rows), need("opencl"))
    with pytest.raises(ValueError, match="an index lies outside"):
        model.run({"i": np.int64([1, 2**24])})
    np.testing.assert_allclose(
        model.run(net.inputs)[rows], np.exp(table[1:3]) / np.exp(table[1:3]).sum(1)[:, None], 1e-5
    )


FOLLOW = "i = T.thread_index()\nwhile i != -1:\n    assert 0 <= i < len(x), 'lost'\n    i = x[i]\n"
FAILURES = {
    "a loop": FOLLOW,
    "a loop with a barrier": FOLLOW.replace("T.thread_index()", "T.thread_index() // 64") + "    T.barrier()",
    "a local array": "own, n = T.local(4, T.int32), x[0] + T.thread_index()\nassert n < 4, 'lost'\n"
    + "for i in range(n):\n    own[i] = i\nx[1] = own[x[0] % 4]",
}


@pytest.mark.parametrize("name", FAILURES)
def test_a_thread_that_fails_an_assertion_does_no_harm(name):
    with pytest.raises(ValueError, match="lost"):
        run(kernel_source(FAILURES[name], grid="1, threads=2"), need("opencl"), np.int32([2**28, 0]))


@pytest.mark.parametrize(
    ("line", "words"),
    [("x[0] = T.shuffle(x[1], 0)", "no warps"), ("T.sync_warp()", "no warps"), ("v = T.int8[32](0)", "16 lanes")],
)
def test_what_opencl_lacks_is_named(line, words):
    with pytest.raises(bl.errors.CompileError, match=words):
        run(kernel_source(line), need("opencl"), np.zeros(2, np.int32))
