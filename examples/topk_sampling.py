"""Draws a token for each row from the softmax of its k largest logits.

Each block finds the best of one chunk. The last block of a row to finish finds the best of those, and draws.
"""

from typing import TypeAlias

import bitlathe as bl
import bitlathe.lang as T

Counts: TypeAlias = T.Tensor[T.int32, 1]


@bl.kernel
def topk_sampling(
    logits: T.Tensor[T.any, 2],
    values: T.Tensor[T.float32, 2],
    candidates: T.Tensor[T.int32, 2],
    finished: Counts,
    tokens: Counts,
    seed: T.int64,
    k: T.const = 16,
    BN: T.const = 4096,
    most: T.const = 1024,
) -> None:
    """`values` and `candidates` are scratch. `finished` holds zeros, before and after."""
    rows, chunks = len(logits), T.cdiv(logits.shape[1], BN)
    assert values.shape == candidates.shape == (rows, chunks * k) and chunks * k <= most
    assert finished.shape == tokens.shape == (rows,) and logits.shape[1] >= k
    with T.grid(chunks, rows, threads=256) as (chunk, row):
        best, places = T.topk(T.read(logits[row, chunk * BN], BN, fill=-T.inf), k)
        T.copy(best, values[row, chunk * k])
        T.copy(places + chunk * BN, candidates[row, chunk * k])
        T.release()
        if T.atomic_add(finished[row], 1) < chunks - 1:
            return
        T.acquire()
        best, places = T.topk(T.read(values[row], most, fill=-T.inf), k)
        shares = T.cumsum(T.exp(best - T.max(best)))
        drawn = T.argmax(shares >= T.random_uniform(seed, row) * T.max(shares))
        tokens[row] = candidates[row, T.sum(T.where(T.indices(k)[0] == drawn, places, 0))]
        T.atomic_add(finished[row], -T.int32(chunks))


if __name__ == "__main__":
    import numpy as np
    from harness import check, launch, normal, philox

    logits, (finished, tokens) = normal(6, 700, dtype=np.float32), np.zeros((2, 6), np.int32)
    scratch = np.empty((6, 3 * 5), np.float32), np.empty((6, 3 * 5), np.int32)
    launch(topk_sampling, logits, *scratch, finished, tokens, 7, k=5, BN=256, most=16)
    best = np.argsort(-logits, axis=1)[:, :5]
    shares = np.exp(np.take_along_axis(logits, best, axis=1)).cumsum(axis=1)
    uniform = np.array([((philox(7, row) >> 9) + 0.5) / 2**23 for row in range(6)])
    check("topk_sampling", tokens, best[range(6), (shares >= uniform[:, None] * shares[:, -1:]).argmax(axis=1)], 0)
