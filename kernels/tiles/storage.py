"""Where a tile's elements are, as one thread sees it. `own` counts a thread's own elements, and `index` the tile's."""

import bitlathe.lang as T
from bitlathe.kernels.tiles.primitives import rolled, unrolled

MOST_UNROLLED = 1024
CPU_LANES = min(T.target.vector_size // 4, 16)


def product(numbers):
    return numbers[0] * product(numbers[1:]) if numbers else 1


def row_major(shape, index):
    return sum([i * product(shape[axis + 1 :]) for axis, i in enumerate(index)])


def widest(size):
    """The elements in one access."""
    return 16 // size if T.target.is_gpu else CPU_LANES


def every(conditions):
    return conditions[0] & every(conditions[1:]) if conditions else True


class Spread:
    """Each axis has its digits (count, place), from the lowest up; see src/base/layout/spread.hpp."""

    def __init__(self, shape, axes, may_unroll=True):
        self.shape, self.axes = shape, axes
        self.counts = [product([count for count, place in axis if place == 0]) for axis in axes]
        self.threads = [digit for axis in axes for digit in axis if digit[1] > 0]
        self.run = axes[-1][0][0] if axes and axes[-1] and axes[-1][0][1] == 0 else 1
        self.loop = unrolled if may_unroll and product(self.counts) <= MOST_UNROLLED else rolled

    def rolled(self):
        return Spread(self.shape, self.axes, may_unroll=False)

    def index(self, local, thread):
        return [self.position(axis, i, thread) for axis, i in zip(self.axes, local)]

    def position(self, axis, local, thread):
        result, step = 0, 1
        for i, (count, place) in enumerate(axis):
            is_last = not [digit for digit in axis[i + 1 :] if digit[1] == 0]
            result += step * (
                T.int32(T.uint32(thread) // place % count) if place else local if is_last else local % count
            )
            local, step = local if place else local // count, step * count
        return result

    def first_holder(self):
        """Of the threads that hold what this one does."""
        return T.int32(sum([T.uint32(T.thread_index()) // place % count * place for count, place in self.threads]))

    def each(self, visit, width=1, local=()):
        """Calls visit(local, index) for each of this thread's runs of `width` elements.

        `local` indexes the thread's elements, and `index` the tile's.
        """
        if len(local) == len(self.shape):
            index = self.index(local, T.thread_index())
            reaches = [product([count for count, _ in axis]) for axis in self.axes]
            if every([i < extent for i, extent, reach in zip(index, self.shape, reaches) if reach > extent]):
                visit(local, index)
            return
        step = width if len(local) + 1 == len(self.shape) else 1
        if self.counts[len(local)] == step:
            self.each(visit, width, local + (0,))
            return
        for i in self.loop(self.counts[len(local)] // step):
            self.each(visit, width, local + (i * step,))

    def each_once(self, visit, width=1):
        """The same, but threads that hold copies do nothing."""
        if product([count for count, _ in self.threads]) == T.block_size() or self.first_holder() == T.thread_index():
            self.each(visit, width)


class Fragment:
    kind = "fragment"

    def __init__(self, cells, spread):
        self.cells, self.spread, self.shape, self.dtype, self.widest = cells, spread, spread.shape, cells.dtype, 16

    def offset(self, local):
        return row_major(self.spread.counts, local)

    def load(self, local, index, width):
        first = self.offset(local)
        if T.target.is_gpu:
            return self.dtype[width]([self.cells[first + i] for i in range(width)])
        return T.load(self.cells[first], self.dtype[width])

    def store(self, local, index, values):
        first = self.offset(local)
        if T.target.is_gpu:
            for i, value in enumerate(values):
                self.cells[first + i] = value
        else:
            T.store(self.cells[first], values)


class Shared:
    """With a span, it lies as instructions/swizzled.py says."""

    kind = "shared"

    def __init__(self, cells, shape, span):
        self.cells, self.shape, self.span, self.dtype = cells, shape, span, cells.dtype
        self.widest = widest(self.dtype.size)

    def unswizzled(self, row, column):
        width = self.span // self.dtype.size if self.span > 0 else self.shape[-1]
        return column // width * (self.shape[0] * width) + row * width + column % width

    def offset(self, index):
        if self.span == 0:
            return row_major(self.shape, index)
        (row, column), width, chunk = index, self.span // self.dtype.size, 16 // self.dtype.size
        flips = row // (128 // self.span) % (self.span // 16) * chunk
        return column // width * (self.shape[0] * width) + row * width + (column % width ^ flips)

    def load(self, local, index, width):
        return T.load(self.cells[self.offset(index)], self.dtype[width])

    def store(self, local, index, values):
        T.store(self.cells[self.offset(index)], values)


class Window:
    """The part of a tensor that a tile covers. Each of the tensor's axes is (start, extent, stride)."""

    kind = "global"

    def __init__(self, first: T.place, axes, shape, chunk, has_edge=True):
        self.first, self.axes, self.shape, self.dtype = first, axes, shape, first.dtype
        self.chunk, self.has_edge = chunk, has_edge
        self.widest = chunk if T.target.is_gpu else CPU_LANES
        rank = min(len(axes), len(shape))
        outer, inner = axes[: len(axes) - rank], axes[len(axes) - rank :]
        sizes = shape[len(shape) - rank :]
        single = outer + [axis for axis, size in zip(inner, sizes) if size == 1]
        self.is_there = every([T.uint64(start) < T.uint64(extent) for start, extent, _ in single])
        self.bounds = [
            (0, 1) if size == 1 else [T.int32(min(max(edge - start, 0), size)) for edge in (0, extent)]
            for (start, extent, _), size in zip(inner, sizes)
        ]
        is_dense = chunk > 1 or not (has_edge or T.target.is_gpu)
        strides = [stride for _, _, stride in axes[:-1]] + [1 if is_dense else axes[-1][2]]
        self.corner = sum([axis[0] * stride for axis, stride in zip(axes, strides)])
        self.strides = strides[len(axes) - rank :]

    def is_inner(self):
        """Whether the window needs no guards."""
        corners = self.has([0 for _ in self.shape]) & self.has([extent - 1 for extent in self.shape])
        return corners & (T.target.is_gpu or self.strides[-1] == 1)

    def inner(self):
        return Window(self.first, self.axes, self.shape, self.chunk, has_edge=False)

    def has(self, index):
        if not self.has_edge:
            return True
        inside = [(low <= i) & (i < high) for i, (low, high) in zip(index[-len(self.bounds) :], self.bounds)]
        return self.is_there & every(inside)

    def offset(self, index):
        return self.corner + sum([i * stride for i, stride in zip(index[-len(self.strides) :], self.strides)])

    def is_whole(self, index, width):
        """On a GPU a run is aligned, and so lies wholly inside or outside."""
        if T.target.is_gpu or not self.has_edge:
            return self.has(index)
        return self.has(index) & (index[-1] + width <= self.bounds[-1][1]) & (self.strides[-1] == 1)

    def filled(self, index, values, fill):
        """With `fill` in the lanes that lie past an edge."""
        if T.target.is_gpu:
            return values if self.has(index) else values.dtype[len(values)](fill)
        lanes = T.local(len(values), values.dtype)
        T.store(lanes[0], values)
        if not self.is_whole(index, len(values)):
            for i in range(len(values)):
                lanes[i] = lanes[i] if self.has(index[:-1] + [index[-1] + i]) else fill
        return T.load(lanes[0], values.dtype[len(values)])

    def load(self, local, index, width):
        values = self.dtype[width](0)
        if self.is_whole(index, width):
            values = T.load(T.offset(self.first, self.offset(index)), self.dtype[width])
        elif not T.target.is_gpu:
            some = T.local(width, self.dtype)
            for i in range(width):
                at = index[:-1] + [index[-1] + i]
                some[i] = T.load(T.offset(self.first, self.offset(at))) if self.has(at) else 0
            values = T.load(some[0], self.dtype[width])
        return values

    def store(self, local, index, values):
        if self.is_whole(index, len(values)):
            T.store(T.offset(self.first, self.offset(index)), values)
        elif not T.target.is_gpu:
            some = T.local(len(values), self.dtype)
            T.store(some[0], values)
            for i in range(len(values)):
                at = index[:-1] + [index[-1] + i]
                if self.has(at):
                    T.store(T.offset(self.first, self.offset(at)), some[i])


def strips_inside(axes, width, most):
    """How many runs of `width`, from the start of a window of one row, need no guards."""
    start, extent, stride = axes[-1]
    is_there = every([T.uint64(start) < T.uint64(extent) for start, extent, _ in axes]) & (stride == 1)
    return T.int32(min((extent - start) // width, most)) if is_there else 0


@T.instruction
def _address_of(place: T.place):
    T.cxx("(long long){place}")
    return T.int64(0)


def _bounds(first: T.place, *numbers):
    """The addresses that a parameter spans. `numbers` are its extents, and then its strides."""
    rank, address = len(numbers) // 2, _address_of(first)
    reaches = [(extent - 1) * stride * first.dtype.size for extent, stride in zip(numbers[:rank], numbers[rank:])]
    low, high = [address + sum([pick(reach, 0) for reach in reaches]) for pick in (min, max)]
    return low, high + first.dtype.size


def are_apart(pairs):
    bounds = [(_bounds(*a), _bounds(*b)) for a, b in pairs]
    return every([(a[1] <= b[0]) | (b[1] <= a[0]) for a, b in bounds])
