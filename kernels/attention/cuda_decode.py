"""Attention for one new token of each sequence on CUDA, with its rotation and its write to the cache.

A block has the queries that share a head of keys, and a split of the positions. Its warps take steps of 16 positions in
turn, each through its own ring of `cp.async` stages. The rings fill while the matmul before this kernel still runs, as
earlier tokens' keys and values never change.
"""

import bitlathe as bl
import bitlathe.lang as T
from bitlathe.kernels.attention.cuda_tiles import FloatTiles, Int8Tiles
from bitlathe.kernels.attention.operands import (
    LOG2_E,
    NO_SCORE,
    PAGE,
    VALUE,
    Places,
    Result,
    Rope,
    first_visible,
    int8_scale,
    rotated,
    split_range,
    with_sink,
)
from bitlathe.kernels.instructions.ptx import (
    commit_copies,
    copy_once_async,
    copy_word_async,
    dependent_launch_wait,
    launch_dependents,
    ldmatrix,
    mma,
    round_pair,
    wait_for_copies,
)

WARPS, STEP = 4, 16
ALL_LANES = (1, 2, 4, 8, 16)
CHUNK = 16  # bytes. One spare chunk puts each row of a tile in other banks.


class Cache:
    keys: T.Dense[T.any, 4]
    values: T.Dense[T.any, 4]
    scales: T.Dense[T.float32, 4]

    def is_int8(self):
        return self.keys.dtype == T.int8


def rows_in_shared(shape, width, dtype):
    return T.shared(shape + (width + CHUNK // dtype.size,), dtype)


def over_lanes(value, combine, distances):
    for distance in distances:
        value = combine(value, T.shuffle(value, T.lane() ^ distance))
    return value


def add(a, b):
    return a + b


class Ring:
    """A warp's stages. Each has a tile of keys and one of values, with zeros from the new token on."""

    def __init__(self, past, places, row, head, plan):
        self.past, self.head, self.width = past, head, plan.width
        self.position, self.pages, self.first_page = places.position(row), places.pages, places.first_page(row)
        self.memory = rows_in_shared((WARPS, plan.stages, 2, STEP), plan.width, past.keys.dtype)
        self.tiles = self.memory[T.thread_index() // 32]
        self.scales = (
            T.shared((WARPS, plan.stages, 2, STEP), T.float32)[T.thread_index() // 32] if past.is_int8() else None
        )

    def fetch(self, step, slot):
        start, chunk = T.uint32(step) * STEP, CHUNK // self.tiles.dtype.size
        page, known = self.pages[self.first_page + T.int32(start // PAGE)], T.uint32(self.position) - start
        corner, in_row = (page, self.head, start % PAGE, 0), self.width // chunk
        for tile, source in ((self.tiles[slot, 0], self.past.keys), (self.tiles[slot, 1], self.past.values)):
            for first in T.unroll(0, STEP * in_row, 32):
                number = T.uint32(T.lane()) + first
                token, column = number // in_row, number % in_row * chunk
                copy_once_async(
                    tile[token, column],
                    T.offset(T.offset(source[corner], chunk * T.lane()), chunk * first),
                    16 if token < known else 0,
                )
        if self.past.is_int8():
            half, token = T.lane() // STEP, T.uint32(T.lane()) % STEP
            scale = self.past.scales[page, self.head, half]
            copy_word_async(self.scales[slot, half, token], scale[start % PAGE + token], 4 if token < known else 0)

    def insert(self, slot, fresh):
        for half in (0, 1):
            copy_head(fresh.lines[half], self.tiles[slot, half, self.position % STEP], self.width)
        if self.past.is_int8() and T.lane() < 2:
            self.scales[slot, T.lane(), self.position % STEP] = fresh.scales[T.lane()]
        T.sync_warp()


def copy_head(source, target, width):
    column = CHUNK // source.dtype.size * T.lane()
    if column < width:
        T.store(target[column], T.load(source[column], T.uint32[4]))


class Fresh:
    """The block's queries, and the new token's key and value as the cache has them."""

    def __init__(self, form, cache, plan):
        self.form, self.group, self.width = form, plan.group, plan.width
        self.queries = rows_in_shared((plan.group,), plan.width, form.dtype)
        self.lines = rows_in_shared((2,), plan.width, cache.keys.dtype)
        self.scales = T.shared(2, T.float32) if cache.is_int8() else None

    def put(self, line, columns, values):
        """The lines after the queries' are the key and the value. A column of -1 is none."""
        if line < self.group:
            for at, value in zip(columns, values):
                if at >= 0:
                    self.queries[line, self.form.query_place(at)] = value
        elif line < self.group + 2:
            if self.scales is not None:
                largest = over_lanes(max([abs(value) for value in values]), max, ALL_LANES)
                scale = int8_scale(largest + over_lanes(0 * sum(values), add, ALL_LANES))  # `max` may drop a NaN
                values = [T.round(value * (1 / scale)) for value in values]
                if T.lane() == 0:
                    self.scales[line - self.group] = scale
            for at, value in zip(columns, values):
                if at >= 0:
                    self.lines[line - self.group, at] = value

    def write(self, cache, page, head, slot):
        for half, target in enumerate((cache.keys, cache.values)):
            copy_head(self.lines[half], target[page, head, slot], self.width)
        if cache.is_int8() and T.lane() < 2:
            cache.scales[page, head, T.lane(), slot] = self.scales[T.lane()]


class Pair:
    """Two of a head's columns that a lane rotates, with all that it can know of them before the head is there."""

    def __init__(self, number, rope, places, row, plan):
        self.exists, pair = number < plan.width // 2, min(number, plan.width // 2 - 1)
        turns = pair < plan.pairs
        self.columns = (pair if turns else 2 * pair, pair + plan.pairs if turns else 2 * pair + 1)
        cos, sin = rope.turn(places, row, min(pair, plan.pairs - 1))
        self.cos, self.sin = cos if turns else 1.0, sin if turns else 0.0
        self.weights = [
            [rope.norm_weights[i, at] if rope.has_norm(i) else 1.0 for at in self.columns] for i in range(3)
        ]


def prepare_heads(fresh, heads, sources, pairs, rope, plan):
    """Line i of `fresh` comes from heads[sources(i)]."""
    lines = [T.thread_index() // 32 + first for first in range(0, plan.group + 2, WARPS)]
    given = [
        [[T.float32(heads[sources(line), at]) if pair.exists else 0.0 for at in pair.columns] for pair in pairs]
        for line in [min(line, plan.group + 1) for line in lines]
    ]
    columns = [at if pair.exists else -1 for pair in pairs for at in pair.columns]
    for line, head in zip(lines, given):
        factor = 1.0
        if rope.has_norm() and (line <= plan.group or rope.has_norm(VALUE)):
            factor = rope.inverse_rms(over_lanes(sum(a * a + b * b for a, b in head), add, ALL_LANES), plan.width)

        def finished(pair, both, line=line, factor=factor):
            weights = [q if line < plan.group else k if line == plan.group else v for q, k, v in zip(*pair.weights)]
            scaled = [x * factor * weight for x, weight in zip(both, weights)]
            return [
                turned if line <= plan.group else x for turned, x in zip(rotated(*scaled, pair.cos, pair.sin), scaled)
            ]

        fresh.put(line, columns, [value for pair, both in zip(pairs, head) for value in finished(pair, both)])


class Softmax:
    """A warp's running sums, in MMA_C with the queries for its rows. Up to 8 queries need only its upper half."""

    def __init__(self, fresh, plan):
        self.width, self.halves, self.form = plan.width, T.cdiv(plan.group, 8), fresh.form
        row, column = min(T.lane() % 16, plan.group - 1), T.lane() // 16 * 8
        self.queries = [ldmatrix(fresh.queries[row, first + column]) for first in range(0, plan.width, 16)]
        self.accumulator = T.local(plan.width // 8, T.float32[4])
        self.top, self.total = T.local(self.halves, T.float32), T.local(self.halves, T.float32)
        for j in T.unroll(len(self.accumulator)):
            self.accumulator[j] = 0
        for half in T.unroll(self.halves):
            self.top[half], self.total[half] = NO_SCORE, 0

    def product(self, a, b, c):
        return mma(T.bitcast(a, self.form.dtype[8]), T.bitcast(b, self.form.dtype[4]), c)

    def scores(self, keys):
        scores = [T.float32[4](0), T.float32[4](0)]
        for first in T.unroll(0, self.width, self.form.columns):
            for i, operands in enumerate(self.form.keys(keys, first)):
                scores = [self.product(self.queries[first // 16 + i], b, score) for b, score in zip(operands, scores)]
        return scores

    def weigh(self, half, scores, lifts):
        """One query's four weights, and the factor for its earlier sums.

        `lifts` has log2 of the values' scales, if there are any. They join the scores before the maximum is taken, so
        that float16 has room for the weights.
        """
        lifted = scores if lifts is None else [score + lift for score, lift in zip(scores, lifts)]
        top = max(self.top[half], over_lanes(max(max(lifted[0], lifted[1]), max(lifted[2], lifted[3])), max, (1, 2)))
        weights, shrink = [T.exp2(score - top) for score in lifted], T.exp2(self.top[half] - top)
        plain = weights if lifts is None else [T.exp2(score - top) for score in scores]
        self.top[half], self.total[half] = top, self.total[half] * shrink + sum(plain)
        return weights, shrink

    def add(self, tiles, scales, seen, scale):
        """`seen` is the first and the last of the tile's tokens that the queries see."""
        scores, tokens = self.scores(tiles[0]), [8 * j + T.lane() % 4 * 2 + e for j in (0, 1) for e in (0, 1)]
        factors = [scale if scales is None else scale * scales[0, token] for token in tokens]
        lifts = None if scales is None else [T.log2(scales[1, token]) for token in tokens]

        def scaled(half):
            return [
                scores[i // 2][2 * half + i % 2] * factors[i] if seen[0] <= token <= seen[1] else -T.inf
                for i, token in enumerate(tokens)
            ]

        halves = [self.weigh(half, scaled(half), lifts) for half in range(self.halves)]
        (upper, upper_shrink), (lower, lower_shrink) = halves[0], halves[-1]
        pairs = [round_pair(row[2 * j], row[2 * j + 1], self.form.dtype) for j in (0, 1) for row in (upper, lower)]
        weights = T.uint32[4]([T.bitcast(pair, T.uint32) for pair in pairs])
        shrink = T.float32[4]((upper_shrink, upper_shrink, lower_shrink, lower_shrink))
        for first in T.unroll(0, self.width, self.form.columns):
            for j, b in zip(range(first // 8, (first + self.form.columns) // 8), self.form.values(tiles[1], first)):
                self.accumulator[j] = self.product(weights, b, self.accumulator[j] * shrink)

    def leave(self, part):
        """Each of the part's rows gets a query's sums, its top and its total."""
        for half in T.unroll(self.halves):
            query, total = 8 * half + T.lane() // 4, over_lanes(self.total[half], add, (1, 2))
            if query < len(part):
                for j in T.unroll(len(self.accumulator)):
                    self.form.store_sums(part[query], j, self.accumulator[j][2 * half : 2 * half + 2])
                if T.lane() % 4 == 0:
                    T.store(part[query, self.width], T.float32[2]((self.top[half], total)))


def join_warps(parts, result, row, first_head, split, plan):
    in_row = plan.width // 4

    def finish(query, column):
        tops = [part[query, plan.width] for part in parts]
        top = max(max(tops[0], tops[1]), max(tops[2], tops[3]))
        shares = [T.exp2(of_warp - top) for of_warp in tops]
        total = sum(share * part[query, plan.width + 1] for share, part in zip(shares, parts))
        mean = sum(T.load(part[query, column], T.float32[4]) * share for share, part in zip(shares, parts))
        factor, log_total = with_sink(top, total, result.sink(first_head + query, split))
        mean *= factor
        if result.splits() == 1:
            T.store(result.out[row, first_head + query, column], result.out.dtype[4](mean))
        else:
            T.store(result.parts[row, first_head + query, split, column], mean)
            if column == 0:
                result.log_totals[row, first_head + query, split] = log_total

    for first in T.unroll(0, plan.group * in_row, 32 * WARPS):
        item = T.uint32(T.thread_index()) + first
        if item < plan.group * in_row:
            finish(T.int32(item // in_row), T.int32(item % in_row * 4))


def run_block(heads, past, cache, places, rope, result, job, window, scale, starts_next, plan):
    (row, group, split), G, stages = job, plan.group, plan.stages
    query_heads, key_heads, warp = T.int32(result.out.shape[1]), T.int32(past.keys.shape[1]), T.thread_index() // 32
    head, position = group * G // (query_heads // key_heads), places.position(row)
    oldest = first_visible(position, window)
    begin, end = split_range(oldest, position + 1, split, result.splits(), STEP, WARPS)
    ring = Ring(past, places, row, head, plan)
    for slot in T.unroll(stages):
        if begin + warp + slot * WARPS < end:
            ring.fetch(begin + warp + slot * WARPS, slot)
        commit_copies()
    pairs = [Pair(first + T.lane(), rope, places, row, plan) for first in range(0, plan.width // 2, 32)]
    page = places.page(row, position)
    writes = split == 0 and group * G % (query_heads // key_heads) == 0 and warp == WARPS - 1
    dependent_launch_wait()

    def source(line):
        return group * G + line if line < G else query_heads + (line - G) * key_heads + head

    fresh = Fresh(Int8Tiles() if cache.is_int8() else FloatTiles(heads.dtype), cache, plan)
    prepare_heads(fresh, heads[row], source, pairs, rope, plan)
    T.barrier()
    if starts_next:  # any sooner, and its weights would hold up the heads
        launch_dependents()
    softmax, slot = Softmax(fresh, plan), 0
    for step in range(begin + warp, end, WARPS):
        wait_for_copies(stages - 1)
        T.sync_warp()
        if step == position // STEP:
            ring.insert(slot, fresh)
        scales = ring.scales[slot] if cache.is_int8() else None
        softmax.add(ring.tiles[slot], scales, (oldest - step * STEP, position - step * STEP), scale * LOG2_E)
        T.sync_warp()
        if step + stages * WARPS < end:
            ring.fetch(step + stages * WARPS, slot)
        commit_copies()
        slot = slot + 1 if slot + 1 < stages else 0

    def part_of(of_warp):
        return T.view(ring.memory[of_warp, 0, 0, 0, 0], (G, plan.width + 8), T.float32)

    softmax.leave(part_of(warp))
    T.barrier()
    join_warps([part_of(i) for i in range(WARPS)], result, row, group * G, split, plan)
    if writes:
        fresh.write(cache, page, head, position % PAGE)


@bl.kernel
def decode(
    heads: T.Dense[T.any, 3],
    past: Cache,
    cache: Cache,
    places: Places,
    rope: Rope,
    result: Result,
    window: T.int32,
    scale: T.float32,
    processors: T.int32,
    plan: T.const,
):
    """`past` is the cache again, for what earlier steps wrote.

    Spare blocks hold a place on every multiprocessor, as `LaunchList::alternate_occupancy` needs. With more jobs
    than that, the next matmul's blocks would crowd into the first places that fall free, so they must wait for the end.
    """
    groups, splits = T.int32(result.out.shape[1]) // plan.group, result.splits()
    jobs = T.int32(len(heads)) * groups * splits
    with T.grid(max(jobs, processors), threads=32 * WARPS) as block:
        job = (block // splits // groups, block // splits % groups, block % splits)
        if block < jobs and places.position(job[0]) >= 0:
            run_block(heads, past, cache, places, rope, result, job, window, scale, jobs <= processors, plan)
        dependent_launch_wait()
