"""How the CUDA matmuls lay out their shared memory. The planner calls `shared_size` to see which plans fit.

So all here works on constants in a kernel, and on run-time numbers on the host.
"""

import bitlathe.lang as T

WIDEST_BOX = 2048  # bytes, in a row that TMA copies
LINE = 128  # bytes; each array starts at one
LARGEST_INBOX = 12288  # bytes
TOO_MUCH = 1 << 30


def round_up(size, multiple):
    return T.cdiv(size, multiple) * multiple


def tile_words(scheme):
    return 4 * scheme.piece_words


def table_lines(bits):
    """Of a codebook: one for each pair of codes of up to 4 bits, or else for each code."""
    return 1 << (2 * bits if bits <= 4 else bits)


def has_table(plan, bits, x_size):
    """Whether a kernel with a ring keeps a codebook in shared memory. The widest `wgmma` needs that bandwidth."""
    return x_size == 2 and (bits != 4 or plan.tokens <= 128)


def scale_bytes(scheme, tiles):
    """Of the scale blocks that a row tile has for so many tiles along K, which start at a multiple of that count."""
    columns, span = 128 * tiles, scheme.block_span
    blocks = columns // span if columns % span == 0 else T.cdiv(columns - 128, span) + 1
    return blocks * scheme.scale_block_size


def parts_shape(plan):
    """Of a split K: by warp along K, by fragment, and by lane, leaving out the lanes that have no tokens."""
    fragments = plan.warps_n * plan.row_tiles * T.cdiv(plan.tokens, 8)
    return plan.warps_k, fragments, 8 * min(T.cdiv(plan.tokens, 2), 4)


def parts_size(plan):
    groups, fragments, lanes = parts_shape(plan)
    return 16 * groups * fragments * lanes


def inbox_shape(plan):
    """Of the parts that a block of a cluster is sent: by sender and warp along K, by fragment, and by lane."""
    groups, fragments, lanes = parts_shape(plan)
    return plan.split * groups, T.cdiv(fragments, plan.split), lanes


def has_inbox(plan):
    """Larger parts would take too much from the ring. They are left where it was, and fetched from there."""
    return plan.split > 1 and size_of(inbox_shape(plan), 16) <= LARGEST_INBOX


def stage_shape(plan):
    """Of 16-byte chunks, in which each warp transposes its results."""
    return plan.warps_n * plan.warps_k, 1 if plan.split * plan.warps_k > 1 else 2, 32


class Strip:
    """One matrix's part of each stage: `count` boxes side by side, with `rows` of `size` bytes and some padding."""

    def __init__(self, start, stages, count, rows, size, padding=0):
        self.start, self.count, self.rows, self.size, self.padding = start, count, rows, size, padding
        self.pitch = round_up(rows * (size + padding), LINE)
        self.end = start + stages * count * self.pitch


class RingLayout:
    """Of the kernels with TMA. A stage has `tiles` tiles along K."""

    def __init__(self, plan, scheme, x_size, is_gemv):
        self.tiles, row_tiles, words = (
            plan.warps_k * plan.warp_k_tiles,
            plan.warps_n * plan.row_tiles,
            tile_words(scheme),
        )
        self.is_swizzled = not is_gemv or plan.tokens >= 8
        self.x_in_halves = (
            not is_gemv and x_size == 2 and plan.warp_k_tiles == 1 and plan.tokens > (128 if plan.warps_k == 1 else 32)
        )
        self.x_slots = 2 * plan.stages - 1 if self.x_in_halves else plan.stages
        # Without the swizzle, a row's spare 16 bytes put the next in other banks, but halve TMA's speed.
        in_box, swizzled_boxes = min(self.tiles, 4), self.tiles * (1 if self.x_in_halves else x_size)
        boxes, size, padding = (
            (swizzled_boxes, LINE, 0) if self.is_swizzled else (self.tiles // in_box, 256 * in_box, 16)
        )
        self.x = Strip(0, self.x_slots, 0 if plan.longest_row > 0 else boxes, plan.tokens, size, padding)
        halves = max(n if 2 * n * words <= WIDEST_BOX and n <= 2 * self.tiles else 1 for n in (1, 2, 4, 8, 16))
        self.words = Strip(self.x.end, plan.stages, 2 * self.tiles // halves, row_tiles, 2 * halves * words)
        self.scales = Strip(self.words.end, plan.stages, 1, row_tiles, scale_bytes(scheme, self.tiles))
        # A cluster has only one job, so its parts can go where the stages were.
        self.size = round_up(max(self.scales.end, parts_size(plan) if plan.split > 1 else 0), 1024)


def gathered_columns(plan):
    """How many a block has at most, of a row that it gathers."""
    in_step = 128 * plan.warps_k * plan.warp_k_tiles
    return T.cdiv(T.cdiv(plan.longest_row, in_step), plan.split) * in_step


class CopyLayout:
    """Of the kernels with `cp.async`. Each warp has its weights and scales, and each `warp_k` its x."""

    def __init__(self, plan, scheme, x_size, x_columns, is_swizzled):
        rings = (plan.warps_n * plan.warps_k, plan.stages, plan.row_tiles)
        self.words, self.scales = rings + (tile_words(scheme),), rings + (max(scale_bytes(scheme, 1), 16),)
        self.x_columns, self.is_swizzled = x_columns, is_swizzled
        self.x = (plan.warps_k, plan.stages, plan.tokens, x_columns + (0 if is_swizzled else 16 // x_size))


def size_of(shape, element_size):
    return size_of(shape[1:], shape[0] * element_size) if len(shape) > 0 else round_up(element_size, LINE)


class Plan:
    tokens: T.int32
    warps_n: T.int32
    warps_k: T.int32
    row_tiles: T.int32
    split: T.int32
    stages: T.int32
    warp_k_tiles: T.int32
    longest_row: T.int32  # of an x that the kernel gathers, or 0


class Scheme:
    piece_words: T.int32
    points: T.int32
    block_span: T.int32
    scale_block_size: T.int32
    table_bits: T.int32  # of the codes, if they are looked up


def inbox_size(plan: Plan):
    return size_of(inbox_shape(plan), 16) if has_inbox(plan) else 0


def shared_size(plan: Plan, scheme: Scheme, x_size: T.int32, kernel: T.const):
    """At most; the compiler may let arrays share their bytes."""
    if kernel in ("gemv_cp_async", "gemm_cp_async"):
        layout = CopyLayout(plan, scheme, x_size, 128, False)
        rings = size_of(layout.words, 4) + size_of(layout.scales, 1) + size_of(layout.x, x_size)
        return rings + (parts_size(plan) if kernel == "gemv_cp_async" else 0) + 4 * scheme.points + 4 * LINE
    layout = RingLayout(plan, scheme, x_size, kernel == "gemv_tma")
    parts = parts_size(plan) if plan.split == 1 and plan.warps_k > 1 else 0
    parts += inbox_size(plan)
    more = 0 if kernel == "gemv_tma" else size_of(stage_shape(plan), 16)
    if scheme.table_bits > 0 and has_table(plan, scheme.table_bits, x_size):
        more += LINE * table_lines(scheme.table_bits)
    more += 2 * (plan.longest_row + gathered_columns(plan)) + 2 * LINE if plan.longest_row > 0 else 0
    barriers = (10 if layout.x_in_halves else 8) * LINE  # and the totals of squares
    return layout.size + parts + more + 4 * scheme.points + barriers if layout.scales.size <= WIDEST_BOX else TOO_MUCH
