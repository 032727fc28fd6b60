from typing import Any

from bitlathe._arrays import dtype_name, is_torch, is_traced
from bitlathe._eager import run_embedding
from bitlathe._weight import Weight
from bitlathe.errors import InvalidType


def float_name(argument: str, dtype: Any) -> str:
    if (name := dtype_name(dtype)) not in ("float32", "float16", "bfloat16"):
        raise InvalidType(f"{argument} is {name}, but an embedding gives float32, float16 or bfloat16")
    return name


def embedding(ids: Any, w: Weight, out_dtype: Any = None) -> Any:
    """The rows of w [N, K] that `ids` picks, as an array [*ids.shape, K] of their kind: float32, or `out_dtype`."""
    if not isinstance(w, Weight):
        raise InvalidType(f"w must be a Weight, not {type(w).__name__}")
    dtype = "float32" if out_dtype is None else float_name("out_dtype", out_dtype)
    if is_torch(ids) and is_traced(ids):
        from bitlathe._operators import traced_embedding

        return traced_embedding(ids, w, dtype)
    return run_embedding(ids, w, dtype)
