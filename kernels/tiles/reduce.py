"""A thread's part of a reduction: its own elements, then its warp's by shuffles, then the block's in shared memory."""

import bitlathe.lang as T
from bitlathe.kernels.tiles.primitives import unrolled
from bitlathe.kernels.tiles.storage import CPU_LANES, Fragment, Spread, product


def each_cell(tile):
    return unrolled(len(tile.cells))


def reduce_in_thread(source, target, identity, combine, width):
    """Runs of `width` go side by side into the target's last axis."""
    for i in each_cell(target):
        target.cells[i] = identity

    def add(local, index):
        first = target.offset([i if kept == whole else 0 for i, kept, whole in zip(local, target.shape, source.shape)])
        for i in range(width) if width > 1 else (0,):
            target.cells[first + i] = combine(target.cells[first + i], source.cells[source.offset(local) + i])

    source.spread.each(add, width)


def across_lanes(target, count, place, combine):
    """Returns what is left of the digit."""
    lanes = T.target.warp_size
    for _ in T.unroll(6):
        if T.target.has("warps") and count % 2 == 0 and lanes % (2 * place) == 0 and T.block_size() % lanes == 0:
            for i in each_cell(target):
                target.cells[i] = combine(target.cells[i], T.shuffle(target.cells[i], T.lane() ^ place))
            count, place = count // 2, place * 2
    return count, place


def across_warps(target, spread, digits, identity, combine):
    """Every thread combines the same parts in the same order, so that copies agree."""
    parts = T.shared((len(target.cells), T.block_size()), target.dtype, swizzled=False)
    for i in each_cell(target):
        parts[i, T.thread_index()] = target.cells[i]
    T.barrier()
    holder = T.uint32(spread.first_holder())
    first = T.int32(holder - sum([holder // place % count * place for count, place in digits]))
    counts = [count for count, _ in digits]
    for i in each_cell(target):
        total = identity
        for other in unrolled(product(counts)):
            steps = [other // product(counts[:d]) % count * place for d, (count, place) in enumerate(digits)]
            total = combine(total, parts[i, first + sum(steps)])
        target.cells[i] = total
    T.barrier()


def across_threads(target, spread, digits, identity, combine):
    """Other GPUs may have many parts and little shared memory, so cells go one at a time, and a digit at a time."""
    parts, holder = T.shared(T.block_size(), target.dtype, swizzled=False), T.uint32(spread.first_holder())
    for i in each_cell(target):
        for count, place in [part for digit in digits for part in in_sixteens(*digit)]:
            parts[T.thread_index()] = target.cells[i]
            T.barrier()
            first, total = T.int32(holder - holder // place % count * place), identity
            for other in unrolled(count):
                total = combine(total, parts[first + other * place])
            target.cells[i] = total
            T.barrier()


def in_sixteens(count, place):
    return [(16, place)] + in_sixteens(count // 16, 16 * place) if count > 16 and count % 16 == 0 else [(count, place)]


def into_lanes(source, shape, identity, combine):
    """On a CPU, into a vector for each row, or into several so that no addition waits for the one before."""
    lanes = Fragment(T.local(product(shape), source.dtype), Spread(shape, [[(n, 0)] for n in shape]))
    reduce_in_thread(source, lanes, identity, combine, shape[-1])
    return lanes


def reduce(source, target, identity, combine):
    for width, least in ((4 * CPU_LANES, 4), (CPU_LANES, 2)) if not T.target.is_gpu and target.shape[-1] == 1 else ():
        if source.shape[-1] % width == 0 and source.shape[-1] >= least * width:
            source = into_lanes(source, target.shape[:-1] + [width], identity, combine)
    reduce_in_thread(source, target, identity, combine, 1)
    axes = [axis for axis, kept, whole in zip(source.spread.axes, target.shape, source.shape) if kept < whole]
    digits = [across_lanes(target, count, place, combine) for axis in axes for count, place in axis if place > 0]
    digits = [digit for digit in digits if digit[0] > 1]
    if digits:
        across = across_warps if T.target.has("sm_80") else across_threads
        across(target, source.spread, digits, identity, combine)
