"""The gated delta rule, a recurrence that stands in for attention. src/ops/gated_delta.hpp has the host's side.

Each value head of a sequence has a state S, [key width, value width]. For each token:

    S *= decay;  S += outer(k, beta * (v - k @ S));  out = q @ S

q, k and v come from a causal convolution over the last TAPS tokens, so its last inputs are kept too. A head's record is
all that it keeps of a sequence: S and those inputs.
"""

import bitlathe as bl
import bitlathe.lang as T
from bitlathe.kernels.attention.operands import Places
from bitlathe.kernels.instructions.ptx import dependent_launch_wait, launch_dependents

TAPS, WIDEST = 4, 128
LANES = 1 if T.target.is_gpu else min(T.target.vector_size // 4, 16)  # columns of S that a thread has at a time
COLUMNS = T.float32[LANES]


class Heads:
    """A row of `inputs` has all heads' queries, keys and values; then the output's gates, the betas and the steps."""

    inputs: T.Dense[T.any, 2]
    convolved: T.Dense[T.float32, 2]
    key_heads: T.int32
    value_heads: T.int32
    key_width: T.int32
    value_width: T.int32

    def channels(self, kind, head):
        """The first and the count of a head's queries (0), keys (1) or values (2)."""
        width = self.key_width if kind < 2 else self.value_width
        return kind * self.key_heads * self.key_width + head * width, width


class States:
    """A record is S, and then for queries, keys and values TAPS - 1 lines of inputs, from the oldest.

    A sequence's list of pages is preceded by the pages that its records are read from, and those that they go to.
    """

    records: T.Dense[T.float32, 3]  # [pages, records in a page, numbers]
    first_record: T.int32  # of this layer
    pages_in_state: T.int32

    def both(self, places, row, head):
        number, in_page = self.first_record + head, T.int32(self.records.shape[1])
        lists = [places.first_page(row) - back * self.pages_in_state for back in (2, 1)]
        return [self.records[places.pages[first + number // in_page], number % in_page] for first in lists]


def place_of_input(heads, kind, line, column):
    width = heads.key_width if kind < 2 else heads.value_width
    return heads.key_width * (heads.value_width + kind * (TAPS - 1)) + line * width + column


def taps_in_step(places, row):
    """How many of the tokens before the row's have a row too."""
    return sum(T.int32(places.are_neighbours(row, row - i)) for i in range(1, TAPS))


def earlier_input(heads, places, record, row, back, kind, head, column):
    """That of the token `back` before the row's: from the step, from the record, or 0 before the sequence's start."""
    in_step = taps_in_step(places, row)
    value = 0.0
    if back <= in_step:
        value = T.float32(heads.inputs[row - back, heads.channels(kind, head)[0] + column])
    elif back <= places.position(row):
        value = record[place_of_input(heads, kind, TAPS - 1 - back + in_step, column)]
    return value


@bl.kernel
def convolve(heads: Heads, states: States, places: Places, taps: T.Dense[T.float32, 2]):
    """Queries and keys get the length 1. `taps` is [TAPS, channels], from the oldest."""
    with T.grid(2 * heads.key_heads + heads.value_heads, len(heads.inputs), threads=WIDEST) as (block, row):
        launch_dependents()
        dependent_launch_wait()
        if places.position(row) >= 0:
            kind = min(block // heads.key_heads, 2)
            head = block - kind * heads.key_heads
            (first, width), (record, _) = heads.channels(kind, head), states.both(places, row, head)
            in_step = taps_in_step(places, row)
            total = T.zeros((WIDEST,), T.float32)
            for back in T.unroll(TAPS):
                weights = T.read(taps[TAPS - 1 - back, first], (WIDEST,))
                if back <= in_step:
                    total += weights * T.read(heads.inputs[row - back, first], (WIDEST,), T.float32)
                elif back <= places.position(row):
                    line = TAPS - 1 - back + in_step
                    total += weights * T.read(record[place_of_input(heads, kind, line, 0)], (WIDEST,))
            values = T.where(T.indices((WIDEST,))[0] < width, total * T.sigmoid(total), 0.0)
            if kind < 2:
                values *= T.rsqrt(T.sum(values * values) + 1e-6)
            for i in T.parallel(WIDEST):
                if i < width:
                    heads.convolved[row, first + i] = values[i]


def softplus(x):
    """For a small e^x, 1 + e^x would lose its digits."""
    small = T.exp(-abs(x))
    return max(x, 0.0) + (T.log(1 + small) if small > 0.02 else small * (1 - small * (0.5 - small / 3)))


def keep_inputs(heads, places, records, last_row, head):
    for kind in T.unroll(3):
        if kind == 2 or head < heads.key_heads:
            for column in range(T.thread_index(), heads.channels(kind, head)[1], T.block_size()):
                backs = range(TAPS - 2, -1, -1)
                inputs = [
                    earlier_input(heads, places, records[0], last_row, back, kind, head, column) for back in backs
                ]
                for line, value in enumerate(inputs):
                    records[1][place_of_input(heads, kind, line, column)] = value


def advance(state, lines, queries, keys, values, decay, beta):
    """One token, for some columns of S. Four sums are under way at once."""
    sums = T.local(4, COLUMNS)

    def summed(term):
        for j in T.unroll(4):
            sums[j] = 0
        for first in lines():
            for j in T.unroll(4):
                sums[j] += term(first + j)
        return sums[0] + sums[1] + (sums[2] + sums[3])

    def recalled(i):
        return state[i] * keys[i]

    change = (values - summed(recalled) * decay) * beta

    def updated(i):
        state[i] = state[i] * decay + change * keys[i]
        return state[i] * queries[i]

    return summed(updated)


@bl.kernel
def recur(
    heads: Heads,
    states: States,
    places: Places,
    chunks: T.Dense[T.int32, 2],
    decays: T.Dense[T.float32, 2],
    out: T.Dense[T.float32, 2],
    are_tiled: T.bool,
    key_width: T.const,
):
    """A chunk is the first row and the count of a sequence's rows. `decays` has each head's rate, and its step's bias.

    A GPU keeps S in registers, and so is compiled for the keys' width.
    """
    height, width = key_width if T.target.is_gpu else heads.key_width, heads.value_width
    assert heads.key_width == height and height <= WIDEST and height % 4 == 0 and width % LANES == 0

    def lines(step=4):
        return T.unroll(0, height, step) if T.target.is_gpu else range(0, height, step)

    with T.grid(len(chunks), heads.value_heads, threads=WIDEST) as (chunk, head):
        launch_dependents()
        dependent_launch_wait()
        first_row, count = chunks[chunk, 0], chunks[chunk, 1]
        if count > 0:
            key_head = head % heads.key_heads if are_tiled else head // (heads.value_heads // heads.key_heads)
            query, key, value = [heads.channels(kind, key_head if kind < 2 else head)[0] for kind in range(3)]
            beta = T.int32(heads.inputs.shape[1]) - 2 * heads.value_heads + head
            records, state = states.both(places, first_row, head), T.local(key_width, COLUMNS)
            for column in range(T.thread_index() * LANES, width, T.block_size() * LANES):
                for i in lines(1):
                    is_new = places.position(first_row) == 0
                    state[i] = COLUMNS(0) if is_new else T.load(records[0][i * width + column], COLUMNS)
                for row in range(first_row, first_row + count):
                    given, line = heads.inputs[row], heads.convolved[row]
                    step = softplus(T.float32(given[beta + heads.value_heads]) + decays[1, head])
                    queries, keys = [T.view(line[at], (key_width,), T.float32) for at in (query, key)]
                    numbers = (T.exp(-decays[0, head] * step), T.sigmoid(T.float32(given[beta])))
                    result = advance(state, lines, queries, keys, T.load(line[value + column], COLUMNS), *numbers)
                    T.store(out[row, head * width + column], result * T.rsqrt(T.float32(height)))
                for i in lines(1):
                    T.store(records[1][i * width + column], state[i])
            keep_inputs(heads, places, records, first_row + count - 1, head)
