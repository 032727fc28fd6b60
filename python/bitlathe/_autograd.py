"""Keeps PyTorch from computing wrong gradients around a matmul that it cannot see."""

from typing import Any

import torch
from bitlathe.errors import InvalidValue


class _Written(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, y: Any, *inputs: Any) -> Any:
        context.mark_dirty(y)
        return y

    @staticmethod
    def backward(context: Any, gradient: Any) -> Any:
        raise InvalidValue("bl.matmul has no gradient; call it under torch.no_grad(), or detach its inputs")


def note_result(y: Any, x: Any, bias: Any) -> Any:
    return _Written.apply(y, x, bias)
