"""A thread's accumulator, and its split-K reduction where equal parts of a block's threads each take some of K."""

import bitlathe.lang as T


def zeros(count, vector):
    accumulator = T.local(count, vector)
    for i in T.unroll(count):
        accumulator[i] = 0
    return accumulator


def reduce_split_k(accumulator, vector, parts):
    """Leaves the total in the first part's threads. They add pairwise, at distances that halve."""
    if parts == 1:
        return
    thread, threads = T.thread_index(), T.block_size()
    shared = T.shared((len(accumulator), threads), vector)
    for distance in [threads // share for share in (2, 4, 8, 16, 32, 64) if share <= parts]:
        if distance <= thread < 2 * distance:
            for i in T.unroll(len(accumulator)):
                shared[i, thread] = accumulator[i]
        T.barrier()
        if thread < distance:
            for i in T.unroll(len(accumulator)):
                accumulator[i] += shared[i, thread + distance]
