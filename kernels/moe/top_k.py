"""From a router's logits to each token's experts and their weights, on any device."""

import bitlathe as bl
import bitlathe.lang as T
from bitlathe.kernels.instructions.ptx import dependent_launch_wait, launch_dependents

MOST_EXPERTS = 1024


def rank_of(expert, scores, count):
    """How many go before it. Equal scores go by their numbers, so no two have one rank."""
    score, rank = scores[expert], 0
    for other in range(count):
        rank += T.int32((scores[other] > score) | ((scores[other] == score) & (other < expert)))
    return rank


@bl.kernel
def route(
    logits: T.Dense[T.float32, 2],
    expert_scales: T.Dense[T.float32, 1],
    ids: T.Dense[T.int32, 2],
    weights: T.Dense[T.float32, 2],
    renormalizes: T.bool,
):
    """The weights are a softmax over the chosen experts if it renormalizes, else over all.

    NaN ranks as infinity, so the ids are always those of experts, and the weights are then NaN.
    """
    count, top_k = T.int32(logits.shape[1]), T.int32(ids.shape[1])
    assert top_k <= count <= MOST_EXPERTS
    with T.grid(len(logits), threads=256) as token:
        launch_dependents()
        dependent_launch_wait()
        scores, ranked = T.shared(MOST_EXPERTS, T.float32), T.shared(MOST_EXPERTS, T.int32)
        for expert in range(T.thread_index(), count, T.block_size()):
            scores[expert] = logits[token, expert] if logits[token, expert] < T.inf else T.inf
        T.barrier()
        for expert in range(T.thread_index(), count, T.block_size()):
            ranked[rank_of(expert, scores, count)] = expert
        T.barrier()
        if T.thread_index() < top_k:
            top, total = scores[ranked[0]], 0.0
            for rank in range(top_k if renormalizes else count):
                total += T.exp(scores[ranked[rank]] - top)
            for rank in range(T.thread_index(), top_k, T.block_size()):
                expert = ranked[rank]
                scale = expert_scales[expert] if len(expert_scales) > 0 else 1.0
                ids[token, rank], weights[token, rank] = expert, T.exp(scores[expert] - top) / total * scale
