"""The split-K reduction over warps and over a cluster, in a fixed order."""

import bitlathe.lang as T
from bitlathe.kernels.instructions.hopper import (
    acquire_from_peers,
    arrive_at_peer,
    arrive_once,
    init_barrier,
    release_to_peers,
    wait_for_peers,
    wait_for_phase,
)


class RingSplitK:
    """Warps leave their fragments in their own block. Each run of fragments has a warp of the cluster that collects it.

    `filled` says that a job's parts are all there, and `drained` that they have been read.
    """

    def __init__(self, plan):
        self.split, self.warps, self.token_tiles = plan.split, plan.warps_n * plan.warps_k, T.cdiv(plan.tokens, 8)
        self.count = plan.warps_n * plan.row_tiles * self.token_tiles
        per_warp = T.cdiv(self.count, self.warps * self.split)
        self.run = max(n for n in (1, 2, 4, 8) if n <= per_warp and self.token_tiles % n == 0)
        self.lanes = min(T.cdiv(plan.tokens, 2), 4)  # of each four, that have tokens
        self.shape = (plan.warps_k, self.count, 8 * self.lanes)
        self.size = plan.warps_k * self.count * self.lanes * 128
        self.filled, self.drained = T.shared(1, T.uint64), T.shared(1, T.uint64)

    def set_up(self):
        for barrier in (self.filled, self.drained):
            init_barrier(barrier[0], T.int32(self.warps * self.split))

    def place(self):
        return T.lane() // 4 * self.lanes + T.lane() % self.lanes

    def tell_all(self, barrier):
        if self.split == 1:
            arrive_once(barrier[0])
        else:
            release_to_peers()
            T.sync_warp()
            if T.lane() < self.split:
                arrive_at_peer(T.peer(barrier, T.lane())[0], T.int32(0))

    def free_box(self, ring, slot, phase, dtype, turn):
        """Waits for room for the parts. A cluster has only one job, so after it the ring's memory is free."""
        if self.split > 1:
            ring.wait_until_idle(slot, phase)
            return T.view(ring.memory[0], self.shape, dtype[4])
        wait_for_phase(self.drained[0], turn % 2 ^ 1)
        return T.shared(self.shape, dtype[4])

    def leave(self, box, fragments, first_tile, warp_k):
        if T.lane() % 4 < self.lanes:
            for i, row in enumerate(fragments):
                for j, fragment in enumerate(row):
                    box[warp_k, (first_tile + i) * self.token_tiles + j, self.place()] = fragment
        self.tell_all(self.filled)

    def collect(self, box, epilogue, first_tile, first_token, collector, turn):
        if self.split == 1:
            wait_for_phase(self.filled[0], turn % 2)
        else:
            wait_for_peers(self.filled[0], T.int32(0))
            acquire_from_peers()
        parts = [T.peer(box, rank)[warp_k] for rank in range(self.split) for warp_k in range(len(box))]
        numbers = [T.uint32(i + collector * self.run) for i in range(0, self.count, self.warps * self.split * self.run)]
        runs = [
            [
                sum(part[number + j, self.place()] for part in parts) if number < self.count else box.dtype(0)
                for j in range(self.run)
            ]
            for number in numbers
        ]
        self.tell_all(self.drained)
        for number, totals in zip(numbers, runs):
            if number < self.count:
                row_tile, token_tile = T.int32(number // self.token_tiles), T.int32(number % self.token_tiles)
                epilogue.store([totals], first_tile + row_tile, first_token + 8 * token_tile)
        if self.split > 1:  # a block's memory ends with it
            wait_for_peers(self.drained[0], T.int32(0))
