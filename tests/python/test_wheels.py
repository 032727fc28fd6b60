"""scripts/build_wheel, on the wheel that scripts/setup left, and the probe."""

import ctypes
import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import bitlathe as bl
import pytest
from conftest import ROOT, info
from test_bundles import needs_nvrtc

PROBE = "bitlathe/lib/libbitlathe_probe.so"
SMALL = ["--source=int4:16x256", "--max-m=1", "--dtype=float16"]


def build_wheel(folder, *words, **environment):
    words = [os.path.relpath(ROOT / "scripts/build_wheel", folder), *words]
    return subprocess.run(words, cwd=folder, capture_output=True, text=True, env=os.environ | environment)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """The folder in which it ran, and what it printed. HIP's compiler is missing."""
    folder, bases = tmp_path_factory.mktemp("wheels"), list(ROOT.glob("build/dist/*.whl"))
    if not bases:
        pytest.skip("scripts/setup has left no wheel")
    targets = [f"--target={name}" for name in ("cuda:sm_80", "hip:gfx942", "cuda:sm_90")]
    done = build_wheel(folder, *targets, *SMALL, "--base", bases[0], "--out-dir", "out", BITLATHE_HIP_CLANG="/nowhere")
    assert done.returncode == 0, done.stderr
    return folder, done.stderr


@needs_nvrtc
def test_the_merged_wheel_installs_and_picks_its_payload(built):
    folder, printed = built
    (wheel,) = folder.glob("out/*.whl")
    assert "Skipping hip:gfx942" in printed and wheel.name.startswith(f"bitlathe-{bl.__version__}-cp310-abi3-")
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-compile", "--target", folder / "site", wheel],
        check=True,
    )
    expected = {"sm_90": "sm_90, with its own", "sm_86": "sm_80, with compatible", "sm_120": "sm_80, with portable"}
    for card, words in {} if "cuda_driver" in info() else expected.items():
        environment = os.environ | {"BITLATHE_TARGET": f"cuda:{card}"}
        report = subprocess.check_output([folder / "site/bitlathe/bin/bitlathe", "info", "--json"], env=environment)
        choice = json.loads(report)["payloads"][-1]
        assert words in choice["reason"] and "BITLATHE_TARGET" in choice["reason"]
        assert bl.load_bundle(choice["file"]).targets == (choice["target"],)


def altered(source, path, changes):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(path, "w") as new:
        for entry in old.infolist():
            if (data := changes.get(entry.filename, old.read(entry))) is not None:
                new.writestr(entry, data)
    return path.name


@needs_nvrtc
def test_merging_alone_gives_the_same_wheel_under_its_own_name(built):
    folder = built[0]
    parts = [altered(path, folder / f"{i}.whl", {}) for i, path in enumerate(folder.glob("out/*/*.whl"))]
    assert build_wheel(folder, "--merge", *parts, "--out-dir", "again").returncode == 0
    (first,), (second,) = folder.glob("out/*.whl"), folder.glob("again/*.whl")
    assert (first.name, first.read_bytes()) == (second.name, second.read_bytes())


@needs_nvrtc
@pytest.mark.parametrize(
    ("card", "changes", "words"),
    [
        ("sm_80", {}, "the payloads overlap"),
        ("sm_90", {"bitlathe/errors.py": b""}, "shared files differ"),
        ("sm_90", {"bitlathe/errors.py": None}, "shared files differ"),
        ("sm_90", {PROBE: None}, "lacks the probe"),
        ("sm_90", {"bitlathe/payloads/cuda-sm_90/kernels.bundle": b""}, "not as its RECORD says"),
    ],
)
def test_what_the_merge_refuses(built, tmp_path, card, changes, words):
    (first,), (second,) = built[0].glob("out/cuda-sm_80/*"), built[0].glob(f"out/cuda-{card}/*")
    done = build_wheel(tmp_path, "--merge", first, altered(second, tmp_path / "b.whl", changes), "--out-dir=out")
    assert done.returncode == 1 and words in done.stderr and not (tmp_path / "out").exists()


def test_the_probe_has_one_function_and_agrees_with_the_runtime():
    path = Path(bl._core.__file__).parents[1] / PROBE
    assert subprocess.check_output(["nm", "-Dj", "--defined-only", path], text=True).split() == ["bitlathe_probe"]
    report, probe = ctypes.create_string_buffer(4096), ctypes.CDLL(path).bitlathe_probe
    assert probe(None, ctypes.c_size_t(0)) == probe(report, ctypes.c_size_t(4096)) == len(report.value)
    found = [line.split("\t")[:2] for line in report.value.decode().splitlines()]
    kinds = ("cpu", "cuda", "hip")
    assert found == [[one["name"], one["target"]] for one in info()["devices"] if one["name"].startswith(kinds)]
