"""An instruction of your own, with assembly for four kinds of target and a portable body for the rest. It counts the
bits in which each of some binary vectors differs from a query."""

from typing import Any

import bitlathe as bl
import bitlathe.lang as T


@T.instruction
def count_ones(word: Any) -> Any:
    T.ptx("popc.b32 {result}, {word};")
    T.amdgcn("v_bcnt_u32_b32 {result}, {word}, 0")
    lanes = T.target.warp_size  # noqa: F841
    T.visa("cbit (M1, {lanes}) {result}(0,0)<1> {word}(0,0)<1;1,0>")
    T.x86("popcnt {word}, {result}")
    return sum(word >> bit & 1 for bit in range(32))


@bl.kernel
def hamming(vectors: T.Tensor[T.int32, 2], query: T.Tensor[T.int32, 1], distances: T.Tensor[T.int32, 1]) -> None:
    (count, words), BM, BK = vectors.shape, 32, 32
    assert query.shape == (words,) and distances.shape == (count,)
    with T.grid(T.cdiv(count, BM), threads=128) as m:
        ones = T.zeros((BM, BK), T.int32)
        for k in range(0, words, BK):
            ones += T.map(count_ones, T.read(vectors[m * BM, k], (BM, BK)) ^ T.read(query[k], (BK,)))
        T.copy(T.transpose(T.sum(ones, axis=1)), distances[m * BM])


if __name__ == "__main__":
    import numpy as np
    from harness import check, launch, rng

    vectors, distances = rng.integers(-(2**31), 2**31, (51, 40), np.int32), np.empty(50, np.int32)
    launch(hamming, vectors[1:], vectors[0], distances)
    check("custom_instruction", distances, np.unpackbits((vectors[1:] ^ vectors[0]).view(np.uint8), axis=1).sum(1), 0)
