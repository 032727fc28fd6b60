"""A convolution as a matmul whose left tiles are gathered from the image, with no buffer of patches.

x is [images, height, width, channels], w is [rows, columns, channels, filters], and y is laid out like x.
"""

from typing import TypeAlias

import bitlathe as bl
import bitlathe.lang as T

Images: TypeAlias = T.Tensor[T.float16, 4]


@bl.kernel
def conv2d(x: Images, w: Images, y: Images, stride: T.const = 1, padding: T.const = 0) -> None:
    (images, height, width, filters), (R, S, C, _), BM, BN, BK = y.shape, w.shape, 64, 64, 32
    assert x.shape[0] == images and w.shape[2:] == (x.shape[3], filters)
    assert (height, width) == (
        (x.shape[1] + 2 * padding - R) // stride + 1,
        (x.shape[2] + 2 * padding - S) // stride + 1,
    )
    chunks = T.cdiv(C, BK)
    with T.grid(T.cdiv(images * height * width, BM), T.cdiv(filters, BN), threads=128) as (m, n):
        pixel, channel = T.indices((BM, BK))
        pixel += m * BM
        image, row, column = pixel // (height * width), pixel // width % height, pixel % width
        weights, sums = T.shared((BK, BN), w.dtype), T.zeros((BM, BN), T.float32)
        for k in T.pipelined(R * S * chunks, stages=3):
            r, s, c = k // chunks // S, k // chunks % S, k % chunks * BK
            T.copy(w[r, s, c, n * BN], weights)
            patch = T.gather(x, image, row * stride + r - padding, column * stride + s - padding, c + channel)
            T.gemm(patch, weights, sums)
        for i, j in T.parallel(BM, BN):
            if image[i, 0] < images and n * BN + j < filters:
                y[image[i, 0], row[i, 0], column[i, 0], n * BN + j] = sums[i, j]


if __name__ == "__main__":
    import numpy as np
    from harness import check, launch, normal

    x, w, y = normal(2, 13, 11, 40), normal(3, 3, 40, 24), np.empty((2, 7, 6, 24), np.float16)
    launch(conv2d, x, w, y, stride=2, padding=1)
    padded = np.pad(x.astype(np.float64), ((0, 0), (1, 1), (1, 1), (0, 0)))
    patches = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), axis=(1, 2))[:, ::2, ::2]
    check("conv2d", y, np.einsum("nhwcrs,rscf->nhwf", patches, w))
