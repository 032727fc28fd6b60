"""A packed weight, as every matmul takes it. src/weights/packed_weight.hpp has the host's side."""

import bitlathe.lang as T


class Packed:
    words: T.Dense[T.uint32, 2]  # the codes, by row tile
    scale_blocks: T.Dense[T.uint8, 2]  # by row tile
    global_scales: T.Dense[T.float32, 1]  # one for each row, or none
    int8_scales: T.Dense[T.float32, 1]  # likewise: the step at which a row fits int8, as requantize.py needs
    values: T.Dense[T.float32, 1]  # of each code, for the formats that are looked up
    points: T.Dense[T.uint32, 1]  # of its grid, or none
