import json
import re
import shutil

import bitlathe as bl
import pytest
from conftest import ROOT, command, info

LINEAR = ROOT / "examples/linear.py"
needs_nvrtc = pytest.mark.skipif("cuda_compiler" not in info(), reason="NVRTC is not installed")


def test_info():
    assert info()["version"] == bl.__version__ and info()["devices"][0]["name"] == "cpu"
    assert re.search(r"missing +CUDA", command("info", CUDA_VISIBLE_DEVICES="").stdout)


def test_bench():
    report = json.loads(command("bench", "--device=cpu", "--shape=256X512", "-m", "1,3", "--json").stdout)
    assert [(cell["m"], cell["n"], cell["k"]) for cell in report["results"]] == [(1, 256, 512), (3, 256, 512)]
    assert all(cell["microseconds"] > 0 and cell["read_microseconds"] > 0 for cell in report["results"])


@pytest.mark.parametrize("target", info()["targets"])
def test_compile(target, tmp_path):
    assert command("compile", LINEAR, "--target", target, "--emit", "ir").stdout.startswith("kernel linear")
    source = command("compile", LINEAR, "--target", target).stdout
    assert "linear_kernel" in source and ("#include" in source) == (target == "sycl")
    if target.startswith("cuda") and "cuda_compiler" not in info():
        pytest.skip("NVRTC is not installed")
    compiler = f"{'aarch64' if target == 'cpu:neon' else 'x86_64'}-linux-gnu-g++"
    if target.startswith("cpu") and not shutil.which(compiler):
        pytest.skip(f"{compiler} is not installed")
    if not target.startswith(("cuda", "cpu")):
        return  # test_opencl.py has their binaries
    options = ["--emit", "binary", "-o", tmp_path / "out", "--json", "-D", "BM=32"]
    done = command("compile", LINEAR, "--target", target, *options, CXX=compiler)
    assert json.loads(done.stdout)["target"] == target and (tmp_path / "out").read_bytes().startswith(b"\x7fELF")


def test_a_link_is_judged_by_its_target_and_replaced_itself(tmp_path):
    (tmp_path / "real").write_text("old")
    (tmp_path / "link").symlink_to("real")
    words = ["compile", LINEAR, "--target=cpu:scalar", "-o", tmp_path / "link"]
    assert "--force" in command(*words).stderr and command(*words, "--force").returncode == 0
    assert (tmp_path / "real").read_text() == "old" and "linear_kernel" in (tmp_path / "link").read_text()


SAVED = {
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "byte-order mark": lambda text: "\ufeff" + text,
    "tabs": lambda text: text.replace("    ", "\t"),
    "empty lines and blanks": lambda text: "\n\n" + text.replace("\n", "  \n\n"),
    "no last newline": str.rstrip,
}


@pytest.mark.parametrize("way", SAVED)
def test_a_file_as_people_save_it(way, tmp_path):
    (tmp_path / "k.py").write_bytes(SAVED[way](LINEAR.read_text()).encode())
    saved, clean = (command("compile", file, "--target", "CUDA:SM_90") for file in (tmp_path / "k.py", LINEAR))
    assert saved.returncode == 0 and saved.stdout == clean.stdout


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["compile", "absent.py", "--target=cpu:avx2"], "cannot read 'absent.py'"),
        (["compile", LINEAR, "--target=cuda:sm_70"], "no target 'cuda:sm_70'"),
        (["compile", LINEAR, "--target=cpu:avx2", "-D", "BX=1"], "no constant 'BX'"),
        (["compile", LINEAR, "--target=cpu:avx2", "-o", LINEAR], "would replace the source"),
        (["compile", "/dev/zero", "--target=cpu:avx2"], "longer than the limit"),
        (["tune", "--device=cpu"], "only a GPU with CUDA has plans"),
        (["bench", "--device=cpu", "--shape=12"], "not '12'"),
        (["bench", "--device=cpu", "--format=int44"], "'int44'"),
    ],
)
def test_a_refusal_names_its_cause(words, message):
    done = command(*words)
    assert done.returncode == 1 and message in done.stderr and not done.stdout
