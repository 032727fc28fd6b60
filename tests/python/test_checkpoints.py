"""Slices of published checkpoints, where the folder that holds them is present."""

import os
from pathlib import Path

import bitlathe as bl
import numpy as np
import pytest
from conftest import ROOT
from reference import assert_product, on, random_x, to_host

SLICES = Path(os.environ.get("BITLATHE_TEST_DATA", ROOT.parent / "shared/data")) / "slices"


def fields(words, bits):
    """The fields of each int32 along the last axis, lowest first."""
    return (words[..., None] >> np.arange(0, 32, bits) & 2**bits - 1).astype(np.uint8)


def gptq(t, bits):
    codes = fields(t["qweight"].T, bits).reshape(256, 256)
    zeros = fields(t["qzeros"], bits).reshape(2, 256).T.astype(np.int32) + 1
    return bl.Weight.from_codes(codes, f"uint{bits}", t["scales"].T, zeros, 128, g_idx=t["g_idx"])


def awq(t):
    codes, zeros = (
        fields(t[name], 4)[..., [0, 4, 1, 5, 2, 6, 3, 7]].reshape(-1, 256).T for name in ("qweight", "qzeros")
    )
    return bl.Weight.from_codes(codes, "uint4", t["scales"].T, zeros, 128)


def gguf(t, kind):
    blocks = t["weight"].reshape(256, 8, -1)
    halves = blocks[..., :4].copy().view(np.float16)
    if kind == "q8_0":
        return bl.Weight.from_codes(blocks[..., 2:].reshape(256, 256), "int8", halves[..., 0], group_size=32)
    codes = np.concatenate([blocks[..., -16:] & 15, blocks[..., -16:] >> 4], axis=-1).reshape(256, 256)
    if kind == "q4_1":
        return bl.Weight.from_codes(codes, "uint4", halves[..., 0], group_size=32, offsets=halves[..., 1])
    if kind == "q5_0":
        codes |= np.unpackbits(blocks[..., 2:6], axis=-1, bitorder="little").reshape(256, 256) << 4
    return bl.Weight.from_codes(codes, f"uint{kind[1]}", halves[..., 0], np.full((256, 8), 2 ** (int(kind[1]) - 1)), 32)


def bnb(t, name):
    codes = np.stack([t["weight"] >> 4, t["weight"] & 15], axis=-1).reshape(16, 256)
    return bl.Weight.from_codes(codes, name, t["weight.absmax"].reshape(16, 4), group_size=64)


def mxfp4(t):
    blocks = t["weight"].reshape(256, 8, 17)
    codes = np.concatenate([blocks[..., 1:] & 15, blocks[..., 1:] >> 4], axis=-1).reshape(256, 256)
    return bl.Weight.from_codes(codes, "mxfp4", blocks[..., 0])


READERS = {
    "bnb_nf4_llama32": lambda t: bnb(t, "nf4"),
    "bnb_fp4_llama32": lambda t: bnb(t, bl.codebook(t["weight.quant_map"])),
    "gguf_mxfp4_synthetic": mxfp4,
    "gptq_int4_llama32": lambda t: gptq(t, 4),
    "gptq_int8_llama32": lambda t: gptq(t, 8),
    "awq_int4_llama32": awq,
    "bnb_int8_llama32": lambda t: bl.Weight.from_codes(
        t["weight"].view(np.uint8), "int8", t["SCB"], global_scale=1 / 127
    ),
    "gguf_q4_0_smollm2": lambda t: gguf(t, "q4_0"),
    "gguf_q4_1_smollm2": lambda t: gguf(t, "q4_1"),
    "gguf_q5_0_tinyllama": lambda t: gguf(t, "q5_0"),
    "gguf_q8_0_smollm2": lambda t: gguf(t, "q8_0"),
}


@pytest.mark.skipif(not SLICES.is_dir(), reason="the checkpoint slices are absent; set BITLATHE_TEST_DATA")
@pytest.mark.parametrize("name", READERS)
def test_a_real_layer(device, name):
    tensors = pytest.importorskip("safetensors.numpy").load_file(SLICES / f"{name}.safetensors")
    w = READERS[name](tensors).to(device)
    np.testing.assert_array_equal(to_host(w.dequantize()), tensors["expected"])
    x = on(device, random_x((3, 256), "float16"))
    assert_product(bl.matmul(x, w), x, tensors["expected"])
