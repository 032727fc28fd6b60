"""Before and after the matmul of a mixture of experts.

A pair is a token and one of its experts, or one term of that if x is in terms. Pairs are sorted by expert, and cut into
expert blocks: runs that have one expert and fit a block. Ids that name no expert count as one more, after the last.
"""

import bitlathe as bl
import bitlathe.lang as T
from bitlathe.kernels.instructions.ptx import dependent_launch_wait, launch_dependents, prefetch
from bitlathe.kernels.matmul.epilogue import Epilogue, run_of

THREADS = 256
BATCH = 8  # loads that a thread has in flight


def expert_of(ids, pair, experts):
    top_k = T.uint32(ids.shape[1])
    given = ids[T.uint32(pair) // top_k, T.uint32(pair) % top_k]
    return T.int32(given) if 0 <= given < experts else T.int32(experts)


def warp_prefix_sum(value):
    """Over the warp, up to this lane and with it."""
    for distance in (1, 2, 4, 8, 16):
        earlier = T.shuffle(value, max(T.lane() - distance, 0))
        value += earlier if T.lane() >= distance else 0
    return value


def block_prefix_sum(value, threads):
    """The sum over the threads before this one, and over all."""
    running, of_warps, warp = warp_prefix_sum(value), T.shared(threads // 32, T.int32), T.thread_index() // 32
    if T.lane() == 31:
        of_warps[warp] = running
    T.barrier()
    ends = warp_prefix_sum(of_warps[T.lane()] if T.lane() < len(of_warps) else 0)
    return T.shuffle(ends, warp) - T.shuffle(running, 31) + running - value, T.shuffle(ends, 31)


def count_pairs(counts, ids, pairs, block_start, experts, form):
    """counts[0] gets each expert's pairs before `block_start`, and counts[1] the others."""
    for first in range(T.thread_index(), pairs, form.batch * form.threads):
        batch = [first + i * form.threads for i in range(form.batch)]
        found = [expert_of(ids, min(pair, pairs - 1), experts) for pair in batch]
        for pair, expert in zip(batch, found):
            if pair < pairs:
                T.atomic_add(counts[0 if pair < block_start else 1, expert], 1)


def list_expert_blocks(expert_blocks, experts, start, sizes, width, form):
    """The first row of `expert_blocks` gets their count, and each other an expert, a first place and an end."""
    before, count = block_prefix_sum(sum(T.cdiv(size, width) for size in sizes), form.threads)
    if T.thread_index() == 0:
        expert_blocks[0, 0] = count
    for expert, size in zip(experts, sizes):
        for first in range(start, start + size, width):
            before += 1
            T.store(expert_blocks[before, 0], T.int32[4]((expert, first, min(first + width, start + size), 0)))
        start += size


def copy_row(target, source):
    end = T.int32(len(source))
    for first in range(4 * T.lane(), end, 128 * BATCH):
        words = [first + 128 * i for i in range(BATCH)]
        chunks = [T.load(source[word], T.uint32[4]) if word < end else T.uint32[4](0) for word in words]
        for word, chunk in zip(words, chunks):
            if word < end:
                T.store(target[word], chunk)


@bl.kernel
def sort_pairs(
    ids: T.Tensor[T.any, 2],
    x: T.Dense[T.uint32, 2],
    order: T.Dense[T.int32, 1],
    sorted_x: T.Dense[T.uint32, 2],
    scales: T.Dense[T.float32, 1],
    sorted_scales: T.Dense[T.float32, 1],
    expert_blocks: T.Dense[T.int32, 2],
    experts: T.int32,
    blocks: T.int32,
    width: T.int32,
    form: T.const,
):
    """`order` gets the pairs, and `sorted_x` a row of x for each, as does `sorted_scales` if x has `scales`.

    One more block lists the expert blocks of `width`.
    Every block counts all the ids, and so knows where its own run of pairs goes without waiting for another. Which of
    an expert's places a pair gets is left to chance, as its result does not depend on that.
    """
    pairs, copies, terms = T.int32(len(order) // form.terms), T.uint32(len(order) // len(x)), form.terms
    run = T.cdiv(pairs, blocks)
    with T.grid(blocks + 1, threads=form.threads) as block:
        launch_dependents()
        counts = T.shared((2, form.threads * form.thread_experts), T.int32)
        assigned = [T.thread_index() * form.thread_experts + i for i in range(form.thread_experts)]
        for expert in assigned:
            counts[0, expert], counts[1, expert] = 0, 0
        T.barrier()
        dependent_launch_wait()
        first = (block - 1) * run
        own_row = x[T.uint32(min(max(first + T.thread_index() // 32, 0), pairs - 1)) // copies * terms]
        for word in range(32 * T.lane(), T.int32(len(own_row)), 32 * 32):  # the warp's first, while the ids are counted
            prefetch(own_row[word])
        count_pairs(counts, ids, pairs, first, experts, form)
        T.barrier()
        sizes = [terms * (counts[0, expert] + counts[1, expert]) for expert in assigned]
        start, _ = block_prefix_sum(sum(sizes), form.threads)
        if block == 0:
            list_expert_blocks(expert_blocks, assigned, start, sizes, width, form)
        else:
            places = counts[0]  # from here on, where each expert's next pair goes
            for i, expert in enumerate(assigned):
                places[expert] = start + sum(sizes[:i]) + terms * places[expert]
            T.barrier()
            for pair in range(first + T.thread_index() // 32, min(first + run, pairs), form.threads // 32):
                expert = expert_of(ids, pair, experts)
                place = T.shuffle(T.atomic_add(places[expert], terms) if T.lane() == 0 else 0, 0)
                if T.lane() < terms:
                    order[place + T.lane()] = terms * pair + T.lane()
                if scales is not None and T.lane() == 0:
                    sorted_scales[place] = scales[T.uint32(pair) // copies]
                for term in T.unroll(terms):
                    copy_row(sorted_x[place + term], x[T.uint32(pair) // copies * terms + term])


@bl.kernel
def combine(
    parts: T.Dense[T.any, 3],
    ids: T.Tensor[T.any, 2],
    weights: T.Tensor[T.any, 2],
    epilogue: Epilogue,
    top_k: T.int32,
    terms: T.const,
    width: T.const,
):
    """Adds up each row of y from `top_k` pairs. `parts` is [terms of w, pairs, N]; a thread takes `width` columns."""
    y = epilogue.y

    def weighted(token, choice, first):
        pair, result = token * top_k + choice, T.float32[width](0)
        for layer in range(len(parts)) if terms > 1 else (0,):
            for term in T.unroll(terms):
                result += T.float32[width](T.load(parts[layer, terms * pair + term, first], parts.dtype[width]))
        if epilogue.bias is not None:
            expert = min(expert_of(ids, pair, len(epilogue.bias)), len(epilogue.bias) - 1)
            result = epilogue.apply(run_of(epilogue, result, token, first), expert).load(0, width)
        return result if weights is None else result * T.float32(weights[token, choice])

    in_row = T.cdiv(y.shape[1], width * THREADS)
    with T.grid(len(y) * in_row, threads=THREADS) as block:
        launch_dependents()
        dependent_launch_wait()
        token, first = block // in_row, (block % in_row * THREADS + T.thread_index()) * width
        if first < y.shape[1]:
            total = T.float32[width](0)
            for start in range(0, top_k, BATCH):
                choices = [min(start + i, top_k - 1) for i in range(BATCH)]
                for i, addend in enumerate([weighted(token, choice, first) for choice in choices]):
                    total = total + addend if start + i < top_k else total
            T.store(y[token, first], y.dtype[width](total))
