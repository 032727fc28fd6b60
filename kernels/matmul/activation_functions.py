"""The activation functions that a matmul's epilogue can apply. Each takes a float32, and gives NaN for NaN."""

import bitlathe.lang as T
from bitlathe.kernels.instructions.math import larger

PI = 3.141592653589793


def identity(x):
    return x


def relu(x):
    return larger(x, T.float32(0))


def relu2(x):
    return relu(x) * relu(x)


def silu(x):
    return x * T.sigmoid(x)


def gelu(x):
    return 0.5 * x * (1 + T.erf(x * 0.5**0.5))


def gelu_tanh(x):
    """(1 + tanh(z)) / 2 is the sigmoid of 2 z."""
    return x * T.sigmoid((x + 0.044715 * x * x * x) * (8 / PI) ** 0.5)


# By the names that users give. The host reads them here.
ACTIVATIONS = (
    ("identity", identity),
    ("relu", relu),
    ("silu", silu),
    ("gelu", gelu),
    ("gelu_tanh", gelu_tanh),
    ("relu2", relu2),
)
NAMES = [name for name, _ in ACTIVATIONS]
