"""What the examples share: the flag --device, and a check against NumPy."""

import argparse
from typing import Any

import numpy as np

rng = np.random.default_rng(0)


def device() -> str:
    parser = argparse.ArgumentParser()
    parser.add_argument(
        "--device", default="cpu", help="cpu, cuda, hip, opencl, sycl, or a simulator such as sim:sm_90"
    )
    return str(parser.parse_args().device)


def normal(*shape: int, dtype: Any = np.float16) -> Any:
    return rng.standard_normal(shape).astype(dtype)


def launch(kernel: Any, *arguments: Any, **constants: Any) -> None:
    """Runs a kernel on NumPy's arrays, wherever the flag says."""
    if not device().startswith(("cuda", "hip")):
        kernel(*arguments, device=device(), **constants)
        return
    import torch

    def to_device(array: Any) -> Any:
        """By its bytes, as PyTorch takes no NumPy array of FP8."""
        raw = torch.from_numpy(array.view(np.uint8)).to(device().replace("hip", "cuda"))
        return raw.view(getattr(torch, array.dtype.name))

    moved = [to_device(given) if isinstance(given, np.ndarray) else given for given in arguments]
    kernel(*moved, **constants)
    for given, tensor in zip(arguments, moved, strict=True):
        if isinstance(given, np.ndarray):
            given.view(np.uint8)[...] = tensor.view(torch.uint8).cpu().numpy()


def check(name: str, result: Any, expected: Any, tolerance: float = 2e-3) -> None:
    """The tolerance is a share of the largest value."""
    np.testing.assert_allclose(result, expected, rtol=0, atol=tolerance * np.abs(expected).max())
    print(f"{name} on {device()} matches NumPy")


def attention(q: Any, k: Any, v: Any, allowed: Any) -> Any:
    """In float64, for arrays [batch, heads, tokens, width]."""
    k, v = (np.repeat(array.astype(np.float64), q.shape[1] // k.shape[1], axis=1) for array in (k, v))
    scores = np.where(allowed, q @ k.swapaxes(2, 3) / np.sqrt(q.shape[3]), -np.inf)
    weights = np.exp(scores - scores.max(axis=3, keepdims=True))
    return weights / weights.sum(axis=3, keepdims=True) @ v


def philox(seed: int, counter: int) -> int:
    """The first word of Philox4x32-10, which T.random_bits gives."""
    (b, a), c, d = divmod(counter % 2**64, 2**32), 0, 0
    high, low = divmod(seed % 2**64, 2**32)
    for _ in range(10):
        (upper_a, lower_a), (upper_c, lower_c) = divmod(a * 0xD2511F53, 2**32), divmod(c * 0xCD9E8D57, 2**32)
        a, b, c, d = upper_c ^ b ^ low, lower_c, upper_a ^ d ^ high, lower_a
        low, high = (low + 0x9E3779B9) % 2**32, (high + 0xBB67AE85) % 2**32
    return a
