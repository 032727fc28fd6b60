"""y = x @ w.T on a CPU, one token at a time and straight from the packed words.

A core is then short of loads in flight, not of arithmetic. So a block reads several tiles of rows by turns, a run of
each at a time, and prefetches ahead in each.
"""

import bitlathe as bl
import bitlathe.lang as T
from bitlathe.kernels.cpu_vectors import (
    FLOATS,
    LANES,
    NOTES,
    SCALE,
    SUM,
    WORDS,
    add_dot,
    digits_of,
    first_sums,
    store,
    total_of,
)
from bitlathe.kernels.cpu_weights import SHORT, Codes, Tables, Weight
from bitlathe.kernels.instructions.cpu import multiply_add, prefetch

MAX_STREAMS = 4
VECTORS = 2 if LANES == 8 else 1  # that share each broadcast of x
HEIGHT = VECTORS * LANES
PREFETCH_WORDS = 32 * LANES
RUN = 32  # steps whose records are read together


def rounded_step(codes, x, notes, number, first_column, _, form):
    """Each vector's sum over step `number` of x, unscaled by the weights, and the factor that x adds."""
    sums = [first_sums(notes, NOTES * number, form.digits) for _ in codes]
    for unit in T.unroll(form.step // 4):
        quad = WORDS(T.load(x[form.step * number + 4 * unit], T.int32))
        levels = [digits_of(own.levels(first_column // 4 + unit, form.decoder == SHORT), form.digits) for own in codes]
        sums = [[add_dot(total, digit, quad) for total, digit in zip(own, parts)] for own, parts in zip(sums, levels)]
    return [total_of(own) for own in sums], notes[NOTES * number + SCALE]


def exact_step(codes, x, _, number, first_column, zeros, form):
    sums = [[FLOATS(0), FLOATS(0)] for _ in codes]  # two chains hide the latency
    for column in T.unroll(form.step):
        own_x = FLOATS(x[form.step * number + column])
        values = [own.decoded(first_column + column, form.decoder) - zero for own, zero in zip(codes, zeros)]
        sums = [[own[1], multiply_add(value, own_x, own[0])] for own, value in zip(sums, values)]
    return [own[0] + own[1] for own in sums], None


class Strip:
    """The vectors from number `first_slot` on of a block whose first is `first_vector`."""

    def __init__(self, weight, tables, sums, first_vector, first_slot):
        self.weight, self.tables, self.sums = weight, tables, sums
        self.slots = [first_slot + v for v in range(VECTORS)]
        self.row_tile, self.lane = weight.vector(first_vector + first_slot)

    def begin_run(self, notes, first_step, steps):
        self.tables.read(self.slots[0], self.row_tile, self.lane, VECTORS, steps)
        if self.weight.is_shifted != 0:
            totals = [self.sums[slot] for slot in self.slots]
            for i in range(steps):
                x_sum = FLOATS(notes[NOTES * (first_step + i) + SUM])
                totals = [multiply_add(self.tables.shifts[at, i], x_sum, own) for at, own in zip(self.slots, totals)]
            for slot, total in zip(self.slots, totals):
                self.sums[slot] = total

    def add_tiles(self, x, notes, first_step, tiles, form):
        parts, add_step = 32 // form.step, rounded_step if x.dtype == T.int8 else exact_step
        totals, records = [self.sums[slot] for slot in self.slots], self.weight.records[self.row_tile]
        run_size = self.tables.places[RUN - 1] - self.tables.places[0] + self.weight.record_size
        for k in tiles:
            codes = [Codes(self.weight, form.bits, self.row_tile, self.lane + v * LANES, k) for v in range(VECTORS)]
            for line in T.unroll(0, form.bits * HEIGHT, 16):  # each strip fetches its share of a later tile
                prefetch(codes[0].words[codes[0].first + self.lane * form.bits + line + PREFETCH_WORDS])
            for part in T.unroll(parts):
                i = k * parts + part - first_step
                prefetch(records[self.tables.places[i] + run_size])
                zeros = [self.tables.zeros[slot, i] for slot in self.slots]
                products, factor = add_step(codes, x, notes, first_step + i, part * form.step, zeros, form)
                scales = [self.tables.scales[slot, i] for slot in self.slots]
                scales = scales if factor is None else [scale * factor for scale in scales]
                totals = [multiply_add(a, b, total) for (a, b), total in zip(zip(products, scales), totals)]
        for slot, total in zip(self.slots, totals):
            self.sums[slot] = total


@bl.kernel
def one_token(
    x: T.Dense[T.any, 2],
    notes: T.Dense[T.float32, 2],
    packed: T.Dense[T.uint32, 2],
    records: T.Dense[T.uint8, 2],
    kinds: T.Dense[T.int32, 2],
    global_scales: T.Dense[T.float32, 1],
    values: T.Dense[T.float32, 1],
    byte_table: T.Dense[T.uint8, 1],
    numbers: T.Dense[T.float64, 1],
    bias: T.Dense[T.float32, 1],
    y: T.Dense[T.float32, 2],
    processors: T.int64,
    form: T.const,
):
    row_tiles, k_tiles, parts = packed.shape[0], packed.shape[1] // (16 * form.bits), 32 // form.step
    streams, turn = min(max(row_tiles // 2 // processors, 1), MAX_STREAMS), 8 if form.bits <= 2 else 4  # tiles
    with T.grid(y.shape[0], T.cdiv(row_tiles, streams)) as (token, row_block):
        weight = Weight(packed, records, kinds, global_scales, values, byte_table, numbers)
        tables = Tables(weight, RUN, form.step, MAX_STREAMS * 16 // LANES, x.dtype == T.int8)
        own_tiles = range(streams * row_block, min(streams * (row_block + 1), row_tiles))
        first_vector, vectors = (
            streams * row_block * (16 // LANES),
            min(streams, row_tiles - streams * row_block) * (16 // LANES),
        )
        sums = T.local(MAX_STREAMS * 16 // LANES, FLOATS)
        for slot in range(vectors):
            sums[slot] = 0
        for word in range(0, PREFETCH_WORDS, 16):
            for row_tile in own_tiles:
                prefetch(packed[row_tile, word])
                prefetch(records[row_tile, 4 * word])

        for first in range(T.int64(0), k_tiles, RUN // parts):
            end = min(first + RUN // parts, k_tiles)
            tables.move_to(32 * first, RUN)
            for slot in range(0, vectors, VECTORS):
                Strip(weight, tables, sums, first_vector, slot).begin_run(
                    notes[token], first * parts, (end - first) * parts
                )
            for k in range(first, end, turn):
                for slot in range(0, vectors, VECTORS):
                    strip = Strip(weight, tables, sums, first_vector, slot)
                    strip.add_tiles(x[token], notes[token], first * parts, range(k, min(k + turn, end)), form)

        for slot in range(vectors):
            store(y[token], bias, sums[slot], (first_vector + slot) * LANES)
