"""`bl.compile_model`, `bl.load_model` and `bl.einsum`."""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from bitlathe import _core
from bitlathe._arrays import (
    DeviceArray,
    as_kind_of,
    borrow,
    device_name,
    dtype_name,
    is_torch,
    is_writable,
    stream_of,
    threads_of,
    to_numpy,
)
from bitlathe._checkpoint import AnyPath, _encoded
from bitlathe._weight import Weight
from bitlathe.errors import InvalidType, InvalidValue


def _like(arrays: Iterable[Any], owned: object) -> Any:
    """In the library of the first array, or else in NumPy's."""
    if is_torch(owned):
        return owned
    first, result = next(iter(arrays), None), DeviceArray(owned)
    is_numpy = first is None or type(first).__module__.startswith("numpy")
    return to_numpy(result) if is_numpy and result.device == "cpu" else as_kind_of(first, result)


def _tensor_maker(arrays: Sequence[Any]) -> Callable[[str, tuple[int, ...]], Any] | None:
    """On a GPU PyTorch's allocator makes PyTorch's results, as the driver's waits for the device."""
    if not (arrays and is_torch(arrays[0]) and arrays[0].is_cuda):
        return None
    torch = sys.modules["torch"]
    return lambda dtype, shape: torch.empty(shape, dtype=getattr(torch, dtype), device=arrays[0].device)


class Model:
    """A compiled ONNX model. `inputs` and `outputs` are their names."""

    def __init__(self, handle: object, inputs: tuple[str, ...], outputs: tuple[str, ...]) -> None:
        self._handle, self.inputs, self.outputs = handle, inputs, outputs

    def __repr__(self) -> str:
        return f"Model(inputs={self.inputs}, outputs={self.outputs})"

    def run(self, inputs: Mapping[str, Any], out: Mapping[str, Any] | None = None, wait: bool = True) -> dict[str, Any]:
        """Each output by its name, as an array of the inputs' kind. `out` has arrays for some of them to go into.
        Without `wait`, a GPU's outputs are ready only for later work on the same stream."""
        out = {} if out is None else out
        for role, given in ("inputs", inputs), ("out", out):
            if not isinstance(given, Mapping):
                raise InvalidType(f"{role} must map names to arrays, but is a {type(given).__name__}")
        arrays = [*inputs.values(), *out.values()]
        sources, targets = (tuple((name, borrow(name, a)) for name, a in given.items()) for given in (inputs, out))
        if fixed := [name for name, array in out.items() if not is_writable(array)]:
            raise InvalidValue(f"the array for '{fixed[0]}' is read-only")
        stream, threads = stream_of(*arrays), threads_of(*arrays)
        results = _core.run_model(self._handle, sources, targets, wait, stream, threads, _tensor_maker(arrays))
        return {
            name: out[name] if result is None else _like(arrays, result)
            for name, result in zip(self.outputs, results, strict=True)
        }

    def wait(self) -> None:
        """Waits for the runs that did not, and raises if one of them met an index that is out of range."""
        _core.wait_for_model(self._handle)

    def save(self, path: AnyPath) -> None:
        """Writes the model, its options, and the kernels for the shapes that it has met, for `bl.load_model`."""
        _core.save_model(self._handle, _encoded(path))


def compile_model(path: AnyPath, device: Any = "cpu", weights: str | None = None, dtype: Any = None) -> Model:
    """Compiles an ONNX file. `weights`, such as "int4", quantizes its constant matrices. `dtype`, such as "float16", is
    what float32 is stored and multiplied as inside it."""
    floats = "float32" if dtype is None else dtype_name(dtype)
    return Model(*_core.compile_model(_encoded(path), device_name(device), weights, floats))


def load_model(path: AnyPath, device: Any = "cpu") -> Model:
    """Opens what `Model.save` wrote. The file holds native code, so open only one that you trust."""
    return Model(*_core.open_model(_encoded(path), device_name(device)))


def einsum(equation: str, *operands: Any, device: Any = None) -> Any:
    """As NumPy's, and an operand may be a Weight. `device` is needed only to run host arrays somewhere else."""
    arrays = [operand for operand in operands if not isinstance(operand, Weight)]
    given = tuple(
        operand._handle if isinstance(operand, Weight) else borrow(f"operand {i}", operand)
        for i, operand in enumerate(operands, 1)
    )
    return _like(arrays, _core.einsum(equation, given, device_name(device), stream_of(*arrays), threads_of(*arrays)))
