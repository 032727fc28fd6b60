"""bitlathe and its peers on the CPU. Each function packs a weight once for each setting that is worth timing.

A peer imports its library only when called: `pip install onnx onnxruntime torch`.
"""

import functools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import bitlathe as bl
import numpy as np
from cpu_case import DENSE, GROUP_SIZES, Array, Call, Case, Packed
from cpu_ggml import ggml

OURS = "bitlathe"
LEVELS = {"int4": 16, "int8": 256, "uint2": 4, "ternary": 3, "mxfp4": 16}


def calls_into_y(case: Case, matmul: Callable[..., Any], weights: list[Any]) -> Callable[[Array], list[Call]]:
    def calls(x: Array) -> list[Call]:
        y = np.zeros((len(x), case.n), np.float32)
        return [partial(matmul, x, weight, out=y) for weight in weights]

    return calls


def bitlathe(case: Case) -> Iterator[Packed]:
    """With the tables that `bl.quantize` gives, but from codes, which makes the copies several times sooner."""
    codes, scales = case.random_codes(LEVELS[case.format])
    if case.format == "mxfp4":
        scales = (np.log2(scales) + 127).astype(np.uint8)  # E8M0
    parts = {"codes": codes, "scales": scales}
    if case.format == "uint2":
        parts["zeros"] = codes[:, :: GROUP_SIZES["uint2"]]
    make: Callable[..., bl.Weight] = partial(
        bl.Weight.from_codes, dtype=case.format, group_size=GROUP_SIZES[case.format]
    )
    whole = {name: case.repeated(part) for name, part in parts.items()}
    first = make(**whole)
    weights = [first, *(make(**whole) for _ in case.copies(first.nbytes)[1:])]
    matmul = partial(bl.matmul, activations="int8")
    yield Packed(make(**parts).dequantize(), first.nbytes, calls_into_y(case, matmul, weights))


def int4_rows(case: Case) -> tuple[Array, Array, Array]:
    """Codes, scales, and the values (code - 8) * scale."""
    codes, scales = case.random_codes(16)
    scales = (scales.astype(np.float32).view(np.uint32) & 0xFFFF0000).view(np.float32)  # exact in bfloat16 too
    return codes, scales, (codes - np.float32(8)) * scales.repeat(GROUP_SIZES["int4"], axis=1)


@functools.cache
def onnxruntime_with(threads: int) -> Any:
    """Each copy is a session. They share one pool and one arena, as the layers of a model would."""
    import onnxruntime as ort

    ort.set_global_thread_pool_sizes(threads, 1)
    arena = ort.OrtMemoryInfo("Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT)
    ort.create_and_register_allocator(arena, ort.OrtArenaCfg({}))
    return ort


def matmul_nbits_model(case: Case, packed: Array, scales: Array) -> bytes:
    from onnx import TensorProto, helper, numpy_helper

    settings: dict[str, Any] = {"K": case.k, "N": case.n, "bits": 4, "block_size": GROUP_SIZES["int4"]}
    node = helper.make_node(
        "MatMulNBits", ["x", "w", "scales"], ["y"], domain="com.microsoft", accuracy_level=4, **settings
    )
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, ["M", case.k])
    y = helper.make_tensor_value_info("y", TensorProto.FLOAT, ["M", case.n])
    constants = [numpy_helper.from_array(packed, "w"), numpy_helper.from_array(scales, "scales")]
    graph = helper.make_graph([node], "layer", [x], [y], constants)
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return bytes(helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString())


def onnxruntime(case: Case) -> Iterator[Packed]:
    """MatMulNBits at accuracy level 4, which rounds x to int8."""
    ort = onnxruntime_with(case.threads)
    codes, scales, rows = int4_rows(case)
    packed = case.repeated(codes[:, 0::2] | codes[:, 1::2] << 4).reshape(case.n, scales.shape[1], -1)
    scales = case.repeated(scales)
    model, nbytes = matmul_nbits_model(case, packed, scales), packed.nbytes + scales.nbytes
    options = ort.SessionOptions()
    options.use_per_session_threads = False
    options.add_session_config_entry("session.use_env_allocators", "1")
    sessions = [ort.InferenceSession(model, options, ["CPUExecutionProvider"]) for _ in case.copies(nbytes)]

    def calls(x: Array) -> list[Call]:
        y = np.zeros((len(x), case.n), np.float32)

        def run(session: Any, binding: Any) -> Array:
            session.run_with_iobinding(binding)
            return y

        bindings = [session.io_binding() for session in sessions]
        for binding in bindings:
            binding.bind_cpu_input("x", x)
            binding.bind_output("y", "cpu", 0, np.float32, y.shape, y.ctypes.data)
        return [partial(run, *pair) for pair in zip(sessions, bindings, strict=True)]

    yield Packed(rows, nbytes, calls, "accuracy level 4")


def torch_int4(case: Case) -> Iterator[Packed]:
    """With bfloat16 x, the only type for which it has vector code."""
    import torch

    torch.set_num_threads(case.threads)
    codes, scales, rows = int4_rows(case)
    weight = torch._convert_weight_to_int4pack_for_cpu(torch.from_numpy(case.repeated(codes)).int(), 1)
    steps = torch.from_numpy(case.repeated(scales)).T.bfloat16()
    tables = torch.stack([steps, torch.zeros_like(steps)], dim=2).contiguous()  # scales and offsets
    nbytes = weight.nbytes + tables.nbytes
    copies = [(weight.clone(), GROUP_SIZES["int4"], tables.clone()) for _ in case.copies(nbytes)]

    def calls(x: Array) -> list[Call]:
        rounded = torch.from_numpy(x).bfloat16()
        return [partial(torch._weight_int4pack_mm_for_cpu, rounded, *copy) for copy in copies]

    yield Packed(rows, nbytes, calls, "bfloat16 x")


def dense(case: Case, matmul: Callable[..., Any]) -> Iterator[Packed]:
    rows, nbytes = case.random_rows(), 4 * case.n * case.k
    yield Packed(rows, nbytes, calls_into_y(case, matmul, [case.repeated(rows) for _ in case.copies(nbytes)]))


def bitlathe_dense(case: Case) -> Iterator[Packed]:
    dense_matmul = bl._core.dense_matmul  # type: ignore[attr-defined, unused-ignore]

    def matmul(x: Array, w: Array, out: Array) -> Array:
        dense_matmul(x.__dlpack__(), w.__dlpack__(), out.__dlpack__())
        return out

    return dense(case, matmul)


def torch_dense(case: Case) -> Iterator[Packed]:
    import torch

    torch.set_num_threads(case.threads)
    tensor = torch.from_numpy
    return dense(case, lambda x, w, out: torch.mm(tensor(x), tensor(w).T, out=tensor(out)))


def numpy_dense(case: Case) -> Iterator[Packed]:
    return dense(case, lambda x, w, out: np.matmul(x, w.T, out=out))


CONTENDERS: dict[str, dict[str, Callable[[Case], Iterator[Packed]]]] = {
    **{name: {OURS: bitlathe, "ggml": ggml} for name in GROUP_SIZES},
    "int4": {OURS: bitlathe, "ggml": ggml, "onnxruntime": onnxruntime, "torch": torch_int4},
    DENSE: {OURS: bitlathe_dense, "torch": torch_dense, "numpy": numpy_dense},
}
