"""What the sampling kernels take. src/ops/sampling.hpp has the host's side, and says what each setting means."""

import bitlathe.lang as T

TEMPERATURE, TOP_P, MIN_P, REPETITION, PRESENCE, FREQUENCY = 0, 1, 2, 3, 4, 5  # the bits of a float32
TOP_K, HISTORY, ALTERNATIVES, POSITION, SEED = 6, 7, 8, 9, 10

THREADS = 512 if T.target.has("sm_80") else 128 if T.target.is_gpu else 64  # on a CPU, the width of a tile


class Choices:
    """A row of each is for one token that is to be chosen."""

    logits: T.Dense[T.float32, 2]
    settings: T.Dense[T.int32, 2]
    histories: T.Dense[T.int32, 2]  # for each token: 2 for each time chosen, plus 1 if in the prompt; -1 forbids it
    results: T.Dense[T.int32, 2]  # the token and its log-probability, then the same for each alternative

    def number(self, row, setting):
        return T.bitcast(self.settings[row, setting], T.float32)

    def vocabulary(self):
        return T.int32(self.logits.shape[1])


def reduce_over(count, function, combine, identity):
    """Combines function(0) to function(count - 1). All the block's threads call it, and get the result."""
    partial = T.full(THREADS, identity, identity.dtype)
    for first in range(0, count, THREADS):
        for i in T.parallel(THREADS):
            partial[i] = combine(partial[i], function(first + i) if first + i < count else identity)
    return T.reduce(partial, combine, identity)


def add(a, b):
    return a + b


def ordered(value):
    """An integer that grows with the float."""
    bits = T.bitcast(value + 0.0, T.uint32)
    return bits ^ (T.uint32(0xFFFFFFFF) if bits >> 31 != 0 else T.uint32(0x80000000))


def unordered(key):
    return T.bitcast(key ^ (T.uint32(0x80000000) if key >> 31 != 0 else T.uint32(0xFFFFFFFF)), T.float32)


def ranked(value, index):
    """The greatest of these has the greatest value, and of equal ones the lowest index."""
    return T.uint64(ordered(value)) << 32 | T.uint64(0x7FFFFFFF - index)


def index_of(rank):
    return 0x7FFFFFFF - T.int32(rank & 0x7FFFFFFF)


def value_of(rank):
    return unordered(T.uint32(rank >> 32))
