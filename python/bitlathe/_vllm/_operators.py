"""What vLLM's compiled graphs call.

An operator finds its layer by a number in a tensor. As a constant, that would make each block's graph a new one to
compile, and vLLM's cache, which has no guards, would carry it into other processes.
"""

import itertools
from typing import Any
from weakref import WeakValueDictionary

import torch
from bitlathe._eager import run_embedding, run_matmul
from bitlathe._matmul import warmup
from bitlathe._operators import define
from bitlathe._weight import Weight
from torch import Tensor

_numbers = itertools.count()
_living: WeakValueDictionary[int, "Matrix"] = WeakValueDictionary()


class Matrix:
    """The rows of its `parts`, one after another. With an `activation` they are gate and up, interleaved."""

    def __init__(self, parts: list[Weight], batch_invariant: bool, activation: str | None = None) -> None:
        self.parts, self.batch_invariant, self.activation = parts, batch_invariant, activation
        self.outputs = sum(part.shape[0] for part in parts) // (2 if activation else 1)
        self.number = torch.tensor(next(_numbers), device="cpu")
        _living[int(self.number)] = self

    def warm_up(self, tokens: int, dtype: Any) -> None:
        for part in self.parts:
            gating = {"activation": self.activation, "gated": True} if self.activation else {}
            warmup(part, tokens, dtype, None, self.batch_invariant, **gating)  # type: ignore[arg-type]

    def multiply(self, x: Tensor, bias: Any, width: int) -> Any:
        """Columns beyond its own are a vocabulary's padding."""
        y, gating, first = x.new_empty((*x.shape[:-1], width)), (self.activation, self.activation is not None), 0
        for part in self.parts:
            columns = slice(first, first := first + min(part.shape[0], self.outputs))
            added = None if bias is None else bias[columns]
            run_matmul(x, part, added, None, self.batch_invariant, y[..., columns], None, None, None, *gating)
        if first < width:
            y[..., first:] = 0
        return y


define(
    "vllm_linear(Tensor x, Tensor number, int width, Tensor? bias) -> Tensor",
    lambda x, number, width, bias: _living[int(number)].multiply(x, bias, width),
    lambda x, number, width, bias: x.new_empty((*x.shape[:-1], width)),
)
define(
    "vllm_embedding(Tensor ids, Tensor number, int width, ScalarType dtype) -> Tensor",
    lambda ids, number, width, dtype: run_embedding(ids, _living[int(number)].parts[0], dtype),
    lambda ids, number, width, dtype: ids.new_empty((*ids.shape, width), dtype=dtype),
)
