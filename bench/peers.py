"""Other libraries' matmuls by symmetric int4 weights in groups of 128.

Each function takes `codes`, uint8 [N, K], and `scales`, [N, K / 128] in x's dtype, which stand for the weight
(code - 8) * scale. It imports its library only when called: `pip install vllm humming-kernels gemlite`.
"""

import ast
import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

GROUP_SIZE = 128

Matmul = Callable[..., Tensor]  # of x, then the parts of a weight


@dataclass
class Packed:
    """A weight as one library wants it."""

    parts: tuple[Any, ...]
    settings: Callable[[int], dict[str, Matmul]]  # the ways to multiply M rows of x that are worth timing, by name
    copy: Callable[[Any], Any] = torch.clone  # of a part


class Unsupported(Exception):
    """The library does not offer this case."""


def words_of(codes: Tensor) -> Tensor:
    """int32 [N, K / 8], with the first of eight codes in the lowest bits."""
    return (codes[:, 0::2] | codes[:, 1::2] << 4).view(torch.int32)


def tinygemm(codes: Tensor, scales: Tensor) -> Packed:
    if scales.dtype != torch.bfloat16:
        raise Unsupported("it takes bfloat16 only")
    weight = torch._convert_weight_to_int4pack(codes[:, 0::2] << 4 | codes[:, 1::2], 8)
    scales_and_offsets = torch.stack([scales.T, torch.zeros_like(scales.T)], dim=2).contiguous()

    def matmul(x: Tensor, weight: Tensor, scales_and_offsets: Tensor) -> Tensor:
        return torch._weight_int4pack_mm(x, weight, GROUP_SIZE, scales_and_offsets)

    return Packed((weight, scales_and_offsets), lambda m: {"8 inner tiles": matmul})


def marlin(codes: Tensor, scales: Tensor) -> Packed:
    """With each of its three ways to add up partial sums. The calls are those of vLLM 0.35."""
    from vllm import _custom_ops as ops
    from vllm.model_executor.layers.quantization.utils import marlin_utils
    from vllm.scalar_type import scalar_types

    n, k = codes.shape
    weight = ops.gptq_marlin_repack(words_of(codes).T.contiguous(), size_k=k, size_n=n, num_bits=4)
    scales = marlin_utils.marlin_permute_scales(scales.T.contiguous(), k, n, GROUP_SIZE)
    locks = marlin_utils.marlin_make_workspace_new(codes.device, marlin_utils.MARLIN_MAX_BLOCKS_PER_SM)

    def matmul(x: Tensor, weight: Tensor, scales: Tensor, **sums: bool) -> Tensor:
        return ops.marlin_gemm(
            x, None, weight, None, scales, None, None, locks, scalar_types.uint4b8, len(x), n, k, **sums
        )

    settings: dict[str, Matmul] = {
        "float32 reduction": partial(matmul, use_fp32_reduce=True),
        "16-bit reduction": partial(matmul, use_fp32_reduce=False),
        "atomic reduction": partial(matmul, use_atomic_add=True),
    }
    return Packed((weight, scales), lambda m: settings)


def machete(codes: Tensor, scales: Tensor) -> Packed:
    """With the schedule that it picks, and with every other that it has."""
    from vllm import _custom_ops as ops
    from vllm.scalar_type import scalar_types

    kind, dtype = scalar_types.uint4b8, scales.dtype
    weight = ops.machete_prepack_B(words_of(codes).T, dtype, kind, dtype)  # it wants K to be the contiguous axis

    def matmul(x: Tensor, weight: Tensor, scales: Tensor, schedule: str | None) -> Tensor:
        return ops.machete_mm(x, weight, kind, b_group_scales=scales, b_group_size=GROUP_SIZE, schedule=schedule)

    schedules = [None, *ops.machete_supported_schedules(dtype, kind, dtype)]
    settings: dict[str, Matmul] = {name or "heuristic": partial(matmul, schedule=name) for name in schedules}
    return Packed((weight, scales.T.contiguous()), lambda m: settings)


def humming(codes: Tensor, scales: Tensor) -> Packed:
    """With the kernel that it picks, with and without dependent launch, which its H100 heuristics leave off."""
    from humming.forward import humming_forward  # type: ignore[import-not-found]
    from humming.layer import HummingLayer  # type: ignore[import-not-found]
    from humming.tune import get_heuristics_config  # type: ignore[import-not-found]

    with codes.device:
        layer = HummingLayer(*codes.shape, {"dtype": "uint4", "group_size": GROUP_SIZE}, torch_dtype=scales.dtype)
    layer.load_from_tensors({"weight": words_of(codes), "weight_scale": scales})
    layer.transform()

    def matmul(x: Tensor, weight: Tensor, scales: Tensor, tuning: dict[str, Any]) -> Tensor:
        return humming_forward(layer.humming_config, x, weight, scales, locks=layer.locks, tuning_config=tuning)

    def settings(m: int) -> dict[str, Matmul]:
        chosen = get_heuristics_config(layer.humming_config, shape_m=m)  # or it compiles the kernels of every M
        return {
            "heuristic": partial(matmul, tuning=chosen),
            "heuristic, dependent launch": partial(matmul, tuning=chosen | {"use_pdl": True}),
        }

    return Packed((layer.weight.data, layer.weight_scale.data), settings)


def gemlite(codes: Tensor, scales: Tensor, autotune: bool = False) -> Packed:
    """With the config that it ships for the nearest shape on this card, or with the one that its autotuner finds."""
    from gemlite import core  # type: ignore[import-not-found]

    n, k = codes.shape
    dtype = core.TORCH_TO_DTYPE[scales.dtype]
    layer = core.GemLiteLinear(4, GROUP_SIZE, in_features=k, out_features=n, input_dtype=dtype, output_dtype=dtype)
    layer.pack(codes, scales, zeros=8)
    weight, scales, *constants = (tensor.data for tensor in layer.get_tensor_args())
    file = None if autotune else core.get_default_cache_config()
    shipped = json.loads(Path(file).read_text()) if file else {}
    case = (GROUP_SIZE, 8, 104)  # how its tables end a key: eight codes a word, then 16-bit x with 4-bit weights

    def matmul(x: Tensor, weight: Tensor, scales: Tensor, family: str, pooled: bool = False) -> Tensor:
        core.set_kernel_caching(pooled)
        index = core.GEMLITE_MATMUL_TYPES_MAPPING[family]
        return core.forward_functional(x, None, [weight, scales, *constants], layer.get_meta_args(), index)

    def settings(m: int) -> dict[str, Matmul]:
        family = "GEMV_REVSPLITK" if m == 1 else "GEMM_SPLITK" if m <= 64 else "GEMM"  # as its tables divide M
        rows = core.utils.get_closest_m(m)
        table = {ast.literal_eval(key): config for key, config in shipped.get(family, {}).items()}
        configs = {key[1:3]: config for key, config in table.items() if key[0] == rows and key[3:] == case}
        core.GemLiteLinear.reset_config()
        for kernel in core.GEMLITE_TRITON_MAPPING[family].kernel:
            kernel.cache.clear()
        name = f"{family}, autotuned"
        if configs:
            near = min(configs, key=lambda shape: math.hypot(math.log(shape[0] / n), math.log(shape[1] / k)))
            core.GEMLITE_TRITON_CONFIG_CACHE[family] = {str((rows, n, k, *case)): configs[near]}
            name = f"{family}, config of {near[0]}x{near[1]}"
        plain: dict[str, Matmul] = {name: partial(matmul, family=family)}
        return plain | ({f"{name}, pooled outputs": partial(matmul, family=family, pooled=True)} if m == 1 else {})

    return Packed((weight, scales), settings)


PEERS: dict[str, Callable[[Tensor, Tensor], Packed]] = {
    "tinygemm": tinygemm,
    "marlin": marlin,
    "machete": machete,
    "humming": humming,
    "gemlite": gemlite,
    "gemlite-autotuned": partial(gemlite, autotune=True),
}
