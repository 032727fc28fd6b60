from typing import Any

from bitlathe import _core
from bitlathe._arrays import DeviceArray, as_kind_of, borrow, is_torch, is_traced, result_like, stream_of, threads_of
from bitlathe._weight import Weight
from bitlathe.errors import InvalidType


def run_experts(x: Any, w: Weight, expert_ids: Any, routing_weights: Any, bias: Any, activations: str | None) -> Any:
    borrowed, ids = borrow("x", x), borrow("expert_ids", expert_ids)
    leading = _core.describe_array(ids)[0][: 2 if routing_weights is None else 1]
    y = result_like(x, w._shape[-2], None, leading)
    factors = None if routing_weights is None else borrow("routing_weights", routing_weights)
    added = None if bias is None else borrow("bias", bias)
    stream = stream_of(x, expert_ids)
    _core.experts(borrowed, w._handle, ids, borrow("out", y), factors, added, activations, stream, None, threads_of(y))
    return as_kind_of(x, y) if isinstance(y, DeviceArray) else y


def experts(
    x: Any, w: Weight, expert_ids: Any, routing_weights: Any = None, *, bias: Any = None, activations: str | None = None
) -> Any:
    """Multiplies each token by the experts of w [E, N, K] that `expert_ids` [tokens, top_k] picks, and adds their bias.

    x is [tokens, K], or [tokens, top_k, K] with a row for each expert. The result is [tokens, top_k, N]; with
    `routing_weights` [tokens, top_k] it is their weighted sum, [tokens, N].
    """
    if not isinstance(w, Weight):
        raise InvalidType(f"w must be a Weight, not {type(w).__name__}")
    if is_torch(x) and is_traced(x, routing_weights, bias):
        from bitlathe._operators import traced_experts

        return traced_experts(x, w, expert_ids, routing_weights, bias, activations)
    return run_experts(x, w, expert_ids, routing_weights, bias, activations)
