"""y = x @ w.T on the matrix units of AMD and Intel. A lane has one row of the weight, so one scale serves all its sums.

A warp takes `row_tiles` times the unit's rows and `tokens` of x, and `warps_k` warps share their K, tile by tile.
"""

import bitlathe as bl
import bitlathe.lang as T
from bitlathe.kernels.instructions.ptx import multiply_add
from bitlathe.kernels.instructions.units import STEP, UNIT, own_place, read_operand
from bitlathe.kernels.matmul.epilogue import Epilogue, run_of
from bitlathe.kernels.matmul.portable.fma import zeros
from bitlathe.kernels.quant.decode import Decoder
from bitlathe.kernels.quant.scale_blocks import group_at
from bitlathe.kernels.quant.scales import Row
from bitlathe.kernels.quant.weight import Packed
from bitlathe.kernels.tiles.split_k import SplitK


class Strip:
    """The unit's rows from `first` on, as one lane sees them. Past the weight's end it repeats the last."""

    def __init__(self, decoder, w, first):
        self.decoder, self.row, lanes = decoder, first + own_place(UNIT.rows, 0)[0], UNIT.rows.inputs[1]
        tile, self.in_tile = min(first // 16, len(w.words) - 1), T.int32(self.row % 16)
        self.words, self.scale_blocks = w.words[tile], w.scale_blocks[tile]
        self.lane = T.int32(first % 16) + T.lane() % lanes
        has_global = decoder.scheme.early_global or decoder.scheme.late_global
        self.factor = w.global_scales[16 * tile + self.in_tile] if has_global else None

    def load(self, k_tile):
        tile = self.decoder.tile
        return tile.load_words([T.view(self.words[k_tile * tile.words], tile.words, T.uint32)], self.lane)

    def scale_block(self, column):
        scheme = self.decoder.scheme
        return Row(scheme, group_at(scheme, self.scale_blocks, self.in_tile, column), self.factor)

    def operand(self, words, step, scale_block):
        count = UNIT.rows.inputs[0]
        units = range(step * count // 4, (step + 1) * count // 4)
        pairs = [self.decoder.pair(words, unit, byte, scale_block.zero) for unit in units for byte in range(2)]
        return T.bitcast(T.uint32[count // 2]([T.bitcast(pair, T.uint32) for pair in pairs]), self.decoder.dtype[count])


def read_tokens(x, first_token, first_column):
    def load(token, column, count):
        return T.load(x[min(first_token + token, len(x) - 1), first_column + column], x.dtype[count])

    return read_operand(UNIT.tokens, x.dtype, load)


def dot(tokens, rows):
    total = T.float32[UNIT.held](0)
    for a, b in zip(tokens, rows):
        total = UNIT.multiply(a, b, total)
    return total


def scaled_and_added(product, factor, accumulator):
    if accumulator.dtype == T.int32:  # nothing is scaled, and one tile's sum is exact in float32
        return accumulator + T.int32[UNIT.held](product)
    return multiply_add(product, T.float32[UNIT.held](factor), accumulator)


def add_tile(strips, x, first_token, k_tile, accumulator):
    """`accumulator` is by token tile, and then by strip."""
    scheme, columns = strips[0].decoder.scheme, strips[0].decoder.tile.columns
    words, together = [strip.load(k_tile) for strip in strips], min(scheme.span, columns) // STEP
    for first in T.unroll(0, columns // STEP, together):
        steps, scale_blocks = (
            range(first, first + together),
            [s.scale_block(k_tile * columns + STEP * first) for s in strips],
        )
        rows = [
            [s.operand(codes, step, scale_block) for step in steps]
            for s, codes, scale_block in zip(strips, words, scale_blocks)
        ]
        for j in T.unroll(len(accumulator) // len(strips)):
            tokens = [read_tokens(x, first_token + j * UNIT.n, k_tile * columns + STEP * step) for step in steps]
            x_sums = dot(tokens, [x.dtype[len(operand)](1) for operand in rows[0]]) if scale_blocks[0].shifted else None
            for i, scale_block in enumerate(scale_blocks):
                at = j * len(strips) + i
                accumulator[at] = scaled_and_added(dot(tokens, rows[i]), scale_block.scale, accumulator[at])
                if scale_block.shifted:
                    accumulator[at] = scaled_and_added(x_sums, scale_block.shift, accumulator[at])


def finish(strip, first_token, accumulator, epilogue):
    """Neighbouring lanes have neighbouring rows, and the first of each run collects it."""
    length = epilogue.run_length()
    for element, total in enumerate(accumulator):
        token = first_token + own_place(UNIT.accumulator, element)[1]
        value = total * strip.factor if strip.decoder.scheme.late_global else total
        values = [value] + [T.shuffle(value, T.lane() ^ i) for i in range(1, length)]
        if T.lane() % length == 0 and token < len(epilogue.y) and strip.row < epilogue.rows():
            epilogue.finish(run_of(epilogue, values, token, strip.row))


def reduce_split_k(accumulator, part, plan):
    """Over the warps that share K. Only the first gets the totals."""
    if plan.warps_k == 1:
        return
    split_k, thread = SplitK(), T.thread_index() % (T.block_size() // plan.warps_k)
    box = T.shared((plan.warps_k, len(accumulator), T.block_size() // plan.warps_k), accumulator.dtype)
    for i in T.unroll(len(accumulator)):
        box[part, i, thread] = accumulator[i]
    split_k.wait_for_parts()
    if part == 0:
        for i in T.unroll(len(accumulator)):
            accumulator[i] = split_k.total(box, (i, thread), box.dtype)


@bl.kernel
def multiply(x: T.Dense[T.any, 2], w: Packed, epilogue: Epilogue, scheme: T.const, plan: T.const):
    """`x` has all the packed columns."""
    rows, token_blocks, lanes = plan.row_tiles * UNIT.m, T.cdiv(len(x), plan.tokens), T.target.warp_size
    blocks = T.cdiv(epilogue.rows(), plan.warps_n * rows) * token_blocks
    with T.grid(blocks, threads=plan.warps_k * plan.warps_n * lanes) as block:
        warp, first_token = T.thread_index() // lanes, block % token_blocks * plan.tokens
        part, first_row = warp // plan.warps_n, (block // token_blocks * plan.warps_n + warp % plan.warps_n) * rows
        decoder = Decoder(scheme, x.dtype, w.values, has_room=False)
        strips = [Strip(decoder, w, first_row + i) for i in range(0, rows, UNIT.m)]
        vector = (T.int32 if epilogue.y.dtype == T.int32 else T.float32)[UNIT.held]
        accumulator = zeros(plan.tokens // UNIT.n * plan.row_tiles, vector)
        for k_tile in range(part, T.int32(w.words.shape[1] // decoder.tile.words), plan.warps_k):
            add_tile(strips, x, first_token, k_tile, accumulator)
        reduce_split_k(accumulator, part, plan)
        if part == 0:
            for at in T.unroll(len(accumulator)):
                token = first_token + at // len(strips) * UNIT.n
                finish(strips[at % len(strips)], token, accumulator[at], epilogue)
