"""Kernels that only read their input. Their time is the floor for a matmul over the same bytes."""

import bitlathe as bl
import bitlathe.lang as T
from bitlathe.kernels.instructions.cpu import prefetch
from bitlathe.kernels.instructions.ptx import dependent_launch_wait, launch_dependents

LOADS = 8  # that each thread has in flight


@bl.kernel
def read_on_gpu(words: T.Dense[T.uint32, 1], checksums: T.Dense[T.uint32, 1], streams: T.int64):
    """`checksums` has a word for each block, which gets the sum of what the block's first thread read."""
    with T.grid(checksums.shape[0], threads=256) as block:
        launch_dependents()
        total = T.uint32(0)
        chunks, threads = words.shape[0] // 4, checksums.shape[0] * 256
        for turn in range(T.cdiv(chunks, LOADS * threads)):
            for i in T.unroll(LOADS):
                chunk = (turn * LOADS + i) * threads + block * 256 + T.thread_index()
                total += sum(T.load(words[4 * chunk], T.uint32[4]) if chunk < chunks else T.uint32[4](0))
        dependent_launch_wait()
        if T.thread_index() == 0 or total == streams:  # the second case keeps every thread's loads alive
            checksums[block] = total


@bl.kernel
def read_on_cpu(words: T.Dense[T.uint32, 1], checksums: T.Dense[T.uint32, 1], streams: T.int64):
    """Each block interleaves `streams` runs, sixteen lines of each at a time."""
    vector = T.uint32[T.target.vector_size // 4]
    turns = T.cdiv(words.shape[0], 256 * streams * checksums.shape[0])
    with T.grid(checksums.shape[0]) as block:
        total = vector(0)
        for turn in range(turns):
            for stream in range(streams):
                first = ((block * streams + stream) * turns + turn) * 256
                if first + 256 <= words.shape[0]:
                    for line in T.unroll(0, 256, 16):
                        prefetch(words[first + line + 32 * vector.lanes])
                        total += sum(T.load(words[first + line + i], vector) for i in range(0, 16, vector.lanes))
        checksums[block] = sum(total)
