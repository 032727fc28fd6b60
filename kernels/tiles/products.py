"""T.gemm. It checks its tiles, and gives them a form that the target's tensor cores take."""

import bitlathe.lang as T
from bitlathe.kernels.instructions.units import UNIT
from bitlathe.kernels.tiles.gemm import READINGS, kind_in_ptx, obstacle
from bitlathe.kernels.tiles.operations import _in_shared, _need_tile, cast, transpose
from bitlathe.kernels.tiles.primitives import emit_gemm, is_constant, is_format, kind_of


def _on_cpu(a, b, sums, transpose_b):
    a, b = [t if kind_of(t) == "fragment" and t.dtype == sums.dtype else cast(t, sums.dtype) for t in (a, b)]
    right = transpose(b) if transpose_b else cast(b, b.dtype) if b is sums else b
    emit_gemm(cast(a, a.dtype) if a is sums else a, right, sums, False, 0, 0)


def _on_gpu(a, b, sums, transpose_a, transpose_b, warps_m, tf32):
    """Tensor cores can take K as an operand's first axis only if that has 16 bits."""
    reading = "e5m2" if is_format(a.dtype) else "tf32" if tf32 else None
    stored, sizes = T.uint8 if reading == "e5m2" else a.dtype, sums.shape + [b.shape[1 if transpose_b else 0]]
    kind = kind_in_ptx(stored, _number_of(reading))
    has_cores = obstacle(sizes, stored, sums.dtype, kind, T.block_size()) is None
    # Multiply-adds cannot read packed codes, and other GPUs' matrix units take only 16 bits.
    if (kind == "e5m2" and not has_cores) or (kind == "e4m3" and UNIT is not None):
        a, b, reading = cast(a, T.float16), cast(b, T.float16), None
    elif kind == "e5m2":
        a, b = _in_shared(a).bytes, _in_shared(b).bytes
    if transpose_a and has_cores and stored.size == 2:
        a, reading = _in_shared(a), "transposed"
    elif transpose_a:
        a = transpose(a)
    if has_cores and stored.size != 2 and not transpose_b:
        b, transpose_b = transpose(b), True
    left = a if kind_of(a) == "fragment" else _in_shared(a)
    emit_gemm(left, _in_shared(b), sums, transpose_b, warps_m, _number_of(reading))


def _number_of(reading):
    return [number for number, each in enumerate(READINGS) if each == reading][0]


def gemm(a, b, sums, transpose_b=False, warps_m=0, transpose_a=False, tf32=False):
    """sums += a @ b, where either may be transposed first."""
    for tile in (a, b, sums):
        _need_tile(tile)
        assert len(tile.shape) == 2, ("T.gemm takes tiles of two axes, not one of shape", tile.shape)
    assert kind_of(sums) == "fragment", "the sums must be in registers, as from T.zeros"
    for option in (transpose_b, warps_m, transpose_a, tf32):
        assert is_constant(option), "transpose_b and warps_m must be known while compiling, as must the other options"
    is_known = not is_format(a.dtype) or a.dtype == T.e5m2
    assert a.dtype == b.dtype and is_known, ("cannot multiply", a.dtype, "by", b.dtype, "; use T.cast")
    assert not tf32 or a.dtype == T.float32, ("tf32=True is for float32, not", a.dtype)
    (m, n), k = sums.shape, a.shape[0 if transpose_a else 1]
    fits = a.shape == ((k, m) if transpose_a else (m, k)) and b.shape == ((n, k) if transpose_b else (k, n))
    assert fits, (a.shape, "times", b.shape, "transposed does not give" if transpose_b else "does not give", (m, n))
    assert sums.dtype.size >= 4 and sums.dtype.is_float >= a.dtype.is_float, (sums.dtype, "cannot hold these sums")
    if T.target.is_gpu:
        _on_gpu(a, b, sums, transpose_a, transpose_b, warps_m, tf32)
    else:
        _on_cpu(transpose(a) if transpose_a else a, b, sums, transpose_b)
