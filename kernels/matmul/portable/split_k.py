"""A thread's vectors of sums, where equal parts of a block's threads each take some of K."""

import bitlathe.lang as T


def zeros(count, vector):
    sums = T.local(count, vector)
    for i in T.unroll(count):
        sums[i] = 0
    return sums


def across_parts(sums, vector, parts):
    """Leaves the total in the first part's threads. They add pairwise, at distances that halve."""
    if parts == 1:
        return
    thread, threads = T.thread_index(), T.block_size()
    shared = T.shared((len(sums), threads), vector)
    for distance in [threads // share for share in (2, 4, 8, 16, 32, 64) if share <= parts]:
        if distance <= thread < 2 * distance:
            for i in T.unroll(len(sums)):
                shared[i, thread] = sums[i]
        T.barrier()
        if thread < distance:
            for i in T.unroll(len(sums)):
                sums[i] += shared[i, thread + distance]
