"""Joins vLLM's loader, once a model asks for bitlathe. It has no hook for reading a checkpoint's layers whole."""

import functools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from bitlathe import _core
from bitlathe._arrays import DeviceArray
from bitlathe._checkpoint import located, patterns
from bitlathe._vllm import NAME
from bitlathe._vllm._methods import ExpertsMethod, LinearMethod, VocabularyMethod
from bitlathe._vllm._stand_ins import Source
from bitlathe.errors import InvalidValue
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.model_loader import DefaultModelLoader, base_loader

LOAD_FORMATS = ("auto", "hf", "safetensors", "dummy")
# Their `forward` is down_proj(act_fn(gate_up_proj(x))), so the first matmul can apply the activation.
GATED_MLPS = ("LlamaMLP", "MistralMLP", "Qwen2MLP", "Gemma2MLP", "Gemma3MLP")
PACKING_THREADS = 4  # each has more of its own


def method_for(config: Any, layer: Any, name: str) -> Any:
    _wrap_loader()
    load_format = get_current_vllm_config().load_config.load_format
    if load_format not in LOAD_FORMATS:
        raise InvalidValue(f"--load-format is {load_format}, but bitlathe needs one of {', '.join(LOAD_FORMATS)}")
    dummy = config.settings if load_format == "dummy" else None
    if isinstance(layer, LinearBase):
        return LinearMethod(name, dummy)
    if isinstance(layer, VocabParallelEmbedding):
        return VocabularyMethod(name, dummy)
    if isinstance(layer, RoutedExperts):
        return ExpertsMethod(layer.moe_config, name, dummy)
    has_cache_scales = isinstance(layer, Attention) and config.settings.get("kv_cache_scheme")
    return BaseKVCacheMethod(config) if has_cache_scales else None


def _with_stand_ins(tensors: Iterator[tuple[str, Any]], folder: bytes, dtype: Any) -> Iterator[tuple[str, Any]]:
    """The checkpoint as if it were in floats."""
    ignored = patterns(get_current_vllm_config().additional_config.get("bitlathe_ignore"))
    found, biases = _core.quantized_layers(folder, ignored)
    layers = {name: (shape, layer) for name, shape, layer in found}
    if not layers:
        raise InvalidValue("the checkpoint has no quantized layers; make one with `bitlathe quantize MODEL -o OUT`")
    for name, tensor in tensors:
        if not _is_part_of(layers, name):
            yield name, tensor
    for name, _, bias in biases:
        yield name, torch.from_dlpack(DeviceArray(bias))
    for name, (shape, layer) in layers.items():
        yield name + ".weight" * (len(shape) == 2), Source(name, shape, layer, dtype).stand_in()


def _is_part_of(layers: dict[str, Any], name: str) -> bool:
    words = name.split(".")
    is_kept = words[-1] in ("k_scale", "v_scale")
    return not is_kept and any(".".join(words[:end]) in layers for end in range(1, len(words) + 1))


def _fusable_activation(module: Any) -> str | None:
    if type(module).__name__ not in GATED_MLPS or module.gate_up_proj.bias is not None:
        return None
    kind = type(module.act_fn).__name__, getattr(module.act_fn, "approximate", None)
    return {("SiluAndMul", None): "silu", ("GeluAndMul", "tanh"): "gelu_tanh"}.get(kind)


def _pack_linears(model: Any, may_fuse: bool) -> list[Any]:
    """Tied layers have one target, and so get one matrix."""
    mlps = {mlp.gate_up_proj: mlp for mlp in model.modules() if may_fuse and _fusable_activation(mlp)}
    layers = [each for each in model.modules() if isinstance(getattr(each, "quant_method", None), LinearMethod)]
    with ThreadPoolExecutor(PACKING_THREADS) as threads:
        packing = {
            target: threads.submit(layer.quant_method.pack, layer, target, _fusable_activation(mlps.get(layer)))
            for target, layer in {layer.weight.owner: layer for layer in layers}.items()
        }
    matrices = [packing[layer.weight.owner].result() for layer in layers]
    for layer, matrix in zip(layers, matrices, strict=True):
        layer.quant_method.install(layer, matrix)
        if matrix is not None and matrix.activation:
            mlps[layer].act_fn = torch.nn.Identity()
    return [matrix for matrix in matrices if matrix is not None]


def _pack(model: Any, dtype: Any) -> None:
    config = get_current_vllm_config()
    packed = _pack_linears(model, may_fuse=config.lora_config is None)
    for layer in model.modules():
        if isinstance(layer, RoutedExperts) and isinstance(layer.quant_method, ExpertsMethod):
            layer.quant_method.install(layer)
            packed.append(layer.quant_method)
    for each in packed:  # or a request would wait for a kernel
        each.warm_up(config.scheduler_config.max_num_batched_tokens, dtype)


@functools.cache
def _wrap_loader() -> None:
    get_all_weights, finish = DefaultModelLoader.get_all_weights, base_loader.process_weights_after_loading

    def get_stand_ins(loader: Any, model_config: Any, model: Any) -> Any:
        tensors = get_all_weights(loader, model_config, model)
        if model_config.quantization != NAME:
            return tensors
        folder = located(model_config.model, revision=model_config.revision, cache_dir=loader.load_config.download_dir)
        return _with_stand_ins(tensors, folder, model_config.dtype)

    def pack_and_finish(model: Any, model_config: Any, *rest: Any, **named: Any) -> None:
        if model_config.quantization == NAME:
            _pack(model, model_config.dtype)
        finish(model, model_config, *rest, **named)

    DefaultModelLoader.get_all_weights, base_loader.process_weights_after_loading = get_stand_ins, pack_and_finish
