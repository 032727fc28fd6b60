"""Every vLLM process imports this, so it imports no more than it must."""

from __future__ import annotations

from typing import Any

import torch
from bitlathe._vllm import NAME
from bitlathe.errors import InvalidValue
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig


class Config(QuantizationConfig):  # type: ignore[misc]
    """It need not know which layers are quantized, or how: that shows as they load."""

    def __init__(self, settings: dict[str, Any] | None = None) -> None:
        super().__init__()
        self.settings = settings or {}
        if self.settings.get("quant_method") == "mxfp4":
            raise InvalidValue("vLLM loads gpt-oss's experts only into its own kernels; drop --quantization bitlathe")

    def get_name(self) -> str:
        return NAME

    def get_supported_act_dtypes(self) -> list[Any]:
        return [torch.float16, torch.bfloat16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        return 80

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Config:
        return cls(config)

    @classmethod
    def override_quantization_method(cls, hf_quant_cfg: Any, user_quant: str | None, *_: Any, **__: Any) -> str | None:
        return NAME if user_quant == NAME else None

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        from bitlathe._vllm._loading import method_for

        return method_for(self, layer, prefix)


def register() -> None:
    register_quantization_config(NAME)(Config)
