"""The gated product for a gate and an up projection that cannot share a weight, as their formats differ."""

import bitlathe as bl
import bitlathe.lang as T
from bitlathe.kernels.matmul.activation_functions import ACTIVATIONS

WIDTH = 1024


@bl.kernel
def gate(gates: T.Dense[T.any, 2], ups: T.Dense[T.any, 2], y: T.Dense[T.any, 2], activation: T.int32):
    with T.grid(T.cdiv(y.shape[1], WIDTH), len(y), threads=128) as (block, token):
        values = T.read(gates[token, block * WIDTH], (WIDTH,), T.float32)
        for number, (_, function) in enumerate(ACTIVATIONS):
            if activation == number:
                values = T.map(function, values)
        T.copy(values * T.read(ups[token, block * WIDTH], (WIDTH,), T.float32), y[token, block * WIDTH])
