from typing import Any

from bitlathe import _core
from bitlathe._arrays import (
    dtype_name,
    is_torch,
    is_traced,
)
from bitlathe._eager import run_matmul
from bitlathe._weight import Weight
from bitlathe.errors import InvalidType


def matmul(
    x: Any,
    w: Weight,
    bias: Any = None,
    activations: str | None = None,
    batch_invariant: bool = False,
    out: Any = None,
    out_dtype: Any = None,
    x_scales: Any = None,
    *,
    activation: str | None = None,
    gated: bool = False,
    residual: Any = None,
) -> Any:
    """activation(x [..., K] @ w.T + bias) + residual, as an array of x's kind.

    If `gated`, each even row of w goes through the activation and is multiplied by the next, which halves the result.

    `activations` ("int8", "e4m3" or "int4") rounds x on the fly; `x_scales`, one a row, goes with an 8-bit x.
    With `batch_invariant`, a row's bits do not depend on the other rows or on their number. The result has x's dtype
    unless `out_dtype` or `out` has another.
    """
    if not isinstance(w, Weight):
        raise InvalidType(f"w must be a Weight, not {type(w).__name__}; make one with bl.quantize")
    if isinstance(gated, str):
        raise InvalidType(f"gated is {gated!r} but must be True or False; `activation` names the function")
    if isinstance(batch_invariant, str):
        raise InvalidType(f"batch_invariant is {batch_invariant!r} but must be True or False")
    if out is None and x_scales is None and is_torch(x) and is_traced(x, bias, residual) and x.itemsize > 1:
        from bitlathe._operators import traced_matmul

        return traced_matmul(x, w, bias, activations, batch_invariant, out_dtype, residual, activation, gated)
    y = run_matmul(x, w, bias, activations, batch_invariant, out, out_dtype, x_scales, residual, activation, gated)
    wants_gradient = getattr(bias, "requires_grad", False) or getattr(residual, "requires_grad", False)
    if (out is not None or x_scales is not None or wants_gradient) and is_torch(y):
        from bitlathe._operators import note_result

        return note_result(y, x, bias, x_scales, None if residual is out else residual)
    return y


def warmup(
    w: Weight,
    max_m: int,
    dtype: Any = None,
    activations: str | None = None,
    batch_invariant: bool = False,
    out_dtype: Any = None,
    *,
    activation: str | None = None,
    gated: bool = False,
    residual: bool = False,
) -> None:
    """Compiles what `matmul`, or for a stack `experts`, needs for up to `max_m` rows of x.

    That is for `dtype`, or else for float16 and bfloat16. `residual` says that there is one, of the result's type.
    """
    if not isinstance(w, Weight):
        raise InvalidType(f"w must be a Weight, not {type(w).__name__}")
    if not isinstance(gated, bool) or not isinstance(residual, bool):
        raise InvalidType("for warmup, gated and residual must be True or False")
    dtypes = ("float16", "bfloat16") if dtype is None else (dtype_name(dtype),)
    result = None if out_dtype is None else dtype_name(out_dtype)
    _core.warmup(w._handle, max_m, dtypes, activations, batch_invariant, result, activation, gated, residual)
