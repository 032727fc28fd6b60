"""The last step of attention whose keys were split among blocks."""

import bitlathe as bl
import bitlathe.lang as T
from bitlathe.kernels.attention.operands import MOST_SPLITS, NO_SCORE, Result
from bitlathe.kernels.instructions.ptx import dependent_launch_wait, launch_dependents


def join_head(result, row, head):
    splits, width = T.int32(result.parts.shape[2]), T.int32(result.parts.shape[3])

    def each_split():
        """A GPU has all its loads in flight at once."""
        return T.unroll(MOST_SPLITS) if T.target.is_gpu else range(splits)

    def parts_at(column):
        parts = T.local(MOST_SPLITS, T.float32)
        for split in each_split():
            parts[split] = result.parts[row, head, split, column] if split < splits else 0.0
        return parts

    def shares_of_splits():
        shares, top, total = T.local(MOST_SPLITS, T.float32), NO_SCORE, 0.0
        for split in each_split():
            shares[split] = result.log_totals[row, head, split] if split < splits else -T.inf
        for split in each_split():
            top = max(top, shares[split])
        for split in each_split():
            shares[split] = T.exp2(shares[split] - top)
            total += shares[split]
        return shares, total

    known = None if T.target.is_gpu else shares_of_splits()
    for column in range(T.thread_index(), width, T.block_size()):
        parts, value = parts_at(column), 0.0
        shares, total = shares_of_splits() if T.target.is_gpu else known
        for split in each_split():
            value += shares[split] * (parts[split] if shares[split] != 0 else 0.0)
        result.out[row, head, column] = value / total


@bl.kernel
def join(result: Result, processors: T.int32):
    """On sm_90 it has a block for each multiprocessor, as the kernels on either side do."""
    rows, heads, splits, _ = result.parts.shape
    assert splits <= MOST_SPLITS
    blocks = min(rows, processors) if not T.target.is_gpu else processors if T.target.has("sm_90a") else rows * heads
    with T.grid(blocks, threads=128) as block:
        launch_dependents()
        dependent_launch_wait()
        for job in range(block, T.int32(rows * heads), T.int32(blocks)):
            join_head(result, job // T.int32(heads), job % T.int32(heads))
