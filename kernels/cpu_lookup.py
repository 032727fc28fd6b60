"""y = x @ w.T on a CPU for every format but the integers: each code is looked up, then used for many tokens."""

import bitlathe as bl
import bitlathe.lang as T
from bitlathe.kernels.cpu_activations import FLOATS, LANES
from bitlathe.kernels.cpu_matmul import store
from bitlathe.kernels.instructions.x86 import multiply_add
from bitlathe.kernels.packing import Tile
from bitlathe.kernels.records import Record, widen

TOKENS = 32


def decode_unit(tile, packed, first, lane, unit, values, is_bfloat16):
    """The values of a unit's four columns."""
    codes = [T.uint32[LANES](0) for _ in range(4)]
    for plane in tile.planes:
        word, bit = plane.position(unit)
        fields = T.load(packed[first + plane.address(word, lane)], T.uint32[LANES]) >> bit & plane.mask
        codes = [code | (fields >> 8 * byte & 255) << plane.low for byte, code in enumerate(codes)]
    if tile.bits <= 8:
        return [FLOATS([values[code] for code in column]) for column in codes]
    return [
        T.bitcast(code << 16, FLOATS) if is_bfloat16 else widen(T.bitcast(T.uint16[LANES](code), T.float16[LANES]))
        for code in codes
    ]


@bl.kernel
def lookup(
    x: T.Dense[T.float32, 2],
    packed: T.Dense[T.uint32, 2],
    records: T.Dense[T.uint8, 2],
    tables: T.Dense[T.int32, 2],
    global_scales: T.Dense[T.float32, 1],
    values: T.Dense[T.float32, 1],
    columns: T.Dense[T.int32, 1],
    bias: T.Dense[T.float32, 1],
    y: T.Tensor[T.float32, 2],
    record_size: T.int64,
    span: T.int64,
    is_bfloat16: T.bool,
    bits: T.const,
):
    tile = Tile(bits)
    with T.grid(T.cdiv(y.shape[0], TOKENS), packed.shape[0] * 16 // LANES) as (token_block, vector):
        first_token, first_row = T.int64(token_block) * TOKENS, T.int64(vector) * LANES
        tokens, row_tile, lane = min(TOKENS, y.shape[0] - first_token), first_row // 16, first_row % 16
        kinds = [(tables[i, 0], tables[i, 1]) for i in range(3)]
        factor = T.load(global_scales[first_row], FLOATS) if len(global_scales) > 0 else FLOATS(1)
        sums, weights = T.local(TOKENS, FLOATS), T.local(16, FLOATS)
        for token in range(tokens):
            sums[token] = 0
        for first in range(0, x.shape[1], 16):
            record = Record(records[row_tile], first // span * record_size, kinds, lane, LANES)
            for i in range(4):
                unit = T.int32(first % tile.columns // 4 + i)
                decoded = decode_unit(
                    tile, packed[row_tile], first // tile.columns * tile.words, lane, unit, values, is_bfloat16
                )
                for byte, value in enumerate(decoded):
                    present = columns[first + 4 * i + byte] >= 0  # what padding decodes to may be beyond float32
                    weights[4 * i + byte] = (
                        (value - record.zero) * record.scale * factor + record.offset if present else 0
                    )
            for token in range(tokens):
                partial = [FLOATS(0) for _ in range(4)]
                for i in T.unroll(16):
                    partial = partial[1:] + [
                        multiply_add(weights[i], FLOATS(x[first_token + token, first + i]), partial[0])
                    ]
                sums[token] += sum(partial)
        for token in range(tokens):
            store(y[first_token + token], bias, sums[token], first_row)
