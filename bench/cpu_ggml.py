"""ggml's matmul, through ctypes on its shared libraries.

Get them with `CMAKE_ARGS=-DGGML_NATIVE=ON pip install --no-binary llama-cpp-python llama-cpp-python`.
"""

import ctypes
import functools
import importlib.util
import itertools
import sys
from collections.abc import Iterator
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import numpy as np
from cpu_case import Absent, Array, Call, Case, Packed

TYPES = {"int4": "q4_0", "int8": "q8_0", "uint2": "q2_K", "ternary": "tq2_0", "mxfp4": "mxfp4"}
TYPE_IDS = {"f32": 0, "q4_0": 2, "q8_0": 8, "q2_K": 10, "tq2_0": 35, "mxfp4": 39}  # GGUF files fix these
LOG_WARNING = 3
GRAPH_NODES = 4


class InitParams(ctypes.Structure):
    _fields_ = [("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool)]


class TypeTraits(ctypes.Structure):
    _fields_ = [
        ("type_name", c_char_p),
        ("blck_size", c_int64),
        ("blck_size_interleave", c_int64),
        ("type_size", c_size_t),
        ("is_quantized", c_bool),
        ("to_float", ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_int64)),
    ]


SIGNATURES: dict[str, tuple[Any, ...]] = {  # the result, then the arguments
    "ggml_backend_alloc_ctx_tensors": (c_void_p, c_void_p, c_void_p),
    "ggml_backend_alloc_ctx_tensors_from_buft": (c_void_p, c_void_p, c_void_p),
    "ggml_backend_buffer_free": (None, c_void_p),
    "ggml_backend_buffer_get_base": (c_void_p, c_void_p),
    "ggml_backend_buft_alloc_buffer": (c_void_p, c_void_p, c_size_t),
    "ggml_backend_buft_get_alloc_size": (c_size_t, c_void_p, c_void_p),
    "ggml_backend_buft_name": (c_char_p, c_void_p),
    "ggml_backend_cpu_buffer_type": (c_void_p,),
    "ggml_backend_cpu_init": (c_void_p,),
    "ggml_backend_cpu_reg": (c_void_p,),
    "ggml_backend_cpu_set_n_threads": (None, c_void_p, c_int),
    "ggml_backend_cpu_set_threadpool": (None, c_void_p, c_void_p),
    "ggml_backend_get_device": (c_void_p, c_void_p),
    "ggml_backend_graph_compute": (c_int, c_void_p, c_void_p),
    "ggml_backend_reg_get_proc_address": (c_void_p, c_void_p, c_char_p),
    "ggml_backend_supports_op": (c_bool, c_void_p, c_void_p),
    "ggml_backend_tensor_alloc": (c_int, c_void_p, c_void_p, c_void_p),
    "ggml_backend_tensor_set": (None, c_void_p, c_void_p, c_size_t, c_size_t),
    "ggml_build_forward_expand": (None, c_void_p, c_void_p),
    "ggml_free": (None, c_void_p),
    "ggml_get_data": (c_void_p, c_void_p),
    "ggml_get_type_traits": (ctypes.POINTER(TypeTraits), c_int),
    "ggml_graph_overhead_custom": (c_size_t, c_size_t, c_bool),
    "ggml_init": (c_void_p, InitParams),
    "ggml_log_set": (None, c_void_p, c_void_p),
    "ggml_mul_mat": (c_void_p, c_void_p, c_void_p, c_void_p),
    "ggml_new_graph_custom": (c_void_p, c_void_p, c_size_t, c_bool),
    "ggml_new_tensor_2d": (c_void_p, c_void_p, c_int, c_int64, c_int64),
    "ggml_quantize_chunk": (c_size_t, c_int, c_void_p, c_void_p, c_int64, c_int64, c_int64, c_void_p),
    "ggml_tensor_overhead": (c_size_t,),
    "ggml_threadpool_new": (c_void_p, c_void_p),
    "ggml_threadpool_params_init": (None, c_void_p, c_int),
    "ggml_version": (c_char_p,),
}


@ctypes.CFUNCTYPE(None, c_int, c_char_p, c_void_p)  # type: ignore[untyped-decorator]
def log_warnings(level: int, text: bytes, _: int) -> None:
    if level >= LOG_WARNING:
        sys.stderr.write(text.decode())


@functools.cache
def load(folder: Path | None) -> ctypes.CDLL:
    if folder is None:
        package = importlib.util.find_spec("llama_cpp")
        if package is None or package.origin is None:
            raise Absent("install llama-cpp-python, or give --ggml FOLDER")
        folder = Path(package.origin).parent / "lib"
    ctypes.CDLL(str(folder.absolute() / "libggml-base.so"))
    lib = ctypes.CDLL(str(folder.absolute() / "libggml-cpu.so"))
    for name, (result, *arguments) in SIGNATURES.items():
        function = getattr(lib, name)
        function.restype, function.argtypes = result, arguments
    lib.ggml_log_set(log_warnings, None)
    return lib


def describe_build(folder: Path | None) -> str:
    lib = load(folder)
    features = ("avx2", "avx_vnni", "avx512", "avx512_vnni", "amx_int8", "dotprod", "matmul_int8", "llamafile")
    found = [name for name in features if getattr(lib, f"ggml_cpu_has_{name}")()]
    return f"{lib.ggml_version().decode()} ({' '.join(found)})"


@functools.cache
def backend_of(lib: ctypes.CDLL, threads: int) -> int:
    """The CPU back end, with a thread pool that lasts as long as the process."""
    backend: int = lib.ggml_backend_cpu_init()
    parameters = ctypes.create_string_buffer(4096)  # more than a ggml_threadpool_params takes
    lib.ggml_threadpool_params_init(parameters, threads)
    lib.ggml_backend_cpu_set_n_threads(backend, threads)
    lib.ggml_backend_cpu_set_threadpool(backend, lib.ggml_threadpool_new(parameters))
    return backend


class Layer:
    """The copies of a weight in one type of buffer, which decides their layout and so the kernel."""

    def __init__(self, case: Case, buffer_type: int, copies: int) -> None:
        self.case, self.buffer_type, self.lib = case, buffer_type, load(case.ggml_folder)
        self.backend = backend_of(self.lib, case.threads)
        context, type_id = self.new_context(copies), TYPE_IDS[TYPES[case.format]]
        self.weights = [self.lib.ggml_new_tensor_2d(context, type_id, case.k, case.n) for _ in range(copies)]
        self.own(self.lib.ggml_backend_alloc_ctx_tensors_from_buft(context, buffer_type))

    def new_context(self, copies: int) -> int:
        """With room for two tensors and a graph for each copy."""
        each = 2 * self.lib.ggml_tensor_overhead() + self.lib.ggml_graph_overhead_custom(GRAPH_NODES, False)
        context: int = self.lib.ggml_init(InitParams(copies * each, None, True))
        self.case.cleanup.callback(self.lib.ggml_free, context)
        return context

    def own(self, buffer: int | None) -> int:
        if buffer is None:
            raise MemoryError("ggml could not allocate a buffer")
        self.case.cleanup.callback(self.lib.ggml_backend_buffer_free, buffer)
        return buffer

    def is_supported(self) -> bool:
        context = self.new_context(1)
        x = self.lib.ggml_new_tensor_2d(context, TYPE_IDS["f32"], self.case.k, 512)
        return bool(self.lib.ggml_backend_supports_op(self.backend, self.lib.ggml_mul_mat(context, self.weights[0], x)))

    def fill(self, blocks: Array) -> None:
        first, *others = self.weights
        self.lib.ggml_backend_tensor_set(first, blocks.ctypes.data, 0, blocks.nbytes)  # this repacks
        size = self.lib.ggml_backend_buft_get_alloc_size(self.buffer_type, first)
        for weight in others:
            ctypes.memmove(self.lib.ggml_get_data(weight), self.lib.ggml_get_data(first), size)

    def calls(self, x: Array) -> list[Call]:
        """A graph of one node for each copy. They all share x and y."""
        lib, context, plain = self.lib, self.new_context(len(self.weights)), self.lib.ggml_backend_cpu_buffer_type()
        x_tensor = lib.ggml_new_tensor_2d(context, TYPE_IDS["f32"], self.case.k, len(x))
        self.own(lib.ggml_backend_alloc_ctx_tensors_from_buft(context, plain))
        lib.ggml_backend_tensor_set(x_tensor, x.ctypes.data, 0, x.nbytes)
        y_buffer = self.own(lib.ggml_backend_buft_alloc_buffer(plain, 4 * len(x) * self.case.n))
        address = lib.ggml_backend_buffer_get_base(y_buffer)
        y = np.ctypeslib.as_array(ctypes.cast(address, ctypes.POINTER(ctypes.c_float)), (len(x), self.case.n))

        def compute(graph: int) -> Array:
            if status := lib.ggml_backend_graph_compute(self.backend, graph):
                raise RuntimeError(f"ggml's graph ended with status {status}")
            return y

        calls: list[Call] = []
        for weight in self.weights:
            product = lib.ggml_mul_mat(context, weight, x_tensor)
            lib.ggml_backend_tensor_alloc(y_buffer, product, address)
            graph = lib.ggml_new_graph_custom(context, GRAPH_NODES, False)
            lib.ggml_build_forward_expand(graph, product)
            calls.append(functools.partial(compute, graph))
        return calls


def buffer_types(lib: ctypes.CDLL, backend: int) -> list[int]:
    """Those that repack weights, then the plain one."""
    address = lib.ggml_backend_reg_get_proc_address(lib.ggml_backend_cpu_reg(), b"ggml_backend_dev_get_extra_bufts")
    extra = ctypes.CFUNCTYPE(ctypes.POINTER(c_void_p), c_void_p)(address)(lib.ggml_backend_get_device(backend))
    return [*itertools.takewhile(bool, extra), lib.ggml_backend_cpu_buffer_type()]


def quantized_rows(lib: ctypes.CDLL, case: Case) -> tuple[Array, Array]:
    """The bytes of the distinct rows, and the values that they stand for."""
    type_id, rows = TYPE_IDS[TYPES[case.format]], case.random_rows()
    traits = lib.ggml_get_type_traits(type_id).contents
    if case.k % traits.blck_size:
        raise ValueError(f"K is {case.k}, but {TYPES[case.format]} needs a multiple of {traits.blck_size}")
    blocks = np.empty((len(rows), case.k // traits.blck_size * traits.type_size), np.uint8)
    lib.ggml_quantize_chunk(type_id, rows.ctypes.data, blocks.ctypes.data, 0, *rows.shape, None)
    traits.to_float(blocks.ctypes.data, rows.ctypes.data, rows.size)
    return blocks, rows


def ggml(case: Case) -> Iterator[Packed]:
    """Repacked wherever it can be, and also plain, since llamafile's and the tiled kernels take only plain weights."""
    lib = load(case.ggml_folder)
    blocks, rows = quantized_rows(lib, case)
    blocks = case.repeated(blocks)
    for buffer_type in buffer_types(lib, backend_of(lib, case.threads)):
        layer = Layer(case, buffer_type, len(case.copies(blocks.nbytes)))
        if layer.is_supported():
            layer.fill(blocks)
            setting = f"{TYPES[case.format].upper()} in {lib.ggml_backend_buft_name(buffer_type).decode()}"
            yield Packed(rows, blocks.nbytes, layer.calls, setting)
