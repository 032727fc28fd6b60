"""Intel's matrix instruction: c + a @ b.T, where `a` is 8 x 16 floats of 16 bits, and `b` has a row in each lane."""

import bitlathe.lang as T

LANES = min(T.target.warp_size, 16)
SIDES = [(step, 0) for step in (1, 2, 4, 8) if step < LANES]
COLUMNS = [(0, 1), (0, 2), (0, 4), (0, 8)]
IN_LANE = len(COLUMNS) - len(SIDES)  # bits of a column of `a`: with 8 lanes, each has a pair

DPAS_A = T.layout(side=8, column=16, element=COLUMNS[:IN_LANE] + SIDES[:3], lane=COLUMNS[IN_LANE:])
DPAS_B = T.layout(side=LANES, column=16, element=COLUMNS, lane=SIDES)
DPAS_ACCUMULATOR = T.layout(b=LANES, a=8, element=COLUMNS[:3], lane=SIDES)


@T.instruction(scope="warp")
def dpas(a, b, c):
    assert T.target.warp_size == LANES, "dpas needs warps of 8 or 16 lanes"
    kind, held, run = a.dtype.short_name, "short" if LANES == 16 else "int", 16 // LANES
    T.opencl("intel_sub_group_{kind}_{kind}_matrix_mad_k16(as_{held}8({a}), as_int8({b}), {c})", needs="xe")
    a, b = T.float32[len(a)](a), T.float32[16](b)
    for lane in T.unroll(LANES):
        columns = T.shuffle(a, lane)
        for i in T.unroll(run):
            c += T.float32[8]([columns[row * run + i] for row in range(8)]) * b[lane * run + i]
    return c
