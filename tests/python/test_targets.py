"""The library's GPU kernels compile for real cards, with no GPU at hand, and spill no registers."""

import re

import pytest
from conftest import ROOT, info, python

SCRIPT = """
import sys
sys.path.insert(0, {folder!r})
from bitlathe import _core
from reference import Case, np

for case, dtype, sizes in {cases}:
    case.n, case.k = 512, 1024
    w = case.make("cpu")[0].to("sim:{target}")
    for plan in dict.fromkeys(plan for m in sizes for plan in _core.plans(w._handle, m, dtype, False)[:{best}]):
        print(case, plan, file=sys.stderr)
        _core.compile_plan(w._handle, plan, dtype, "cuda:{target}")
"""
USUAL = '[(Case(), "float16", (1, 16, 64, 300))]'
HEAVY = """[
    (Case("uint7", group=16, zeros="float", offsets=np.float32), "bfloat16", (8, 300)),
    (Case("int8"), "bfloat16", (32, 300)),
    (Case("nf4", group=64, scales=np.float32), "float16", (1, 300)),
    (Case("e2m1", group=16, global_scale=True), "bfloat16", (16, 300)),
    (Case("float16", group=None, scales=None), "float16", (16, 300)),
]"""


@pytest.mark.skipif("cuda_compiler" not in info(), reason="NVRTC is not installed")
@pytest.mark.parametrize(
    ("target", "cases", "best"),
    [
        *[(name[5:], USUAL, 1) for name in info()["targets"] if name.startswith("cuda:")],
        ("sm_90", USUAL, 4),
        ("sm_90", HEAVY, 1),
        ("sm_90", '[(Case("uint4", zeros="whole"), "int8", (4096,))]', 3),
        ("sm_86", HEAVY, 1),
    ],
    ids=lambda value: {USUAL: "usual", HEAVY: "heavy"}.get(value, value),
)
def test_no_spills(target, cases, best, tmp_path):
    script = SCRIPT.format(folder=str(ROOT / "tests/python"), cases=cases, target=target, best=best)
    done = python(script, BITLATHE_LOG="1", BITLATHE_CACHE_DIR=str(tmp_path))
    assert done.returncode == 0, done.stderr
    assert set(re.findall(r"(\d+) bytes (?:stack frame|spill)", done.stderr)) == {"0"}, done.stderr
    assert "serializ" not in done.stderr
