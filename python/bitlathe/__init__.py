"""bitlathe multiplies by weights of any low-bit format as fast as the hardware can read them."""

from bitlathe._core import version as __version__
from bitlathe._kernel import kernel
from bitlathe._matmul import matmul, warmup
from bitlathe._weight import Weight, codebook, quantize
from bitlathe.errors import Error

__all__ = ["Error", "Weight", "__version__", "codebook", "kernel", "matmul", "quantize", "warmup"]
