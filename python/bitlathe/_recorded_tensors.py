"""What keeps PyTorch from reading a recorded result too early, or from moving a recorded tensor unseen."""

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


def _is_result(value: Any) -> bool:
    if not isinstance(value, Tensor):
        return False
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
        is_ours = operator.namespace == "bitlathe"
        if is_ours or _takes_only_the_shape(operator) or not any(map(_is_result, tree_leaves((values, named)))):
            return operator(*values, **named or {})
        if operator.is_view:  # in inference mode, so are those that may copy, such as reshape
            views = operator(*values, **named or {})
            if all(torch._C._is_alias_of(view, values[0]) for view in tree_leaves(views)):
                return views
        raise InvalidValue(
            f"PyTorch's {operator.overloadpacket.__name__} is given a result that is only recorded, and has no values"
            " yet; call it once the list has run, or write that step as a kernel"
        )

    def check_unmoved(self) -> None:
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
    return tensor.detach()
