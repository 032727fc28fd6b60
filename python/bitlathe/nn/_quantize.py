from collections.abc import Iterable
from fnmatch import fnmatchcase
from types import EllipsisType
from typing import Any

import torch
from bitlathe._weight import quantize
from bitlathe.errors import Error, InvalidType
from bitlathe.nn._experts import STACKS, Experts, holds_experts, stack_of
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


def quantize_model(
    model: Any,
    dtype: str,
    group_size: int | EllipsisType | None = ...,
    *,
    skip: Iterable[str] | None = None,
    activations: str | None = None,
    search: bool = False,
) -> Any:
    """Replaces a model's linear layers and experts with quantized ones, in place, and returns the model.

    `skip` has patterns, such as "*.mlp.*", for the names of modules to leave. By default those are the output layer
    and the routers. The other arguments are those of `bl.quantize` and `bl.matmul`.
    """
    if not isinstance(model, torch.nn.Module):
        raise InvalidType(f"model must be a torch.nn.Module, not {type(model).__name__}")
    head = model.get_output_embeddings() if skip is None and hasattr(model, "get_output_embeddings") else None
    patterns = (
        ["*.gate", "*.router", "*expert_gate"] if skip is None else [skip] if isinstance(skip, str) else list(skip)
    )
    replaced: dict[int, Any] = {}

    def replacement(module: Any) -> Any:
        if holds_experts(module):
            stacks = [quantize(stack_of(module, name), dtype, group_size, search=search) for name in STACKS]
            return Experts(module, stacks, activations)
        if (matrix := matrix_of(module)) is not None:
            return Linear(quantize(matrix, dtype, group_size, search=search), module.bias, activations)
        return None

    def visit(module: Any, name: str) -> Any:
        if module is head or isinstance(module, READS_WEIGHTS) or any(fnmatchcase(name, each) for each in patterns):
            return module
        if id(module) not in replaced:
            try:
                new = replacement(module)
            except Error as error:
                raise type(error)(f"{name or 'the layer'}: {error}") from None
            replaced[id(module)] = module if new is None else new.train(module.training)
            for key in list(module._modules if new is None else ()):
                if module._modules[key] is not None:
                    module._modules[key] = visit(module._modules[key], f"{name}.{key}".lstrip("."))
        return replaced[id(module)]

    return visit(model, "")
