"""What keeps PyTorch from reading a recorded result too early, and from changing what a list relies on unseen."""

import threading
import weakref
from typing import Any, NamedTuple

import torch
from bitlathe import _core
from bitlathe.errors import InvalidValue
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_thread = threading.local()


class _Address(NamedTuple):
    name: str
    tensor: weakref.ref[Tensor]
    first: int
    storage: Any
    start: int


class _Origin(NamedTuple):
    """A tensor that an operator of PyTorch's has read inside the block. That operator is not replayed."""

    operator: str
    tensor: weakref.ref[Tensor]
    version: int


def _tensors_in(values: Any) -> list[Tensor]:
    """Those of a kind that can be recorded."""
    return [value for value in tree_leaves(values) if isinstance(value, Tensor) and torch._C._has_storage(value)]


def _is_result(value: Tensor) -> bool:
    try:
        return _core.is_recorded_result(torch.to_dlpack(value))
    except (RuntimeError, BufferError, ValueError, TypeError):  # so it cannot have been recorded either
        return False


def _takes_only_the_shape(operator: Any) -> bool:
    name = operator.overloadpacket.__name__
    return bool(name.startswith(("new_", "sym_", "is_")) or name.endswith("_like") or name == "record_stream")


class RecordedTensors(TorchDispatchMode):  # type: ignore[misc]
    """Sees each of PyTorch's operators in a `with bl.record` block."""

    def __init__(self) -> None:
        super().__init__()
        self.addresses: dict[tuple[int, int], _Address] = {}
        self.origins: weakref.WeakKeyDictionary[Any, dict[int, _Origin]] = weakref.WeakKeyDictionary()  # by storage
        self.relied_on: dict[int, _Origin] = {}

    def __enter__(self) -> Any:
        _thread.tensors = self
        return super().__enter__()

    def __exit__(self, *failure: object) -> None:
        _thread.tensors = None
        super().__exit__(*failure)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or PyTorch would import its compiler, which takes seconds

    def __torch_dispatch__(self, operator: Any, types: Any, values: Any = (), named: Any = None) -> Any:
        if operator.namespace == "bitlathe" or _takes_only_the_shape(operator):
            return operator(*values, **named or {})
        given = _tensors_in((values, named))
        if not any(map(_is_result, given)):
            return self._noting_origins(operator, given, operator(*values, **named or {}))
        if operator.is_view:  # in inference mode, so are those that may copy, such as reshape
            views = operator(*values, **named or {})
            if all(torch._C._is_alias_of(view, values[0]) for view in tree_leaves(views)):
                return views
        raise InvalidValue(
            f"PyTorch's {operator.overloadpacket.__name__} is given a result that is only recorded, and has no values"
            " yet; call it once the list has run, or write that step as a kernel"
        )

    def _noting_origins(self, operator: Any, given: list[Tensor], results: Any) -> Any:
        for result in _tensors_in(results):
            if not any(torch._C._is_alias_of(result, tensor) for tensor in given):
                origins = self.origins[result.untyped_storage()] = {}
                for tensor in given:
                    origins |= self.origins.get(tensor.untyped_storage(), {})
                    if not tensor.is_inference():  # those count no changes
                        base = tensor if tensor._base is None else tensor._base
                        origins[id(base)] = _Origin(operator.overloadpacket.__name__, weakref.ref(base), base._version)
        return results

    def check_unchanged(self) -> None:
        for operator, source, version in self.relied_on.values():
            if (tensor := source()) is not None and tensor._version != version:
                raise InvalidValue(
                    f"a tensor has changed since PyTorch's {operator} read it inside the block, which is not"
                    " replayed; do that step before each submit, into a tensor that the list reads"
                )
        for name, reference, first, storage, start in self.addresses.values():
            if storage.data_ptr() != start or ((tensor := reference()) is not None and tensor.data_ptr() != first):
                raise InvalidValue(
                    f"the tensor that was recorded as {name} has moved, as it does when it is resized, shared or given"
                    " other data; record the list again"
                )


def recorded(name: str, tensor: Tensor) -> Tensor:
    """Notes where a tensor is. What it returns keeps that memory, should the tensor be given other data."""
    storage = tensor.untyped_storage()
    address = _Address(name, weakref.ref(tensor), tensor.data_ptr(), storage, storage.data_ptr())
    if tensors := getattr(_thread, "tensors", None):
        tensors.addresses[id(tensor), address.first] = address
        if name != "out":
            tensors.relied_on |= tensors.origins.get(storage, {})
    return tensor.detach()
