"""PyTorch modules with low-bit weights, and models made of them."""

from typing import TYPE_CHECKING, Any

from bitlathe.nn._embedding import Embedding
from bitlathe.nn._integration import join_transformers, quantizer_module
from bitlathe.nn._linear import Linear
from bitlathe.nn._pretrained import from_pretrained
from bitlathe.nn._quantize import quantize_model

__all__ = ["Embedding", "Linear", "from_pretrained", "quantize_model"]

if TYPE_CHECKING:
    from bitlathe.nn._quantizer import Config as Config
else:

    def __getattr__(name: str) -> Any:
        if name != "Config":  # which needs transformers
            raise AttributeError(f"module 'bitlathe.nn' has no attribute {name!r}")
        return quantizer_module().Config


join_transformers()
