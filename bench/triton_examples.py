"""The examples' kernels in Triton, as peers for language.py. Each takes its example's arrays, and then its settings."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _layer_norm_backward(x, w, means, inverses, dy, dx, dw, db, M, N: tl.constexpr):
    columns = tl.arange(0, N)
    weight = tl.load(w + columns).to(tl.float32)
    of_w, of_b = tl.zeros((N,), tl.float32), tl.zeros((N,), tl.float32)
    for row in range(tl.program_id(0), M, tl.num_programs(0)):
        inverse = tl.load(inverses + row)
        normed = (tl.load(x + row * N + columns).to(tl.float32) - tl.load(means + row)) * inverse
        gradient = tl.load(dy + row * N + columns).to(tl.float32)
        weighted = gradient * weight
        along, mean = tl.sum(weighted * normed) / N, tl.sum(weighted) / N
        tl.store(dx + row * N + columns, (weighted - normed * along - mean) * inverse)
        of_w += gradient * normed
        of_b += gradient
    tl.atomic_add(dw + columns, of_w, sem="relaxed")
    tl.atomic_add(db + columns, of_b, sem="relaxed")


def layer_norm_backward(*arrays: Tensor, blocks: int, warps: int) -> None:
    _layer_norm_backward[(blocks,)](*arrays, *arrays[0].shape, num_warps=warps)


@triton.jit
def _topk_sampling(logits, best, finished, tokens, seed, V, K: tl.constexpr, BN: tl.constexpr, MOST: tl.constexpr):
    chunk, row, chunks = tl.program_id(0), tl.program_id(1), tl.num_programs(0)
    places, ranks = chunk * BN + tl.arange(0, BN), tl.arange(0, K)
    bits = tl.load(logits + row * V + places, places < V, -float("inf")).to(tl.float32).to(tl.int32, bitcast=True)
    keys = (bits ^ (bits >> 31 & 0x7FFFFFFF)).to(tl.int64) << 32 | (0x7FFFFFFF - places)
    tl.store(best + row * MOST + chunk * K + ranks, tl.topk(keys, K))
    tl.debug_barrier()
    if tl.atomic_add(finished + row, 1) == chunks - 1:
        slots = tl.arange(0, MOST)
        top = tl.topk(tl.load(best + row * MOST + slots, slots < chunks * K, -(2**62) * 2, volatile=True), K)
        upper = (top >> 32).to(tl.int32)
        values = (upper ^ (upper >> 31 & 0x7FFFFFFF)).to(tl.float32, bitcast=True)
        shares = tl.cumsum(tl.exp(values - tl.max(values)))
        uniform = ((tl.randint(seed, row).to(tl.uint32) >> 9).to(tl.float32) + 0.5) * 2.0**-23
        drawn = tl.min(tl.where(shares >= uniform * tl.max(shares), ranks, K))
        tl.store(tokens + row, 0x7FFFFFFF - tl.sum(tl.where(ranks == drawn, top & 0x7FFFFFFF, 0)))
        tl.store(finished + row, 0)


def topk_sampling(logits: Tensor, best: Tensor, *rest: Any, k: int, BN: int, warps: int) -> None:
    rows, count = logits.shape
    most = triton.next_power_of_2(triton.cdiv(count, BN) * k)
    _topk_sampling[triton.cdiv(count, BN), rows](logits, best, *rest, count, k, BN, most, num_warps=warps)


@triton.jit
def _fp8_matmul(a, a_scales, b, b_scales, c, N: tl.constexpr, K: tl.constexpr, BM: tl.constexpr):
    rows = (tl.program_id(2) * 8 + tl.program_id(0)) * BM + tl.arange(0, BM)
    columns, along = tl.program_id(1) * 128 + tl.arange(0, 128), tl.arange(0, 128)
    sums = tl.zeros((BM, 128), tl.float32)
    for k in range(K // 128):
        left = tl.load(a + rows[:, None] * K + k * 128 + along)
        right = tl.load(b + columns * K + k * 128 + along[:, None])
        scales = tl.load(a_scales + rows * (K // 128) + k) * tl.load(b_scales + tl.program_id(1) * (K // 128) + k)
        sums += tl.dot(left, right) * scales[:, None]
    tl.store(c + rows[:, None] * N + columns, sums)


def fp8_matmul(*arrays: Tensor, BM: int, warps: int, stages: int) -> None:
    (m, k), n = arrays[0].shape, len(arrays[2])
    _fp8_matmul[8, n // 128, m // BM // 8](*arrays, n, k, BM, num_warps=warps, num_stages=stages)


@triton.jit
def _grouped_matmul(
    x, w, ends, y, G: tl.constexpr, N: tl.constexpr, K: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr
):
    groups = tl.arange(0, G)
    all_ends, starts = tl.load(ends + groups), tl.load(ends + groups - 1, groups > 0, 0)
    counts = tl.cdiv(all_ends - starts, BM)
    group = tl.sum((tl.cumsum(counts) <= tl.program_id(1)).to(tl.int32))
    if group < G:
        firsts = starts + (tl.program_id(1) - tl.cumsum(counts) + counts) * BM
        rows, end = tl.sum(tl.where(groups == group, firsts, 0)) + tl.arange(0, BM), tl.load(ends + group)
        columns, along = tl.program_id(0) * BN + tl.arange(0, BN), tl.arange(0, 64)
        sums = tl.zeros((BM, BN), tl.float32)
        for k in range(0, K, 64):
            left = tl.load(x + rows[:, None] * K + k + along, rows[:, None] < end, 0.0)
            sums = tl.dot(left, tl.load(w + (group * N + columns) * K + k + along[:, None]), sums)
        tl.store(y + rows[:, None] * N + columns, sums, rows[:, None] < end)


def grouped_matmul(x: Tensor, w: Tensor, *rest: Tensor, BM: int, BN: int, warps: int, stages: int) -> None:
    grid = w.shape[1] // BN, triton.cdiv(len(x), BM) + len(w)
    _grouped_matmul[grid](x, w, *rest, *w.shape, BM, BN, num_warps=warps, num_stages=stages)


@triton.jit
def _mla_decode(q, cache, lengths, parts, log_totals, scale, H, tokens, BH: tl.constexpr, BN: tl.constexpr):
    heads, split, b, splits = (
        tl.program_id(0) * BH + tl.arange(0, BH),
        tl.program_id(1),
        tl.program_id(2),
        tl.num_programs(1),
    )
    wide, narrow, length = tl.arange(0, 512), 512 + tl.arange(0, 64), tl.load(lengths + b)
    of_heads = q + (b * H + heads[:, None]) * 576
    queries, rotary_queries, steps = tl.load(of_heads + wide), tl.load(of_heads + narrow), tl.cdiv(length, BN)
    sums, total = tl.zeros((BH, 512), tl.float32), tl.zeros((BH,), tl.float32)
    top = tl.full((BH,), -float("inf"), tl.float32)
    for n in range(steps * split // splits, steps * (split + 1) // splits):
        places = n * BN + tl.arange(0, BN)
        of_tokens, is_cached = cache + (b * tokens + places[:, None]) * 576, places[:, None] < length
        latent, rotary = tl.load(of_tokens + wide, is_cached, 0.0), tl.load(of_tokens + narrow, is_cached, 0.0)
        scores = tl.dot(rotary_queries, rotary.T, tl.dot(queries, latent.T))
        scores = tl.where(places < length, scores * scale, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, shrink = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        top, total = new_top, total * shrink + tl.sum(weights, 1)
        sums = tl.dot(weights.to(tl.float16), latent, sums * shrink[:, None])
    lines = (b * splits + split) * H + heads
    tl.store(parts + lines[:, None] * 512 + wide, sums / total[:, None])
    tl.store(log_totals + lines, top + tl.log(total))


def mla_decode(*arguments: Any, BH: int, BN: int, warps: int, stages: int) -> None:
    (batch, splits, heads, _), tokens = arguments[3].shape, arguments[1].shape[1]
    _mla_decode[heads // BH, splits, batch](*arguments, heads, tokens, BH, BN, num_warps=warps, num_stages=stages)


@triton.jit
def _compose(factor, term, later_factor, later_term):
    return factor * later_factor, term * later_factor + later_term


@triton.jit
def _chunked_scan(a, b, h, time, BT: tl.constexpr):
    state, steps = 0.0, tl.arange(0, BT)
    for first in range(0, time, BT):
        places = tl.program_id(0) * time + first + steps
        pairs = tl.load(a + places).to(tl.float32), tl.load(b + places).to(tl.float32)
        factors, terms = tl.associative_scan(pairs, 0, _compose)
        states = factors * state + terms
        tl.store(h + places, states)
        state = tl.sum(tl.where(steps == BT - 1, states, 0.0))


def chunked_scan(a: Tensor, b: Tensor, h: Tensor, BT: int, warps: int) -> None:
    _chunked_scan[(a.shape[0] * a.shape[1],)](a, b, h, a.shape[2], BT, num_warps=warps)
