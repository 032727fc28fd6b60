"""The library's GPU kernels compile for real cards with no GPU at hand, spill nothing, and keep `wgmma` in flight."""

import re

import bitlathe as bl
import numpy as np
import pytest
from conftest import ROOT, info
from reference import K_QUANTS, Case, assert_product, random_x

pytestmark = pytest.mark.skipif("cuda_compiler" not in info(), reason="NVRTC is not installed")

HEAVY = [
    (Case("uint7", group=16, zeros="float", offsets=np.float32), "bfloat16"),
    (Case("int8"), "bfloat16"),
    (Case("nf4", group=64, scales=np.float32), "float16"),
    (Case("e2m1", group=16, global_scale=True), "bfloat16"),
    (Case("float16", group=None, scales=None), "float16"),
]


@pytest.fixture
def compiles_cleanly(capfd, monkeypatch, tmp_path):
    monkeypatch.setenv("BITLATHE_LOG", "1")
    monkeypatch.setenv("BITLATHE_CACHE_DIR", str(tmp_path))

    def check(w, plans, dtype):
        assert plans
        for plan in dict.fromkeys(plans):
            bl._core.compile_plan(w._handle, plan, dtype, w.device.replace("sim", "cuda"))
            report = capfd.readouterr().err
            assert set(re.findall(r"(\d+) bytes (?:stack frame|spill)", report)) == {"0"}, f"{plan}: {report}"
            assert "serialized" not in report, f"{plan}: {report}"

    return check


def first_choices(w, dtype, sizes):
    return [bl._core.plans(w._handle, m, dtype, False)[0] for m in sizes]


@pytest.mark.parametrize("card", [name[5:] for name in info()["targets"] if name.startswith("cuda:")])
def test_each_card(compiles_cleanly, card):
    w, _ = Case(k=1024).make(f"sim:{card}")
    compiles_cleanly(w, first_choices(w, "float16", (1, 16, 64, 300)), "float16")


@pytest.mark.parametrize("card", ["sm_100", "sm_120"])
@pytest.mark.parametrize("case", [Case(k=1024), K_QUANTS["Q4_K"]], ids=["int4", "Q4_K"])
def test_later_cards_take_few_tokens_through_tma(compiles_cleanly, card, case):
    w, values = case.make(f"sim:{card}")
    plans, hoppers = (first_choices(each, "float16", (1, 8)) for each in (w, w.to("sim:sm_90")))
    assert [plan[0] for plan in plans] == [plan[0] for plan in hoppers]
    compiles_cleanly(w, plans, "float16")
    for m in (1, 16):
        x = random_x((m, w.shape[1]), "float16")
        assert_product(bl.matmul(x, w), x, values)


@pytest.mark.parametrize("card", ["sm_86", "sm_90", "sm_120"])
@pytest.mark.parametrize(("case", "dtype"), HEAVY, ids=[case.name for case, _ in HEAVY])
def test_formats_that_take_many_registers(compiles_cleanly, card, case, dtype):
    w, _ = case.make(f"sim:{card}")
    compiles_cleanly(w, first_choices(w, dtype, (8, 300)), dtype)


def test_each_tile_of_the_shipped_table(compiles_cleanly):
    lines = (ROOT / "kernels/tuning.txt").read_text().splitlines()
    plans = [
        tuple(map(int, line.split()[6:])) for line in lines if re.match(r"\S+ integer4 128 .* ([04-9]|12)\t", line)
    ]
    tiles = {(*plan[:5], plan[5] > 1, *plan[7:]): plan for plan in plans}
    compiles_cleanly(Case().make("sim:sm_90")[0], tiles.values(), "float16")


@pytest.mark.parametrize("card", ["sm_86", "sm_90"])
@pytest.mark.parametrize(
    "case", [Case(), Case("uint4", zeros="whole"), Case(group=None)], ids=["int4", "uint4", "rows"]
)
def test_the_largest_narrow_tiles(compiles_cleanly, card, case):
    w, _ = case.make(f"sim:{card}")
    for dtype in ("int8", "e4m3") if card == "sm_90" else ("int8", "uint8"):
        compiles_cleanly(w, [max(bl._core.plans(w._handle, 4096, dtype, False), key=lambda p: p[1] * p[4])], dtype)


@pytest.mark.parametrize(
    ("name", "device"), [("mxfp4", "sim:sm_90"), ("int4", "sim:sm_90"), ("uint4", "sim:sm_80"), ("mxfp4", "sim:sm_120")]
)
def test_the_kernels_for_experts(compiles_cleanly, name, device):
    w = bl.quantize(np.ones((16, 64, 256)), name).to(device)
    compiles_cleanly(w, first_choices(w, "bfloat16", (4, 32, 128, 256, 1024, 2048)), "bfloat16")
