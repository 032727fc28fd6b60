"""What differs among NVIDIA's cards, drivers and compilers, on the stand-ins of tests/cuda."""

import re
import subprocess

import pytest
from conftest import ROOT, python
from test_bundles import bundled_language_model, needs_nvrtc
from test_tiers import save_layers

MATMUL = """
    import bitlathe as bl, numpy as np
    from bitlathe._arrays import DeviceArray
    w = bl.quantize(np.ones((64, 100)), "int4").to("cuda")
    x = DeviceArray(bl._core.empty((3, 100), "float16", "cuda"))  # its rows are not aligned, so it needs scratch memory
    bl.matmul(x, w, out=(y := DeviceArray(bl._core.empty((3, 64), "float16", "cuda"))))
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    driver, nvrtc = tmp_path_factory.mktemp("driver"), tmp_path_factory.mktemp("nvrtc")

    def build(path, source, names):
        """Each of the `names` that the source lacks succeeds and does nothing."""
        path.with_suffix(".c").write_text(
            "".join(f"__attribute__((weak)) int {name}() {{ return 0; }}" for name in names)
        )
        words = ["c++", "-shared", "-fPIC", f"-Wl,-soname,{path.name}", "-o", path, "-w", "-std=c++20", *source]
        subprocess.run([*words, "-x", "c", path.with_suffix(".c")], check=True)

    code = "".join(
        file.read_text()
        for file in [*ROOT.glob("src/runtime/backends/cuda/*"), ROOT / "src/runtime/hardware/cuda_driver.hpp"]
    )
    build(driver / "libcuda.so.1", [ROOT / "tests/cuda/driver.cpp"], set(re.findall(r'"(cu[A-Z]\w+)"', code)))
    build(nvrtc / "libnvrtc.so", [ROOT / "tests/cuda/nvrtc.cpp"], set(re.findall(r'"(nvrtc[A-Z]\w+)"', code)))
    for release in ("12.6", "12.8", "13.0"):
        build(nvrtc / f"libnvrtc-builtins.so.{release}", [], [])

    def run(script, card=90, release=130, pools=1, driver_version=13000, **others):
        settings = {"CARD": card, "RELEASE": release, "POOLS": pools, "DRIVER": driver_version}
        settings |= {"LD_LIBRARY_PATH": driver, "BITLATHE_NVRTC": nvrtc / "libnvrtc.so"}
        settings |= {"BITLATHE_CACHE_DIR": tmp_path_factory.mktemp("cache")} | others
        return python(script, **{name: str(value) for name, value in settings.items()})

    return run


@pytest.mark.parametrize(
    ("card", "release", "architecture"),
    [
        (90, 130, "sm_90a"),
        (103, 130, "sm_103"),
        (103, 128, "sm_100"),
        (121, 128, "sm_120"),
        (110, 128, "compute_100"),
        (86, 126, "sm_86"),
    ],
)
def test_nvrtc_finds_its_builtins_and_an_architecture_that_the_card_runs(run, card, release, architecture):
    done = run(MATMUL, card, release)
    assert done.returncode == 0, done.stderr
    assert set(re.findall("--gpu-architecture=(.*)", done.stdout)) == {architecture}


@pytest.mark.parametrize(("driver", "advice"), [(12060, "nvidia-cuda-nvrtc-cu12>=12.8"), (13000, "bitlathe[cuda]")])
def test_an_nvrtc_that_is_too_old_says_what_to_install(run, driver, advice):
    done = run(MATMUL, 90, 126, driver_version=driver)
    assert "NVRTC 12.6" in done.stderr and advice in done.stderr and "--gpu-architecture" not in done.stdout


def test_a_card_without_memory_pools_reuses_its_scratch_memory(run):
    done = run(MATMUL + "    print('again', flush=True)\n    bl.matmul(x, w, out=y)", pools=0)
    assert done.returncode == 0 and done.stdout.endswith("again\n"), done.stderr


@pytest.mark.parametrize("pools", [0, 1])
def test_freeing_a_tiered_weight_does_not_synchronize_the_context(run, pools, tmp_path):
    script = f"""
    import bitlathe as bl
    from bitlathe._arrays import DeviceArray
    weights = bl.load({str(save_layers(tmp_path / "m.safetensors"))!r}, "cuda", memory_limit="110kB")
    x = DeviceArray(bl._core.empty((1, 256), "float16", "cuda"))
    for name in list(weights):
        x = bl.matmul(x, weights[name])
        print(weights.pop(name).tier)
    """
    done = run(script, pools=pools)
    assert done.returncode == 0 and "pinned" in done.stdout and "capture" not in done.stdout, done.stderr


@needs_nvrtc
def test_a_bundle_has_every_kernel_of_a_language_model(run, tmp_path):
    done = run(bundled_language_model(tmp_path, "cuda:sm_90", 2), BITLATHE_NVRTC="/nowhere")
    assert done.returncode == 0, done.stderr
