from typing import Any

from bitlathe._arrays import is_torch, is_traced
from bitlathe._eager import run_experts
from bitlathe._weight import Weight
from bitlathe.errors import InvalidType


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
