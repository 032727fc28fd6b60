"""PEFT's LoRA layer around a quantized one."""

from typing import Any

import torch
from bitlathe.nn._linear import Linear
from peft.tuners import lora
from torch import Tensor


class LoraLinear(lora.Linear):  # type: ignore[misc]
    """It scales the low-rank product while that is small, and under autocast makes no float32 copy of x."""

    def forward(self, x: Tensor, *more: Any, **named: Any) -> Any:
        if more or named or self.disable_adapters or self.merged or self.lora_variant or any(self.lora_bias.values()):
            return super().forward(x, *more, **named)
        y = self.base_layer(x)
        dtype, is_cast = y.dtype, torch.is_autocast_enabled(x.device.type)
        for name in self.active_adapters:
            if name in self.lora_A:
                down = self.lora_A[name]
                given = x if is_cast else self._cast_input_dtype(x, down.weight.dtype)
                y = y + self.lora_B[name](down(self.lora_dropout[name](given)) * self.scaling[name])
        return y.to(dtype)


def wrap_dispatcher(models: Any) -> None:
    dispatch = models.dispatch_default

    def dispatch_ours(*arguments: Any, **named: Any) -> Any:
        layer = dispatch(*arguments, **named)
        if type(layer) is lora.Linear and isinstance(layer.get_base_layer(), Linear):
            layer.__class__ = LoraLinear
        return layer

    models.dispatch_default = dispatch_ours
