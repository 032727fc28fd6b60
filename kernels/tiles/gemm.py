"""T.gemm: which instruction suits it, how its tiles must then lie, and a thread's part of it."""

import bitlathe.kernels.instructions.ptx as ptx
import bitlathe.lang as T
from bitlathe.kernels.instructions.hopper import commit_mmas, fence_mmas, pin, wait_for_mmas
from bitlathe.kernels.instructions.swizzled import wgmma_registers, wgmma_shared
from bitlathe.kernels.instructions.units import STEP, UNIT, digits, read_operand
from bitlathe.kernels.tiles.outer_products import add_outer_products
from bitlathe.kernels.tiles.primitives import unrolled
from bitlathe.kernels.tiles.storage import CPU_LANES

SPARE = 40  # registers that a thread needs beside the accumulator of one `wgmma`
# What operands may be besides what they seem: float32 as TF32, uint8 as e5m2, and a 16-bit `a` as [K, M].
READINGS = (None, "tf32", "e5m2", "transposed")


def divisors(number):
    return [d for d in range(1, number + 1) if number % d == 0]


def warps_for(m, n, warps, least_m, unit_n, wanted_m, rows_first, unit_m=16):
    """As many as can work. Rows first keeps a row within a warp; otherwise their tiles are nearest to square."""
    best, most = None, 0
    for along_m in divisors(warps):
        if along_m % least_m == 0 and m % (unit_m * along_m) == 0 and wanted_m in (0, along_m):
            along_n = max([d for d in divisors(warps // along_m) if n % (unit_n * d) == 0])
            merit = along_m * along_n + (along_m / 64 if rows_first else 1 / (m / along_m + n / along_n))
            best, most = ((along_m, along_n), merit) if merit > most else (best, most)
    return best


def plan_for_unit(m, n, k, threads, rows_first):
    """A block has other numbers of warps here than on CUDA, so `warps_m` says nothing."""
    lanes = T.target.warp_size
    if threads % lanes or m % UNIT.m or n % UNIT.n or k % STEP:
        return "fma", None, None, "M, N and K must be multiples of 16, and the threads whole warps"
    along_m, along_n = warps_for(m, n, threads // lanes, 1, UNIT.n, 0, rows_first, UNIT.m)
    rows = digits(UNIT.accumulator, 0) + [(along_m, lanes), (m // UNIT.m // along_m, 0)]
    columns = digits(UNIT.accumulator, 1) + [(n // UNIT.n // along_n, 0), (along_n, lanes * along_m)]
    return "unit", (rows, columns), (rows, digits(UNIT.rows, 1) + [(k // STEP, 0)]), None


def kind_in_ptx(dtype, reading):
    if READINGS[reading] in ("tf32", "e5m2"):
        return READINGS[reading]
    return "s8" if dtype == T.int8 else "e4m3" if dtype == T.e4m3 else dtype.short_name


def has_instruction(kind, c_dtype):
    if kind == "s8":
        return c_dtype == T.int32
    return kind in ("f16", "bf16", "tf32", "e4m3", "e5m2") and c_dtype == T.float32


def obstacle(sizes, dtype, c_dtype, kind, threads):
    """Why CUDA's tensor cores cannot take a product."""
    m, n, k = sizes
    if not T.target.has("sm_80"):
        return "this target has none for its types"
    if not has_instruction(kind, c_dtype):
        return "they take 16-bit floats, FP8, and float32 with tf32=True, into float32; and int8 into int32"
    if threads % 32 or m % 16 or n % 8 or k * dtype.size % 32:
        return "M must be a multiple of 16, N of 8, K of 32 bytes, and the threads of 32"
    return None


def plan(sizes, dtype, c_dtype, a_suits, b_span, transpose_b, wanted_m, reading, block, rows_first):
    """(method, the spread of the accumulator, that of `a` if it may be in registers, why it has no tensor cores)."""
    (m, n, k), (threads, registers), warps, kind = sizes, block, None, kind_in_ptx(dtype, reading)
    if UNIT is not None and kind in ("f16", "bf16") and c_dtype == T.float32:
        return plan_for_unit(m, n, k, threads, rows_first)
    reason = obstacle(sizes, dtype, c_dtype, kind, threads)
    if reason is not None:
        return "fma", None, None, reason
    if T.target.has("sm_90a") and a_suits and b_span and threads % 128 == 0 and registers >= 32 + SPARE:
        warps = warps_for(m, n, threads // 32, 4, 8 if transpose_b else b_span // 2, wanted_m, True)
    method, warps = ("wgmma", warps) if warps else ("mma", warps_for(m, n, threads // 32, 1, 8, wanted_m, rows_first))
    assert warps, (
        "warps_m =",
        wanted_m,
        "must divide the",
        threads // 32,
        "warps, and leave each whole 16s of",
        m,
        "rows",
    )
    (along_m, along_n), word = warps, 4 // dtype.size
    rows = [(8, 4), (2, 0), (along_m, 32), (m // 16 // along_m, 0)]
    columns = [(2, 0), (4, 1), (n // 8 // along_n, 0), (along_n, 32 * along_m)]
    return method, (rows, columns), (rows, [(word, 0), (4, 1), (k // 4 // word, 0)]), None


def cells_of(accumulator, i, first, count):
    """Those of 16 rows and `count` times 8 columns, in the instructions' order."""
    corner, pitch = accumulator.offset((2 * i, 2 * first)), accumulator.spread.counts[1]
    return corner, [row * pitch + 2 * j + column for j in range(count) for row in (0, 1) for column in (0, 1)]


def load_cells(accumulator, i, first, count):
    corner, steps = cells_of(accumulator, i, first, count)
    return accumulator.dtype[4 * count]([accumulator.cells[corner + step] for step in steps])


def store_cells(accumulator, i, first, values):
    corner, steps = cells_of(accumulator, i, first, len(values) // 4)
    for step, value in zip(steps, values):
        accumulator.cells[corner + step] = value


def from_registers(a, i, step):
    word = 4 // a.dtype.size
    words = [a.load((2 * i + row, (2 * step + half) * word), None, word) for half in (0, 1) for row in (0, 1)]
    return T.uint32[4]([T.bitcast(part, T.uint32) for part in words])


def by_mma(a, b, accumulator, transpose_a, transpose_b, kind):
    (tiles_m, tiles_n), chunk, lane = [count // 2 for count in accumulator.spread.counts], 16 // a.dtype.size, T.lane()
    together, warp = 2 - tiles_n % 2, T.thread_index() & -32
    second = lane // 16 * 8 * (together - 1)  # an odd tile is read twice

    def rows(i, step):
        if a.kind == "fragment":
            return from_registers(a, i, step)
        row = accumulator.spread.index((2 * i, 0), warp)[0]
        if transpose_a:
            index = (16 * step + lane // 16 * 8 + lane % 8, row + lane // 8 % 2 * 8)
            return ptx.ldmatrix_transposed(a.cells[a.offset(index)])
        return ptx.ldmatrix(a.cells[a.offset((row + lane % 16, (2 * step + lane // 16) * chunk))])

    def columns(j, step):
        first = accumulator.spread.index((0, 2 * j), warp)[1] + second
        if transpose_b:
            return ptx.ldmatrix(b.cells[b.offset((first + lane % 8, (2 * step + lane // 8 % 2) * chunk))])
        return ptx.ldmatrix_transposed(b.cells[b.offset((16 * step + lane % 16, first))])

    for step in unrolled(b.shape[transpose_b] // chunk // 2):
        left = [rows(i, step) for i in range(tiles_m)]
        for pair in unrolled(tiles_n // together):
            right = columns(pair * together, step)
            for i, half in [(i, half) for i in range(tiles_m) for half in range(together)]:
                j = pair * together + half
                store_cells(
                    accumulator,
                    i,
                    j,
                    ptx.mma_words(left[i], right[2 * half : 2 * half + 2], load_cells(accumulator, i, j, 1), kind),
                )


def by_unit(a, b, accumulator, transpose_b):
    (tiles_m, local_columns), warp = accumulator.spread.counts, T.thread_index() & -T.target.warp_size

    def from_shared(tile, layout, side, step, is_along):
        def load(i, column, count):
            index = (side + i, STEP * step + column)
            return tile.load(None, index if is_along else (index[1], index[0]), count)

        return read_operand(layout, tile.dtype, load, 8 if is_along else 1)

    def rows(i, step):
        if a.kind == "fragment":
            return a.load((i, step * UNIT.rows.inputs[0]), None, UNIT.rows.inputs[0])
        return from_shared(a, UNIT.rows, accumulator.spread.index((i, 0), warp)[0], step, True)

    for step in unrolled(a.shape[1] // STEP):
        left = [rows(i, step) for i in range(tiles_m)]
        for j in unrolled(0, local_columns, UNIT.held):
            right = from_shared(b, UNIT.tokens, accumulator.spread.index((0, j), warp)[1], step, transpose_b)
            for i in T.unroll(tiles_m):
                accumulator.store(
                    (i, j), None, UNIT.multiply(right, left[i], accumulator.load((i, j), None, UNIT.held))
                )


def start_of(tile, row, column):
    return T.int32(tile.dtype.size * tile.unswizzled(row, column)), (tile.span, tile.span * tile.shape[0])


def by_wgmma(a, b, accumulator, transpose_a, transpose_b, kind, trails, registers):
    (tiles_m, tiles_n), depth = [count // 2 for count in accumulator.spread.counts], 32 // a.dtype.size
    steps = b.shape[transpose_b] // depth
    counts = [d for d in divisors(tiles_n) if 4 * d <= min(128, registers - SPARE)]
    count = max([d for d in counts if (transpose_b or 16 * d % b.span == 0) and (kind != "s8" or d < 4 or d % 2 == 0)])
    group = T.shuffle(T.thread_index() // 128, 0) * 128  # tells the compiler that a warp's lanes agree
    parts = [(i, first) for i in range(tiles_m) for first in range(0, tiles_n, count)]
    if a.kind == "fragment":
        left = [[pin(from_registers(a, i, s)) for s in range(steps)] for i in range(tiles_m)]

    def started(total, i, first):
        row, column = accumulator.spread.index((2 * i, 2 * first), group)
        for step in T.unroll(steps):
            start, shape = start_of(b, column, depth * step) if transpose_b else start_of(b, depth * step, column)
            if a.kind == "fragment":
                total = wgmma_registers(left[i][step], b.cells[0], start, shape, transpose_b, total, kind)
            else:
                a_start, a_shape = start_of(a, depth * step, row) if transpose_a else start_of(a, row, depth * step)
                k_is_last = not transpose_a, transpose_b
                total = wgmma_shared(a.cells[0], a_start, a_shape, b.cells[0], start, shape, k_is_last, total, kind)
        return total

    totals = [pin(load_cells(accumulator, i, first, count)) for i, first in parts]
    fence_mmas()
    totals = [started(total, i, first) for total, (i, first) in zip(totals, parts)]
    commit_mmas()
    if not trails:
        wait_for_mmas(0)
    for total, (i, first) in zip(totals, parts):
        store_cells(accumulator, i, first, pin(total))


def finish_previous():
    wait_for_mmas(1)


def finish(accumulator):
    """Waits for a product that trails, and so was only started."""
    wait_for_mmas(0)
    for i in unrolled(len(accumulator.cells)):
        accumulator.cells[i] = pin(accumulator.cells[i])


def add_products(a, b, accumulator, transpose_b, k):
    def add(local, index):
        left = accumulator.dtype(a.cells[a.offset((index[0], k))])
        right = accumulator.dtype(b.cells[b.offset((index[1], k) if transpose_b else (k, index[1]))])
        total = accumulator.cells[accumulator.offset(local)]
        is_fused = T.target.is_gpu and accumulator.dtype == T.float32
        accumulator.cells[accumulator.offset(local)] = (
            ptx.multiply_add(left, right, total) if is_fused else left * right + total
        )

    accumulator.spread.each(add)


def by_vectors(a, b, accumulator):
    (m, n), has_many = accumulator.shape, T.target.has("avx512") or T.target.has("neon")
    lines = max([d for d in divisors(m) if d <= 4])
    vectors = max([d for d in divisors(n // CPU_LANES) if d <= (4 if has_many else 3)])

    def multiply_at(row, column):
        def load(i, j):
            return accumulator.load((row + i, column + j * CPU_LANES), None, CPU_LANES)

        def store(i, j, total):
            accumulator.store((row + i, column + j * CPU_LANES), None, total)

        def factors(k, _):
            right = [b.load((k, column + j * CPU_LANES), None, CPU_LANES) for j in range(vectors)]
            return [a.cells[a.offset((row + i, k))] for i in range(lines)], right

        add_outer_products((lines, vectors), load, store, a.shape[1], factors)

    for column in range(0, n, vectors * CPU_LANES):
        for row in range(0, m, lines):
            multiply_at(row, column)


def multiply(method, a, b, accumulator, transpose_b, reading, trails, registers):
    kind, transpose_a = kind_in_ptx(a.dtype, reading), READINGS[reading] == "transposed"
    if method == "wgmma":
        by_wgmma(a, b, accumulator, transpose_a, transpose_b, kind, trails, registers)
    elif method == "mma":
        by_mma(a, b, accumulator, transpose_a, transpose_b, kind)
    elif method == "unit":
        by_unit(a, b, accumulator, transpose_b)
    elif not T.target.is_gpu and accumulator.dtype == T.float32 and accumulator.shape[1] % CPU_LANES == 0:
        by_vectors(a, b, accumulator)
    else:
        for k in range(a.shape[1]):
            add_products(a, b, accumulator, transpose_b, k)
