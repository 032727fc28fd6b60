"""The checks themselves: on every path, they must fail for a weight that is slightly wrong."""

import bitlathe as bl
import numpy as np
import pytest
from reference import DTYPES, Case, assert_product, is_nvidia, on, random_x, rounded_in_blocks

CASES = {
    "uint4": Case("uint4", n=64, k=2880, group=32, zeros="whole", scales=np.float32),
    "nf4": Case("nf4", n=64, k=512, group=128, scales=np.float32),
    "int8": Case("int8", n=64, k=512, group=128, scales=np.float32),
}


def weights(case, device):
    """The right one, one whose scales are 1% too large, and one that has lost a group."""
    codes, tables = case.parts()
    scales = tables.pop("scales")
    return [
        bl.Weight.from_codes(codes, case.name, own, group_size=case.group, **tables).to(device)
        for own in (scales, scales * np.float32(1.01), scales * (np.arange(scales.shape[1]) != 2))
    ]


def assert_only_the_first_passes(results, x, values, **options):
    assert_product(results[0], x, values, **options)
    for wrong in results[1:]:
        with pytest.raises(AssertionError, match="times the bound"):
            assert_product(wrong, x, values, **options)


@pytest.mark.parametrize("m", [1, 5, 130])
@pytest.mark.parametrize("name", CASES)
def test_a_wrong_scale_and_a_dropped_group_are_caught(device, name, m):
    if m > 5 and name == "uint4" and device not in ("cpu", "cuda"):
        m = 17  # as K is long, and the device slow
    case, narrow = CASES[name], ["int8", "e4m3", "int4"] if is_nvidia(device) and name != "nf4" else ["int8"]
    three = weights(case, device)
    for dtype, activations in [*((dtype, None) for dtype in DTYPES), *(("float32", way) for way in narrow)]:
        x = on(device, random_x((m, case.k), dtype))
        results = [bl.matmul(x, w, activations=activations) for w in three]
        assert_only_the_first_passes(results, *case.operands(device, x, activations), listed=name == "nf4")


@pytest.mark.parametrize("activations", [None, "int8"])
def test_one_wrong_scale_among_thousands_is_caught(activations):
    case, x = CASES["uint4"], random_x((5, 2880), "float32")
    codes, tables = case.parts()
    tables["scales"][7, 11] *= 1.01
    y = bl.matmul(x, bl.Weight.from_codes(codes, case.name, group_size=32, **tables), activations=activations)
    with pytest.raises(AssertionError, match=r"times the bound at .*7"):
        assert_product(y, *case.operands("cpu", x, activations))


@pytest.mark.parametrize("tokens", [1, 20])
def test_they_are_caught_in_experts(device, tokens):
    a, ids = random_x((2, 64, 256), "float32"), on(device, np.ones((tokens, 1), np.int64))
    stacks = [bl.quantize(own, "int4", 32) for own in (a, a * 1.01, a * (np.arange(256) // 32 != 2))]
    for dtype, activations in [("bfloat16", None), *[("float32", "int8")] * (device == "cpu")]:
        x = random_x((tokens, 256), dtype)
        results = [bl.experts(on(device, x), w.to(device), ids, activations=activations)[:, 0] for w in stacks]
        multiplied = rounded_in_blocks(x, np.arange(256) // 32) if activations else x
        assert_only_the_first_passes(results, multiplied, stacks[0].dequantize()[1])
