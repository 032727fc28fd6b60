"""A checkpoint as a model of transformers. Its parameters take no memory until the checkpoint's take their places."""

import json
import os
import threading
from functools import partial
from typing import Any

import torch
from bitlathe import _core
from bitlathe._arrays import device_name, dtype_name
from bitlathe._checkpoint import AnyPath, Patterns, Size, is_url, located, opened, patterns
from bitlathe.errors import InvalidType, InvalidValue
from bitlathe.nn._placing import fill, torch_tensors
from bitlathe.nn._tensor import torch_device_of

FLOATS = ("float32", "float16", "bfloat16")
HUB_OPTIONS = ("revision", "token", "cache_dir", "local_files_only", "force_download")
IMPLEMENTATIONS = ("attn_implementation", "experts_implementation")
IDLE_OPTIONS = ("low_cpu_mem_usage", "trust_remote_code", "use_safetensors", "weights_only")  # they change nothing here


def _with_infinities(fields: dict[str, Any]) -> Any:
    return float(fields["__float__"]) if list(fields) == ["__float__"] else fields


def _without_memory(thread: int, module: Any, name: str, parameter: Any) -> Any:
    """PyTorch calls it in every thread."""
    if parameter.is_meta or thread != threading.get_ident():
        return None
    return torch.nn.Parameter(parameter.to("meta"), parameter.requires_grad)


def _empty_model(text: str, dtype: str, device: Any, options: dict[str, Any]) -> Any:
    import transformers

    settings = json.loads(text, object_hook=_with_infinities)
    settings.pop("transformers_weights", None)
    for scope in (settings, settings.get("text_config") or {}):
        scope.pop("quantization_config", None)
        scope.pop("compression_config", None)
    if settings.get("model_type") not in transformers.CONFIG_MAPPING:
        raise ValueError(f"it has no model_type {settings.get('model_type')!r}")
    config = transformers.CONFIG_MAPPING[settings["model_type"]].from_dict(settings)
    implementations = {name: options.pop(name) for name in IMPLEMENTATIONS if name in options}
    for name, value in options.items():
        if not hasattr(config, name):
            raise InvalidType(f"{name!r} is neither an option of from_pretrained nor a setting of this model's config")
        setattr(config, name, value)
    if dtype not in FLOATS:
        dtype = "float32" if device.type == "cpu" else "float16" if config.dtype == torch.float16 else "bfloat16"
    kind = getattr(transformers, (config.architectures or [""])[0], None)
    build = kind._from_config if kind else transformers.AutoModelForCausalLM.from_config
    hook = partial(_without_memory, threading.get_ident())
    with torch.nn.modules.module.register_module_parameter_registration_hook(hook):
        return build(config, dtype=getattr(torch, dtype), **implementations)


def _set_generation(model: Any, text: bytes | None, config: str) -> None:
    """From generation_config.json, or else from config.json, where older models have these settings."""
    import transformers

    if not model.can_generate():
        return
    try:
        if text is None:
            model.generation_config = transformers.GenerationConfig.from_model_config(json.loads(config))
        else:
            model.generation_config = transformers.GenerationConfig.from_dict(json.loads(text))
    except (ValueError, TypeError) as error:
        raise InvalidValue(f"{'config.json' if text is None else 'generation_config.json'}: {error}") from None


def _with_ordinal(device: Any) -> Any:
    """To PyTorch, "cuda" is its current card."""
    if isinstance(device, str) and device.strip().lower() in ("cuda", "hip") and torch.cuda.is_available():
        return f"{device.strip()}:{torch.cuda.current_device()}"
    return device


def _device_in(device_map: Any) -> Any:
    places = set(device_map.values()) if isinstance(device_map, dict) else {device_map}
    if len(places) != 1:
        raise InvalidValue(f"device_map is {device_map!r}, but must name one device; memory_limit offloads weights")
    if (place := places.pop()) in ("auto", "balanced", "balanced_low_0", "sequential"):
        return "cuda" if torch.cuda.is_available() else "cpu"
    return f"cuda:{place}" if isinstance(place, int) else place


def from_pretrained(
    path: AnyPath,
    device: Any = "cpu",
    dtype: Any = None,
    *,
    activations: str | None = None,
    memory_limit: Size = None,
    host_limit: Size = None,
    disk_limit: Size = None,
    ignore: Patterns = (),
    packed_embeddings: bool = True,
    **options: Any,
) -> Any:
    """A model of transformers, in evaluation mode, from a folder, a GGUF file or a name on the hub.

    Quantized layers keep their codes. `dtype` is that of the rest: by default float32 on the CPU, and on a GPU float16
    if the config says so, else bfloat16. The limits and `ignore` are those of `bl.load`. Without
    `packed_embeddings` a quantized token embedding is decoded. `options` are those of transformers.
    """
    options = {name: value for name, value in options.items() if name not in IDLE_OPTIONS}
    dtype, quantization = options.pop("torch_dtype", dtype), options.pop("quantization_config", None)
    if (device_map := options.pop("device_map", None)) is not None:
        device = _device_in(device_map)
    if quantization is not None and getattr(quantization, "quant_method", None) != "bitlathe":
        raise InvalidType(f"quantization_config must be a bl.nn.Config, not {type(quantization).__name__}")
    hub, subfolder = {name: options.pop(name) for name in HUB_OPTIONS if name in options}, options.pop("subfolder", "")
    if is_url(path) and (hub or subfolder):
        raise InvalidValue("a URL takes neither a subfolder nor the hub's options")
    if (floats := "auto" if dtype is None else dtype_name(dtype)) not in (*FLOATS, "auto"):
        raise InvalidType(f"dtype is {dtype!r} but must be float32, float16, bfloat16 or None")
    _core.check_activations(activations)
    name, ignore = _with_ordinal(device_name(device)), patterns(ignore)
    source = path if is_url(path) else located(path, subfolder=subfolder, **hub)
    with opened(source, name, (memory_limit, host_limit, disk_limit), ignore, True) as (found, settings, held):
        tensors = torch_tensors(held)
        file = (found if found.is_dir() else found.parent) / "generation_config.json"
        generation = file.read_bytes() if file.is_file() and found.suffix.lower() != ".gguf" else None
    del held
    shown = found if found.exists() else os.fsdecode(path)
    where = torch_device_of(name.strip().lower())
    try:
        model = _empty_model(settings, floats, where, options)
    except (ImportError, InvalidType):
        raise
    except Exception as error:  # each model checks its config in its own way, or not at all
        raise InvalidValue(
            f"transformers cannot build the config of '{shown}': {type(error).__name__}: {error}"
        ) from error
    try:
        fill(model, tensors, where, activations, ignore, packed_embeddings)
        _set_generation(model, generation, settings)
    except InvalidValue as error:
        raise InvalidValue(f"'{shown}': {error}") from None
    if quantization is not None:
        quantization.apply_to(model, activations)
    model.config.name_or_path = model.name_or_path = os.fsdecode(path)
    return model.to(where).eval()
