from types import EllipsisType
from typing import Any

import torch
from bitlathe import _core
from bitlathe._checkpoint import Patterns, patterns
from bitlathe._weight import Weight, quantize
from bitlathe.errors import Error, InvalidType
from bitlathe.nn._experts import STACKS, Experts, holds_experts, stack_of
from bitlathe.nn._hooks import check_replaceable, move_hooks
from bitlathe.nn._linear import Linear
from bitlathe.nn._tensor import LayerWeight

READS_WEIGHTS = (torch.nn.MultiheadAttention, torch.nn.TransformerEncoderLayer)  # of its layers, without calling them


def is_conv1d(module: Any) -> bool:
    return type(module).__name__ == "Conv1D" and type(module).__module__.startswith("transformers.")


def matrix_of(module: Any) -> Any:
    """The weight [N, K] of a linear layer, or else None."""
    if is_conv1d(module):
        return module.weight.T
    is_linear = type(module).forward is torch.nn.Linear.forward or type(module).__name__ == "FalconLinear"
    return module.weight if is_linear else None


def _places(module: Any, prefix: str) -> dict[str, tuple[Any, str]]:
    """The parent and the key of each layer below a module that can be quantized, by its name.

    PEFT's adapters are left to train, and a layer that one wraps keeps the name that it had.
    """
    found = {}
    adapters = ("prompt_encoder", *getattr(type(module), "adapter_layer_names", ()))
    for key, child in {} if isinstance(module, READS_WEIGHTS) else module._modules.items():
        if child is None or key in adapters:
            continue
        name = prefix.removesuffix(".") if key in ("base_layer", "original_module") and prefix else prefix + key
        if holds_experts(child) or matrix_of(child) is not None:
            found[name] = module, key
        else:
            found |= _places(child, f"{name}.")
    return found


def linear_for(module: Any, weight: Weight, activations: str | None) -> Linear:
    new = Linear(weight, module.bias, activations)
    new.weight, new.replaces_conv1d = LayerWeight(weight, module.weight.dtype), is_conv1d(module)
    return new


def _replacement(module: Any, weights: list[Weight], activations: str | None) -> Any:
    new = (
        Experts(module, weights, activations) if holds_experts(module) else linear_for(module, weights[0], activations)
    )
    move_hooks(module, new)
    return new.train(module.training)


Layers = list[tuple[str, Any, str]]  # each one's name, parent and key


def chosen_layers(model: Any, only: Patterns, skip: Patterns) -> Layers:
    wanted, places = patterns(only), _places(model, "")
    head = model.get_output_embeddings() if not wanted and hasattr(model, "get_output_embeddings") else None
    left = set(head.modules()) if isinstance(head, torch.nn.Module) else set()
    chosen = [(name, *places[name]) for name in _core.chosen_modules(tuple(places), wanted, patterns(skip))]
    return [(name, parent, key) for name, parent, key in chosen if parent._modules[key] not in left]


def replace_layers(layers: Layers, weights: dict[Any, list[Weight]], activations: str | None) -> None:
    """`weights` goes by the module, which may stand in several places."""
    replacements = {module: _replacement(module, own, activations) for module, own in weights.items()}
    for _, parent, key in layers:
        parent._modules[key] = replacements.get(parent._modules[key], parent._modules[key])


def quantize_model(
    model: Any,
    dtype: str,
    group_size: int | EllipsisType | None = ...,
    *,
    only: Patterns = (),
    skip: Patterns = (),
    activations: str | None = None,
    search: bool = False,
) -> Any:
    """Replaces a model's linear layers and experts with quantized ones, in place, and returns the model.

    `only` and `skip` are patterns for the layers' names, such as "*.mlp.*" or "down_proj". Without `only`, the output
    layer and the routers are left. The other arguments are those of `bl.quantize` and `bl.matmul`. An error leaves
    the model as it was.
    """
    if not isinstance(model, torch.nn.Module):
        raise InvalidType(f"model must be a torch.nn.Module, not {type(model).__name__}")
    _core.check_activations(activations)

    def quantized(module: Any) -> list[Weight]:
        check_replaceable(module)
        matrices = [stack_of(module, name) for name in STACKS] if holds_experts(module) else [matrix_of(module)]
        return [quantize(matrix, dtype, group_size, search=search) for matrix in matrices]

    if matrix_of(model) is not None:
        return _replacement(model, quantized(model), activations)
    layers, weights = chosen_layers(model, only, skip), {}
    for name, parent, key in layers:
        if (module := parent._modules[key]) not in weights:
            try:
                weights[module] = quantized(module)
            except Error as error:
                raise type(error)(f"{name}: {error}") from None
    replace_layers(layers, weights, activations)
    return model
