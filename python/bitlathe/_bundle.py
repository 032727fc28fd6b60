"""`bl.load_bundle`."""

from collections.abc import Iterable
from typing import Any

from bitlathe import _core
from bitlathe._arrays import borrow, device_name, is_writable, stream_of
from bitlathe._checkpoint import AnyPath, _encoded
from bitlathe._kernel import _number, constant_pairs
from bitlathe._model import Model
from bitlathe.errors import InvalidType


class BundledKernel:
    """Takes a value for each parameter that is no `T.const`, in order, and constants by name."""

    def __init__(self, handle: object) -> None:
        self._handle = handle

    def __call__(self, /, *values: Any, device: str | None = None, **constants: Any) -> None:
        names = _core.parameter_names(self._handle)
        if len(values) != len(names):
            raise InvalidType(f"this kernel takes {len(names)} arguments ({', '.join(names)}), not {len(values)}")
        given = list(zip(names, values, strict=True))
        arguments = tuple((name, _argument(name, value)) for name, value in given)
        read_only = tuple(name for name, value in given if not is_writable(value))
        _core.run_kernel(
            self._handle, constant_pairs(constants), arguments, device_name(device), stream_of(*values), read_only
        )


def _argument(name: str, value: Any) -> object:
    return None if value is None else borrow(name, value) if hasattr(value, "__dlpack__") else _number(name, value)


class Bundle:
    """A loaded bundle. `kernels` has your own by name, and `targets` and `models` are names."""

    def __init__(self, path: bytes, keys: tuple[bytes, ...] | None) -> None:
        self._handle, self.targets, names, kernels, self.models = _core.load_bundle(path, keys)
        self.kernels = dict(zip(names, map(BundledKernel, kernels), strict=True))

    def __repr__(self) -> str:
        return f"Bundle(targets={self.targets}, kernels={tuple(self.kernels)}, models={self.models})"

    def model(self, name: str | None = None, device: Any = "cpu") -> Model:
        """`name` is the ONNX file's, without its extension. It is needed only if there are several."""
        return Model(*_core.bundled_model(self._handle, name or "", device_name(device)))


def load_bundle(path: AnyPath, trusted_keys: Iterable[AnyPath] | AnyPath | None = None) -> Bundle:
    """From now on, calls take their kernels from this file where it has them. It holds native code, so give
    `trusted_keys`: the files of public keys, one of which must have signed it."""
    if trusted_keys is None:
        return Bundle(_encoded(path), None)
    is_one = isinstance(trusted_keys, str | bytes) or not isinstance(trusted_keys, Iterable)
    keys: Any = [trusted_keys] if is_one else trusted_keys
    return Bundle(_encoded(path), tuple(map(_encoded, keys)))
