"""AMD's GPUs, with none at hand: real code objects, and the `hip` device on the stand-ins of tests/hip."""

import ctypes.util
import importlib.util
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import bitlathe as bl
import numpy as np
import pytest
from bitlathe._arrays import DeviceArray, bytes_in, numpy_dtype
from conftest import ROOT, again, command, needs_programs, python
from kernel_text import kernel_source, run
from onnx_graphs import Net
from reference import Case, assert_product, random_x
from test_examples import EXAMPLES
from test_experts import assert_routed, routes, stack
from test_targets import HEAVY

needs_clang = needs_programs("clang-19", "ld.lld-19", "llvm-objdump-19", "llvm-readelf-19")
CARDS = {"gfx90a": "v_mfma", "gfx942": "v_mfma", "gfx1100": "v_wmma"}


def assert_lean(path, instruction):
    assert instruction in subprocess.check_output(["llvm-objdump-19", "-d", path], text=True)
    notes = subprocess.check_output(["llvm-readelf-19", "--notes", path], text=True)
    assert re.findall(r"\.private_segment_fixed_size: +(\d+)", notes) == ["0"]
    return int(re.search(r"\.vgpr_count: +(\d+)", notes)[1])


@needs_clang
@pytest.mark.parametrize("card", CARDS)
def test_the_library_s_kernels_use_the_matrix_units_and_no_scratch_memory(card, tmp_path):
    for case, dtype in [(Case(k=1024), "float16"), *HEAVY]:
        w, _ = case.make(f"sim:{card}")
        for m in (1, 300):
            (plan,) = bl._core.plans(w._handle, m, dtype, False)
            (tmp_path / "k").write_bytes(bl._core.compile_plan(w._handle, plan, dtype, f"hip:{card}"))
            assert_lean(tmp_path / "k", CARDS[card])


@needs_clang
@pytest.mark.parametrize("compiler", ["clang-19", "hiprtc"])
@pytest.mark.parametrize(("name", "card"), [("linear", "gfx1100"), ("flash_attention", "gfx942")])
def test_an_example_does_too(name, card, compiler, tmp_path):
    if compiler == "hiprtc" and not list(Path(os.environ.get("ROCM_PATH", "/opt/rocm")).glob("lib/libhiprtc.so.*")):
        pytest.skip("ROCm's hiprtc is not installed")
    words = [
        ROOT / f"examples/{name}.py",
        "--target",
        f"hip:{card}",
        "--emit",
        "binary",
        "-o",
        tmp_path / "k",
        "--json",
    ]
    words += [f"-D{constant}" for constant in EXAMPLES[name][name]] + ["-DBN=32"]
    done = command("compile", *words, "--native-only", BITLATHE_HIP_CLANG="" if compiler == "hiprtc" else compiler)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert (report["registers"], report["spilled_bytes"]) == (assert_lean(tmp_path / "k", CARDS[card]), 0)


@needs_clang
def test_assembly_keeps_its_distance_from_an_mfma_and_may_use_vcc(tmp_path):
    before = "@T.instruction\ndef relu(v):\n    T.amdgcn('v_max_f32 {result}, {v}, 0')\n    return max(v, 0)"
    body = "a, sums = T.read(x[0, 0], (16, 16)), T.zeros((16, 16), T.float32)\nT.gemm(a, a, sums)\n"
    source = kernel_source(body + "T.copy(T.map(relu, sums), x[0, 0])", "x: T.Tensor[T.float16, 2]", before=before)
    (tmp_path / "k.py").write_text(source)
    assert '"vcc", "scc"' in command("compile", tmp_path / "k.py", "--target=hip:gfx942").stdout
    command("compile", tmp_path / "k.py", "--target=hip:gfx942", "--emit=binary", "-o", tmp_path / "k")
    listing = subprocess.check_output(["llvm-objdump-19", "-d", tmp_path / "k"], text=True)
    between = listing[listing.index("v_mfma") : listing.index("v_max_f32")]
    assert sum(int(count) + 1 for count in re.findall(r"s_nop (\d+)", between)) >= 19


def test_wmma_on_the_simulator():
    again("sim:gfx1100", "nf4-40 or int6-40-256-16 or 2-33-129 or flash_attention or dequant_matmul")


def test_with_no_runtime(tmp_path):
    if ctypes.util.find_library("amdhip64"):
        pytest.skip("ROCm is installed")
    done = python(
        "import bitlathe as bl, numpy as np; bl.quantize(np.ones((1, 16)), 'int4').to('hip')", ROCM_PATH=str(tmp_path)
    )
    assert "HIP needs ROCm" in done.stderr.splitlines()[-1]


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    """hip:0 is a gfx942, hip:1 a gfx1100 and hip:2 a gfx908."""
    triton = importlib.util.find_spec("triton")
    if ctypes.util.find_library("amdhip64") or triton is None:
        pytest.skip("the stand-in needs the HIP headers that Triton carries, and no real ROCm")
    folder, headers = tmp_path_factory.mktemp("rocm"), Path(triton.origin).with_name("backends") / "amd/include"
    (folder / "lib").mkdir()
    words = ["c++", "-std=c++20", "-shared", "-fPIC", "-D__HIP_PLATFORM_AMD__", "-isystem", headers]
    subprocess.run([*words, ROOT / "tests/hip/runtime.cpp", "-o", folder / "lib/libamdhip64.so.7"], check=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ROCM_PATH", str(folder))
        patch.setenv("BITLATHE_HIP_CLANG", f"{sys.executable} {ROOT}/tests/hip/compile.py {folder}")
        yield


def there(device, array):
    moved = DeviceArray(bl._core.empty(array.shape, array.dtype.name, device))
    here(moved)[...] = array
    return moved


def here(array):
    return bytes_in(array).view(numpy_dtype(array.dtype)).reshape(array.shape)


@needs_clang
@pytest.mark.usefixtures("stand_in")
class TestOnTheStandIn:
    def test_what_it_says_of_its_devices(self):
        report = json.loads(command("info", "--json").stdout)
        assert {"name": "hip:1", "model": "stand-in", "target": "hip:gfx1100", "processors": 304} in report["devices"]
        assert any("gfx908" in reason for reason in report["missing"])
        with pytest.raises(OSError, match="hip:0 has no room"):
            bl._core.empty((2**30,), "uint8", "hip")
        with pytest.raises(ValueError, match="x is on cpu but the weight is on hip:0"):
            bl.matmul(np.ones(256, "f"), Case().make("hip")[0])

    @pytest.mark.parametrize("device", ["hip:0", "hip:1"])
    @pytest.mark.parametrize(
        ("case", "dtype", "m"),
        [(Case("uint4", k=500, zeros="float"), "float16", 3), (Case("nf4"), "bfloat16", 20), (Case(), "float32", 1)],
    )
    def test_matmul(self, device, case, dtype, m):
        (w, values), x = case.make(device), random_x((m, case.k), dtype)
        y = bl.matmul(there(device, x), w)
        assert y.__dlpack_device__() == (10, int(device[-1]))
        assert_product(here(y), x, values, listed=case.name == "nf4")

    def test_experts(self):
        (w, values), ids, x = stack(), routes(3, 2, 5), random_x((3, 256), "float16")
        assert_routed(here(bl.experts(there("hip", x), w.to("hip"), there("hip", ids))), x, values, ids)

    def test_a_model_and_its_bad_index(self, tmp_path):
        net = Net(tmp_path)
        table, matrix = net.normal(5, 64), net.normal(64, 32)
        y = net.Softmax(net.MatMul(net.Gather(table, net.input("i", np.int64([1, 2]))), matrix))
        model = bl.compile_model(net.save(y), "hip", dtype="float16")
        with pytest.raises(ValueError, match="an index lies outside"):
            model.run({"i": np.int64([1, 2**24])})
        scores = np.exp(table[1:3] @ matrix)
        np.testing.assert_allclose(model.run(net.inputs)[y], scores / scores.sum(1)[:, None], atol=1e-2)

    def test_atomics_and_a_warp_s_barrier(self):
        body = """
            own = T.shared(64, T.int32)
            own[T.lane()] = T.lane()
            T.sync_warp()
            T.atomic_add(x[0], own[63 - T.lane()])
            T.atomic_max(x[1], T.shuffle(T.lane(), 40))
            T.atomic_add(y[0], 0.5)
        """
        x, y = there("hip", np.zeros(2, np.int32)), there("hip", np.zeros(1, np.float32))
        run(kernel_source(body, "x: T.Tensor[T.int32, 1], y: T.Tensor[T.float32, 1]"), "hip", x, y)
        assert [*here(x), *here(y)] == [2016, 40, 32]
