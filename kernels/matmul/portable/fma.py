"""y = x @ w.T in float32, for a device of which little is known: no warps, no tensor cores, no 16-bit arithmetic.

Weights lie as on a CPU. A thread has a vector of rows, and `parts` threads share those rows' K, tile by tile. Each sum
is added up in an order that depends on the weight and the device alone.
"""

import bitlathe as bl
import bitlathe.lang as T
from bitlathe.kernels.instructions.math import larger
from bitlathe.kernels.instructions.ptx import multiply_add
from bitlathe.kernels.matmul.epilogue import Epilogue, run_of
from bitlathe.kernels.quant.dequantize import decoded
from bitlathe.kernels.quant.packing import Tile
from bitlathe.kernels.quant.scale_blocks import field_of, group_at
from bitlathe.kernels.quant.weight import Packed
from bitlathe.kernels.tiles.primitives import rolled
from bitlathe.kernels.tiles.split_k import SplitK

LANES = min(T.target.vector_size // 4, 16)
Floats, Words = T.float32[LANES], T.uint32[LANES]
THREADS = 128


@bl.kernel
def prepare(x: T.Tensor[T.any, 2], columns: T.Dense[T.int32, 1], staged: T.Dense[T.float32, 2], limit: T.const):
    """Copies x into the order of the packed columns. With a `limit`, a token is rounded to so many steps each way."""
    length = staged.shape[1]
    of_block = length if limit else THREADS
    with T.grid(len(x), T.cdiv(length, of_block), threads=THREADS) as (token, part):

        def read(first):
            in_order = T.indices((THREADS,))[0] + T.int32(first)
            places = T.where(len(columns) > 0, T.read(columns[first], (THREADS,), fill=-1), in_order)
            return T.cast(T.gather(x[token], places), T.float32)

        step = 0.0
        if limit:
            sizes = T.zeros(THREADS, T.float32)
            for first in range(0, length, THREADS):
                sizes = T.map(larger, abs(read(first)), sizes)
            step = T.max(sizes) / limit
        for first in range(part * of_block, (part + 1) * of_block, THREADS):
            values = read(first)
            T.copy(T.where(step == 0, 0.0, T.round(values / step) * step) if limit else values, staged[token, first])


def zeros(count, vector):
    accumulator = T.local(count, vector)
    for i in T.unroll(count):
        accumulator[i] = 0
    return accumulator


class Rows:
    """A thread's vector of rows, from lane `first` of a tile of rows on."""

    def __init__(self, words, scale_blocks, values, first, scheme):
        self.words, self.scale_blocks, self.values, self.first, self.scheme = words, scale_blocks, values, first, scheme
        self.tile = Tile(scheme.bits)

    def load(self, k_tile, plane, word):
        return T.load(self.words[k_tile * self.tile.words + plane.address(word, self.first)], Words)

    def weights(self, k_tile, unit, loaded):
        """Those of the unit's four columns, before zeros and scales. `loaded` may have a single plane's words."""
        planes, bits = self.tile.planes, self.tile.bits
        if loaded:
            word, bit = planes[0].position(unit)
            halves = loaded[word], loaded[word] >> 16
            return [field_of(half, place + bit, bits, self.scheme.bias) for half in halves for place in (0, 8)]
        fields = [
            self.load(k_tile, plane, word) >> T.uint32(bit) for plane in planes for word, bit in [plane.position(unit)]
        ]
        if bits == 16:
            pairs = [(fields[0] >> 8 * byte & 255) | (fields[1] >> 8 * byte & 255) << 8 for byte in range(4)]
            return [decoded(pair, self.values, self.scheme, bits, False) for pair in pairs]
        word = fields[0] if len(planes) == 1 else sum([(f & p.mask) << p.low for f, p in zip(fields, planes)])
        if self.scheme.decoder != "integer":
            return [
                decoded(word >> 8 * byte & (1 << bits) - 1, self.values, self.scheme, bits, True) for byte in range(4)
            ]
        return [field_of(half, place, bits, self.scheme.bias) for half in (word, word >> 16) for place in (0, 8)]

    def add_group(self, k_tile, units, xs, factor, accumulator):
        """`units` are some of a tile's that have one scale block."""
        scheme, start = self.scheme, k_tile * self.tile.columns
        first, totals = start + 4 * units[0], zeros(len(xs), Floats)
        scale, zero, offset = group_at(scheme, self.scale_blocks, self.first, first, LANES)
        # Drivers take long to compile the rest, those for CPUs most of all.
        is_short = scheme.decoder in ("integer", "wide") and (len(xs) == 1 or not T.target.has("on_cpu"))
        plane, is_plain = self.tile.planes[0], is_short and len(self.tile.planes) == 1
        loaded = [self.load(k_tile, plane, word) for word in range(plane.words)] if is_plain else []
        for unit in (T.unroll if is_short else rolled)(*units):
            fours = [T.load(x[start + 4 * unit], T.float32[4]) for x in xs]
            for byte, plain in enumerate(self.weights(k_tile, unit, loaded)):
                weights = plain - zero if scheme.zeros >= 0 else plain
                for i, four in enumerate(fours):
                    totals[i] = multiply_add(weights, Floats(four[byte]), totals[i])
        for i, x in enumerate(xs):
            accumulator[i] += totals[i] * (scale * factor)
            if scheme.offsets >= 0:
                accumulator[i] += offset * sum(sum([T.load(x[start + 4 * u], T.float32[4]) for u in range(*units)]))


def finish(accumulator, part, first, first_token, first_row, parts, epilogue):
    """Unless each thread has whole sums and whole runs, they are collected through shared memory."""
    length = max(LANES, epilogue.run_length())

    def store(token, row, values):
        if token < len(epilogue.y) and row < epilogue.rows():
            epilogue.finish(run_of(epilogue, values, token, row))

    if parts == 1 and length == LANES:
        for i in rolled(len(accumulator)):
            store(first_token + i, first_row + first, accumulator[i])
        return
    split_k, box = SplitK(), T.shared((parts, len(accumulator), 16), T.float32)
    for i in T.unroll(len(accumulator)):
        T.store(box[part, i, first], accumulator[i])
    split_k.wait_for_parts()
    for item in rolled(length * T.thread_index(), 16 * len(accumulator), length * T.block_size()):
        totals = [split_k.total(box, (item // 16, item % 16 + i), Floats) for i in range(0, length, LANES)]
        store(first_token + item // 16, first_row + item % 16, [value for total in totals for value in total])


@bl.kernel
def multiply(x: T.Dense[T.float32, 2], w: Packed, epilogue: Epilogue, scheme: T.const, tokens: T.const, parts: T.const):
    tile = Tile(scheme.bits)
    across, token_blocks, group = (
        tile.rows // LANES,
        T.int32(T.cdiv(len(x), tokens)),
        min(scheme.span, tile.columns) // 4,
    )
    with T.grid(len(w.words) * token_blocks, threads=across * parts) as block:
        row_tile, first_token = block // token_blocks, block % token_blocks * tokens
        part, first = T.thread_index() // across, T.thread_index() % across * LANES
        rows = Rows(w.words[row_tile], w.scale_blocks[row_tile], w.values, first, scheme)
        xs = [x[min(first_token + i, len(x) - 1)] for i in range(tokens)]
        first_row = row_tile * tile.rows
        factor = T.load(w.global_scales[first_row + first], Floats) if scheme.has_global else 1
        accumulator = zeros(tokens, Floats)
        for k_tile in rolled(part, T.int32(x.shape[1]) // tile.columns, parts):
            for unit in T.unroll(0, tile.units, group):
                rows.add_group(k_tile, (unit, unit + group), xs, factor, accumulator)
        finish(accumulator, part, first, first_token, first_row, parts, epilogue)
