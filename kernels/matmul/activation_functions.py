"""The activation functions that a matmul's epilogue can apply. Each takes a float32, and gives NaN for NaN."""

import bitlathe.lang as T
from bitlathe.kernels.instructions.math import larger, smaller

PI = 3.141592653589793
SWIGLU_LIMIT = 7.0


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


def sigmoid(x):
    return T.sigmoid(x)


def swiglu_oai(x):
    limited = smaller(x, T.float32(SWIGLU_LIMIT))
    return limited * T.sigmoid(1.702 * limited)


def clamped_plus_one(x):
    return smaller(larger(x, T.float32(-SWIGLU_LIMIT)), T.float32(SWIGLU_LIMIT)) + 1


# By the names that users give, which the host reads here. The second function is for what a gate multiplies.
ACTIVATIONS = (
    ("identity", identity, identity),
    ("relu", relu, identity),
    ("silu", silu, identity),
    ("gelu", gelu, identity),
    ("gelu_tanh", gelu_tanh, identity),
    ("relu2", relu2, identity),
    ("sigmoid", sigmoid, identity),
    ("swiglu_oai", swiglu_oai, clamped_plus_one),
)
NAMES = [name for name, _, _ in ACTIVATIONS]
