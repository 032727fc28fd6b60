"""Before and after the matmul of a mixture of experts.

A pair is a token and one of its experts, or one term of that if x is in terms. Pairs are sorted by expert, and cut into
shares: runs that have one expert and fit a block. Ids that name no expert count as one more, after the last.
"""

import bitlathe as bl
import bitlathe.lang as T
from bitlathe.kernels.instructions.ptx import launch_dependents, wait_for_predecessor

THREADS = 256
BATCH = 8  # loads that a thread has in flight
ROWS = THREADS // 32  # of x, that a block copies


def expert_of(ids, pair, top_k, experts):
    given = ids[T.uint32(pair) // top_k, T.uint32(pair) % top_k]
    return T.int32(given) if 0 <= given < experts else T.int32(experts)


def sum_so_far(value):
    """Over the warp, up to this lane and with it."""
    for distance in (1, 2, 4, 8, 16):
        earlier = T.shuffle(value, max(T.lane() - distance, 0))
        value += earlier if T.lane() >= distance else 0
    return value


def sums_over_block(value, threads):
    """The sum over the threads before this one, and over all."""
    running, of_warps, warp = sum_so_far(value), T.shared(threads // 32, T.int32), T.thread_index() // 32
    if T.lane() == 31:
        of_warps[warp] = running
    T.barrier()
    ends = sum_so_far(of_warps[T.lane()] if T.lane() < len(of_warps) else 0)
    return T.shuffle(ends, warp) - T.shuffle(running, 31) + running - value, T.shuffle(ends, 31)


def own_batch(ids, first, pairs, experts, form):
    """A thread's pairs from `first` on, each with its expert. Those past the end have one that nobody collects."""
    own = [first + i * form.threads for i in range(form.batch)]
    found = [expert_of(ids, min(pair, pairs - 1), form.top_k, experts) for pair in own]
    return [(pair, expert if pair < pairs else experts + 1) for pair, expert in zip(own, found)]


@bl.kernel
def sort(
    ids: T.Tensor[T.any, 2], order: T.Dense[T.int32, 1], starts: T.Dense[T.int32, 1], form: T.const, terms: T.const
):
    """`order` gets the pairs, and `starts` where each expert's begin and the last one's end."""
    experts, pairs = T.int32(len(starts) - 2), T.int32(len(order) // terms)
    with T.grid(experts + 1, threads=form.threads) as expert:
        launch_dependents()
        wait_for_predecessor()
        lower, own, batches = 0, 0, range(T.thread_index(), pairs, form.batch * form.threads)
        for first in batches:
            for _, found in own_batch(ids, first, pairs, experts, form):
                lower, own = lower + (terms if found < expert else 0), own + (terms if found == expert else 0)
        (_, start), (before, count) = [sums_over_block(each, form.threads) for each in (lower, own)]
        if T.thread_index() == 0:
            starts[expert + 1] = start + count
            if expert == 0:
                starts[0] = 0
        place = start + before
        if own > 0:
            for first in batches:
                for pair, found in own_batch(ids, first, pairs, experts, form):
                    if found == expert:
                        for term in T.unroll(terms):
                            order[place + term] = terms * pair + term
                        place += terms


def list_shares(starts, shares, tokens):
    """The first row of `shares` gets their count, and each other an expert, a first place and an end."""
    run = T.int32(T.cdiv(len(starts) - 1, THREADS))
    experts = range(T.thread_index() * run, min((T.thread_index() + 1) * run, T.int32(len(starts)) - 1))
    own = 0
    for expert in experts:
        own += T.cdiv(starts[expert + 1] - starts[expert], tokens)
    before, count = sums_over_block(own, THREADS)
    if T.thread_index() == 0:
        shares[0, 0] = count
    for expert in experts:
        end = starts[expert + 1]
        for first in range(starts[expert], end, tokens):
            before += 1
            T.store(shares[before, 0], T.int32[4]((expert, first, min(first + tokens, end), 0)))


@bl.kernel
def line_up(
    x: T.Dense[T.uint32, 2],
    order: T.Dense[T.int32, 1],
    starts: T.Dense[T.int32, 1],
    sorted_x: T.Dense[T.uint32, 2],
    shares: T.Dense[T.int32, 2],
    tokens: T.const,
    terms: T.const,
):
    """Gives each pair a copy of its row of x, in their order. One more block lists shares of up to `tokens`."""
    copies = len(order) // len(x)
    with T.grid(T.cdiv(len(order), ROWS) + 1, threads=THREADS) as block:
        launch_dependents()
        wait_for_predecessor()
        place, end = (block - 1) * ROWS + T.thread_index() // 32, T.int32(x.shape[1])
        if block == 0:
            list_shares(starts, shares, tokens)
        elif place < len(order):
            pair = T.uint32(order[place])
            row = x[pair // terms // T.uint32(copies) * terms + pair % terms]
            for first in range(4 * T.lane(), end, 128 * BATCH):
                words = [first + 128 * i for i in range(BATCH)]
                chunks = [T.load(row[word], T.uint32[4]) if word < end else T.uint32[4](0) for word in words]
                for word, chunk in zip(words, chunks):
                    if word < end:
                        T.store(sorted_x[place, word], chunk)


@bl.kernel
def combine(
    parts: T.Dense[T.any, 3],
    ids: T.Tensor[T.any, 2],
    bias: T.Tensor[T.any, 2],
    weights: T.Tensor[T.any, 2],
    y: T.Dense[T.any, 2],
    top_k: T.const,
    terms: T.const,
    width: T.const,
):
    """Adds up each row of y from `top_k` pairs. `parts` is [terms of w, pairs, N]; a thread takes `width` columns."""
    in_row = T.cdiv(y.shape[1], width * THREADS)
    with T.grid(len(y) * in_row, threads=THREADS) as block:
        launch_dependents()
        wait_for_predecessor()
        token, first = block // in_row, (block % in_row * THREADS + T.thread_index()) * width
        if first < y.shape[1]:
            total = T.float32[width](0)
            for choice in T.unroll(top_k) if top_k <= 16 else range(top_k):
                pair, own = token * top_k + choice, T.float32[width](0)
                for layer in range(len(parts)) if terms > 1 else (0,):
                    for term in T.unroll(terms):
                        own += T.float32[width](T.load(parts[layer, terms * pair + term, first], parts.dtype[width]))
                if bias is not None:
                    added = bias[min(expert_of(ids, pair, T.uint32(ids.shape[1]), len(bias)), len(bias) - 1)]
                    own += T.float32[width]([T.float32(added[first + i]) for i in range(width)])
                total += own if weights is None else own * T.float32(weights[token, choice])
            T.store(y[token, first], y.dtype[width](total))
