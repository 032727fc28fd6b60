"""T.scan and T.cumsum. A thread scans a run of its own. The totals go by shuffles, then through shared memory."""

import bitlathe.lang as T
from bitlathe.kernels.tiles.gemm import divisors
from bitlathe.kernels.tiles.operations import _need_dense, _value_type, cast
from bitlathe.kernels.tiles.primitives import is_constant, per_thread, typed, unrolled
from bitlathe.kernels.tiles.reductions import _add, _need_axis, _widened
from bitlathe.kernels.tiles.storage import Spread, product

_RUN = 8  # elements of the last axis that a thread should have, to load them at once


def _spread_for(shape):
    """Along each axis a thread has one run."""
    axes, place = [], 1
    for back in T.unroll(1, len(shape) + 1):
        wanted = T.cdiv(shape[-back], _RUN if back == 1 else 1)
        count = max([count for count in divisors(T.block_size() // place) if count <= wanted])
        axes, place = [[(T.cdiv(shape[-back], count), 0), (count, place)]] + axes, place * count
    return Spread(shape, axes)


def _lanes_of(count, place):
    """How many of a digit's threads lie in one warp, where shuffles reach them."""
    size = T.target.warp_size
    has_warps = T.target.has("warps") and T.block_size() % size == 0
    return max([lanes for lanes in divisors(count) if lanes == 1 or has_warps and size % (lanes * place) == 0])


class _Scan:
    """A thread's part. `holder` numbers the threads along the axis, and `rank` a run's elements in the scan's order."""

    def __init__(self, tiles, spread, axis, combine, reverse):
        (self.run, _), (self.count, self.place) = spread.axes[axis]
        self.tiles, self.combine, self.reverse, self.extent = tiles, combine, reverse, spread.shape[axis]
        self.stride, self.lines = product(spread.counts[axis + 1 :]), product(spread.counts) // self.run
        self.holder, self.lanes = T.thread_index() // self.place % self.count, _lanes_of(self.count, self.place)
        self.threads = product([count for count, _ in spread.threads])  # any others repeat what these hold
        self.step, self.last_lane = (-1, 0) if reverse else (1, self.lanes - 1)

    def position(self, rank):
        return self.run - 1 - rank if self.reverse else rank

    def cell(self, line, rank):
        return (line // self.stride * self.run + self.position(rank)) * self.stride + line % self.stride

    def load(self, line, rank):
        return [tile[self.cell(line, rank)] for tile in self.tiles]

    def add_before(self, line, rank, earlier, is_there):
        numbers = self.joined(earlier, self.load(line, rank), is_there & self.has(self.holder, rank))
        for tile, number in zip(self.tiles, numbers):
            tile[self.cell(line, rank)] = number

    def joined(self, earlier, later, is_there):
        return self.combine(earlier, later) if is_there else later

    def has(self, holder, rank=None):
        """Whether that is no padding. The last of a run, which is the default, has its total."""
        position = self.position(self.run - 1 if rank is None else rank)
        return self.run * self.count == self.extent or holder * self.run + position < self.extent

    def in_run(self, line):
        for rank in unrolled(1, self.run):
            self.add_before(line, rank, self.load(line, rank - 1), self.has(self.holder, rank - 1))

    def from_lane(self, numbers, distance):
        """Those of the holder that comes so much earlier in this warp, and whether there is one."""
        other = self.holder - self.step * distance
        lane = T.lane() - self.step * distance * self.place & T.target.warp_size - 1
        is_there = (other // self.lanes == self.holder // self.lanes) & self.has(other)
        return [T.shuffle(number, lane) for number in numbers], is_there

    def in_warp(self, line):
        """Gives the warp's total as far as this thread."""
        total = self.load(line, self.run - 1)
        for distance in [1 << bit for bit in range(6) if 1 << bit < self.lanes]:
            earlier, is_there = self.from_lane(total, distance)
            total = self.joined(earlier, total, is_there & self.has(self.holder))
        return total

    def earlier_warps(self, totals, line):
        """The total of all before this thread's, and whether there are any."""
        groups, group = self.count // self.lanes, self.holder // self.lanes
        first = self.slot() - group * self.place
        total, is_there = [part.dtype(0) for part in totals], False
        for rank in (unrolled if groups <= 16 else range)(groups - 1):
            other = groups - 1 - rank if self.reverse else rank
            if (self.step * other < self.step * group) & self.has(other * self.lanes + self.last_lane):
                total = self.joined(total, [part[line, first + other * self.place] for part in totals], is_there)
                is_there = True
        return total, is_there

    def slot(self):
        """Which the lanes that scan together have in common."""
        thread = T.thread_index() % self.threads
        return thread // (self.lanes * self.place) * self.place + thread % self.place

    def complete(self):
        lines, has_groups = self.lines, self.count > self.lanes
        own = [T.local(lines, tile.dtype) for tile in self.tiles]
        slots = (lines, self.threads // self.lanes)
        totals = [T.shared(slots, tile.dtype, swizzled=False) for tile in self.tiles if has_groups]
        for line in unrolled(lines):
            self.in_run(line)
            for i, number in enumerate(self.in_warp(line)):
                own[i][line] = number
                if has_groups and self.holder % self.lanes == self.last_lane and T.thread_index() < self.threads:
                    totals[i][line, self.slot()] = number
        if has_groups:
            T.barrier()
        for line in unrolled(lines) if self.count > 1 else ():
            earlier, is_there = self.all_earlier([part[line] for part in own], totals, line)
            for rank in unrolled(self.run):
                self.add_before(line, rank, earlier, is_there)

    def all_earlier(self, own, totals, line):
        if self.lanes == 1:
            return self.earlier_warps(totals, line)
        of_lanes, has_lanes = self.from_lane(own, 1)
        if not totals:
            return of_lanes, has_lanes
        of_warps, has_warps = self.earlier_warps(totals, line)
        both = self.joined(of_warps, of_lanes, has_warps & has_lanes)
        return [one if has_lanes else other for one, other in zip(both, of_warps)], has_lanes | has_warps


def scan(tiles, combine, axis=-1, reverse=False):
    """Inclusive, of a tile or a tuple of tiles. `combine(earlier, later)` must be associative."""
    assert not is_constant(combine), "T.scan takes the function before the axis"
    is_one = T.is_tensor(tiles)
    tiles = [tiles] if is_one else tiles
    for tile in tiles:
        _need_axis(tile, axis)
        _need_dense(tile)
        assert tile.shape == tiles[0].shape, ("the tiles' shapes differ:", tiles[0].shape, "and", tile.shape)
    assert axis is not None, "a scan needs an axis"
    shape, axis, dtypes = tiles[0].shape, axis % len(tiles[0].shape), [_value_type(tile.dtype) for tile in tiles]

    def combined(earlier, later):
        numbers = [combine(earlier[0], later[0])] if is_one else combine(earlier, later)
        assert len(numbers) == len(tiles), ("the function must give", len(tiles), "numbers, not", len(numbers))
        for number, dtype in zip(numbers, dtypes):
            given = typed(number).dtype
            fits = dtype.is_float >= given.is_float and (is_constant(number) or given.size <= dtype.size)
            assert fits, ("the function gives", given, "for a tile of", dtype, "; cast the tile first")
        return [dtype(number) for number, dtype in zip(numbers, dtypes)]

    def in_thread(*cells):
        _Scan(cells, spread, axis, combined, reverse).complete()

    results, spread = [cast(tile, dtype) for tile, dtype in zip(tiles, dtypes)], _spread_for(shape)
    per_thread(in_thread, spread.axes, *results)
    return results[0] if is_one else results


def cumsum(tile, axis=-1, reverse=False):
    return scan(_widened(tile), _add, axis, reverse)
