"""Weights and results worked out in NumPy alone, and arrays for each device."""

import json
import os
import tempfile
from dataclasses import dataclass

import bitlathe as bl
import ml_dtypes
import numpy as np
import safetensors.numpy

INTEGERS = [f"uint{bits}" for bits in range(1, 9)] + [f"int{bits}" for bits in range(2, 9)]
FLOATS = [f"e{x}m{y}" for x in range(1, 8) for y in range(8 - x)]
CODEBOOKS = [bl.codebook(np.random.default_rng(size).standard_normal(size)) for size in (2, 3, 8, 16, 40, 256)]
FORMATS = [*INTEGERS, *FLOATS, *CODEBOOKS, "binary", "ternary", "nf4", "float16", "bfloat16"]
DTYPES = {"float16": np.float16, "bfloat16": ml_dtypes.bfloat16, "float32": np.float32}
LEVELS = {"int8": (np.int8, 127), "e4m3": (ml_dtypes.float8_e4m3fn, 448), "int4": (np.int8, 7)}
OCP = {
    "e2m1": ml_dtypes.float4_e2m1fn,
    "e2m3": ml_dtypes.float6_e2m3fn,
    "e3m2": ml_dtypes.float6_e3m2fn,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
}


def bits_of(name):
    return (len(values_of(name)) - 1).bit_length()


def values_of(name):
    """What each code means."""
    if name.startswith("codebook:"):
        return np.float32(name[9:].split(","))
    if name in DTYPES:
        return np.arange(2**16, dtype=np.uint16).view(DTYPES[name]).astype(np.float32)
    if name in INTEGERS:
        codes = np.arange(2 ** int(name[-1]), dtype=np.float32)
        return codes if name.startswith("u") else np.where(codes < len(codes) / 2, codes, codes - len(codes))
    if name in FLOATS:
        x, y = int(name[1]), int(name[3])
        if name in OCP:
            return np.arange(2 << x + y, dtype=np.uint8).view(OCP[name]).astype(np.float32)
        exponent, mantissa = np.divmod(np.arange(1 << x + y), 1 << y)
        half = ((exponent > 0) + mantissa / 2**y) * 2.0 ** (np.maximum(exponent, 1) + 1 - 2 ** (x - 1))
        return np.float32([*half, *-half])
    if name == "nf4":  # held against a real checkpoint's own table in test_checkpoints.py
        return bl.Weight.from_codes(np.arange(16, dtype=np.uint8)[None], name).dequantize()[0]
    return np.float32({"binary": [-1, 1], "ternary": [-1, 0, 1, 2]}[name])


def decode(codes, name):
    return values_of(name)[codes]


def short(value):
    """For a test's name."""
    return (
        f"codebook{value.count(',') + 1}"
        if str(value).startswith("codebook")
        else getattr(value, "__name__", str(value))
    )


@dataclass
class Case:
    """Random codes and tables, and the values that they stand for."""

    name: str = "int4"
    n: int = 40
    k: int = 256
    group: int | None = 128
    scales: object = np.float16
    zeros: str | None = None  # "whole", "half" or "float"
    offsets: object = None
    global_scale: bool = False
    shuffled: bool = False

    def make(self, device):
        codes, tables = self.parts()
        weight = bl.Weight.from_codes(codes, self.name, group_size=self.group, **tables)
        return weight.to(device), self.values(values_of(self.name))

    def parts(self):
        """The codes, and the tables that `from_codes` takes."""
        rng = np.random.default_rng([self.n, self.k])
        group = self.group or self.k
        shape = (self.n, -(-self.k // group))
        usable = np.flatnonzero(np.abs(values_of(self.name)) < 300).astype(
            np.uint16 if self.name in DTYPES else np.uint8
        )
        codes = rng.choice(usable, (self.n, self.k))
        given = {}
        if self.scales:
            signs = 1 if self.scales == ml_dtypes.float8_e8m0fnu else rng.choice([-1, 1], shape)
            given["scales"] = (rng.uniform(0.02, 0.08, shape) * signs).astype(self.scales)
        if self.zeros:
            zeros = decode(rng.choice(usable, shape), self.name)
            noisy = zeros + rng.uniform(-1.5, 1.5, shape)
            given["zeros"] = {"whole": zeros.astype(np.int32), "half": np.float16(noisy), "float": np.float32(noisy)}[
                self.zeros
            ]
        if self.offsets:
            given["offsets"] = rng.uniform(-0.3, 0.3, shape).astype(self.offsets)
        if self.global_scale:
            given["global_scale"] = rng.uniform(0.5, 2, self.n).astype(np.float32)
        if self.shuffled:
            given["g_idx"] = rng.permutation(np.arange(self.k) // group)
        return codes, given

    def groups(self):
        """Of each column."""
        return self.parts()[1].get("g_idx", np.arange(self.k) // (self.group or self.k))

    def values(self, meanings):
        """The weight, if code i means meanings[i]."""
        (codes, given), groups = self.parts(), self.groups()

        def table(name, otherwise):
            return given[name].astype(np.float32)[:, groups] if name in given else np.float32(otherwise)

        factor = given["global_scale"][:, None] if self.global_scale else np.float32(1)
        return (meanings[codes] - table("zeros", 0)) * table("scales", 1) * factor + table("offsets", 0)

    def operands(self, device, x, activations, w=None):
        """x and the weight's values, once they are rounded as the manual says that this device rounds them.

        With `w`, the result has x's type, and so the weights may be requantized.
        """
        meanings, x = values_of(self.name), to_host(x)
        if w is not None and activations == "int8" and is_hopper(device) and len(x) > 64 and x.itemsize == 2:
            return np.multiply(*rounded(x, activations), dtype=np.float32), requantized(w, self.values(meanings))
        if activations is None:
            return x, self.values(meanings)
        if device == "cpu":
            as_bytes = _as_bytes(self.name)
            if as_bytes is None:
                return x, self.values(meanings)
            return rounded_in_blocks(x, self.groups()), self.values(as_bytes)
        if has_matrix_units(device) and self.name.startswith(("codebook", "nf4")):
            meanings = meanings.astype(np.float16).astype(np.float32)
        return np.multiply(*rounded(x, activations), dtype=np.float32), self.values(meanings)


@dataclass
class TwoLevels(Case):
    """Scales in two levels, as in GGUF's K-quants. `group` is the lower level's. It is loaded from a file of ours."""

    k: int = 512
    group: int = 32
    bits: int = 6
    bias: int = 0

    def levels(self):
        """The super-blocks' scales and offsets, and the whole numbers that multiply them."""
        rng = np.random.default_rng([self.n, self.k, self.bits])
        upper = (rng.uniform(0.02, 0.08, (2, self.n, -(-self.k // 256))) * [[[1]], [[-4]]] / 2**self.bits).astype("f2")
        return upper, rng.integers(0, 2**self.bits, (2, self.n, self.k // self.group))

    def parts(self):
        upper, lower = self.levels()
        spread = np.float32(upper).repeat(256 // self.group, 2)[..., : lower.shape[2]]
        scales, offsets = spread * np.float32(lower - [[[self.bias]], [[0]]])
        return super().parts()[0], {"scales": scales} | ({"offsets": offsets} if self.offsets else {})

    def tensors(self):
        """As the manual describes version 2."""
        upper, lower = self.levels()
        description = {"version": 2, "format": self.name, "shape": [self.n, self.k], "group_size": 256}
        description |= {"groups": upper.shape[2], "block_rows": 1, "scales": "float16"}
        description["sub_scales"] = {"size": self.group, "bits": self.bits, "bias": self.bias}
        tensors = {"codes": bit_stream(self.parts()[0], bits_of(self.name)), "scales": upper[0]}
        if self.offsets:
            description["offsets"], tensors["offsets"] = "float16", upper[1]
        numbers = np.stack(lower[: 2 if self.offsets else 1], -1).reshape(self.n, -1)
        return description, tensors | {"bitlathe_sub_scales": bit_stream(numbers, self.bits)}

    def make(self, device):
        return load_parts(*self.tensors(), device), self.values(values_of(self.name))


IQ4 = bl.codebook([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113])
K_QUANTS = {
    "Q2_K": TwoLevels("uint2", group=16, bits=4, offsets=np.float16),
    "Q3_K": TwoLevels("int3", group=16, bias=32),
    "Q4_K": TwoLevels("uint4", offsets=np.float16),
    "Q5_K": TwoLevels("uint5", offsets=np.float16),
    "Q6_K": TwoLevels("int6", group=16, bits=8, bias=128),
    "IQ4_XS": TwoLevels(IQ4, bias=32),
}


def is_hopper(device):
    if device != "cuda":
        return device == "sim:sm_90"
    import torch

    return torch.cuda.get_device_capability() == (9, 0)


def requantized(w, values):
    """What the weights are beside an int8 x. The identity shows them, and each must be about the nearest step."""
    steps = np.abs(values).max(1, keepdims=True).astype(np.float64) / 127
    steps[steps == 0] = 1
    identity = np.eye(max(w.shape[1], 65), w.shape[1], dtype=np.float16)
    shown = to_host(bl.matmul(on(w.device.partition(":0")[0], identity), w, activations="int8"))[: w.shape[1]].T / steps
    assert np.abs(shown - shown.round()).max() < 0.07 and np.abs(shown.round() - values / steps).max() < 0.75
    return shown.round() * steps


def bit_stream(fields, bits):
    """Of each row, in bytes."""
    ones = (fields[..., None].astype(np.int64) >> np.arange(bits) & 1).reshape(len(fields), -1)
    return np.packbits(ones.astype(np.uint8), axis=1, bitorder="little")


def load_parts(description, tensors, device="cpu"):
    tensors = tensors | {"bitlathe": np.frombuffer(json.dumps(description).encode(), np.uint8)}
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/w.safetensors"
        safetensors.numpy.save_file({f"w.{name}": array for name, array in tensors.items()}, path)
        return bl.load(path, device)["w"]


def _as_bytes(name):
    """What the codes mean where the CPU multiplies bytes, or None if the format does not fit them."""
    values = values_of(name)
    if name in (*INTEGERS, "binary"):
        return values
    reach = np.abs(values).max().astype(np.float64)
    if len(values) > 16:
        return None
    if any((np.round(values * (steps / reach)) == values * (steps / reach)).all() for steps in range(1, 128)):
        return values
    nearest = np.round(values * (127 / reach)) * (reach / 127)
    return nearest if 16 * np.abs(nearest - values).max() <= np.diff(np.unique([0, *values])).min() else None


def rounded(x, activations):
    """The levels of x, and a scale for each row."""
    dtype, largest = LEVELS[activations]
    x = x.astype(np.float32)
    scales = np.abs(x).max(-1, keepdims=True) / np.float32(largest)
    return (np.rint(x / scales) if dtype == np.int8 else x / scales).astype(dtype), scales


def rounded_in_blocks(x, groups):
    """The CPU's int8: a scale for each 32 columns of a group, or for each 16 where a group needs that."""
    members = [np.flatnonzero(groups == group) for group in range(groups.max() + 1)]
    block = 16 if any(-(-len(columns) // 16) % 2 for columns in members[:-1]) else 32
    result = np.empty(x.shape, np.float32)
    for columns in members:
        for part in np.split(columns, range(block, len(columns), block)):
            result[..., part] = np.multiply(*rounded(x[..., part], "int8"), dtype=np.float32)
    return result


def random_x(shape, dtype, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(DTYPES[dtype])


def is_nvidia(device):
    return device.startswith(("cuda", "sim:sm"))


def has_matrix_units(device):
    return device not in ("cpu", "opencl", "sycl") or os.environ.get("BITLATHE_TARGET", "").startswith("intel")


def on(device, array):
    """A NumPy array as the device takes it."""
    if array is None or not device.startswith(("cuda", "hip")):
        return array
    import torch

    exact = array.astype(np.int64 if array.dtype.kind in "iu" else np.float32)
    return torch.from_numpy(exact).to(device.replace("hip", "cuda"), getattr(torch, array.dtype.name))


def to_host(array):
    if isinstance(array, np.ndarray):
        return array
    import torch

    tensor = torch.from_dlpack(array).cpu()
    narrow = {torch.bfloat16: ml_dtypes.bfloat16, torch.float8_e4m3fn: ml_dtypes.float8_e4m3fn}.get(tensor.dtype)
    return tensor.float().numpy().astype(narrow) if narrow else tensor.numpy()


def product_and_bound(dtype, x, values, bias, listed=False):
    """In float64, and how far the accumulator for a result of this dtype may be from it: far less than one wrong code.

    `listed` says that the format has values that x's type lacks.
    """
    x_dtype, x, values = to_host(x).dtype, to_host(x).astype(np.float64), values.astype(np.float64)
    expected = x @ values.T + (0 if bias is None else to_host(bias).astype(np.float64))
    # Zeros and offsets are applied to sums, so a weight can cost as much as its row's largest.
    bound = 2.0**-21 * np.abs(x).sum(-1, keepdims=True) * np.abs(values).max(-1)
    if dtype != np.float32 or listed:
        # A GPU may round each weight to x's type. The errors are independent, so they add as squares.
        spread = np.sqrt(x**2 @ np.maximum(values**2, (values**2).mean(-1, keepdims=True)).T)
        bound += 1.5 * float(ml_dtypes.finfo(x_dtype).eps) * spread
    return expected, bound


def assert_product(y, x, values, bias=None, listed=False):
    y = to_host(y)
    (expected, bound), limits = product_and_bound(y.dtype, x, values, bias, listed), ml_dtypes.finfo(y.dtype)
    bound += float(limits.eps) * 0.51 * np.abs(expected) + float(limits.smallest_subnormal)
    assert y.shape == expected.shape
    excess = np.abs(y.astype(np.float64) - expected) / bound
    assert (excess <= 1).all(), f"{excess.max():.3g} times the bound at {np.unravel_index(excess.argmax(), y.shape)}"
