"""Four of the examples in Triton, with the same tiles and guards."""

import triton
import triton.language as tl


@triton.jit  # type: ignore[untyped-decorator]
def matmul(a: tl.tensor, b: tl.tensor, c: tl.tensor, M: int, N: int, K: int) -> None:
    rows = (tl.program_id(2) * 8 + tl.program_id(0)) * 128 + tl.arange(0, 128)[:, None]
    columns = tl.program_id(1) * 256 + tl.arange(0, 256)[None, :]
    sums = tl.zeros((128, 256), tl.float32)
    for first in range(0, K, 64):
        k = first + tl.arange(0, 64)
        left = tl.load(a + rows * K + k[None, :], (rows < M) & (k[None, :] < K), 0)
        right = tl.load(b + k[:, None] * N + columns, (k[:, None] < K) & (columns < N), 0)
        sums = tl.dot(left, right, sums)
    tl.store(c + rows * N + columns, sums.to(tl.float16), (rows < M) & (columns < N))


@triton.jit  # type: ignore[untyped-decorator]
def flash_attention(q: tl.tensor, k: tl.tensor, v: tl.tensor, out: tl.tensor, tokens: int) -> None:
    first, head = tl.program_id(0) * 128, tl.program_id(1) * tokens * 128
    rows, width = first + tl.arange(0, 128)[:, None], tl.arange(0, 128)[None, :]
    queries = tl.load(q + head + rows * 128 + width, rows < tokens, 0)
    sums, total = tl.zeros((128, 128), tl.float32), tl.zeros((128, 1), tl.float32)
    top = tl.full((128, 1), float("-inf"), tl.float32)
    for start in range(0, first + 128, 128):
        others = start + tl.arange(0, 128)[:, None]
        keys = tl.load(k + head + others * 128 + width, others < tokens, 0)
        values = tl.load(v + head + others * 128 + width, others < tokens, 0)
        scores = tl.where(rows >= tl.trans(others), tl.dot(queries, tl.trans(keys)) * 0.12751743, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1, keep_dims=True))
        weights, shrink = tl.exp2(scores - new_top), tl.exp2(top - new_top)
        top, total = new_top, total * shrink + tl.sum(weights, 1, keep_dims=True)
        sums = tl.dot(weights.to(tl.float16), values, sums * shrink)
    tl.store(out + head + rows * 128 + width, (sums / total).to(tl.float16), rows < tokens)


@triton.jit  # type: ignore[untyped-decorator]
def rms_norm(x: tl.tensor, w: tl.tensor, y: tl.tensor, N: int) -> None:
    columns = tl.arange(0, 4096)
    values = tl.load(x + tl.program_id(0) * N + columns, columns < N, 0).to(tl.float32)
    scaled = values * tl.rsqrt(tl.sum(values * values) / N + 1e-6) * tl.load(w + columns, columns < N, 0)
    tl.store(y + tl.program_id(0) * N + columns, scaled.to(tl.float16), columns < N)


@triton.jit  # type: ignore[untyped-decorator]
def softmax(x: tl.tensor, y: tl.tensor, N: int) -> None:
    columns = tl.arange(0, 4096)
    values = tl.load(x + tl.program_id(0) * N + columns, columns < N, float("-inf")).to(tl.float32)
    weights = tl.exp(values - tl.max(values))
    tl.store(y + tl.program_id(0) * N + columns, (weights / tl.sum(weights)).to(tl.float16), columns < N)
