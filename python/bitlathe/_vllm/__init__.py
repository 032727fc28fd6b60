"""The plug-in for vLLM. It starts at `_config.register`."""

NAME = "bitlathe"
