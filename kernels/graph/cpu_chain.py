"""Two products on a CPU, as in attention, with the softmax between them taken online.

Vectors run along the queries. So keys and values are read where they lie, one number for all lanes, and a row's
statistics need no sum across lanes.
"""

import bitlathe.lang as T
from bitlathe.kernels.graph.functions import LOWEST, Index
from bitlathe.kernels.instructions.cpu import permute_words
from bitlathe.kernels.tiles.outer_products import Line
from bitlathe.kernels.tiles.storage import CPU_LANES

Floats = T.float32[CPU_LANES]
LINES, VECTORS = (8, 3) if T.target.has("avx512") or T.target.has("neon") else (6, 2)  # of the microkernel
KEYS = 96  # at a time, whose scores stay in the first-level cache


def multiply(read, count, right, steps, sums, start):
    """sums[line] = start(line, lane) + the sum over k of read(line, k) * right[k], for `count` lines."""
    lanes = range(0, right.shape[1], CPU_LANES)

    for first in range(0, Index(count), LINES):
        lines = [Line([start(first + i, lane) for lane in lanes]) for i in range(LINES)]
        for k in range(Index(steps)):
            rights = [T.load(right[k, lane], Floats) for lane in lanes]
            for i, line in enumerate(lines):
                line.add(read(min(first + i, count - 1), k), rights)
        for i, line in enumerate(lines):
            for lane, total in zip(lanes, line.totals()):
                T.store(sums[first + i, lane], total)


def interleaved(a, b, first):
    """Their lanes from `first` on, in turns."""
    picks = T.int32[CPU_LANES]([first + lane // 2 + lane % 2 * CPU_LANES for lane in range(CPU_LANES)])
    return permute_words(a, b, picks)


def transpose(source, target):
    """Both have whole vectors each way."""
    half = CPU_LANES // 2
    for top in range(0, source.shape[0], CPU_LANES):
        for left in range(0, source.shape[1], CPU_LANES):
            lines = [T.load(source[top + i, left], Floats) for i in range(CPU_LANES)]
            if T.target.has("avx512"):
                for _ in T.unroll(4):
                    lines = [interleaved(lines[i // 2], lines[half + i // 2], i % 2 * half) for i in range(CPU_LANES)]
            else:
                lines = [Floats([line[i] for line in lines]) for i in range(CPU_LANES)]
            for i, line in enumerate(lines):
                T.store(target[left + i, top], line)


def weigh(scores, count, peaks, sums, decays):
    """Turns scores into weights under the new peaks. `decays` is what that makes of the earlier weights."""
    lanes = len(peaks)
    shifts, added = T.local(lanes, T.float32), T.local(lanes, T.float32)
    for i in range(Index(lanes)):
        shifts[i], added[i] = peaks[i], 0
    for j in range(count):
        for i in range(Index(lanes)):
            shifts[i] = max(scores[j, i], shifts[i])
    for i in range(Index(lanes)):
        before, peaks[i] = max(peaks[i], LOWEST), shifts[i]
        shifts[i] = max(shifts[i], LOWEST)
        decays[i] = T.exp(before - shifts[i])
    for j in range(count):
        for i in range(Index(lanes)):
            scores[j, i] = T.exp(scores[j, i] - shifts[i])
            added[i] += scores[j, i]
    for i in range(Index(lanes)):
        sums[i] = sums[i] * decays[i] + added[i]


class Chain:
    def __init__(self, sizes, room, fills_vector, operands):
        """`room` has the most that the depth and the width can be. An operand is a function of b, a side and k."""
        self.batches, self.rows, self.keys, self.depth, self.width = sizes
        self.room, (self.query, self.key, self.entry) = room, operands
        self.fills_vector = fills_vector  # with rows
        self.down = T.cdiv(self.rows, VECTORS * CPU_LANES)
        self.blocks = self.batches * self.down

    def add_keys(self, b, first, tiles, statistics, score, is_softmax):
        (queries, scores, totals), (peaks, sums, decays) = tiles, statistics
        count = min(KEYS, self.keys - first)

        def key(j, k):
            return self.key(b, first + j, k)

        def entry(column, j):
            return self.entry(b, column, first + j)

        def nothing(line, lane):
            return Floats(0)

        def decayed(line, lane):
            return T.load(totals[line, lane], Floats) * T.load(decays[lane], Floats) if first > 0 else Floats(0)

        multiply(key, count, queries, self.depth, scores, nothing)
        for j in range(count):
            for i in range(Index(len(peaks))):
                scores[j, i] = score(i, first + j, scores[j, i])
        if is_softmax:
            weigh(scores, count, peaks, sums, decays)
        multiply(entry, self.width, scores, count, totals, decayed)

    def run_rows(self, b, own, lanes, score, normalized, epilogue):
        """The rows from `own` on. Near the end the vectors start before that, so that all lanes have a row."""
        top = max(min(own, self.rows - lanes), 0)

        def row(i):
            return top + i if lanes > CPU_LANES or self.fills_vector else min(top + i, self.rows - 1)

        def score_at(i, j, total):
            return score(b, row(i), j, total)

        depth, width = [T.cdiv(room, CPU_LANES) * CPU_LANES for room in self.room]
        given, queries = T.local((lanes, depth), T.float32), T.local((depth, lanes), T.float32)
        scores, totals = T.local((KEYS, lanes), T.float32), T.local((width + LINES, lanes), T.float32)
        peaks, sums, decays = [T.local(lanes, T.float32) for _ in range(3)]
        for i in range(Index(lanes)):
            peaks[i], sums[i], decays[i] = -T.inf, 0, 1
            for k in range(Index(self.depth)):
                given[i, k] = self.query(b, row(i), k)
        transpose(given, queries)
        for first in range(0, Index(self.keys), KEYS):
            self.add_keys(b, first, (queries, scores, totals), (peaks, sums, decays), score_at, normalized is not None)
        for column in range(Index(self.width)) if normalized is not None else ():
            for i in range(Index(lanes)):
                totals[column, i] = normalized(b, row(i), totals[column, i], peaks[i], sums[i])
        result, store, dtype = epilogue
        values, rows = T.local(width, dtype), T.local((lanes, width), T.float32)
        transpose(T.view(totals[0, 0], (width, lanes), T.float32), rows)
        for i in range(own - top, min(lanes, self.rows - top)):
            result_at = result(b, top + i)
            for column in range(Index(self.width)):
                values[column] = result_at(column, rows[i, column])
            for column in range(Index(self.width)):
                store(b, top + i, column, values[column])

    def run(self, block, score, normalized, result, store, dtype):
        """The last rows go one vector at a time."""
        lanes = VECTORS * CPU_LANES
        b, top = Index(block) // self.down, Index(block) % self.down * lanes
        if (self.rows - top > lanes - CPU_LANES) & (self.rows >= lanes):
            self.run_rows(b, top, lanes, score, normalized, (result, store, dtype))
        else:
            for first in range(top, Index(self.rows), CPU_LANES):
                self.run_rows(b, first, CPU_LANES, score, normalized, (result, store, dtype))
