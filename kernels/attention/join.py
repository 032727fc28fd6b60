"""The last step of attention whose keys were split among blocks."""

import bitlathe as bl
import bitlathe.lang as T
from bitlathe.kernels.attention.operands import MOST_SPLITS, NO_SCORE, Result
from bitlathe.kernels.instructions.ptx import dependent_launch_wait, launch_dependents

GPU_SPLITS = (2, 4, 8, 16, MOST_SPLITS)


def shares_of(log_totals, count):
    """Of the first `count` splits, and their sum."""
    shares, top, total = T.local(MOST_SPLITS, T.float32), NO_SCORE, 0.0
    for split in each_split(count):
        shares[split] = log_totals[split]
    for split in each_split(count):
        top = max(top, shares[split])
    for split in each_split(count):
        shares[split] = T.exp2(shares[split] - top)
        total += shares[split]
    return shares, total


def each_split(count):
    """A GPU has all its loads in flight at once."""
    return T.unroll(count) if T.target.is_gpu else range(count)


def join_head(result, row, head, count):
    known = None if T.target.is_gpu else shares_of(result.log_totals[row, head], count)
    for column in range(T.thread_index(), T.int32(result.parts.shape[3]), T.block_size()):
        parts, value = T.local(MOST_SPLITS, T.float32), 0.0
        for split in each_split(count):
            parts[split] = result.parts[row, head, split, column]
        shares, total = shares_of(result.log_totals[row, head], count) if T.target.is_gpu else known
        for split in each_split(count):
            value += shares[split] * (parts[split] if shares[split] != 0 else 0.0)
        result.out[row, head, column] = value / total


@bl.kernel
def join(result: Result, processors: T.int32):
    """From sm_90 on it has a block for each multiprocessor, as the kernels on either side do.

    A GPU has a short path for each number of splits: the time goes into running instructions that no cache holds.
    """
    rows, heads, splits, _ = result.parts.shape
    assert 1 < splits <= MOST_SPLITS and (splits & (splits - 1) == 0 or not T.target.is_gpu)
    blocks = min(rows, processors) if not T.target.is_gpu else processors if T.target.has("sm_90") else rows * heads
    with T.grid(blocks, threads=128) as block:
        launch_dependents()
        dependent_launch_wait()
        for job in range(block, T.int32(rows * heads), T.int32(blocks)):
            for count in GPU_SPLITS if T.target.is_gpu else (T.int32(splits),):
                if splits == count:
                    join_head(result, job // T.int32(heads), job % T.int32(heads), count)
