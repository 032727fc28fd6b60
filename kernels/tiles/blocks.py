"""How blocks work together, and with the kernel before them."""

import bitlathe.kernels.instructions.ptx as ptx
import bitlathe.lang as T
from bitlathe.kernels.tiles.operations import copy
from bitlathe.kernels.tiles.primitives import need_whole_block
from bitlathe.kernels.tiles.reductions import _widened


def release():
    """Goes before the atomic operation that tells other blocks of this one's stores."""
    need_whole_block()
    T.barrier()
    T.fence()


def acquire():
    """Goes after the atomic operation that saw such a sign."""
    need_whole_block()
    T.fence()
    T.barrier()


def _meet_cluster():
    T.cluster_arrive()
    T.cluster_wait()


def cluster_sum(tile):
    """Each block of the cluster gets the sum of all their tiles, which is added up in the order of their ranks."""
    tile = _widened(tile)
    if T.cluster_size() == 1:
        return T.cast(tile, tile.dtype)
    part, total = T.shared(tile.shape, tile.dtype, swizzled=False), T.fragment(tile.shape, tile.dtype)
    copy(tile, part)
    _meet_cluster()
    for index in T.parallel(tile.shape):
        total[index] = sum([T.peer(part, rank)[index] for rank in range(T.cluster_size())])
    _meet_cluster()
    return total


def wait_for_predecessor():
    """Goes first. The kernel may then start before the one before it has ended, and waits for that here."""
    ptx.dependent_launch_wait()


def launch_dependents():
    ptx.launch_dependents()


def _by_swaps(place: T.place, value, name):
    """The atomic operations that targets lack."""
    value, word = place.dtype(value), (T.uint16, T.uint32, T.uint64)[place.dtype.size // 4]

    def attempt(old):
        kept = min(old, value) if name == "atomic_min" else max(old, value) if name == "atomic_max" else value
        found = T.atomic_cas(place, old, old + value if name == "atomic_add" else kept)
        return found, T.bitcast(found, word) == T.bitcast(old, word)

    old, has_stored = place.dtype(0), False
    while not has_stored:
        old, has_stored = attempt(old)
    return old
