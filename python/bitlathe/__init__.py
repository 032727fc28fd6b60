"""bitlathe multiplies by weights of any low-bit format as fast as the hardware can read them."""

from bitlathe._core import version as __version__
from bitlathe._kernel import kernel
from bitlathe._matmul import matmul
from bitlathe._weight import Weight, quantize
from bitlathe.errors import Error

__all__ = ["Error", "Weight", "__version__", "kernel", "matmul", "quantize"]
