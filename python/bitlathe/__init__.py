"""bitlathe multiplies by weights of any low-bit format as fast as the hardware can read them."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from bitlathe._autotune import autotune
from bitlathe._bundle import load_bundle
from bitlathe._checkpoint import load, save
from bitlathe._commands import Commands, Event, record, trace
from bitlathe._core import version as __version__
from bitlathe._embedding import embedding
from bitlathe._experts import experts
from bitlathe._kernel import kernel
from bitlathe._llm import LLM, Completion
from bitlathe._matmul import matmul, warmup
from bitlathe._model import Model, compile_model, einsum, load_model
from bitlathe._weight import Weight, codebook, concat, quantize
from bitlathe.errors import Error
from bitlathe.text._tokenizer import Tokenizer

__all__ = [
    "LLM",
    "Commands",
    "Completion",
    "Error",
    "Event",
    "Model",
    "Tokenizer",
    "Weight",
    "__version__",
    "autotune",
    "codebook",
    "compile_model",
    "concat",
    "einsum",
    "embedding",
    "experts",
    "kernel",
    "load",
    "load_bundle",
    "load_model",
    "matmul",
    "quantize",
    "record",
    "save",
    "trace",
    "warmup",
]

if TYPE_CHECKING:
    from bitlathe import nn as nn
else:

    def __getattr__(name: str) -> Any:
        if name != "nn":  # which needs PyTorch
            raise AttributeError(f"module 'bitlathe' has no attribute {name!r}")
        return importlib.import_module("bitlathe.nn")


if sys.modules.get("torch") is not None:
    importlib.import_module("bitlathe._operators")
