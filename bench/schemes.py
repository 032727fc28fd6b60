"""The schemes of real checkpoints on the shapes of published models, beside cuBLAS: the means, and the worst cells.

    python bench/schemes.py
    python bench/schemes.py --draw 8 --seed 1 --configs MODEL/config.json

Weights come through `bl.load` from files as their quantizers write them. They are cold, and each result is checked.
"""

import argparse
import itertools
import json
import random
import statistics
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import bitlathe as bl
import numpy as np
import safetensors.numpy
import torch
from cold_calls import Calls, copies_for, microseconds
from cpu_tables import print_head, print_row
from gguf_types import HALVES, write_random_gguf
from gpu import Shape

UNTUNED = [(3584, 3584), (18944, 3584), (3584, 18944), (1024, 4096), (2048, 1024)]
GROUP_SIZE = 128
INVARIANT = "int4-invariant"  # int4 with batch_invariant=True
BANDWIDTH = 3.05e6  # bytes a microsecond, on an H100

# From each one's config.json: the hidden and intermediate sizes, the heads, those of keys, and their width.
PUBLISHED = {
    "Llama-3.2-1B": (2048, 8192, 32, 8, 64),
    "Llama-3.2-3B": (3072, 8192, 24, 8, 128),
    "Mistral-Nemo": (5120, 14336, 32, 8, 128),
    "Qwen2.5-1.5B": (1536, 8960, 12, 2, 128),
    "Qwen2.5-7B": (3584, 18944, 28, 4, 128),
    "Qwen2.5-14B": (5120, 13824, 40, 8, 128),
    "Qwen3-0.6B": (1024, 3072, 16, 8, 128),
    "Qwen3-4B": (2560, 9728, 32, 8, 128),
    "Qwen3-32B": (5120, 25600, 64, 8, 128),
    "Gemma-3-12B": (3840, 15360, 16, 8, 256),
    "Phi-4": (5120, 17920, 40, 10, 128),
}


class Cell(NamedTuple):
    scheme: str
    shape: Shape
    m: int
    ours: float  # microseconds, as the next two
    cublas: float
    limit: float


def layer_shapes(hidden: int, intermediate: int, heads: int, key_heads: int, width: int) -> set[Shape]:
    queries, keys = heads * width, key_heads * width
    return {(queries, hidden), (keys, hidden), (hidden, queries), (intermediate, hidden), (hidden, intermediate)}


def shapes_in(path: Path) -> set[Shape]:
    config = json.loads(path.read_bytes())
    config = config.get("text_config", config)
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    width = config.get("head_dim") or hidden // heads
    return layer_shapes(hidden, config["intermediate_size"], heads, config.get("num_key_value_heads", heads), width)


def random_array(dtype: Any, *shape: int) -> Any:
    size = np.prod(shape) * np.dtype(dtype).itemsize
    return np.frombuffer(np.random.default_rng(0).bytes(size), dtype).reshape(shape)


def random_scales(*shape: int) -> Any:
    return np.random.default_rng(0).uniform(0.002, 0.006, shape).astype(np.float16)


def write_layer(folder: Path, quantization: dict[str, Any], **tensors: Any) -> None:
    safetensors.numpy.save_file({f"w.{name}": part for name, part in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"quantization_config": quantization}))


def write_int4(folder: Path, n: int, k: int) -> None:
    weights = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": GROUP_SIZE}
    config = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
    write_layer(
        folder,
        config | {"config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}}},
        weight_packed=random_array(np.int32, n, k // 8),
        weight_scale=random_scales(n, k // GROUP_SIZE),
        weight_shape=np.array([n, k]),
    )


def write_awq(folder: Path, n: int, k: int) -> None:
    write_layer(
        folder,
        {"quant_method": "awq", "bits": 4, "group_size": GROUP_SIZE, "zero_point": True, "version": "gemm"},
        qweight=random_array(np.int32, k, n // 8),
        qzeros=random_array(np.int32, k // GROUP_SIZE, n // 8),
        scales=random_scales(k // GROUP_SIZE, n),
    )


def write_act_order(folder: Path, n: int, k: int) -> None:
    write_layer(
        folder,
        {"quant_method": "gptq", "bits": 4, "group_size": GROUP_SIZE, "sym": True, "desc_act": True},
        qweight=random_array(np.int32, k // 8, n),
        qzeros=np.full((k // GROUP_SIZE, n // 8), 0x77777777, np.int32),
        scales=random_scales(k // GROUP_SIZE, n),
        g_idx=np.random.default_rng(0).permutation(k).astype(np.int32) // GROUP_SIZE,
    )


def write_nf4(folder: Path, n: int, k: int) -> None:
    scales = random_scales(n, k // 64).astype(np.float32) * 8
    w = bl.Weight.from_codes(random_array(np.uint8, n, k) % 16, "nf4", scales, group_size=64)
    bl.save(folder / "model.safetensors", {"w": w})


WRITERS: dict[str, Callable[[Path, int, int], object]] = {
    "int4": write_int4,
    INVARIANT: write_int4,
    "AWQ": write_awq,
    "act-order": write_act_order,
    "NF4": write_nf4,
    **{name: partial(write_random_gguf, name) for name in HALVES},
}


def cold_weights(scheme: str, shape: Shape) -> list[bl.Weight]:
    with tempfile.TemporaryDirectory() as folder:
        WRITERS[scheme](Path(folder), *shape)
        first = bl.load(folder, "cuda")["w"]
        with ThreadPoolExecutor() as threads:
            more = threads.map(lambda _: bl.load(folder, "cuda")["w"], range(copies_for(first.nbytes) - 1))
            return [first, *more]


def measure(shape: Shape, schemes: list[str], ms: list[int], dtype: torch.dtype) -> Iterator[Cell]:
    """A cell's limit is the time of reading the weight, or with many rows cuBLAS's."""
    weights = [cold_weights(scheme, shape) for scheme in schemes]
    values = [torch.from_dlpack(copies[0].dequantize()).to(dtype) for copies in weights]
    dense = [values[0].clone() for _ in range(copies_for(values[0].nbytes))]
    with ThreadPoolExecutor() as threads:  # compiles side by side
        xs = {m: torch.randn(m, shape[1], device="cuda", dtype=dtype) for m in ms}
        cases = list(itertools.product(xs.values(), zip(weights, values, strict=True)))
        for y, (x, (_, matrix)) in zip(
            threads.map(lambda case: bl.matmul(case[0], case[1][0][0]), cases), cases, strict=True
        ):
            expected = (x @ matrix.T).float()
            assert (y - expected).norm() < 0.005 * expected.norm()
    for m, x in xs.items():
        count = None if m <= 256 else 4  # larger ones are bound by arithmetic, whatever the cache holds
        calls: list[Calls] = [
            [partial(bl.matmul, x, w, batch_invariant=scheme == INVARIANT) for w in copies[:count]]
            for scheme, copies in zip(schemes, weights, strict=True)
        ]
        *ours, cublas = microseconds(
            [*calls, [partial(torch.nn.functional.linear, x, w) for w in dense[:count]]], "cuda"
        )
        for scheme, copies, time in zip(schemes, weights, ours, strict=True):
            limit = max(copies[0].nbytes / BANDWIDTH, cublas if m > 256 else 0)
            yield Cell(scheme, shape, m, time, cublas, limit)


def print_means(cells: list[Cell], schemes: list[str], ms: list[int]) -> None:
    print_head("Times cuBLAS: the geometric mean of the shapes, and the worst", "Scheme", *(f"M = {m}" for m in ms))
    for scheme in schemes:
        ratios = [[cell.cublas / cell.ours for cell in cells if (cell.scheme, cell.m) == (scheme, m)] for m in ms]
        print_row(scheme, *(f"{statistics.geometric_mean(each):.2f} ({min(each):.2f})" for each in ratios))


def print_worst(title: str, cells: list[Cell]) -> None:
    print_head(title, "Scheme", "N x K", "M", "Microseconds", "Limit", "cuBLAS")
    for scheme, (n, k), m, ours, cublas, limit in cells:
        print_row(scheme, f"{n} x {k}", str(m), *(f"{time:.1f}" for time in (ours, limit, cublas)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    usual = ["int4", INVARIANT, "AWQ", "act-order", "Q4_0", "Q4_K", "Q6_K", "NF4"]
    parser.add_argument("--schemes", nargs="+", choices=WRITERS, default=usual)
    parser.add_argument("-m", type=int, nargs="+", default=[1, 16, 64, 2048])
    parser.add_argument("--dtype", choices=["float16", "float32"], default="float16", help="of x, and of cuBLAS")
    parser.add_argument("--draw", type=int, help="so many of the models' shapes, in place of five fixed ones")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--configs", type=Path, nargs="+", default=[], help="to draw from, in place of the listed models"
    )
    parser.add_argument("--worst", type=int, default=8, help="how many cells to list")
    options = parser.parse_args()
    pool = [*map(shapes_in, options.configs)] or [layer_shapes(*sizes) for sizes in PUBLISHED.values()]
    shapes = sorted(shape for shape in set().union(*pool) if shape[1] % 256 == 0)
    if options.draw:
        shapes = random.Random(options.seed).sample(shapes, min(options.draw, len(shapes)))
    elif not options.configs:
        shapes = UNTUNED
    print(torch.cuda.get_device_name())
    cells = [
        cell for shape in shapes for cell in measure(shape, options.schemes, options.m, getattr(torch, options.dtype))
    ]
    print_means(cells, options.schemes, options.m)
    print_worst("Furthest from their limits", sorted(cells, key=lambda cell: cell.limit / cell.ours)[: options.worst])
    print_worst("Worst beside cuBLAS", sorted(cells, key=lambda cell: cell.cublas / cell.ours)[: options.worst])


if __name__ == "__main__":
    main()
