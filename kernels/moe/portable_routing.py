"""Before and after the matmuls of a mixture of experts, whose pairs of a token and an expert the host has sorted."""

import bitlathe as bl
import bitlathe.lang as T
from bitlathe.kernels.matmul.staging import THREADS, element_of


@bl.kernel
def sort_pairs(x: T.Tensor[T.any, 3], places: T.Dense[T.int32, 2], rows: T.Dense[T.any, 2]):
    """`x` is [tokens, top_k, K], and `places` says where each pair goes."""
    (pairs, k), top_k = rows.shape, places.shape[1]
    with T.grid(pairs * T.cdiv(k, THREADS), threads=THREADS) as block:
        pair, column = element_of(block, k)
        if column < k:
            rows[places[pair // top_k, pair % top_k], column] = x[pair // top_k, pair % top_k, column]


@bl.kernel
def combine(
    parts: T.Dense[T.float32, 2], places: T.Dense[T.int32, 2], weights: T.Tensor[T.any, 2], y: T.Dense[T.any, 2]
):
    """A row of `places` names the parts that make up that row of y."""
    with T.grid(len(y) * T.cdiv(y.shape[1], THREADS), threads=THREADS) as block:
        token, row = element_of(block, y.shape[1])
        if row < y.shape[1]:
            total = 0.0
            for i in range(places.shape[1]):
                total += parts[places[token, i], row] * (1 if weights is None else T.float32(weights[token, i]))
            y[token, row] = total
