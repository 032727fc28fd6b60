"""The last step of attention whose keys were split among blocks."""

import bitlathe as bl
import bitlathe.lang as T
from bitlathe.kernels.attention.operands import MOST_SPLITS, NO_SCORE, Result
from bitlathe.kernels.instructions.ptx import dependent_launch_wait, launch_dependents


@bl.kernel
def join(result: Result):
    rows, heads, splits, width = result.parts.shape
    assert splits <= MOST_SPLITS

    def each_split():
        """A GPU has all its loads in flight at once."""
        return T.unroll(MOST_SPLITS) if T.target.is_gpu else range(splits)

    with T.grid(heads if T.target.is_gpu else 1, rows, threads=128) as (first_head, row):
        launch_dependents()
        dependent_launch_wait()
        for head in (first_head,) if T.target.is_gpu else range(heads):
            shares, top, total = T.local(MOST_SPLITS, T.float32), NO_SCORE, 0.0
            for split in each_split():
                shares[split] = result.log_totals[row, head, split] if split < splits else -T.inf
                top = max(top, shares[split])
            for split in each_split():
                shares[split] = T.exp2(shares[split] - top)
                total += shares[split]
            for column in range(T.thread_index(), width, T.block_size()):
                value = 0.0
                for split in each_split():
                    value += shares[split] * result.parts[row, head, split, column] if shares[split] != 0 else 0.0
                result.out[row, head, column] = value / total
