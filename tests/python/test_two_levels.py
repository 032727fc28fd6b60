"""Scales in two levels. The tables of test_matmul.py have them too."""

import dataclasses
import pickle

import bitlathe as bl
import numpy as np
import pytest
from bitlathe import _core
from checkpoint_files import read_safetensors
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import FORMATS, K_QUANTS, Case, TwoLevels, assert_product, load_parts, on, random_x, to_host
from test_matmul import with_plan


@st.composite
def two_levels(draw):
    bits = draw(st.integers(1, 8))
    sizes = {
        "n": draw(st.integers(1, 40)),
        "k": 256 * draw(st.integers(1, 3)) + draw(st.sampled_from([0, 0, 32, 64, 128, 192])),
        "group": draw(st.sampled_from([16, 32])),
    }
    offsets, bias = draw(st.sampled_from([None, np.float16])), draw(st.integers(0, 2**bits - 1))
    return TwoLevels(draw(st.sampled_from(FORMATS)), **sizes, offsets=offsets, bits=bits, bias=bias)


def assert_equal(w, values):
    np.testing.assert_array_equal(to_host(w.dequantize()), values)


@settings(max_examples=12)
@given(two_levels(), st.sampled_from([1, 2, 9, 40]))
def test_any_widths(device, case, m):
    w, values = case.make(device)
    assert_equal(w, values)
    assert_equal(w.to("cpu"), values)
    x = on(device, random_x((m, case.k), "float16"))
    assert_product(bl.matmul(x, w), x, values, listed=True)


@pytest.mark.parametrize("name", K_QUANTS)
@pytest.mark.parametrize("m", [1, 2, 16])
def test_every_way_to_cut_k(gpu, name, m):
    """Some of them start in the middle of a super-block."""
    w, values = dataclasses.replace(K_QUANTS[name], n=20, k=1792).make(gpu)
    x, plans = on(gpu, random_x((m, 1792), "float16")), _core.plans(w._handle, m, "float16", False)
    kinds = list({(plan[0], plan[3], plan[5], plan[8]): plan for plan in plans}.values())
    for plan in kinds if gpu == "cuda" else kinds[list(K_QUANTS).index(name) :: len(K_QUANTS)]:
        assert_product(with_plan(x, w, plan), x, values)


@pytest.mark.parametrize(
    ("k", "name", "bits"),
    [
        (288, "e2m1", 6),
        (576, "int5", 6),
        (960, "codebook:-8,-3,1,6", 4),
        (320, "codebook:-9,-5,-3,-1,0,2,4,6", 5),
        (544, "int6", 6),
    ],
)
@pytest.mark.parametrize(("m", "activations"), [(1, None), (1, "int8"), (70, None), (70, "int8")])
def test_a_short_last_super_block(device, k, name, bits, m, activations):
    """These are the schemes of `bitlathe quantize`, for which the CPU has code of their own."""
    w, values = TwoLevels(name, n=20, k=k, bits=bits, bias=2 ** (bits - 1)).make(device)
    x = np.float16(np.random.default_rng(0).integers(-127, 128, (m, k)))
    x[:, ::16] = 127  # so that rounding changes nothing
    x = on(device, x / np.float16(128))
    assert_product(bl.matmul(x, w, activations=activations, out_dtype="float32"), x, values, listed=True)
    assert_product(bl.matmul(x, w), x, values, listed=True)


def test_batch_invariance(device):
    w, _ = K_QUANTS["Q4_K"].make(device)
    x = on(device, random_x((20, 512), "float16"))
    whole, alone = (to_host(bl.matmul(rows, w, batch_invariant=True, out_dtype="float32")) for rows in (x, x[19:]))
    np.testing.assert_array_equal(alone, whole[19:])


@given(two_levels())
def test_what_is_saved_is_what_the_manual_describes(tmp_path, case):
    w, values = case.make("cpu")
    bl.save(tmp_path / "w", {"w": w})
    written = read_safetensors(tmp_path / "w")[1]
    for name, array in case.tensors()[1].items():
        np.testing.assert_array_equal(written[f"w.{name}"], array)
    assert_equal(pickle.loads(pickle.dumps(w)), values)


@pytest.mark.parametrize(("axis", "world"), [(0, 2), (1, 2), (1, 4), (1, 32)])
def test_shards(axis, world):
    w, values = K_QUANTS["Q4_K"].make("cpu")
    for rank, part in enumerate(np.split(values, world, axis)):
        assert_equal(w.shard(axis, rank, world), part)


@pytest.mark.parametrize("interleave", [False, True])
@pytest.mark.parametrize("other", [K_QUANTS["Q4_K"], TwoLevels("uint4", bits=4), Case("uint4", k=512, group=32)])
def test_joins(other, interleave):
    weights, values = zip(K_QUANTS["Q4_K"].make("cpu"), other.make("cpu"), strict=True)
    joined = bl.concat(weights, interleave=interleave)
    assert_equal(joined, np.stack(values, int(interleave)).reshape(-1, 512))
    assert joined.nbytes <= 2 * weights[0].nbytes or other != K_QUANTS["Q4_K"]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda said, _: said["sub_scales"].update(size=8), "must be 16 or 32"),
        (lambda said, _: said["sub_scales"].update(bias=64), "a number of so many bits"),
        (lambda said, _: said["sub_scales"].update(bits=4), "sub_scales"),
        (lambda said, _: said.pop("sub_scales"), "sub_scales"),
        (lambda _, tensors: tensors.pop("bitlathe_sub_scales"), "sub_scales"),
        (
            lambda said, tensors: (said.update(scales="float32"), tensors.update(scales=np.ones((40, 2), "f"))),
            "float16",
        ),
        (lambda said, _: said.update(version=3), "up to version 2"),
    ],
)
def test_a_damaged_file(change, words):
    description, tensors = K_QUANTS["Q4_K"].tensors()
    change(description, tensors)
    with pytest.raises(ValueError, match=words):
        load_parts(description, tensors)
