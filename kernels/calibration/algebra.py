"""Dense linear algebra for calibration. Each sum has a fixed order, so that a run can be repeated to the bit."""

import bitlathe as bl
import bitlathe.lang as T

WIDTH = 1024 if T.target.is_gpu else 32  # a CPU is slow on a tile that its row does not fill
NO_LOGIT = -1e30


@bl.kernel
def mix(
    a: T.Dense[T.any, 2],
    b: T.Dense[T.any, 2],
    rows: T.Dense[T.int32, 1],
    weights: T.Dense[T.float32, 1],
    alpha: T.float32,
    beta: T.float32,
    out: T.Dense[T.any, 2],
):
    """out = weights[:, None] * (alpha * a + beta * b)[rows], with zeros beyond the operands."""
    with T.grid(len(out), threads=128) as line:
        row = T.int64(rows[line]) if len(rows) > 0 else T.int64(line)
        weight = weights[line] if len(weights) > 0 else 1.0
        for first in range(0, out.shape[1], WIDTH):
            total = T.zeros(WIDTH, T.float32)
            for matrix, factor in ((a, alpha), (b, beta)):
                if row < len(matrix):
                    total += T.read(matrix[row, first], (WIDTH,), T.float32) * factor
            T.copy(total * weight, out[line, first])


@bl.kernel
def row_dots(a: T.Dense[T.float32, 2], b: T.Dense[T.float32, 2], dots: T.Dense[T.float32, 1]):
    with T.grid(len(a), threads=128) as row:
        total = T.zeros(WIDTH, T.float32)
        for first in range(0, a.shape[1], WIDTH):
            total += T.read(a[row, first], (WIDTH,)) * T.read(b[row, first], (WIDTH,))
        dots[row] = T.sum(total)


@bl.kernel
def divergences(reference: T.Dense[T.float32, 2], logits: T.Dense[T.float32, 2], out: T.Dense[T.float32, 1]):
    """The KL divergence of each row's softmax from the reference's."""
    with T.grid(len(logits), threads=256) as row:

        def both(first):
            return [T.read(matrix[row, first], (WIDTH,), fill=NO_LOGIT) for matrix in (reference, logits)]

        top_p, top_q = T.full(WIDTH, NO_LOGIT, T.float32), T.full(WIDTH, NO_LOGIT, T.float32)
        for first in range(0, logits.shape[1], WIDTH):
            p, q = both(first)
            top_p, top_q = max(top_p, p), max(top_q, q)
        peak_p, peak_q = T.max(top_p), T.max(top_q)
        mass_p, mass_q, gaps = [T.zeros(WIDTH, T.float32) for _ in range(3)]
        for first in range(0, logits.shape[1], WIDTH):
            p, q = both(first)
            likelihoods = T.exp(p - peak_p)
            mass_p += likelihoods
            mass_q += T.exp(q - peak_q)
            gaps += likelihoods * ((p - peak_p) - (q - peak_q))
        out[row] = T.sum(gaps) / T.sum(mass_p) + T.log(T.sum(mass_q) / T.sum(mass_p))


@bl.kernel
def add_product(
    a: T.Dense[T.any, 2], b: T.Dense[T.any, 2], c: T.Dense[T.float32, 2], factor: T.float32, upper: T.int32
):
    """c += factor * a.T @ b. With `upper`, blocks below the diagonal are skipped."""
    assert len(a) == len(b)
    BM, BN, BK = (128, 128, 64 if a.dtype.size == 2 else 16) if T.target.is_gpu else (96, 192, 64)
    with T.grid(T.cdiv(c.shape[1], BN), T.cdiv(len(c), BM), threads=256) as (n, m):
        if upper == 0 or (n + 1) * BN > m * BM:
            left, right = T.shared((BK, BM), a.dtype), T.shared((BK, BN), b.dtype)
            accumulator = T.zeros((BM, BN), T.float32)
            for k in T.pipelined(T.cdiv(len(a), BK), stages=2 if T.target.is_gpu else 1):
                T.copy(a[k * BK, m * BM], left)
                T.copy(b[k * BK, n * BN], right)
                T.gemm(left, right, accumulator, transpose_a=True)
            T.copy(T.read(c[m * BM, n * BN], (BM, BN)) + accumulator * factor, c[m * BM, n * BN])
