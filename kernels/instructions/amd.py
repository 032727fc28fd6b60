"""AMD's matrix instructions: c + a @ b.T, for 16 x 16 floats of 16 bits and a float32 accumulator.

They are builtins and not assembly, because only then does the compiler keep the distances that they need.
"""

import bitlathe.lang as T

SIDES = [(1, 0), (2, 0), (4, 0), (8, 0)]
COLUMNS = [(0, 1), (0, 2), (0, 4), (0, 8)]

# A side is a row of `a` or of `b`. An accumulator is indexed by the side of `b`, then that of `a`.
MFMA_OPERAND = T.layout(side=16, column=16, element=COLUMNS[:2], lane=SIDES + COLUMNS[2:])
MFMA_ACCUMULATOR = T.layout(b=16, a=16, element=COLUMNS[:2], lane=SIDES + COLUMNS[2:])
WMMA_OPERAND = T.layout(side=16, column=16, element=COLUMNS, lane=SIDES)  # lanes 16 to 31 hold copies
WMMA_ACCUMULATOR = T.layout(b=16, a=16, element=COLUMNS[1:], lane=SIDES + COLUMNS[:1])


@T.instruction(scope="warp")
def mfma(a, b, c):
    assert T.target.warp_size == 64, "mfma needs warps of 64 lanes"
    if a.dtype == T.float16:
        T.hip("__builtin_amdgcn_mfma_f32_16x16x16f16({a}, {b}, {c}, 0, 0, 0)", needs="mfma")
    else:
        T.hip("__builtin_amdgcn_mfma_f32_16x16x16bf16_1k({a}, {b}, {c}, 0, 0, 0)", needs="mfma")
    a, b, lane = T.float32[4](a), T.float32[4](b), T.lane()
    for first in T.unroll(0, 64, 16):
        b_side = T.shuffle(b, first + lane % 16)
        c += T.float32[4]([sum(T.shuffle(a, first + lane // 16 * 4 + i) * b_side) for i in range(4)])
    return c


@T.instruction(scope="warp")
def wmma(a, b, c):
    assert T.target.warp_size == 32, "wmma needs warps of 32 lanes"
    kind = a.dtype.short_name
    T.hip("__builtin_amdgcn_wmma_f32_16x16x16_{kind}_w32({a}, {b}, {c})", needs="wmma")
    a, b = T.float32[16](a), T.float32[16](b)
    return c + T.float32[8]([sum(T.shuffle(a, 2 * i + T.lane() // 16) * b) for i in range(8)])
