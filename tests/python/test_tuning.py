import json
import re

import pytest
from conftest import ROOT, command, need, python

FIRST_PLAN = """
    import bitlathe as bl, numpy as np
    w = bl.quantize(np.ones((64, 1024)), "int4").to("{device}")
    print(*bl._core.plans(w._handle, 2, "float16", False)[{which}])
"""


def plan(folder, which=0, device="sim:sm_90"):
    return python(FIRST_PLAN.format(device=device, which=which), BITLATHE_CACHE_DIR=str(folder)).stdout.strip()


def test_a_stored_plan_comes_first_unless_it_is_unusable(tmp_path):
    usual, other = plan(tmp_path), plan(tmp_path, -1)
    table = f"bitlathe tuning table 1\nthe-simulator integer4 128 64 1024 1\t{other}\n"
    assert usual != other
    for content, expected in [
        (table, other),
        ("\ufeff" + table.upper().replace("\n", " \r\n\r\n"), other),
        (table.replace(other, "0 2 99 99 99 99 99 1 1"), usual),
        (table.replace("table 1", "table 2"), usual),
        (table[:-5], usual),
    ]:
        (tmp_path / "tuning.txt").write_text(content)
        assert plan(tmp_path) == expected


def test_the_shipped_table_is_well_formed():
    heading, *entries = (ROOT / "kernels/tuning.txt").read_text().splitlines()
    assert heading == "bitlathe tuning table 1" and entries
    assert all(re.fullmatch(r"\S+ [a-z]+\d+( \d+){4}\t\d( \d+){8}", entry) for entry in entries)


def test_tune_on_cuda(tmp_path):
    need("cuda")
    words = ["tune", "--shape=64x1024", "--max-m=2", "--candidates=4", "--json"]
    report = json.loads(command(*words, BITLATHE_CACHE_DIR=str(tmp_path)).stdout)
    assert plan(tmp_path, device="cuda") == report["results"][1]["plan"]
    (tmp_path / "notes").write_text("mine")
    assert "does not start with" in command(*words, "-o", tmp_path / "notes").stderr
    assert (tmp_path / "notes").read_text() == "mine"


@pytest.mark.parametrize("options", ["", "activations='int8'", "batch_invariant=True"])
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_nothing_is_compiled_after_warmup(device, options, tmp_path):
    source = f"""
        import bitlathe as bl, sys, torch
        w = bl.quantize(torch.ones(64, 256, device="{need(device)}"), "int4")
        bl.warmup(w, 100, torch.float16, {options})
        print("warm", file=sys.stderr, flush=True)
        for m in range(101):
            x = torch.ones(m, 257, dtype=torch.float16, device="{device}")
            assert (bl.matmul(x[:, 1:], w, {options}) == 256).all()
            assert (bl.matmul(x[:, 1:].contiguous(), w, bias=x.new_ones(64), {options}) == 257).all()
    """
    done = python(source, BITLATHE_LOG="ir", BITLATHE_CACHE_DIR=str(tmp_path))
    before, after = done.stderr.split("\nwarm\n")
    assert done.returncode == 0 and "plan_memory" in before and not after


@pytest.mark.parametrize("device", ["sim:sm_80", "sim:sm_90", "sim:gfx942"])
def test_warmup_for_experts_and_for_an_epilogue(device):
    source = f"""
        import bitlathe as bl, numpy as np, sys
        stack, w = (bl.quantize(np.ones(shape), "int4").to("{device}") for shape in [(3, 16, 128), (16, 128)])
        bl.warmup(stack, 2, "float16")
        bl.warmup(w, 2, "float16", activation="relu", gated=True, residual=True)
        print("warm", file=sys.stderr, flush=True)
        x, ids = np.ones((2, 128), "f2"), np.array([[0, 2], [2, 1]])
        assert (bl.experts(x, stack, ids) == 128).all()
        assert (bl.experts(x, stack, ids, np.ones((2, 2), "f")) == 256).all()
        assert (bl.matmul(x, w, activation="relu", gated=True, residual=x[:, :8].copy()) == 128 * 128).all()
    """
    done = python(source, BITLATHE_LOG="ir")
    assert done.returncode == 0 and done.stderr.endswith("\nwarm\n"), done.stderr[-500:]


@pytest.mark.parametrize(("dtype", "out_dtype"), [("int8", None), ("float8_e4m3fn", "float16")])
def test_warmup_for_an_8_bit_x(dtype, out_dtype):
    source = f"""
        import bitlathe as bl, ml_dtypes, numpy as np, sys
        w = bl.Weight.from_codes(np.ones((16, 128), np.uint8), "int4").to("sim:sm_90")
        bl.warmup(w, 2, "{dtype}", out_dtype={out_dtype!r})
        print("warm", file=sys.stderr, flush=True)
        x = np.ones((2, 129), "{dtype}")[:, 1:]
        assert (bl.matmul(x, w, out_dtype={out_dtype!r}) == 128).all()
        assert (bl.matmul(x, w, x_scales=np.float32([2, 2]), out_dtype={out_dtype!r}) == 256).all()
    """
    done = python(source, BITLATHE_LOG="ir")
    assert done.returncode == 0 and done.stderr.endswith("\nwarm\n"), done.stderr[-500:]
