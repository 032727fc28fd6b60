"""Elementwise steps that no matmul's epilogue can take over."""

import bitlathe as bl
import bitlathe.lang as T
from bitlathe.kernels.instructions.ptx import dependent_launch_wait, launch_dependents
from bitlathe.kernels.matmul.activation_functions import ACTIVATIONS

WIDTH = 1024


@bl.kernel
def gate(gates: T.Tensor[T.any, 2], ups: T.Tensor[T.any, 2], y: T.Dense[T.any, 2], activation: T.int32):
    with T.grid(T.cdiv(y.shape[1], WIDTH), len(y), threads=128) as (block, token):
        launch_dependents()
        dependent_launch_wait()
        values, factors = [T.read(matrix[token, block * WIDTH], (WIDTH,), T.float32) for matrix in (gates, ups)]
        for number, (_, function, of_up) in enumerate(ACTIVATIONS):
            if activation == number:
                T.copy(T.map(function, values) * T.map(of_up, factors), y[token, block * WIDTH])


@bl.kernel
def soft_cap(logits: T.Dense[T.float32, 2], cap: T.float32):
    """An infinity is a fault that sampling reports, so it becomes NaN and not the cap."""
    with T.grid(T.cdiv(logits.shape[1], WIDTH), len(logits), threads=128) as (block, token):
        launch_dependents()
        dependent_launch_wait()
        values = T.read(logits[token, block * WIDTH], (WIDTH,))
        T.copy(T.where(abs(values) < T.inf, T.tanh(values * (1 / cap)) * cap, T.nan), logits[token, block * WIDTH])
