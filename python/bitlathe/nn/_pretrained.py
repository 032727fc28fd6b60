"""A checkpoint as a model of transformers. Its parameters take no memory until the checkpoint's take their places."""

import json
import os
import re
import warnings
from pathlib import Path
from typing import Any

import torch
from bitlathe import _core
from bitlathe._arrays import DeviceArray, device_name
from bitlathe._checkpoint import AnyPath, located
from bitlathe._operators import dense
from bitlathe._weight import Weight
from bitlathe.errors import InvalidValue
from bitlathe.nn._experts import STACKS, Experts, holds_experts
from bitlathe.nn._linear import Linear
from bitlathe.nn._packed import Packed, torch_device_of
from bitlathe.nn._quantize import matrix_of

# Static scales of activations and of the cache, which stay in floats here, and constants that old files hold.
UNUSED = (
    r"\.((input|output|activation|[qkv]|kv|prob)_(global_)?(scale|zero_point|scale_ub)|_?amax)$"
    r"|\.(inv_freq|position_ids|attn\.bias|masked_bias)$"
)


def _empty_model(settings: dict[str, Any], dtype: Any, device: Any) -> Any:
    import transformers

    for scope in (settings, settings.get("text_config") or {}):
        scope.pop("quantization_config", None)
        scope.pop("compression_config", None)
    if settings.get("model_type") not in transformers.CONFIG_MAPPING:
        raise InvalidValue(f"its model_type is {settings.get('model_type')!r}, which transformers does not have")
    config = transformers.CONFIG_MAPPING[settings["model_type"]].from_dict(settings)
    if dtype is None:
        dtype = (
            torch.float32
            if device.type == "cpu"
            else torch.float16
            if config.dtype == torch.float16
            else torch.bfloat16
        )
    kind = getattr(transformers, (config.architectures or [""])[0], None)

    def without_memory(module: Any, name: str, parameter: Any) -> Any:
        return None if parameter.is_meta else torch.nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with torch.nn.modules.module.register_module_parameter_registration_hook(without_memory):
        return (kind._from_config if kind else transformers.AutoModelForCausalLM.from_config)(config, dtype=dtype)


def _renamed(tensors: dict[str, Any], model: Any) -> dict[str, Any]:
    """Under the names of the model's parameters, so a quantized layer's gets its ".weight" back."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming, rename_source_key

    renamings = [each for each in get_model_conversion_mapping(model) if isinstance(each, WeightRenaming)]
    places, renamed = model.state_dict(), {}
    for name, tensor in tensors.items():
        full = f"{name}.weight" if isinstance(tensor, Weight) else name
        found = [rename_source_key(each, renamings, [], model.base_model_prefix, places)[0] for each in (full, name)]
        renamed[next((each for each in (full, *found) if each in places), found[0])] = tensor
    return renamed


def _check_shape(name: str, given: Any, wanted: Any) -> None:
    if tuple(given.shape) != tuple(wanted.shape):
        raise InvalidValue(f"{name!r} has shape {list(given.shape)}, but the config calls for {list(wanted.shape)}")


def _set_tensors(model: Any, tensors: dict[str, Any], device: Any) -> None:
    """All but those of the layers that stay quantized. A quantized embedding is decoded."""
    for name, place in model.state_dict(keep_vars=True).items():
        owner, _, attribute = name.rpartition(".")
        module, tensor = model.get_submodule(owner), tensors.get(name)
        stays = isinstance(tensor, Weight) and (holds_experts(module) or matrix_of(module) is not None)
        if tensor is None or stays:
            continue
        _check_shape(name, tensors.pop(name), place)
        like = torch.empty(0, dtype=place.dtype, device=device)
        values = dense(tensor, like) if isinstance(tensor, Weight) else tensor.to(like)
        is_parameter = isinstance(place, torch.nn.Parameter)
        setattr(module, attribute, torch.nn.Parameter(values, place.requires_grad) if is_parameter else values)


def _tie(model: Any) -> None:
    for pair in model.all_tied_weights_keys.items():
        for target, source in (pair, pair[::-1]):
            if model.get_parameter(target).is_meta and not model.get_parameter(source).is_meta:
                owner, _, attribute = target.rpartition(".")
                setattr(model.get_submodule(owner), attribute, model.get_parameter(source))


def _set_weights(model: Any, tensors: dict[str, Any], activations: str | None) -> None:
    for name, module in list(model.named_modules()):
        if isinstance(tensors.get(f"{name}.weight"), Weight):
            _check_shape(name, tensors[f"{name}.weight"], matrix_of(module))
            if module.bias is not None and module.bias.is_meta:
                raise InvalidValue(f"'{name}.bias' is missing")
            model.set_submodule(name, Linear(tensors.pop(f"{name}.weight"), module.bias, activations))
            if model.all_tied_weights_keys.pop(f"{name}.weight", None):
                model.config.get_text_config().tie_word_embeddings = False
        elif holds_experts(module) and all(f"{name}.{stack}" in tensors for stack in STACKS):
            try:
                model.set_submodule(
                    name, Experts(module, [tensors.pop(f"{name}.{each}") for each in STACKS], activations)
                )
            except InvalidValue as error:
                raise InvalidValue(f"in {name!r}, {error}") from None


def _changes_the_model(name: str, model: Any) -> bool:
    """Whether a tensor with no place belongs to a quantized layer, or to a layer past the config's last."""
    module = model
    for key in name.split("."):
        if key not in module._modules:
            return isinstance(module, Packed | Experts | torch.nn.ModuleList)
        module = module._modules[key]
    return False


def _check_complete(model: Any, left: dict[str, Any]) -> None:
    if missing := [name for name, parameter in model.named_parameters() if parameter.is_meta]:
        raise InvalidValue(f"{missing[0]!r} is missing; {len(missing)} tensors that the config calls for are")
    unused = "|".join([UNUSED, *(model._keys_to_ignore_on_load_unexpected or ())])
    # GPTQ's writers give every layer a bias, of zeros if it has none.
    names = [name for name in left if not re.search(unused, name) and (not name.endswith(".bias") or left[name].any())]
    if harmful := [name for name in names if _changes_the_model(name, model)]:
        raise InvalidValue(f"{harmful[0]!r} has no place in the model that the config describes")
    if names:
        warnings.warn(f"{type(model).__name__} does not use {len(names)} tensors, such as {names[0]!r}", stacklevel=4)


def _fill(model: Any, tensors: dict[str, Any], device: Any, activations: str | None) -> None:
    slowdowns = tensors.pop("rope_freqs.weight", None)  # how GGUF stores Llama 3's scaling of positions
    if slowdowns is not None:
        _check_shape("rope_freqs.weight", slowdowns, model.model.rotary_emb.inv_freq)
        model.model.rotary_emb.inv_freq /= slowdowns.cpu()
    for target, source in model.all_tied_weights_keys.items():  # an output layer gains from the embedding's codes
        if isinstance(tensors.get(source), Weight):
            tensors.setdefault(target, tensors[source])
    _set_tensors(model, tensors, device)
    _tie(model)
    _set_weights(model, tensors, activations)
    _check_complete(model, tensors)


def _set_generation(model: Any, file: Path) -> None:
    import transformers

    if model.can_generate() and file.is_file():
        try:
            model.generation_config = transformers.GenerationConfig.from_dict(json.loads(file.read_bytes()))
        except (ValueError, TypeError) as error:
            raise InvalidValue(f"{file.name}: {error}") from None


def from_pretrained(path: AnyPath, device: Any = "cpu", dtype: Any = None, *, activations: str | None = None) -> Any:
    """A model of transformers, in evaluation mode, from a folder, a GGUF file or a name on the hub.

    Quantized layers keep their codes. `dtype` is that of the rest: by default float32 on the CPU, and on a GPU float16
    if the config says so, else bfloat16.
    """
    found, name = located(path), device_name(device)
    settings, held = _core.load_model(found, name)
    tensors = {
        key: Weight._holding(own) if is_weight else torch.from_dlpack(DeviceArray(own)) for key, is_weight, own in held
    }
    del held
    where, settings_found = torch_device_of(name.strip().lower()), json.loads(settings)
    try:
        model = _empty_model(settings_found, dtype, where)
        tensors = _renamed(tensors, model)
        _fill(model, tensors, where, activations)
        _set_generation(model, Path(os.fsdecode(found), "generation_config.json"))
    except InvalidValue as error:
        raise InvalidValue(f"{os.fsdecode(found)!r}: {error}") from None
    model.config.name_or_path = model.name_or_path = os.fsdecode(path)
    return model.to(where).eval()
