from collections.abc import Iterable
from types import EllipsisType
from typing import Any
from weakref import WeakKeyDictionary

import torch
from bitlathe import _core
from bitlathe._weight import quantize
from bitlathe.errors import Error, InvalidType
from bitlathe.nn._experts import STACKS, Experts, holds_experts, keep_names_on_saving, stack_of
from bitlathe.nn._linear import Linear

READS_WEIGHTS = (torch.nn.MultiheadAttention, torch.nn.TransformerEncoderLayer)  # of its layers, without calling them


def is_conv1d(module: Any) -> bool:
    return type(module).__name__ == "Conv1D" and type(module).__module__.startswith("transformers.")


def matrix_of(module: Any) -> Any:
    """The weight [N, K] of a linear layer, or else None."""
    if is_conv1d(module):
        return module.weight.T
    is_linear = type(module).forward is torch.nn.Linear.forward or type(module).__name__ == "FalconLinear"
    return module.weight if is_linear else None


def _places(module: Any, name: str) -> dict[str, tuple[Any, str]]:
    """The parent and the key of each layer below a module that can be quantized, by its name."""
    found = {}
    for key, child in {} if isinstance(module, READS_WEIGHTS) else module._modules.items():
        if child is not None and (holds_experts(child) or matrix_of(child) is not None):
            found[name + key] = module, key
        elif child is not None:
            found |= _places(child, f"{name}{key}.")
    return found


def quantize_model(
    model: Any,
    dtype: str,
    group_size: int | EllipsisType | None = ...,
    *,
    only: str | Iterable[str] = (),
    skip: str | Iterable[str] = (),
    activations: str | None = None,
    search: bool = False,
) -> Any:
    """Replaces a model's linear layers and experts with quantized ones, in place, and returns the model.

    `only` and `skip` are patterns for the layers' names, such as "*.mlp.*" or "down_proj". Without `only`, the output
    layer and the routers are left. The other arguments are those of `bl.quantize` and `bl.matmul`.
    """
    if not isinstance(model, torch.nn.Module):
        raise InvalidType(f"model must be a torch.nn.Module, not {type(model).__name__}")
    _core.check_activations(activations)

    def replacement(module: Any) -> Any:
        if holds_experts(module):
            stacks = [quantize(stack_of(module, name), dtype, group_size, search=search) for name in STACKS]
            return Experts(module, stacks, activations).train(module.training)
        weight = quantize(matrix_of(module), dtype, group_size, search=search)
        return Linear(weight, module.bias, activations).train(module.training)

    if matrix_of(model) is not None:
        return replacement(model)
    wanted, unwanted = ((each,) if isinstance(each, str) else tuple(each or ()) for each in (only, skip))
    head = model.get_output_embeddings() if not wanted and hasattr(model, "get_output_embeddings") else None
    places, replaced = _places(model, ""), WeakKeyDictionary[Any, Any]()  # a layer may stand in several places
    for name in _core.chosen_modules(tuple(places), wanted, unwanted):
        parent, key = places[name]
        if (module := parent._modules[key]) is not head and not isinstance(module, Linear | Experts):
            try:
                parent._modules[key] = replaced[module] = (
                    replaced[module] if module in replaced else replacement(module)
                )
            except Error as error:
                raise type(error)(f"{name}: {error}") from None
    keep_names_on_saving(model)
    return model
