"""The recurrence h[t] = a[t] * h[t - 1] + b[t], on arrays [batch, channels, time], a chunk of steps at a time."""

from typing import Any, TypeAlias

import bitlathe as bl
import bitlathe.lang as T

Series: TypeAlias = T.Tensor[T.any, 3]


def compose(earlier: Any, later: Any) -> Any:
    """Each is a step h -> factor * h + term."""
    return earlier[0] * later[0], earlier[1] * later[0] + later[1]


@bl.kernel
def chunked_scan(a: Series, b: Series, h: Series, BT: T.const = 1024, threads: T.const = 128) -> None:
    batch, channels, time = a.shape
    assert b.shape == h.shape == a.shape
    with T.grid(channels, batch, threads=threads) as (channel, item):
        state, of_a, of_b = 0.0, T.shared(BT, a.dtype), T.shared(BT, b.dtype)
        for chunk in T.pipelined(T.cdiv(time, BT)):
            T.copy(a[item, channel, chunk * BT], of_a)
            T.copy(b[item, channel, chunk * BT], of_b)
            factors, terms = T.scan((T.cast(of_a, T.float32), T.cast(of_b, T.float32)), compose)
            states = factors * state + terms
            T.copy(states, h[item, channel, chunk * BT])
            state = T.sum(T.where(T.indices(BT)[0] == BT - 1, states, 0))


if __name__ == "__main__":
    import numpy as np
    from harness import check, launch, normal, rng

    a, b = rng.uniform(0.8, 1, (2, 3, 600)).astype(np.float32), normal(2, 3, 600, dtype=np.float32)
    h, expected = np.empty_like(a), b.astype(np.float64)
    launch(chunked_scan, a, b, h, BT=256)
    for t in range(1, 600):
        expected[..., t] += a[..., t] * expected[..., t - 1]
    check("chunked_scan", h, expected, 1e-5)
