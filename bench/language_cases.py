"""What language.py times: each example's arrays, its settings, and its peers."""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import bitlathe as bl
import torch
from gpu import COLD_BYTES, random_int4
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

sys.path.append(str(Path(__file__).parents[1] / "examples"))

from chunked_scan import chunked_scan
from decode_attention import attend, join
from dequant_matmul import dequant_matmul
from flash_attention import flash_attention
from fp8_matmul import fp8_matmul
from grouped_matmul import grouped_matmul
from harness import philox
from layer_norm_backward import layer_norm_backward
from matmul import matmul
from mla_decode import mla_decode
from rms_norm import rms_norm
from softmax import softmax
from topk_sampling import topk_sampling
from transpose import transpose

Call = Callable[[], object]


class Case(NamedTuple):
    name: str
    result: Tensor  # which our calls write
    expected: Tensor
    ours: dict[str, Call]
    peers: dict[str, Call]  # what follows a colon in a name is a setting, and the best of those counts
    repeats: int = 1  # within each call, on copies of the data that together exceed the cache
    bytes_read: int = 0
    tolerance: float = 2e-3


def settings(kernel: Any, arguments: tuple[Any, ...], names: str, *choices: tuple[int, ...]) -> dict[str, Call]:
    constants = [dict(zip(names.split(), choice, strict=True)) for choice in choices]
    return {str(each): partial(kernel, *arguments, **each) for each in constants}


def normal(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.float16)


def matmuls(on_gpu: bool) -> Iterator[Case]:
    for size in (4096, 8192) if on_gpu else (1024,):
        a, b, c = (normal(size, size) for _ in range(3))
        ours = settings(matmul, (a, b, c), "BM BN stages", (128, 256, 3), (128, 256, 4), (256, 128, 4), (128, 128, 3))
        peer = partial(torch.matmul, a, b) if on_gpu else partial(torch.matmul, a.float(), b.float())
        yield Case(f"matmul {size}", c, peer(), ours, {"cuBLAS" if on_gpu else "torch in float32": peer})


def attentions(on_gpu: bool) -> Iterator[Case]:
    shape = (4, 32, 4096, 128) if on_gpu else (1, 8, 1024, 128)
    q, k, v, out = (normal(*shape).to(torch.float16 if on_gpu else torch.float32) for _ in range(4))

    def by(back_end: Any) -> Tensor:
        with sdpa_kernel(back_end):
            return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)

    peers: dict[str, Call] = {"torch's flash": partial(by, SDPBackend.FLASH_ATTENTION)}
    if on_gpu:
        peers["cuDNN"] = partial(by, SDPBackend.CUDNN_ATTENTION)
    ours = settings(flash_attention, (q, k, v, out), "BM BN", (128, 128), (128, 64), (64, 64), (192, 64))
    yield Case(f"flash_attention {shape}", out, by(SDPBackend.FLASH_ATTENTION), ours, peers)


def rows(on_gpu: bool) -> Iterator[Case]:
    x, y, w = normal(32768 if on_gpu else 8192, 4096), normal(32768 if on_gpu else 8192, 4096), normal(4096)
    copy = partial(torch.empty_like(x).copy_, x)
    for name, ours, peer in (
        ("rms_norm", partial(rms_norm, x, w, y, 1e-6), partial(torch.rms_norm, x, (4096,), w, 1e-6)),
        ("softmax", partial(softmax, x, y), partial(torch.softmax, x, 1)),
    ):
        yield Case(f"{name} {tuple(x.shape)}", y, peer(), {"default": ours}, {"a copy": copy, "torch": peer})


def in_triton(name: str, arguments: tuple[Any, ...], names: str, *choices: tuple[int, ...]) -> dict[str, Call]:
    """Its best setting is the one that its tuner would keep."""
    import triton_examples

    calls = settings(getattr(triton_examples, name), arguments, names, *choices)
    return {f"Triton: {setting}": call for setting, call in calls.items()}


def on_each(function: Any, copies: list[tuple[Any, ...]], **constants: int) -> None:
    for arguments in copies:
        function(*arguments, **constants)


def dequant_matmuls(_: bool) -> Iterator[Case]:
    codes, scales = random_int4(8192, 8192, torch.float16)
    dense, codes = (codes.half() - 8) * scales.repeat_interleave(128, 1), codes ^ 8
    count = int(COLD_BYTES // (codes.numel() // 2)) + 1
    weights = [bl.Weight.from_codes(codes, "int4", scales, group_size=128) for _ in range(count)]
    few = [(64, 256, 2, 3), (64, 256, 2, 4), (64, 512, 1, 5), (64, 512, 2, 3), (128, 512, 2, 4)]
    choices_for: dict[int, list[tuple[int, ...]]] = {m: [(max(m, 8), *rest) for rest in few] for m in (1, 16)}
    choices_for[256] = [(128, 128, 128, 1, 4), (128, 128, 256, 1, 2), (128, 128, 256, 1, 3), (128, 64, 128, 1, 3)]
    choices_for[4096] = [(256, 128, 128, 1, 3), (208, 128, 128, 1, 3)]
    for m, choices in choices_for.items():
        x, y = normal(m, 8192), normal(m, 8192)
        ours = settings(on_each, (dequant_matmul, [(x, w, y) for w in weights]), "BM BN BK splits stages", *choices)
        peer = partial(on_each, partial(bl.matmul, out=y), [(x, weight) for weight in weights])
        yield Case(f"dequant_matmul, M = {m}", y, x @ dense.T, ours, {"bl.matmul": peer}, count)


def attend_and_join(q: Tensor, cache: tuple[Tensor, ...], out: Tensor, splits: int, **constants: Any) -> None:
    parts = torch.empty(*q.shape[:2], splits, *q.shape[2:])
    log_totals = torch.empty(parts.shape[:4])
    attend(q, *cache, parts, log_totals, D=q.shape[3], **constants)
    join(parts, log_totals, out, S=1 << (splits - 1).bit_length())


def decode_attentions(_: bool) -> Iterator[Case]:
    """8 heads of 128, with 4 queries each."""
    for batch, tokens in (1, 32768), (64, 2048):
        q, out = normal(batch, 8, 4, 128), normal(batch, 8, 4, 128)
        k, v = torch.randint(-128, 128, (2, batch, 8, tokens, 128), dtype=torch.int8)
        k_scales, v_scales = torch.rand(2, batch, 8, tokens) / 64
        cache = k, k_scales, v, v_scales, torch.full((batch,), tokens, dtype=torch.int32)
        size = sum(part.nbytes for part in cache)
        copies = [(q, tuple(part.clone() for part in cache), out) for _ in range(int(COLD_BYTES // size) + 1)]
        counts = (32, 33, 49) if batch == 1 else (1, 3)
        choices = [(splits, stages) for splits in counts for stages in (2, 3, 4)]
        ours = settings(on_each, (attend_and_join, copies), "splits stages", *choices)
        weights = (q.float() @ (k * k_scales[..., None]).mT / 128**0.5).softmax(3)
        expected = weights @ (v * v_scales[..., None])
        yield Case(f"decode_attention, {batch} x {tokens}", out, expected, ours, {}, len(copies), size)


def transposes(on_gpu: bool) -> Iterator[Case]:
    for dtype in torch.float16, torch.float32:
        x, y = torch.randn(2, *[8192 if on_gpu else 4096] * 2).to(dtype)
        ours = settings(transpose, (x, y), "BM BN", (128, 64), (64, 32), (32, 32))
        yield Case(f"transpose in {dtype}", y, x.T, ours, {"a copy": partial(torch.empty_like(x).copy_, x)})


def fp8_matmuls(_: bool) -> Iterator[Case]:
    size, one = 8192, torch.ones(())
    (a, b), c = normal(2, size, size).to(torch.float8_e4m3fn), normal(size, size)
    a_scales, b_scales = torch.rand(size, size // 128), torch.rand(size // 128, size // 128)
    left, right = a_scales.repeat_interleave(128, 1), b_scales.kron(torch.ones(128, 128))
    arrays = a, a_scales, b, b_scales, c
    ours = settings(fp8_matmul, arrays, "BM panels stages", (128, 2, 4), (128, 2, 3), (192, 1, 4))
    peers = in_triton("fp8_matmul", arrays, "BM warps stages", (64, 4, 3), (64, 4, 4), (128, 8, 3), (128, 8, 4))
    scaled_mm: Call = partial(torch._scaled_mm, a, b.T, one, one, out_dtype=torch.float16)
    plain = {"torch._scaled_mm, with one scale": scaled_mm}
    by_blocks = a_scales.T.contiguous().T, b_scales.T
    peers["torch._scaled_mm"] = partial(torch._scaled_mm, a, b.T, *by_blocks, out_dtype=torch.bfloat16)
    yield Case(f"fp8_matmul {size}", c, (a.float() * left) @ (b.float() * right).T, ours, peers | plain)
    ours = settings(fp8_matmul, (a, None, b, None, c), "BN panels stages", (256, 1, 4), (256, 1, 3))
    yield Case(f"fp8_matmul {size} with no scales", c, a.float() @ b.float().T, ours, plain, tolerance=1e-2)


def grouped_matmuls(_: bool) -> Iterator[Case]:
    ends = torch.cat([torch.randint(16384, (15,)).sort().values, torch.tensor([16384])]).int()
    x, w, y = normal(16384, 4096), normal(16, 2048, 4096), normal(16384, 2048)
    expected = torch.cat([rows @ matrix.T for rows, matrix in zip(x.tensor_split(ends[:-1].tolist()), w, strict=True)])
    ours = settings(grouped_matmul, (x, w, ends, y), "BM BN stages", (128, 256, 3), (128, 256, 4), (128, 128, 3))
    choices = (128, 256, 8, 3), (128, 256, 8, 4), (128, 128, 4, 3), (128, 128, 8, 3)
    peers = in_triton("grouped_matmul", (x, w, ends, y), "BM BN warps stages", *choices)
    yield Case("grouped_matmul, 16384 rows in 16 groups, 2048 x 4096", y, expected, ours, peers)


def mla_decodes(_: bool) -> Iterator[Case]:
    q, cache, parts, scale = normal(64, 128, 576), normal(64, 4096, 576), torch.empty(64, 1, 128, 512), 576**-0.5
    arguments = q, cache, torch.full((64,), 4096, dtype=torch.int32), parts, torch.empty(64, 1, 128), scale
    expected = (q.float() @ cache.float().mT * scale).softmax(2) @ cache[..., :512].float()
    choices = (64, 64, 8, 2), (64, 32, 8, 2), (64, 32, 8, 3), (32, 64, 4, 2), (16, 64, 4, 2)
    peers = in_triton("mla_decode", arguments, "BH BN warps stages", *choices)
    ours = settings(mla_decode, arguments, "BN", (64,), (32,))
    yield Case("mla_decode, 64 x 4096 with 128 heads", parts, expected[:, None], ours, peers)


def layer_norms(_: bool) -> Iterator[Case]:
    (x, dy, dx), w = normal(3, 16384, 4096), normal(4096)
    arrays = x, w, x.float().mean(1), 1 / x.float().std(1, correction=0), dy, dx, *torch.zeros(2, 4096)
    floats = x.float().requires_grad_()
    (expected,) = torch.autograd.grad(torch.layer_norm(floats, (4096,), w.float(), eps=0), floats, dy.float())
    choices = [(blocks, warps) for blocks in (264, 396) for warps in (4, 8)]
    own = (264, 128, 3), (264, 256, 2), (264, 256, 3), (396, 256, 2)
    ours = settings(layer_norm_backward, arrays, "blocks threads stages", *own)
    peers = in_triton("layer_norm_backward", arrays, "blocks warps", *choices)
    yield Case("layer_norm_backward (16384, 4096)", dx, expected, ours, peers)


def samplings(_: bool) -> Iterator[Case]:
    logits, (finished, tokens), k = torch.randn(64, 128256), torch.zeros(2, 64, dtype=torch.int32), 16
    best, places = logits.topk(k)
    shares, uniform = best.exp().cumsum(1), torch.tensor([[((philox(7, row) >> 9) + 0.5) / 2**23] for row in range(64)])
    expected = places.gather(1, (shares < uniform * shares[:, -1:]).sum(1, keepdim=True))[:, 0]
    ours: dict[str, Call] = {}
    for width in 4096, 8192, 16384:
        count = -(-128256 // width) * k
        scratch = torch.empty(64, count), torch.empty(64, count, dtype=torch.int32)
        ours |= settings(topk_sampling, (logits, *scratch, finished, tokens, 7), "k BN most", (k, width, count))
    arguments = logits, torch.empty(64, 2048, dtype=torch.int64), finished, tokens, 7
    peers = in_triton("topk_sampling", arguments, "k BN warps", (k, 1024, 4), (k, 2048, 4), (k, 4096, 8))
    yield Case(f"topk_sampling, 64 x 128256, k = {k}", tokens, expected, ours, peers)


def scans(_: bool) -> Iterator[Case]:
    a, b, h = torch.rand(8, 1024, 8192).half(), normal(8, 1024, 8192), normal(8, 1024, 8192)
    factors, terms = a.float(), b.float()
    for step in (1 << i for i in range(13)):
        terms[..., step:] = terms[..., step:] + factors[..., step:] * terms[..., :-step]
        factors[..., step:] = factors[..., step:] * factors[..., :-step]
    choices = (1024, 1), (2048, 4), (2048, 8), (4096, 4), (4096, 8), (4096, 16), (8192, 16)
    ours = settings(chunked_scan, (a, b, h), "BT threads", *((width, 32 * warps) for width, warps in choices))
    yield Case(
        "chunked_scan (8, 1024, 8192)", h, terms, ours, in_triton("chunked_scan", (a, b, h), "BT warps", *choices)
    )


ANYWHERE = {"matmul": matmuls, "attention": attentions, "rows": rows, "transpose": transposes}
KINDS = ANYWHERE | {
    "dequant": dequant_matmuls,
    "decode": decode_attentions,
    "fp8": fp8_matmuls,
    "grouped": grouped_matmuls,
    "mla": mla_decodes,
    "layer_norm": layer_norms,
    "topk": samplings,
    "scan": scans,
}
