"""Makes transformers and PEFT count, tie, resize and train quantized layers. They know only parameters."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from bitlathe._weight import Weight
from bitlathe.nn._packed import Packed, has_packed_layers


def _weights_in(model: Any, left_out: Any = ()) -> set[Weight]:
    layers = [module for module in model.modules() if isinstance(module, Packed)]
    return {layer.packed for layer in layers} - {layer.packed for layer in layers if isinstance(layer, left_out)}


def num_parameters(original: Any, model: Any, only_trainable: bool = False, exclude_embeddings: bool = False) -> int:
    weights = () if only_trainable else _weights_in(model, torch.nn.Embedding if exclude_embeddings else ())
    return int(original(model, only_trainable, exclude_embeddings) + sum(math.prod(each.shape) for each in weights))


def get_memory_footprint(original: Any, model: Any, *values: Any, **named: Any) -> int:
    return int(original(model, *values, **named) + sum(weight.nbytes for weight in _weights_in(model)))


def get_expanded_tied_weights_keys(original: Any, model: Any, *values: Any, **named: Any) -> Any:
    """A quantized layer keeps the weight that it has, where `tie_weights` would bring the floats back."""
    packed = {f"{name}.weight" for name, own in model.named_modules(remove_duplicate=False) if isinstance(own, Packed)}
    if not packed:
        return original(model, *values, **named)
    return {target: source for target, source in model.all_tied_weights_keys.items() if not {target, source} & packed}


def resize_token_embeddings(original: Any, model: Any, *values: Any, **named: Any) -> Any:
    """Both ends go back to floats, as new rows are there to be trained."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    ends = [end for end in (embedding, head) if isinstance(end, Packed)]
    if not ends or all(value is None for value in (*values[:2], *map(named.get, SIZE_ARGUMENTS))):
        return original(model, *values, **named)
    are_tied = len(ends) == 2 and embedding.weight is head.weight
    for weight in [end.weight for end in ends]:
        weight.requires_grad_()
    result = original(model, *values, **named)
    if are_tied:
        model.get_output_embeddings().weight = result.weight
        model.config.get_text_config().tie_word_embeddings = True
        names = {module: f"{name}.weight" for name, module in model.named_modules()}
        model.all_tied_weights_keys[names[model.get_output_embeddings()]] = names[result]
    return result


SIZE_ARGUMENTS = ("new_num_tokens", "pad_to_multiple_of")


def _wrapped(method: Callable[..., Any], original: Any) -> Any:
    return functools.wraps(original)(lambda *values, **named: method(original, *values, **named))


class _HasQuantizedLayers:
    def __get__(self, model: Any, _: Any) -> bool:
        return model is not None and has_packed_layers(model)


def train_saved_modules(original: Any, wrapper: Any, adapter_name: str, *values: Any, **named: Any) -> None:
    """PEFT trains a copy of each of its `modules_to_save`, which needs parameters."""
    original(wrapper, adapter_name, *values, **named)
    for layer in wrapper.modules_to_save[adapter_name].modules():
        if isinstance(layer, Packed):
            layer.weight._values.unpack().requires_grad_(adapter_name in wrapper.active_adapters)


def wrap_peft(wrapper: Any) -> None:
    wrapper.update = _wrapped(train_saved_modules, wrapper.update)


def wrap_methods(models: Any) -> None:
    # The one flag by which PEFT's prepare_model_for_kbit_training leaves dtypes alone and checkpoints activations.
    models.hqq_quantized = _HasQuantizedLayers()
    for method in (num_parameters, get_memory_footprint, get_expanded_tied_weights_keys, resize_token_embeddings):
        setattr(models, method.__name__, _wrapped(method, getattr(models, method.__name__)))
