"""Weights and results worked out in NumPy alone, and arrays for each device."""

from dataclasses import dataclass

import bitlathe as bl
import ml_dtypes
import numpy as np

FORMATS = [f"uint{bits}" for bits in range(1, 9)] + [f"int{bits}" for bits in range(2, 9)]
DTYPES = {"float16": np.float16, "bfloat16": ml_dtypes.bfloat16, "float32": np.float32}


def bits_of(name):
    return int(name[-1])


def decode(codes, name):
    values = codes.astype(np.float32)
    return values if name.startswith("u") else np.where(codes >> bits_of(name) - 1, values - 2 ** bits_of(name), values)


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
        rng = np.random.default_rng([self.n, self.k])
        group = self.group or self.k
        shape = (self.n, -(-self.k // group))
        levels = 2 ** bits_of(self.name)
        codes = rng.integers(0, levels, (self.n, self.k), np.uint8)
        given = {}
        if self.scales:
            signs = 1 if self.scales == ml_dtypes.float8_e8m0fnu else rng.choice([-1, 1], shape)
            given["scales"] = (rng.uniform(0.02, 0.08, shape) * signs).astype(self.scales)
        if self.zeros:
            zeros = decode(rng.integers(0, levels, shape), self.name)
            noisy = zeros + rng.uniform(-1.5, 1.5, shape)
            given["zeros"] = {"whole": zeros.astype(np.int32), "half": np.float16(noisy), "float": np.float32(noisy)}[
                self.zeros
            ]
        if self.offsets:
            given["offsets"] = rng.uniform(-0.3, 0.3, shape).astype(self.offsets)
        if self.global_scale:
            given["global_scale"] = rng.uniform(0.5, 2, self.n).astype(np.float32)
        groups = np.arange(self.k) // group
        if self.shuffled:
            groups = given["g_idx"] = rng.permutation(groups)

        def table(name, otherwise):
            return given[name].astype(np.float32)[:, groups] if name in given else np.float32(otherwise)

        factor = given["global_scale"][:, None] if self.global_scale else np.float32(1)
        values = (decode(codes, self.name) - table("zeros", 0)) * table("scales", 1) * factor + table("offsets", 0)
        return bl.Weight.from_codes(codes, self.name, group_size=self.group, **given).to(device), values


def random_x(shape, dtype, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(DTYPES[dtype])


def on(device, array):
    """A NumPy array as the device takes it."""
    if array is None or not device.startswith("cuda"):
        return array
    import torch

    return torch.from_numpy(array.astype(np.float32)).to(device, getattr(torch, array.dtype.name))


def to_host(array):
    if isinstance(array, np.ndarray):
        return array
    import torch

    tensor = torch.from_dlpack(array).cpu()
    return tensor.float().numpy().astype(ml_dtypes.bfloat16) if tensor.dtype == torch.bfloat16 else tensor.numpy()


def assert_product(y, x, values, bias=None, rounded=False):
    """Allows the output's own rounding and a float32 sum's, which is far less than one wrong code."""
    y, x, values = to_host(y), to_host(x).astype(np.float64), values.astype(np.float64)
    expected = x @ values.T + (0 if bias is None else to_host(bias).astype(np.float64))
    limits = ml_dtypes.finfo(y.dtype)
    # Zeros and offsets are applied to sums, so a weight can cost as much as its row's largest.
    reach = np.abs(x).sum(-1, keepdims=True) * np.abs(values).max(-1)
    bound = float(limits.eps) * 0.51 * np.abs(expected) + 2.0**-21 * reach + float(limits.smallest_subnormal)
    if rounded:  # each x moves by up to half of its step's largest / 127
        bound += (np.abs(x).max(-1, keepdims=True, initial=0) / 253) * np.abs(values).sum(-1)
    assert y.shape == expected.shape
    excess = np.abs(y.astype(np.float64) - expected) / bound
    assert (excess <= 1).all(), f"{excess.max():.3g} times the bound at {np.unravel_index(excess.argmax(), y.shape)}"
