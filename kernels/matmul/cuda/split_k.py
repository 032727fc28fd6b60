"""How the fragments of a split K meet in shared memory, and which warp collects each."""

import bitlathe.lang as T
from bitlathe.kernels.instructions.hopper import arrive_expecting, init_barrier, store_async, wait_for_phase
from bitlathe.kernels.matmul.cuda.shared_memory import has_inbox, inbox_shape, parts_shape
from bitlathe.kernels.tiles.split_k import SplitK


class Inbox:
    """The blocks of a cluster send each fragment to its collector's. That is one trip, where `SplitK` makes three."""

    def __init__(self, rank, dtype, plan):
        self.rank, self.plan = rank, plan
        self.parts, self.filled = T.shared(inbox_shape(plan), dtype[4]), T.shared(1, T.uint64)

    def set_up(self):
        (senders, _, lanes), split = self.parts.shape, self.plan.split
        fragments = (parts_shape(self.plan)[1] + split - 1 - self.rank) // split
        init_barrier(self.filled[0], T.int32(1))
        arrive_expecting(self.filled[0], T.int32(16 * senders * lanes * fragments))

    def send(self, warp_k, number, place, fragment):
        owner, slot = T.int32(T.uint32(number) % self.plan.split), T.uint32(number) // self.plan.split
        sender = self.rank * self.plan.warps_k + warp_k
        store_async(T.peer(self.filled, owner)[0], T.peer(self.parts, owner)[sender, slot, place], fragment)

    def total(self, number, place):
        parts = [self.parts[sender, number // self.plan.split, place] for sender in range(len(self.parts))]
        return sum(parts[1:], parts[0])


class Collector:
    """Each run of fragments has one warp of the cluster. `corner` is the block's first row tile and token."""

    def __init__(self, output, corner, warp, rank, plan, longest_run=8, looks_ahead=False):
        self.output, self.corner, self.warp, self.plan = output, corner, warp, plan
        (_, self.count, places), self.token_tiles = parts_shape(plan), T.cdiv(plan.tokens, 8)
        self.lanes, warps = places // 8, plan.warps_n * plan.warps_k * plan.split
        self.place = T.lane() // 4 * self.lanes + T.lane() % self.lanes
        most = min(T.cdiv(self.count, warps), longest_run)
        self.run = max(n for n in (1, 2, 4, 8) if n <= most and self.token_tiles % n == 0)
        self.numbers = [
            T.uint32(i + (warp * plan.split + rank) * self.run) for i in range(0, self.count, warps * self.run)
        ]
        has_room = looks_ahead and len(self.numbers) * self.run <= 2  # in the registers
        corners = [self.corner_of(min(number, self.count - 1)) for number in self.numbers]
        self.aheads = [output.look_ahead(self.run, *corner) if has_room else None for corner in corners]

    def corner_of(self, number):
        row_tile, token_tile = T.int32(number // self.token_tiles), T.int32(number % self.token_tiles)
        return self.corner[0] + row_tile, self.corner[1] + 8 * token_tile

    def hand_on(self, fragments, put):
        """By put(warp along K, the fragment's number, the lane's place, the fragment)."""
        plan, warp = self.plan, self.warp
        warp_n, warp_k = (warp % plan.warps_n, warp // plan.warps_n) if plan.warps_k > 1 else (warp, 0)
        if T.lane() % 4 < self.lanes:
            for i, line in enumerate(fragments):
                for j, fragment in enumerate(line):
                    put(warp_k, (warp_n * plan.row_tiles + i) * self.token_tiles + j, self.place, fragment)

    def exchange(self, inbox, fragments):
        """Its runs are single fragments."""
        self.hand_on(fragments, inbox.send)
        wait_for_phase(inbox.filled[0], T.int32(0))
        for number, ahead in zip(self.numbers, self.aheads):
            if number < self.count:
                self.output.store([[inbox.total(number, self.place)]], *self.corner_of(number), ahead)

    def reduce(self, split_k, box, fragments, job=0):
        def leave(warp_k, number, place, fragment):
            box[warp_k, number, place] = fragment

        def total(number, j):
            return split_k.total(box, (number + j, self.place), box.dtype) if number < self.count else box.dtype(0)

        self.hand_on(fragments, leave)
        split_k.wait_for_parts(job)
        runs = [[total(number, j) for j in range(self.run)] for number in self.numbers]
        split_k.release([total for totals in runs for total in totals])
        for number, totals, ahead in zip(self.numbers, runs, self.aheads):
            if number < self.count:
                self.output.store([totals], *self.corner_of(number), ahead)
        split_k.end()


def swaps_halves(plan):
    return plan.split == 2 and plan.warps_k == 1 and plan.tokens % 16 == 0 and not has_inbox(plan)


def swap_halves(split_k, box, fragments, output, corner, warp, rank):
    """Between two blocks. Each warp keeps half of its tokens, so that only the others pass through shared memory."""
    half, first_tile = len(fragments[0]) // 2, warp * len(fragments)
    for i, line in enumerate(fragments):
        for j in T.unroll(half):
            box[0, (first_tile + i) * half + j, T.lane()] = line[half + j] if rank == 0 else line[j]
    split_k.wait_for_parts()
    theirs = T.peer(box, 1 - rank)
    totals = [
        [
            (line[j] if rank == 0 else line[half + j]) + theirs[0, (first_tile + i) * half + j, T.lane()]
            for j in range(half)
        ]
        for i, line in enumerate(fragments)
    ]
    split_k.release([total for line in totals for total in line])
    output.store(totals, corner[0] + first_tile, corner[1] + 8 * half * rank)
    split_k.end()


def new_split_k(rank, y, plan):
    if has_inbox(plan):
        return Inbox(rank, T.int32 if y.dtype == T.int32 else T.float32, plan)
    return SplitK(plan.split, plan.warps_n * plan.warps_k) if plan.split * plan.warps_k > 1 else None


class JobEnd:
    """A warp's way from its fragments to y. It is made before the main loop, so that it can look ahead."""

    def __init__(self, output, split_k, corner, warp, rank, plan):
        self.output, self.split_k, self.corner, self.warp, self.rank, self.plan = (
            output,
            split_k,
            corner,
            warp,
            rank,
            plan,
        )
        is_collected, longest_run = split_k is not None and not swaps_halves(plan), 1 if has_inbox(plan) else 8
        self.collector = Collector(output, corner, warp, rank, plan, longest_run, True) if is_collected else None

    def box(self, ring, dtype, job):
        if self.plan.split > 1:
            ring.x_pipeline.wait_until_idle()
            return T.view(ring.memory[0], parts_shape(self.plan), dtype[4])
        self.split_k.wait_for_room(job)
        return T.shared(parts_shape(self.plan), dtype[4])

    def store(self, fragments, ring, job):
        if self.split_k is None:
            self.output.store(fragments, self.corner[0] + self.warp * self.plan.row_tiles, self.corner[1])
        elif has_inbox(self.plan):
            self.collector.exchange(self.split_k, fragments)
        elif swaps_halves(self.plan):
            box = self.box(ring, fragments[0][0].dtype, job)
            swap_halves(self.split_k, box, fragments, self.output, self.corner, self.warp, self.rank)
        else:
            self.collector.reduce(self.split_k, self.box(ring, fragments[0][0].dtype, job), fragments, job)
