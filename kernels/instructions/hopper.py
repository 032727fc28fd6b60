"""The instructions that came with sm_90: barriers in shared memory, TMA, and warpgroups' tensor cores."""

import bitlathe.lang as T
from bitlathe.kernels.instructions.ptx import MMA_B, mma, widen_e4m3


@T.instruction(effect="barrier_init")
def init_barrier(barrier: T.place, arrivals):
    T.ptx("mbarrier.init.shared.b64 [{barrier}], {arrivals};", needs="sm_90")
    assert T.target.has("sm_90"), "barriers in shared memory need sm_90"


@T.instruction(effect="hint")
def publish_barriers():
    """Goes between setting barriers up and their use by TMA or by another block."""
    T.ptx("fence.mbarrier_init.release.cluster;", needs="sm_90")


@T.instruction(effect="barrier_arrive")
def arrive_expecting(barrier: T.place, size):
    """The phase then also waits for `size` more bytes of bulk copies."""
    T.ptx("mbarrier.arrive.expect_tx.shared.b64 _, [{barrier}], {size};", needs="sm_90")


@T.instruction(scope="warp", effect="barrier_arrive")
def arrive_elected(barrier: T.place, size):
    """`size` is 0 in one lane and -1 in the others. A branch on it would make ptxas serialize `wgmma`."""
    T.ptx("{{ .reg .pred p; elect.sync _|p, -1; @p mbarrier.arrive.shared.b64 _, [{barrier}]; }}", needs="sm_90")


def arrive_once(barrier: T.place):
    """For a whole warp, after all that its lanes have done."""
    T.sync_warp()
    arrive_elected(barrier, T.int32(0 if T.lane() == 0 else -1))


@T.instruction(effect="barrier_wait")
def wait_for_phase(barrier: T.place, parity):
    """On a fresh barrier, a phase of parity 1 counts as just ended."""
    T.ptx(
        "{{ .reg .pred p; again: mbarrier.try_wait.parity.shared.b64 p, [{barrier}], {parity}; @!p bra again; }}",
        needs="sm_90",
    )


@T.instruction(effect="barrier_wait")
def wait_for_peers(barrier: T.place, parity):
    """The same where other blocks arrive. Their stores are seen only after `acquire_from_peers`."""
    T.ptx(
        "{{ .reg .pred p; again: mbarrier.try_wait.parity.relaxed.cluster.shared.b64 p, [{barrier}], {parity};"
        " @!p bra again; }}",
        needs="sm_90",
    )


@T.instruction(effect="barrier_arrive")
def arrive_at_peer(barrier: T.place, size):
    """`size` is 0. Other blocks see this one's stores only after `release_to_peers`."""
    T.ptx("mbarrier.arrive.relaxed.cluster.shared::cluster.b64 _, [{barrier}];", needs="sm_90")


@T.instruction(effect="hint")
def release_to_peers():
    """A fence for this block's shared memory alone, which waits for no other store."""
    T.ptx("fence.release.sync_restrict::shared::cta.cluster;", needs="sm_90")


@T.instruction(effect="hint")
def acquire_from_peers():
    T.ptx("fence.acquire.sync_restrict::shared::cluster.cluster;", needs="sm_90")


@T.instruction(effect="bulk_copy")
def store_async(barrier: T.place, target: T.place, four):
    """Starts to store four words in a block of the cluster. They count as 16 bytes at a barrier of that block."""
    kind = "f32" if four.dtype == T.float32 else "b32"
    T.ptx(
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.{kind} [{target}], {four}, [{barrier}];",
        needs="sm_90",
    )
    T.store(target, four)


@T.instruction(effect="bulk_copy")
def copy_box(barrier: T.place, target: T.place, tensor_map: T.place, row, octet, source: T.place, extents, stride, box):
    """Starts to copy the box whose corner is at `row` and byte 8 * `octet`. Past the edges lie zeros.

    The hardware reads the rest from the map: the matrix's first element, rows and bytes in a row, and the box.
    With `shared::cluster` for its target, sm_120 would call a routine of the driver's, which takes gigabytes.
    """
    box_rows, box_size, swizzled, once = box
    policy = "0x12F0000000000000" if once else "0x1000000000000000"  # evict first, or as usual
    T.ptx(
        "{{ .reg .b64 policy; mov.b64 policy, {policy};"
        " cp.async.bulk.tensor.2d.shared::cta.global.tile.mbarrier::complete_tx::bytes.L2::cache_hint"
        " [{target}], [{tensor_map}, {{{octet}, {row}}}], [{barrier}], policy; }}",
        needs="sm_90",
    )
    for i in range(min(box_rows, extents[0])):
        for byte in range(0, box_size, 16):
            chunk = T.uint32[4](0)
            if row + i < extents[0] and 8 * T.int64(octet) + byte < extents[1]:
                chunk = T.load(
                    T.offset(source, (row + i) * stride + (8 * T.int64(octet) + byte) // source.dtype.size), T.uint32[4]
                )
            T.store(
                T.offset(target, (i * box_size + (byte ^ i % 8 * 16 if swizzled else byte)) // target.dtype.size), chunk
            )


class Boxes:
    """A matrix as TMA sees it, in boxes of `rows` x `size` bytes.

    Rows past the edge are slow to fill, so a box has no more of them than the matrix. What is read only `once` is the
    first to leave the L2 cache.
    """

    def __init__(self, matrix, rows, size, swizzled=False, once=False):
        self.matrix, self.box = matrix, (rows, size, swizzled, once)
        self.size = T.int32(min(rows, matrix.shape[0])) * size
        self.map = T.tensor_map(matrix, rows, size, swizzled)

    def prepare(self):
        prefetch_map(self.map)

    def fetch(self, target: T.place, row, octet, barrier: T.place):
        extents = T.int64[2]((self.matrix.shape[0], self.matrix.shape[1] * self.matrix.dtype.size))
        stride = self.matrix.strides[0]
        copy_box(barrier, target, self.map, T.int32(row), T.int32(octet), self.matrix[0, 0], extents, stride, self.box)


@T.instruction(effect="hint")
def prefetch_map(tensor_map: T.place):
    T.ptx("prefetch.tensormap [{tensor_map}];", needs="sm_90")


@T.instruction(scope="warp", effect="async_mma")
def wgmma(a, b: T.place, step, c):
    """Starts c + a @ b.T. Four warps call it together, each with 16 rows, as if for an `mma` with each 8 tokens.

    `b` starts a swizzled tile [tokens, 64], of which the columns from 16 * `step` are used. In its descriptor:

        62 128-byte swizzle | 32 bytes between groups of 8 rows, / 16 | 0 address, / 16
    """
    kind, tokens, skip = a.dtype.short_name, 2 * len(c), 2 * step
    T.ptx(
        "{{ .reg .b32 low; .reg .b64 tile; bfe.u32 low, {b}, 4, 14; add.u32 low, low, {skip};"
        " mov.b64 tile, {{low, 0x40000040}};"
        " wgmma.mma_async.sync.aligned.m64n{tokens}k16.f32.{kind}.{kind} {c}, {a}, tile, 1, 1, 1, 0; }}",
        needs="sm_90a",
        updates=c,
    )
    places = [(token, 16 * step + column ^ 8 * token) for i in (0, 2) for token, column in [MMA_B(i, T.lane())]]
    results = [
        mma(
            a,
            a.dtype[4]([T.load(T.offset(b, 64 * (8 * j + token) + column), a.dtype[2]) for token, column in places]),
            c[4 * j : 4 * j + 4],
        )
        for j in range(tokens // 8)
    ]
    return T.float32[len(c)](results)


@T.instruction(scope="warp", effect="async_mma")
def wgmma_bytes(a, b: T.place, step, c, tokens):
    """The same for int8 or e4m3 and 32 columns of a tile [tokens, 128]. If `c` is None, the accumulator starts at 0.

    A lane's words of `a` are four columns each: of its first row, of its second, and the same 16 columns on. The
    hardware keeps only 14 bits of a sum of e4m3 products, and the portable body all of a float32's.
    """
    adds, skip, whole = c is not None, 2 * step, b.dtype == T.int8
    kinds, signs, total = ("s32.s8.s8", "", T.int32) if whole else ("f32.e4m3.e4m3", ", 1, 1", T.float32)
    pattern = (
        "{{ .reg .b32 low; .reg .b64 tile; bfe.u32 low, {b}, 4, 14; add.u32 low, low, {skip};"
        " mov.b64 tile, {{low, 0x40000040}};"
        " wgmma.mma_async.sync.aligned.m64n{tokens}k32.{kinds} {result}, {a}, tile, {adds}{signs}; }}"
    )
    T.ptx(pattern, needs="sm_90a", updates=c)

    def numbers(words):
        return T.int32[16](T.bitcast(words, T.int8[16])) if whole else widen_e4m3(T.bitcast(words, T.uint8[16]))

    parts = [T.shuffle(a, T.lane() // 4 * 4 + i) for i in range(4)]
    halves = [[T.uint32[4]([part[2 * half + row] for part in parts]) for half in range(2)] for row in range(2)]
    rows = [[numbers(half) for half in row] for row in halves]

    def columns(token, half):
        return numbers(T.load(T.offset(b, 128 * token + (32 * step + 16 * half ^ token % 8 * 16)), T.uint32[4]))

    x = [
        [[columns(first + T.lane() % 4 * 2 + i, h) for h in range(2)] for i in range(2)]
        for first in range(0, tokens, 8)
    ]
    dots = [sum(row[0] * token[0] + row[1] * token[1]) for pair in x for row in rows for token in pair]
    return total[tokens // 2](dots) + (c if adds else 0)


@T.instruction(scope="warp")
def fence_mmas():
    """Goes between setting an operand's registers and the `wgmma` that reads them."""
    T.ptx("wgmma.fence.sync.aligned;", needs="sm_90a")


@T.instruction(scope="warp", effect="mma_commit")
def commit_mmas():
    T.ptx("wgmma.commit_group.sync.aligned;", needs="sm_90a")


@T.instruction(scope="warp", effect="mma_wait")
def wait_for_mmas(pending):
    T.ptx("wgmma.wait_group.sync.aligned {pending};", needs="sm_90a")


@T.instruction(scope="warp")
def pin(value):
    """The value itself. The compiler can move neither its making nor its use across this."""
    T.ptx("", updates=value)
    return value


@T.instruction(scope="warp", effect="hint")
def set_registers(direction, count):
    """A warpgroup gives up registers ("dec"), or waits to get them ("inc")."""
    T.ptx("setmaxnreg.{direction}.sync.aligned.u32 {count};", needs="sm_90a")


def setmaxnreg(is_consumer, warps, keeps_few):
    """The producer warpgroup gives the consumers its spare registers: nearly all if they hold two tiles' products.

    A scheduler has 512 registers for each lane, divided equally among its warps in multiples of 8.
    """
    kept, groups = 24 if keeps_few else 40, warps // 4
    pool = 512 // (groups + 1) // 8 * 8 * (groups + 1)
    set_registers("inc", (pool - kept) // groups // 8 * 8) if is_consumer else set_registers("dec", kept)


@T.instruction(scope="warp")
def store_transposed(row: T.place, pairs):
    """The reverse of `ldmatrix`, with each of the four matrices transposed."""
    T.ptx("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [{row}], {pairs};", needs="sm_90")
    lane = T.lane()
    words = [T.shuffle(pairs, 4 * i + lane % 8 // 2)[lane // 8] for i in range(8)]
    T.store(row, T.uint16[8]([word >> lane % 2 * 16 for word in words]))
