"""Between users' arrays and the core: NumPy, PyTorch, and anything else that speaks DLPack."""

import math
import sys
from functools import cache
from typing import Any

import numpy as np
from bitlathe import _core
from bitlathe.errors import InvalidType, InvalidValue

DLPACK_DEVICES = {"cpu": 1, "cuda": 2, "hip": 10}
DEFAULT_STREAMS = {2: 1, 10: 0}  # as DLPack numbers them, by device
BEYOND_NUMPY = {"bfloat16": "bfloat16", "e4m3": "float8_e4m3fn", "e8m0": "float8_e8m0fnu"}  # as ml_dtypes has them


class DeviceArray:
    """An array that bitlathe owns. Take it with `torch.from_dlpack` or its like."""

    def __init__(self, owned: object) -> None:
        self._owned = owned
        self.shape, self.dtype, self.device = _core.describe_array(_core.export_array(owned, False))

    def __dlpack__(self, *, stream: int | None = None) -> Any:
        work_stream = DEFAULT_STREAMS.get(self.__dlpack_device__()[0])  # where its work is
        return _core.export_array(self._owned, stream not in (None, work_stream, -1))

    def __dlpack_device__(self) -> tuple[int, int]:
        kind, _, ordinal = self.device.partition(":")
        return DLPACK_DEVICES[kind], int(ordinal or 0)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        if self.device != "cpu":
            raise InvalidValue(f"this array is on {self.device}; take it with torch.from_dlpack")
        return (np.array if copy else np.asarray)(to_numpy(self), dtype)

    def __repr__(self) -> str:
        return f"DeviceArray(shape={self.shape}, dtype={self.dtype!r}, device={self.device!r})"


class _Bytes:
    """A host array's memory, which NumPy can take whatever its dtype, and may write."""

    def __init__(self, array: DeviceArray) -> None:
        self._array, (address, size) = array, _core.bytes_of(array._owned)
        self.__array_interface__ = {"version": 3, "shape": (size,), "typestr": "|u1", "data": (address, False)}


def bytes_in(array: DeviceArray) -> Any:
    return np.asarray(_Bytes(array))


def to_numpy(array: DeviceArray) -> Any:
    return bytes_in(array).view(numpy_dtype(array.dtype)).reshape(array.shape)


def for_user(array: DeviceArray) -> Any:
    """As NumPy's, if that can hold it unaided."""
    return to_numpy(array) if array.device == "cpu" and array.dtype not in BEYOND_NUMPY else array


class _Borrowed(tuple[int, str, tuple[int, ...], tuple[int, ...]]):
    """A NumPy array as the core takes it, kept alive for as long as this is."""

    array: Any


def is_torch(array: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(array, torch.Tensor)


def is_watched(x: Any) -> bool:
    """Whether a compiler, a mode or a transform must see what is done with the tensor x."""
    torch = sys.modules["torch"]
    if torch.compiler.is_compiling() or torch._C._is_tracing() or torch._C._are_functorch_transforms_active():
        return True
    if (modes := torch._C._len_torch_dispatch_stack()) and modes > _core.is_recording():  # bl.record has its own
        return True
    return type(x) not in (torch.Tensor, torch.nn.Parameter) or torch.autograd.forward_ad._current_level >= 0


def wants_gradient(x: Any, second: Any = None, third: Any = None) -> bool:
    return bool(
        sys.modules["torch"].is_grad_enabled()
        and (x.requires_grad or getattr(second, "requires_grad", False) or getattr(third, "requires_grad", False))
    )


def is_traced(x: Any, second: Any = None, third: Any = None) -> bool:
    return is_watched(x) or wants_gradient(x, second, third)


@cache
def _name_of(dtype: np.dtype[Any]) -> str:
    return dtype.name


def _has_plain_bytes(array: Any) -> bool:
    size = array.itemsize or 1
    return bool(array.dtype.isnative and math.gcd(*array.strides) % size == 0)


def is_borrowed_in_place(array: Any) -> bool:
    return _has_plain_bytes(array) if isinstance(array, np.ndarray) else not (is_torch(array) and array.is_neg())


def is_writable(array: Any) -> bool:
    """False too for an array that `borrow` has to copy."""
    return is_borrowed_in_place(array) and (not isinstance(array, np.ndarray) or array.flags.writeable)


def check_may_copy(name: str, cause: str = "its bytes are swapped, negated or unevenly spaced") -> None:
    if _core.is_recording():
        raise InvalidValue(f"{name} cannot be recorded, as {cause}")


def _from_numpy(name: str, array: Any) -> object:
    if isinstance(array, np.ma.MaskedArray):
        raise InvalidType(f"{name} is a masked array; fill it first")
    if not _has_plain_bytes(array):
        check_may_copy(name)
        array = np.array(array, array.dtype.newbyteorder("="), order="C")
    if _core.is_recording():
        owner = array
        while isinstance(owner, np.ndarray):
            owner = owner.base
        if is_torch(owner):
            _from_torch(name, owner)  # which notes it, as PyTorch can move this array's memory
    if array.dtype.char in "efil" and array.flags.writeable and not _core.is_recording():
        return array.__dlpack__()  # the quickest way, which not every array can take
    borrowed = _Borrowed((array.__array_interface__["data"][0], _name_of(array.dtype), array.shape, array.strides))
    borrowed.array = array
    return borrowed


def _from_torch(name: str, tensor: Any) -> object:
    if tensor.is_neg():
        check_may_copy(name)
        tensor = tensor.resolve_neg()
    elif _core.is_recording():
        from bitlathe._recorded_tensors import recorded

        tensor = recorded(name, tensor)
    try:
        return sys.modules["torch"].to_dlpack(tensor)
    except (RuntimeError, BufferError, ValueError) as error:
        raise InvalidValue(f"{name} is a {tensor.layout} tensor on {tensor.device}: {error}") from None


def borrow(name: str, array: Any) -> object:
    """The array as the core takes it. Nothing is copied unless its bytes cannot be read as they are."""
    if is_torch(array):
        return _from_torch(name, array)
    if isinstance(array, np.ndarray):
        return _from_numpy(name, array)
    if not hasattr(array, "__dlpack__"):
        raise InvalidType(f"{name} must be a NumPy, PyTorch or other DLPack array, not {type(array).__name__}")
    try:
        stream = DEFAULT_STREAMS.get(array.__dlpack_device__()[0])
        return array.__dlpack__() if stream is None else array.__dlpack__(stream=stream)
    except BufferError as error:
        raise InvalidValue(f"{name} cannot be shared through DLPack: {error}") from None


def stream_of(*arrays: Any) -> int:
    """PyTorch's current stream if one of the arrays is its own and on a GPU, else the default stream."""
    for array in arrays:
        if is_torch(array) and array.is_cuda:
            return int(sys.modules["torch"]._C._cuda_getCurrentRawStream(array.get_device()))
    return 0


def threads_of(*arrays: Any) -> int:
    """How many of PyTorch's threads do the work if one of the arrays is its own and on the CPU, else 0."""
    for array in arrays:
        if is_torch(array) and array.is_cpu:
            return int(sys.modules["torch"].get_num_threads())
    return 0


def dtype_name(dtype: Any) -> str:
    """The name of a dtype given as NumPy's, PyTorch's, or text."""
    name = dtype.__name__ if isinstance(dtype, type) else str(dtype)
    return name.strip().lower().removeprefix("torch.")


def device_name(device: Any) -> Any:
    """PyTorch's build for ROCm calls its GPUs "cuda"."""
    name = str(device).replace("cpu:0", "cpu") if type(device).__module__ == "torch" else device
    is_rocm = getattr(getattr(sys.modules.get("torch"), "version", None), "hip", None)
    return name.replace("cuda", "hip") if is_rocm and isinstance(name, str) else name


def numpy_dtype(name: str) -> Any:
    if name not in BEYOND_NUMPY:
        return np.dtype(name)
    import ml_dtypes

    return getattr(ml_dtypes, BEYOND_NUMPY[name])


def result_like(x: Any, columns: int, dtype: Any, leading: tuple[int, ...] | None = None) -> Any:
    """[*leading, columns], of x's kind and on its device. It has x's dtype and leading axes unless given others."""
    y = _empty_like(x, columns, dtype, leading)
    if _core.is_recording() and not isinstance(y, DeviceArray):  # the core fills its own
        y[...] = math.nan if "float" in str(y.dtype) else np.int8(-1)
    return y


def _empty_like(x: Any, columns: int, dtype: Any, leading: tuple[int, ...] | None) -> Any:
    try:
        if is_torch(x):
            chosen = dtype and getattr(sys.modules["torch"], dtype_name(dtype))
            return x.new_empty((*(leading or x.shape[:-1]), columns), dtype=chosen)
        if isinstance(x, np.ndarray):
            native = x.dtype if x.dtype.isnative else x.dtype.newbyteorder("=")
            return np.empty(
                (*(leading or x.shape[:-1]), columns), native if dtype is None else numpy_dtype(dtype_name(dtype))
            )
    except (AttributeError, TypeError, ImportError) as error:
        raise InvalidType(f"out_dtype is {dtype!r}, which x's library does not have: {error}") from None
    shape, x_dtype, device = _core.describe_array(borrow("x", x))
    name = x_dtype if dtype is None else dtype_name(dtype)
    return DeviceArray(_core.empty((*(leading or shape[:-1]), columns), name, device))


def as_kind_of(x: Any, array: DeviceArray) -> Any:
    """The array in x's own library, if that can take it."""
    if hasattr(x, "__array_namespace__"):
        return x.__array_namespace__().from_dlpack(array)
    library = sys.modules.get(type(x).__module__.partition(".")[0])
    return getattr(library, "from_dlpack", lambda same: same)(array)
