"""The plug-in for vLLM. Every vLLM process calls `register`, so that imports no more than it must."""

NAME = "bitlathe"


def register() -> None:
    from vllm.model_executor.layers.quantization import register_quantization_config

    from bitlathe._vllm._config import Config

    register_quantization_config(NAME)(Config)
