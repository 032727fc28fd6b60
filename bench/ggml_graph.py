"""The time of ggml's matmul for the blocks of any GGUF type, on its CPU or CUDA back end and on cold weights."""

import ctypes
import statistics
from ctypes import c_int, c_void_p
from functools import partial
from pathlib import Path

import numpy as np
from cold_calls import ROUNDS, copies_for, host_timer
from cpu_ggml import TYPE_IDS, InitParams, backend_of, load
from numpy.typing import NDArray


def backend_for(folder: Path, device: str, threads: int) -> int:
    if device == "cpu":
        return backend_of(load(folder), threads)
    start = ctypes.CDLL(str(folder.absolute() / "libggml-cuda.so")).ggml_backend_cuda_init
    start.restype, start.argtypes = c_void_p, [c_int]
    return int(start(0))


def ggml_microseconds(folder: Path, backend: int, type_id: int, rows: NDArray[np.uint8], k: int, m: int) -> float:
    """One graph multiplies every copy a few times, as a model's graph has many matmuls."""
    lib, copies = load(folder), copies_for(rows.nbytes)
    nodes = 4 * copies
    size = 2 * nodes * lib.ggml_tensor_overhead() + lib.ggml_graph_overhead_custom(2 * nodes, False)
    context = lib.ggml_init(InitParams(size, None, True))
    weights = [lib.ggml_new_tensor_2d(context, type_id, k, len(rows)) for _ in range(copies)]
    x, graph = (
        lib.ggml_new_tensor_2d(context, TYPE_IDS["f32"], k, m),
        lib.ggml_new_graph_custom(context, 2 * nodes, False),
    )
    for node in range(nodes):
        lib.ggml_build_forward_expand(graph, lib.ggml_mul_mat(context, weights[node % copies], x))
    buffer = lib.ggml_backend_alloc_ctx_tensors(context, backend)
    ones = np.ones((m, k), np.float32)
    lib.ggml_backend_tensor_set(x, ones.ctypes.data, 0, ones.nbytes)
    for weight in weights:
        lib.ggml_backend_tensor_set(weight, rows.ctypes.data, 0, rows.nbytes)
    timer = host_timer([partial(lib.ggml_backend_graph_compute, backend, graph)])
    time = statistics.median(timer()[0] for _ in range(ROUNDS)) / nodes
    lib.ggml_backend_buffer_free(buffer)
    lib.ggml_free(context)
    return time
