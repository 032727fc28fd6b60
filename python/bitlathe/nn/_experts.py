"""Stands in for the modules of transformers that hold a layer's experts in two stacks."""

from typing import Any

import torch
from bitlathe._experts import experts
from bitlathe._weight import Weight
from bitlathe.errors import InvalidValue
from bitlathe.nn._packed import Packed
from torch import Tensor

STACKS = ("gate_up_proj", "down_proj")


def holds_experts(module: Any) -> bool:
    has_stacks = all(getattr(getattr(module, name, None), "ndim", 0) == 3 for name in STACKS)
    return has_stacks and hasattr(module, "_apply_gate") and not getattr(module, "has_post_expert_norm", False)


def stack_of(module: Any, name: str) -> Any:
    """[E, N, K]"""
    return getattr(module, name).mT if module.is_transposed else getattr(module, name)


class Experts(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, original: Any, weights: list[Weight], activations: str | None) -> None:
        """Takes the original's biases, and keeps what is left of it for its gating."""
        super().__init__()
        for name, weight in zip(STACKS, weights, strict=True):
            if weight.shape != (wanted := tuple(stack_of(original, name).shape)):
                raise InvalidValue(f"{name} has shape {list(weight.shape)}, but the config calls for {list(wanted)}")
            self.add_module(name, Packed(weight))
            self.register_parameter(f"{name}_bias", original._parameters.pop(f"{name}_bias", None))
            delattr(original, name)
        self.gating, self.activations = original, activations

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Any:
        way = None if hidden_states.is_cuda else self.activations
        inner = experts(
            hidden_states, self.gate_up_proj.packed, top_k_index, bias=self.gate_up_proj_bias, activations=way
        )
        gated = self.gating._apply_gate(inner.flatten(0, 1)).unflatten(0, top_k_index.shape)
        return experts(
            gated, self.down_proj.packed, top_k_index, top_k_weights, bias=self.down_proj_bias, activations=way
        )
