import json
import runpy

import bitlathe as bl
import numpy as np
import pytest
from conftest import command, info
from kernel_text import HEAD, kernel_source, run
from reference import on, to_host

PROGRAM = f"""{HEAD}
ΔΕΛΤΑ = 3


@T.instruction
def 加一(значение):
    T.ptx("add.f32 {{result}}, {{значение}}, 1.0;")
    return значение + 1


def größe(länge, σ=ΔΕΛΤΑ):
    return 加一(länge) * σ


@bl.kernel
def NAME(权重: T.Tensor[T.float32, 1], μ: T.float32, 크기: T.const = ΔΕΛΤΑ - 1):
    assert 权重.shape[0] == 크기
    with T.grid(1):
        σ, ς, u_cf_83, _σ = 权重[0] + 1, 权重[0] + 2, 权重[0] + 3, 权重[0] + 4
        for ループ in range(크기):
            权重[ループ] = größe(σ) + 10 * ς + 100 * u_cf_83 + 1000 * _σ + μ * ループ
"""
NAMES = ["größe_σ", "float", "int4"]


def written(folder, name):
    (file := folder / "核 größe.py").write_text(PROGRAM.replace("NAME", name), "utf-8")
    return file


@pytest.mark.parametrize("name", NAMES)
def test_any_name_runs(device, name, tmp_path):
    file = written(tmp_path, name)
    kernel = runpy.run_path(str(file))[name]
    x = on(device, np.zeros(2, np.float32))
    kernel(权重=x, μ=0.5, device=device)
    assert to_host(x).tolist() == [4326, 4326.5]
    with pytest.raises(ValueError, match=r"核 größe.py:\d+:5: .*权重.shape = \(2\), 크기 = 3"):
        kernel(x, 0, 크기=3, device=device)


@pytest.mark.parametrize("target", ["cuda:sm_90", "cpu:scalar"])
@pytest.mark.parametrize("name", NAMES)
def test_any_name_compiles_from_a_file(target, name, tmp_path):
    words = "compile", written(tmp_path, name), "--target", target, "--kernel", name, "-D", "크기=4", "--json"
    report = json.loads(command(*words).stdout)
    assert report["kernel"] == name and report["text"].isascii()
    if target.startswith("cuda") and "cuda_compiler" not in info():
        pytest.skip("NVRTC is not installed")
    assert command(*words, "--emit", "binary", "-o", tmp_path / "out").returncode == 0
    assert report["symbol"].encode("ascii") in (tmp_path / "out").read_bytes()


def test_different_names_have_different_symbols(tmp_path):
    names = ["σ", "u_cf_83", "σσ", "σ_cf_83"]
    reports = [command("compile", written(tmp_path, name), "--target=cpu:scalar", "--json").stdout for name in names]
    assert len({json.loads(report)["symbol"] for report in reports}) == len(names)


STRAYS = {
    "\u201c": "curly quote",
    "\u2019": "curly quote",
    "\u00a0": "no-break space",
    "\u200b": "invisible",
    "\u2212": "minus sign; write -",
    "\u2013": "dash",
    "\u00d7": "multiplication sign",
    "\uff08": "full-width character; write (",
    "\u00b5": "micro sign",
    "\u0308": "combining accent",
    "\ufb01": "not among the letters",
    "\x1b": "U+001B",
}


@pytest.mark.parametrize("stray", STRAYS, ids=ascii)
def test_a_pasted_character_is_named(stray):
    with pytest.raises(bl.errors.CompileError) as caught:
        run(kernel_source(f"权 = a{stray}b  # {stray}"), "sim:sm_80", np.zeros(4, np.int32))
    first, _, caret = str(caught.value).split("\n")[:3]
    assert first.startswith("k.py:7:14: ") and STRAYS[stray] in first
    assert caret == " " * 16 + "^"  # the margin, 13 characters, and one more column for the wide one


@pytest.mark.parametrize("bad", [b"\xf6\xdfe", b"\x80", b"\xc0\xaf", b"\xed\xa0\x80", b"\xe6\x9d", b"\xff" * 9, b"\0"])
def test_a_file_that_is_not_utf8_is_named(bad, tmp_path):
    (tmp_path / "k.py").write_bytes(HEAD.encode() + b"# gr" + bad)
    done = command("compile", tmp_path / "k.py", "--target=cpu:scalar")
    assert f"k.py:3:5: the byte 0x{bad[0]:02X} is not UTF-8" in done.stderr and done.stderr.endswith("      ^\n")
