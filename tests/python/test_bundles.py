"""Bundles: making them, choosing among their binaries, and running with no compiler."""

import json
import platform
import shutil

import bitlathe as bl
import numpy as np
import pytest
from conftest import ROOT, command, info, need, needs_programs, python
from onnx_graphs import Net

LINEAR = ROOT / "examples/linear.py"
needs_nvrtc = pytest.mark.skipif("cuda_compiler" not in info(), reason="NVRTC is not installed")
needs_avx2 = pytest.mark.skipif(command("info", BITLATHE_TARGET="cpu:avx2").returncode != 0, reason="this needs AVX2")

CALL = """
    import bitlathe as bl, numpy as np
    x, w, y = np.ones((3, 40), "f2"), np.full((5, 40), 2, "i1"), np.zeros((3, 5), "f2")
"""


def bundle(*words, **environment):
    done = command("bundle", *words, "--json", **environment)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def create(path, *words, **environment):
    bundle("create", *words, "-o", path, **environment)
    return path


def with_no_compiler(folder, source, **environment):
    """What the script prints, and where its kernels came from."""
    log = folder / "log"
    log.unlink(missing_ok=True)
    settings = {"CXX": "/nowhere", "BITLATHE_CACHE_DIR": str(folder / "empty"), "BITLATHE_MEASUREMENT_LOG": str(log)}
    done = python(source, **settings | environment)
    lines = log.read_text().splitlines()[1:] if log.exists() else []
    return done.stdout.strip() or done.stderr, {" ".join(line.split()[2:4]) for line in lines}


@pytest.fixture(scope="module")
def scalar(tmp_path_factory):
    return create(tmp_path_factory.mktemp("bundles") / "scalar", LINEAR, "--target", "cpu:scalar")


@needs_avx2
def test_the_exact_binary_then_a_compatible_one_then_an_error(tmp_path, scalar):
    wide = create(tmp_path / "wide", LINEAR, "--target", "CPU:AVX2")
    bundle("merge", scalar, wide, "-o", tmp_path / "both")

    def run(path, target):
        script = f"{CALL}    bl.load_bundle({str(path)!r}).kernels['linear'](x, w, y); print(float(y.sum()))"
        return with_no_compiler(tmp_path, script, BITLATHE_TARGET=target)

    assert run(tmp_path / "both", "cpu:avx2") == ("1200.0", {"native cpu:avx2"})
    assert run(tmp_path / "both", "cpu:scalar") == ("1200.0", {"native cpu:scalar"})
    assert run(scalar, "cpu:avx2") == ("1200.0", {"native cpu:scalar"})
    message, _ = run(wide, "cpu:scalar")
    assert "for cpu, which is cpu:scalar" in message and "has kernels for cpu:avx2: linear" in message


def test_a_decorated_kernel_finds_its_binary_and_another_is_compiled(tmp_path, scalar):
    script = f"""{CALL}
    import runpy
    bl.load_bundle({str(scalar)!r})
    runpy.run_path({str(LINEAR)!r})["linear"](x, w, y, BM=CHOICE)
    print(float(y.sum()))
    """
    assert with_no_compiler(tmp_path, script.replace("CHOICE", "64")) == ("1200.0", {"native cpu:scalar"})
    printed, origins = with_no_compiler(tmp_path, script.replace("CHOICE", "32"), CXX="c++")
    assert (printed, [origin.split()[0] for origin in origins]) == ("1200.0", ["compiled"])


@needs_programs("clang-15", "llvm-spirv-15")
def test_spirv_for_own_kernels_of_any_alignment_and_for_the_library(tmp_path):
    need("opencl")
    if "takes no SPIR-V" in command("info", BITLATHE_TARGET="spirv").stdout:
        pytest.skip("the OpenCL device takes no SPIR-V")
    path = create(
        tmp_path / "b",
        ROOT / "examples/rms_norm.py",
        "int4:16x256",
        "--target=spirv",
        "--max-m=1",
        "--dtype=float32",
        *(f"-D{name}.dtype=float32" for name in "xwy"),
    )
    script = f"""
    import bitlathe as bl, numpy as np
    x, y = np.full((2, 7), 3, "f"), np.zeros((2, 7), "f")
    bl.load_bundle({str(path)!r}).kernels["rms_norm"](x, x[0], y, 0.0, device="opencl")
    print(y.sum().round(), bl.quantize(np.ones((16, 256)), "int4").to("opencl").dequantize().sum())
    """
    assert with_no_compiler(tmp_path, script) == ("42.0 4096.0", {"portable spirv"})


def test_a_model_runs_with_no_compiler_and_on_other_cores(tmp_path):
    net = Net(tmp_path)
    matrix = net.normal(64, 48)
    y = net.Relu(net.MatMul(net.input("x", net.normal(4, 64)), matrix))
    path = create(tmp_path / "b", net.save(y), "--target", "cpu:scalar")
    script = f"""
    import bitlathe as bl, numpy as np
    print(bl.load_bundle({str(path)!r}).model().run({{"x": np.ones((4, 64), "f")}})[{y!r}].sum())
    """
    printed, origins = with_no_compiler(tmp_path, script, BITLATHE_NUM_THREADS="3")
    assert origins == {"native cpu:scalar"}
    assert float(printed) == pytest.approx(4 * matrix.sum(0).clip(0).sum(), 1e-5)
    words = ["bundle", "create", net.save(y), "--target=cpu:scalar", "--weights=int4", "--group-size=32", "-o", path]
    assert "does not go with --weights" in command(*words).stderr


@needs_nvrtc
def test_the_same_input_gives_the_same_bytes(tmp_path):
    """From another folder, with another cache, in another order, and by way of a merge."""
    host = "cpu:scalar" if platform.machine() != "x86_64" else "cpu:avx2"
    copy, rest = shutil.copy(LINEAR, tmp_path), ["uint3:40x256", "--max-m=1", "--dtype=float16"]
    whole = create(tmp_path / "whole", LINEAR, *rest, "--target=cuda:sm_86", "--target", host)
    fresh = {"BITLATHE_CACHE_DIR": str(tmp_path / "cache")}
    parts = [create(tmp_path / name, *rest, copy, "--target", name, **fresh) for name in (host, "cuda:sm_86")]
    report = bundle("merge", *parts, "-o", tmp_path / "merged")
    assert (tmp_path / "merged").read_bytes() == whole.read_bytes()
    assert report["targets"] == [host, "cuda:sm_86"] and report["own_kernels"] == ["linear"]
    forms = {kernel["form"] for kernel in report["kernels"] if kernel["name"] == "matmul.cuda.cp_async.gemv_cp_async"}
    assert forms == {"native", "portable"}
    assert [key for key, _ in report["choices"]] == ["cuda:sm_86 integer3 128 40 256 0 float16 float16"]


@needs_nvrtc
def test_a_checkpoint_s_layers_and_a_tuned_choice(tmp_path):
    w = bl.quantize(np.random.default_rng(0).standard_normal((64, 2048)), "nf4", group_size=64)
    bl.save(tmp_path / "model.safetensors", {"a": w, "b": w})
    plan = " ".join(map(str, bl._core.plans(w.to("sim:sm_80")._handle, 1, "bfloat16", False)[-1]))
    (tmp_path / "table").write_text(f"bitlathe tuning table 1\nsome-card table4 64 64 2048 0\t{plan}\n")
    words = [tmp_path / "model.safetensors", "--target=cuda:sm_80", "--max-m=1", "--dtype=bfloat16"]
    report = bundle("create", *words, "--tuning", tmp_path / "table", "-o", tmp_path / "b")
    assert report["choices"] == [["cuda:sm_80 table4 64 64 2048 0 bfloat16 bfloat16", plan]]
    with (tmp_path / "table").open("a") as table:
        table.write("other-card table4 64 64 2048 0\t1 1 1 1 1 1 1 1 1\n")
    assert "several cards" in command("bundle", "create", *words, "--tuning", table.name, "-o", tmp_path / "b").stderr


def test_only_a_bundle_is_replaced(tmp_path, scalar):
    (tmp_path / "notes").write_text("mine")
    for words in ["create", LINEAR, "--target=cpu:scalar"], ["merge", scalar]:
        assert "is not a bundle" in command("bundle", *words, "-o", tmp_path / "notes").stderr
    assert (tmp_path / "notes").read_text() == "mine"


def test_a_relative_log_stays_where_it_started(tmp_path, scalar, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "below").mkdir()
    script = f"{CALL}\n    import os; os.chdir('below'); bl.load_bundle({str(scalar)!r}).kernels['linear'](x, w, y)"
    assert with_no_compiler(tmp_path, script, BITLATHE_MEASUREMENT_LOG="log")[1] == {"native cpu:scalar"}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["int4:64", "--target=cpu:scalar"], "no format with a shape"),
        (["int9:64x64", "--target=cpu:scalar"], "int9"),
        ([LINEAR, "--target=cuda:sm_1"], "there is no target"),
        ([LINEAR, "--target=opencl"], "the target spirv"),
        ([LINEAR, "--target=cpu:scalar", "-DBX=1"], "no kernel has the constant 'BX'"),
        ([LINEAR, "--target=cpu:scalar", "--dim=n=1"], "go with an ONNX file"),
    ],
)
def test_mistakes(tmp_path, words, message):
    done = command("bundle", "create", *words, "-o", tmp_path / "b")
    assert done.returncode == 1 and message in done.stderr and not list(tmp_path.iterdir())


def test_two_kernels_of_one_name_do_not_merge(tmp_path, scalar):
    (tmp_path / "linear.py").write_text(LINEAR.read_text().replace("= 64", "= 16"))
    other = create(tmp_path / "other", tmp_path / "linear.py", "--target=cpu:scalar")
    assert "two different things as 'kernel/linear'" in command("bundle", "merge", scalar, other, "-o", other).stderr


@pytest.mark.parametrize("target", ["cuda:sm_90", "cuda:sm_80"])
def test_on_an_sm_90_card_with_no_nvrtc(tmp_path, target, torch_cuda):
    """sm_80's cubins do not suit it, so their PTX runs. The second shape takes what kernels there are."""
    if torch_cuda.cuda.get_device_capability() != (9, 0):
        pytest.skip("this needs an sm_90 card")
    net = Net(tmp_path)
    y = net.Relu(net.MatMul(net.input("x", net.normal(4, 256)), net.normal(256, 48)))
    create(tmp_path / "model", net.save(y), "--target", target, "--weights=int4", "--dtype=float16")
    create(tmp_path / "rest", LINEAR, "int4:512x1024", "--target", target, "--max-m=40", "--dtype=float16")
    script = f"""{CALL}
    import sys, torch
    sys.path.append({str(ROOT / "tests/python")!r})
    from reference import assert_product, on, random_x
    arrays = [torch.from_numpy(array).cuda() for array in (x, w, y)]
    bl.load_bundle({str(tmp_path / "rest")!r}).kernels["linear"](*arrays)
    for shape in (512, 1024), (100, 300):
        w = bl.quantize(random_x(shape, "float32"), "int4")
        for m in (1, 5, 16, 33):
            x = on("cuda", random_x((m, shape[1]), "float16"))
            assert_product(bl.matmul(x, w.to("cuda")), x, w.dequantize())
    model = bl.load_bundle({str(tmp_path / "model")!r}).model(device="cuda")
    print(arrays[2].sum().item(), model.run({{"x": np.ones((4, 256), "f")}})[{y!r}].any())
    """
    origin = "native cuda:sm_90" if target == "cuda:sm_90" else "portable cuda:sm_80"
    assert with_no_compiler(tmp_path, script, BITLATHE_NVRTC="/nowhere") == ("1200.0 True", {origin})


def test_experts_and_an_8_bit_x_with_no_nvrtc(tmp_path, torch_cuda):
    words = ["--target", "cuda:sm_{}{}".format(*torch_cuda.cuda.get_device_capability()), "--max-m=4"]
    create(tmp_path / "experts", "int4:3x64x256", *words, "--dtype=float16")
    create(tmp_path / "bytes", "int4:64x256", *words, "--dtype=int8")
    script = f"""
    import bitlathe as bl, numpy as np, torch
    bl.load_bundle({str(tmp_path / "experts")!r}), bl.load_bundle({str(tmp_path / "bytes")!r})
    stack, w = (bl.quantize(np.ones(shape), "int4").to("cuda") for shape in [(3, 64, 256), (64, 256)])
    x, ids = torch.ones(2, 256).half().cuda(), torch.tensor([[0, 2], [2, 1]]).cuda()
    y = bl.experts(x, stack, ids, torch.ones(2, 2).cuda())
    print(y.mean().item(), bl.matmul(x.char(), w).mean().round().item())
    """
    assert with_no_compiler(tmp_path, script, BITLATHE_NVRTC="/nowhere")[0] == "512.0 256.0"


def bundled_language_model(folder, target, most_rows):
    """A script that takes steps of every kind."""
    pytest.importorskip("llm_files").smallest_model(folder)
    path = create(folder / "bundle", folder, "--target", target, "--weights=int4", f"--max-m={most_rows}")
    return f"""
    import bitlathe as bl
    bl.load_bundle({str(path)!r})
    llm = bl.LLM({str(folder)!r}, "cuda", weights="int4")
    llm.logits([3, 4])
    llm.generate_batch([[3]] * {most_rows}, 2, top_p=0.9, repetition_penalty=1.1, logprobs=2)
    print(len(llm.generate([3] * {most_rows}, 400, ignore_eos=True).tokens))
    """


def test_a_language_model_with_no_nvrtc(tmp_path, torch_cuda):
    script = bundled_language_model(tmp_path, "cuda:sm_{}{}".format(*torch_cuda.cuda.get_device_capability()), 40)
    assert with_no_compiler(tmp_path, script, BITLATHE_NVRTC="/nowhere")[0] == "400"


@needs_nvrtc
def test_a_stack_s_kernels_are_bundled(tmp_path):
    report = bundle(
        "create", "int4:3x16x128", "--target=cuda:sm_80", "--max-m=1", "--dtype=float16", "-o", tmp_path / "b"
    )
    assert {"moe.cuda_matmul", "moe.cuda_routing"} <= {
        kernel["name"].rpartition(".")[0] for kernel in report["kernels"]
    }


def test_a_bundle_of_version_1_opens_and_runs():
    path = ROOT / "tests/data/version-1.bundle"
    script = f"""{CALL}
    bl.load_bundle({str(path)!r}, [{str(path.with_suffix(".pub"))!r}]).kernels["linear"](x, w, y)
    print(float(y.sum()))
    """
    assert python(script).stdout == "1200.0\n"
