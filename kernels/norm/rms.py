"""An RMS norm of the residual stream, where it is not folded into the matmuls on either side.

    residual = (residual + added) * scale, and normed = norm(residual)

With `added_weight`, `added` first goes through a norm of its own. Without `weight`, `normed` is a copy of the residual.
"""

import bitlathe as bl
import bitlathe.lang as T
from bitlathe.kernels.instructions.ptx import dependent_launch_wait, launch_dependents
from bitlathe.kernels.matmul.cpu.vectors import FLOATS, LANES, add, fold_lanes

ROWS = 8  # in a CPU's block


class Norm:
    residual: T.Dense[T.float32, 2]
    added: T.Dense[T.any, 2]
    added_weight: T.Dense[T.float32, 1]
    weight: T.Dense[T.float32, 1]
    normed: T.Dense[T.any, 2]
    scale: T.float32
    epsilon: T.float32

    def inverse_rms(self, squares):
        return T.rsqrt(squares / T.float32(self.residual.shape[1]) + self.epsilon)


@bl.kernel
def on_gpu(norm: Norm, least_blocks: T.int32, N: T.const):
    """Spare blocks hold a place on every multiprocessor, as `LaunchList::alternate_occupancy` needs."""
    assert norm.residual.shape[1] == N
    with T.grid(max(len(norm.normed), least_blocks), threads=256) as row:
        launch_dependents()
        weight, added_weight = T.read(norm.weight[0], (N,)), T.read(norm.added_weight[0], (N,))
        dependent_launch_wait()
        if row < len(norm.normed):
            values, added = T.read(norm.residual[row, 0], (N,)), T.read(norm.added[row, 0], (N,), T.float32)
            if len(norm.added_weight) > 0:
                added *= norm.inverse_rms(T.sum(added * added)) * added_weight
            values = (values + added) * norm.scale
            T.copy(values, norm.residual[row, 0])
            if len(norm.weight) > 0:
                values *= norm.inverse_rms(T.sum(values * values)) * weight
            T.copy(values, norm.normed[row, 0])


def each(count, visit):
    """Sums visit(first, type) over whole vectors, and then over the rest."""
    totals = FLOATS(0)
    for i in range(0, count - LANES + 1, LANES):
        totals += visit(i, FLOATS)
    total = fold_lanes(totals, add)
    for i in range(count // LANES * LANES, count):
        total += visit(i, T.float32)
    return total


def norm_row(norm, row):
    def added_square(i, kind):
        return T.load(norm.added[row, i], kind) * T.load(norm.added[row, i], kind)

    count, has_added, has_norm = norm.residual.shape[1], len(norm.added) > 0, len(norm.added_weight) > 0
    added_factor = norm.inverse_rms(each(count, added_square)) if has_norm else 1.0

    def update(i, kind):
        added = T.load(norm.added[row, i], kind) if has_added else kind(0)
        if has_norm:
            added *= added_factor * T.load(norm.added_weight[i], kind)
        value = (T.load(norm.residual[row, i], kind) + added) * norm.scale
        T.store(norm.residual[row, i], value)
        return value * value

    factor = norm.inverse_rms(each(count, update))

    def divide(i, kind):
        value = T.load(norm.residual[row, i], kind)
        T.store(norm.normed[row, i], value * factor * T.load(norm.weight[i], kind) if len(norm.weight) > 0 else value)
        return kind(0)

    each(count, divide)


@bl.kernel
def on_cpu(norm: Norm):
    with T.grid(T.cdiv(len(norm.normed), ROWS)) as block:
        for row in range(block * ROWS, min((block + 1) * ROWS, len(norm.normed))):
            norm_row(norm, row)
