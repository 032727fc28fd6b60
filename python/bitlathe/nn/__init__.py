"""PyTorch modules with low-bit weights, and models made of them."""

from bitlathe.nn._embedding import Embedding
from bitlathe.nn._linear import Linear
from bitlathe.nn._pretrained import from_pretrained
from bitlathe.nn._quantize import quantize_model

__all__ = ["Embedding", "Linear", "from_pretrained", "quantize_model"]
