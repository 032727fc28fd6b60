"""The split-K reduction through shared memory, for every kernel that has one. Parts are added in a fixed order.

Each group of threads leaves its part in its own block, in box[group]. Any thread of the cluster then adds up an item.
"""

import bitlathe.lang as T
from bitlathe.kernels.instructions.hopper import (
    acquire_from_peers,
    arrive_at_peer,
    arrive_once,
    init_barrier,
    publish_barriers,
    release_to_peers,
    wait_for_peers,
    wait_for_phase,
)


class SplitK:
    """Over `ranks` blocks of a cluster. With `warps`, only so many of each block's take part, in job after job.

    Both need barriers in shared memory: `filled` says that the parts are all there, and `drained` that they are read.
    """

    def __init__(self, ranks=1, warps=None):
        self.ranks, self.warps = ranks, T.block_size() // 32 if warps is None else warps
        self.has_barriers = ranks > 1 or warps is not None
        self.filled, self.drained = [T.shared(1, T.uint64) if self.has_barriers else None for _ in range(2)]

    def set_up(self):
        for barrier in (self.filled, self.drained):
            init_barrier(barrier[0], T.int32(self.warps * self.ranks))

    def start(self):
        """For a kernel with no such barriers: this goes first, and `wait_for_cluster` before any part is left."""
        if self.ranks > 1:
            if T.thread_index() == 0:
                self.set_up()
                publish_barriers()
            T.cluster_arrive(relaxed=True)

    def wait_for_cluster(self):
        if self.ranks > 1:
            T.barrier()
            T.cluster_wait()

    def tell_all(self, barrier, rotation=0):
        if self.ranks == 1:
            arrive_once(barrier[0])
        else:
            T.sync_warp()
            if T.lane() < self.ranks:
                peer = T.int32((T.uint32(T.lane()) + rotation) % self.ranks)
                arrive_at_peer(T.peer(barrier, peer)[0], T.int32(0))

    def wait_for_room(self, job):
        wait_for_phase(self.drained[0], job % 2 ^ 1)

    def wait_for_parts(self, job=0):
        """A cluster has only one job."""
        if not self.has_barriers:
            T.barrier()
            return
        if self.ranks > 1:
            release_to_peers()
        self.tell_all(self.filled)
        if self.ranks == 1:
            wait_for_phase(self.filled[0], job % 2)
        else:
            wait_for_peers(self.filled[0], T.int32(0))
            acquire_from_peers()

    def parts(self, box, index, vector):
        boxes = [box] if self.ranks == 1 else [T.peer(box, rank) for rank in range(self.ranks)]
        return [T.load(of_block[group][index], vector) for of_block in boxes for group in range(len(box))]

    def total(self, box, index, vector):
        parts = self.parts(box, index, vector)
        return sum(parts[1:], parts[0])

    def release(self, unstored=()):
        """Says that the parts are read, after which a peer may end. No cheap fence waits for a load from a peer.

        So the totals that are still `unstored` decide which lane tells which peer, which makes the warp wait for them.
        """
        bits = sum(T.bitcast(total[0], T.uint32) for total in unstored)
        if self.has_barriers:
            self.tell_all(self.drained, T.shuffle(bits >> 8, 0) if self.ranks > 1 and len(unstored) > 0 else 0)

    def end(self):
        """A block's memory ends with it."""
        if self.ranks > 1:
            wait_for_peers(self.drained[0], T.int32(0))
