"""Experts that lie in the host's pinned memory, and a cache of them that the card keeps by itself.

A pool has slots for the experts of several layers. Before a layer's matmuls, `assign` finds a slot for each chosen
expert that has none, and `fetch` fills those.
"""

import bitlathe as bl
import bitlathe.lang as T
from bitlathe.kernels.instructions.ptx import dependent_launch_wait, launch_dependents
from bitlathe.kernels.moe.top_k import MOST_EXPERTS

THREADS = 256
BATCH = 8  # loads that a thread has in flight
HALF_LIFE = 16  # tokens
SLOT_BITS, NO_KEY = 20, 2**31 - 1


class Pool:
    """Its experts are counted across its layers."""

    slots: T.Dense[T.int32, 1]  # of each expert, or -1
    odds: T.Dense[T.float32, 1]  # that a token chooses it, as a moving average
    owners: T.Dense[T.int32, 1]  # the expert in each slot, or -1

    def eviction_key(self, slot, first, counts, experts):
        """The lowest goes first: an empty slot, then the least likely expert, and never one that is needed now.

        Layers run in a cycle, where dropping the least recently used would miss every time in a large batch.
        """
        owner = self.owners[slot]
        is_needed = first <= owner < first + experts and counts[owner - first] > 0
        odds = self.odds[max(owner, 0)]
        worth = 0 if owner < 0 else 1 + T.int32(odds * 1024)
        return NO_KEY if is_needed else worth << SLOT_BITS | slot

    def move_in(self, expert, slot):
        if self.owners[slot] >= 0:
            self.slots[self.owners[slot]] = -1
        self.owners[slot], self.slots[expert] = expert, slot


def count_choices(counts, ids, positions):
    top_k = T.int32(ids.shape[1])
    for pair in range(T.thread_index(), T.int32(len(ids)) * top_k, THREADS):
        expert = ids[pair // top_k, pair % top_k]
        if len(positions) == 0 or positions[pair // top_k, 0] >= 0:
            T.atomic_add(counts[expert], 1)


@bl.kernel
def assign(
    ids: T.Dense[T.int32, 2],
    positions: T.Dense[T.int32, 2],
    pool: Pool,
    misses: T.Dense[T.int32, 2],
    fetched: T.Dense[T.int64, 1],
    first: T.int32,
    experts: T.int32,
):
    """`first` is the layer's first expert in the pool. Tokens whose position is negative need none.

    The first row of `misses` gets their count, and each other an expert and its slot. `fetched` adds up the counts.
    """
    assert experts <= min(MOST_EXPERTS, len(pool.owners)) and len(pool.owners) <= 1 << SLOT_BITS
    with T.grid(1, threads=THREADS):
        launch_dependents()
        counts, missing, victims = [T.shared(MOST_EXPERTS, T.int32) for _ in range(3)]
        missed = T.shared(1, T.int32)
        for expert in range(T.thread_index(), experts, THREADS):
            counts[expert], victims[expert] = 0, NO_KEY
        if T.thread_index() == 0:
            missed[0] = 0
        T.barrier()
        dependent_launch_wait()
        count_choices(counts, ids, positions)
        T.barrier()
        tokens = T.float32(len(ids))
        for expert in range(T.thread_index(), experts, THREADS):
            slot, odds, share = (
                pool.slots[first + expert],
                pool.odds[first + expert],
                T.float32(counts[expert]) / tokens,
            )
            pool.odds[first + expert] = share + (odds - share) * T.exp2(-tokens / HALF_LIFE)
            if counts[expert] > 0 and slot < 0:
                missing[T.atomic_add(missed[0], 1)] = expert
        T.barrier()
        for miss in range(missed[0]):
            key, last = NO_KEY, T.int32(len(pool.owners)) - 1
            for start in range(T.thread_index(), last + 1, BATCH * THREADS):
                for i in T.unroll(BATCH):
                    key = min(key, pool.eviction_key(min(start + i * THREADS, last), first, counts, experts))
            T.atomic_min(victims[miss], key)
            T.barrier()
            if T.thread_index() == 0:
                victim = victims[miss] % (1 << SLOT_BITS)
                pool.move_in(first + missing[miss], victim)
                misses[1 + miss, 0], misses[1 + miss, 1] = missing[miss], victim
            T.barrier()
        if T.thread_index() == 0:
            misses[0, 0] = missed[0]
            if missed[0] > 0:
                fetched[0] += missed[0]


@bl.kernel
def fetch(
    host: T.Dense[T.uint32, 2],
    memory: T.Dense[T.uint32, 1],
    ends: T.Dense[T.int32, 1],
    misses: T.Dense[T.int32, 2],
    blocks: T.int32,
):
    """A row of `host` has an expert's arrays, which end at `ends`. `memory` has all slots' first arrays, and so on."""
    words = host.shape[1]
    with T.grid(blocks, threads=THREADS) as block:
        launch_dependents()
        dependent_launch_wait()
        for item in range(4 * (block * THREADS + T.thread_index()), misses[0, 0] * words, 4 * blocks * THREADS):
            miss, word, start, end = 1 + item // words, item % words, T.int64(0), words
            chunk = T.load(host[misses[miss, 0], word], T.uint32[4])
            for i in range(len(ends)):
                start, end = (ends[i], end) if ends[i] <= word else (start, min(end, ends[i]))
            T.store(memory[len(memory) // words * start + misses[miss, 1] * (end - start) + word - start], chunk)
