"""Puts a checkpoint's tensors into a model of transformers whose parameters are still on the meta device."""

import copy
import re
import warnings
from typing import Any

import torch
from bitlathe import _core
from bitlathe._arrays import DeviceArray
from bitlathe._operators import dense
from bitlathe._weight import Weight
from bitlathe.errors import InvalidValue
from bitlathe.nn._embedding import Embedding, looks_up_rows
from bitlathe.nn._experts import STACKS, Experts, holds_experts
from bitlathe.nn._packed import Packed
from bitlathe.nn._quantize import linear_for, matrix_of

# Static scales of the cache, which stays in floats here, and constants that old files hold.
UNUSED = r"\.([qkv]|kv|prob)_(scale|zero_point)$|\._?amax$|\.(inv_freq|position_ids|attn\.bias|masked_bias)$"
# Those of activations. One number only sets how they would be rounded, but one for each column may smooth them.
UNUSED_IF_ONE_NUMBER = r"\.(input|output|activation)_(global_)?(scale|zero_point|scale_ub)$"


class DividedActivation(torch.nn.Module):  # type: ignore[misc]
    """AWQ divides some models' activations by what it has multiplied the next layer's columns with."""

    def __init__(self, activation: Any, scales: Any) -> None:
        super().__init__()
        self.activation, self.scales = activation, torch.nn.Parameter(scales, requires_grad=False)

    def forward(self, x: Any) -> Any:
        return self.activation(x) / self.scales.to(x.dtype)


def torch_tensors(held: Any) -> dict[str, Any]:
    """Of those that the core has loaded."""
    return {
        name: Weight._holding(handle) if is_weight else torch.from_dlpack(DeviceArray(handle))
        for name, is_weight, handle in held
    }


def _convert(tensors: dict[str, Any], model: Any) -> None:
    """By transformers' converters, which turn, cut or join the floats that do not fit the model as they are."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

    mapping, places = get_model_conversion_mapping(model), model.state_dict()
    renamings, converters = (
        [each for each in mapping if isinstance(each, kind)] for kind in (WeightRenaming, WeightConverter)
    )
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    started: dict[str, Any] = {}
    for name in sorted(tensors, key=dot_natural_key):
        target, pattern = rename_source_key(name, renamings, converters, model.base_model_prefix, places)
        fits = name in places and places[name].shape == tensors[name].shape
        if pattern is not None and target in places and not fits and not isinstance(tensors[name], Weight):
            started.setdefault(target, copy.deepcopy(by_pattern[pattern])).add_tensor(
                target, name, pattern, tensors.pop(name)
            )
    for target, converter in started.items():
        try:
            converted = converter.convert(target, model=model, config=model.config)
        except Exception as error:  # each operation fails in its own way
            raise InvalidValue(f"the file's tensors do not make {target!r}: {error}") from error
        tensors.update({name: value[0] if isinstance(value, list) else value for name, value in converted.items()})


def rename(tensors: dict[str, Any], model: Any) -> None:
    """To the names of the model's parameters, so a quantized layer's gets its ".weight" back."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming, rename_source_key

    renamings = [each for each in get_model_conversion_mapping(model) if isinstance(each, WeightRenaming)]
    places, renamed = model.state_dict(), {}
    for name, tensor in tensors.items():
        full = f"{name}.weight" if isinstance(tensor, Weight) else name
        found = [rename_source_key(each, renamings, [], model.base_model_prefix, places)[0] for each in (full, name)]
        renamed[next((each for each in (full, *found) if each in places), found[0])] = tensor
    tensors.clear()
    tensors.update(renamed)


def _check_shape(name: str, given: Any, wanted: Any) -> None:
    if tuple(given.shape) != tuple(wanted.shape):
        raise InvalidValue(f"{name!r} has shape {list(given.shape)}, but the config calls for {list(wanted.shape)}")


def _set_embeddings(model: Any, tensors: dict[str, Any]) -> None:
    """That of the tokens, wherever it stands. Models read the others, such as of positions, as tensors."""
    try:
        of_tokens = model.get_input_embeddings()
    except NotImplementedError:
        return
    modules = dict(model.named_modules(remove_duplicate=False))
    weights = [tensors.get(f"{name}.weight") for name, module in modules.items() if module is of_tokens]
    for name, module in modules.items():
        weight = tensors.get(key := f"{name}.weight")
        if isinstance(weight, Weight) and any(weight is one for one in weights) and looks_up_rows(module):
            _check_shape(key, weight, module.weight)
            scale = getattr(module, "embed_scale", None)
            model.set_submodule(name, Embedding(tensors.pop(key), module.weight.dtype, scale, module.padding_idx))
            for pair in [pair for pair in model.all_tied_weights_keys.items() if key in pair]:
                _untie(model, pair[0])


def _untie(model: Any, target: str) -> None:
    # T5 and its like read this setting to scale their output, too.
    if model.all_tied_weights_keys.pop(target, None) and not model.config.is_encoder_decoder:
        model.config.get_text_config().tie_word_embeddings = False


def _set_tensors(model: Any, tensors: dict[str, Any], device: Any) -> None:
    """All but those of the layers that stay quantized. Any other weight is decoded."""
    in_float32 = model._keep_in_fp32_modules_strict | (
        model._keep_in_fp32_modules if model.dtype == torch.float16 else set()
    )
    for name, place in model.state_dict(keep_vars=True).items():
        owner, _, attribute = name.rpartition(".")
        module, tensor = model.get_submodule(owner), tensors.get(name)
        stays = isinstance(tensor, Weight) and (holds_experts(module) or matrix_of(module) is not None)
        if tensor is None or stays:
            continue
        _check_shape(name, tensors.pop(name), place)
        if (
            place.is_floating_point()
            and not isinstance(tensor, Weight)
            and (tensor.itemsize == 1 or not tensor.is_floating_point())
        ):
            raise InvalidValue(f"{name!r} holds {tensor.dtype} codes, in a format that the config does not name")
        is_wide = place.is_floating_point() and any(re.search(pattern, name) for pattern in in_float32)
        like = torch.empty(0, dtype=torch.float32 if is_wide else place.dtype, device=device)
        values = dense(tensor, like) if isinstance(tensor, Weight) else tensor.to(like)
        is_parameter = isinstance(place, torch.nn.Parameter)
        setattr(module, attribute, torch.nn.Parameter(values, place.requires_grad) if is_parameter else values)


def _tie(model: Any) -> None:
    for pair in model.all_tied_weights_keys.items():
        for target, source in (pair, pair[::-1]):
            if model.get_parameter(target).is_meta and not model.get_parameter(source).is_meta:
                owner, _, attribute = target.rpartition(".")
                setattr(model.get_submodule(owner), attribute, model.get_parameter(source))


def _separate(model: Any) -> None:
    """What is still tied, such as a bias, would be left out of a file whose config says that nothing is."""
    for target in list(model.all_tied_weights_keys):
        owner, _, attribute = target.rpartition(".")
        setattr(model.get_submodule(owner), attribute, copy.deepcopy(model.get_parameter(target)))
        del model.all_tied_weights_keys[target]


def _set_weights(model: Any, tensors: dict[str, Any], activations: str | None) -> None:
    for name, module in list(model.named_modules()):
        if isinstance(tensors.get(f"{name}.weight"), Weight):
            _check_shape(name, tensors[f"{name}.weight"], matrix_of(module))
            if module.bias is not None and module.bias.is_meta:
                raise InvalidValue(f"'{name}.bias' is missing")
            model.set_submodule(name, linear_for(module, tensors.pop(f"{name}.weight"), activations))
            _untie(model, f"{name}.weight")
        elif holds_experts(module) and any(found := [f"{name}.{stack}" in tensors for stack in STACKS]):
            if not all(found):
                raise InvalidValue(
                    f"the experts of {name!r} must all be there, and be quantized in all their projections or in none"
                )
            try:
                model.set_submodule(
                    name, Experts(module, [tensors.pop(f"{name}.{each}") for each in STACKS], activations)
                )
            except InvalidValue as error:
                raise InvalidValue(f"in {name!r}, {error}") from None


def _share_weights(model: Any) -> None:
    """So that a write to one reaches all, as with tied parameters."""
    first: dict[Weight, Any] = {}
    for module in model.modules():
        if isinstance(module, Packed):
            module.weight = first.setdefault(module.packed, module.weight)


def _set_extras(model: Any, tensors: dict[str, Any]) -> None:
    """What quantized checkpoints add to a model. Each stays in its `state_dict`."""
    if (slowdowns := tensors.pop("rope_freqs.weight", None)) is not None:  # GGUF's form of Llama 3's scaled positions
        _check_shape("rope_freqs.weight", slowdowns, model.model.rotary_emb.inv_freq)
        model.model.rotary_emb.inv_freq /= slowdowns.cpu()
        model.rope_freqs = torch.nn.Module()
        model.rope_freqs.register_buffer("weight", slowdowns)
    for name, module in list(model.named_modules()):
        scales = tensors.get(f"{name}.scales")
        if name.endswith((".act", ".gelu_impl")) and getattr(scales, "ndim", 0) == 1:
            model.set_submodule(name, DividedActivation(module, tensors.pop(f"{name}.scales")))


def _changes_the_model(name: str, model: Any) -> bool:
    """Whether a tensor with no place lies in a quantized layer or the model's blocks, as no other task's head does."""
    module = model
    for key in name.split("."):
        if isinstance(module, Packed | Experts | torch.nn.ModuleList):
            return True
        if (module := module._modules.get(key)) is None:
            break
    return False


def _compute_tables(model: Any) -> None:
    """Those that a model leaves out of its files, such as sines of positions."""
    for name in model._keys_to_ignore_on_save or ():
        module = model.get_submodule(name.rpartition(".")[0])
        if all(parameter.is_meta for parameter in module.parameters()):
            model._init_weights(module.to_empty(device="cpu"))


def _check_complete(model: Any, left: dict[str, Any], ignore: tuple[str, ...]) -> None:
    if missing := [name for name, parameter in model.named_parameters() if parameter.is_meta]:
        if ".experts." in missing[0] and any(".experts." in name for name in left):
            raise InvalidValue(f"the file's experts do not make {missing[0]!r}; only gated ones are supported")
        raise InvalidValue(f"{missing[0]!r} is missing" + f", and {len(missing) - 1} more" * (len(missing) > 1))
    unused = "|".join([UNUSED, *(model._keys_to_ignore_on_load_unexpected or ())])

    def is_harmless(name: str, tensor: Any) -> bool:
        if re.search(UNUSED_IF_ONE_NUMBER, name):
            return bool(tensor.numel() == 1)
        # GPTQ's writers give every layer a bias, of zeros if it has none.
        return bool(re.search(unused, name) or (name.endswith(".bias") and not tensor.any()))

    names = [name for name in left if not (is_harmless(name, left[name]) or _core.matches_any(name, ignore))]
    if harmful := [name for name in names if _changes_the_model(name, model)]:
        raise InvalidValue(
            f"{harmful[0]!r} has no place in the model that the config describes; `ignore` can leave it out"
        )
    if names:
        warnings.warn(f"{type(model).__name__} does not use {names[0]!r} ({len(names)} in all)", stacklevel=4)


def fill(
    model: Any,
    tensors: dict[str, Any],
    device: Any,
    activations: str | None,
    ignore: tuple[str, ...],
    packs_embeddings: bool,
) -> None:
    """Empties `tensors`, so that each is freed once it has been converted."""
    _convert(tensors, model)
    rename(tensors, model)
    for target, source in model.all_tied_weights_keys.items():  # an output layer gains from the embedding's codes
        if isinstance(tensors.get(source), Weight):
            tensors.setdefault(target, tensors[source])
    if packs_embeddings:
        _set_embeddings(model, tensors)
    _set_tensors(model, tensors, device)
    _tie(model)
    _set_weights(model, tensors, activations)
    _share_weights(model)
    if not getattr(model.config.get_text_config(), "tie_word_embeddings", True):
        _separate(model)
    _set_extras(model, tensors)
    _compute_tables(model)
    _check_complete(model, tensors, ignore)
