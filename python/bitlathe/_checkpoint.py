import os
import re
from collections.abc import Mapping
from typing import Any

from bitlathe import _core
from bitlathe._arrays import DeviceArray, borrow, device_name, for_user, is_torch
from bitlathe._weight import Weight
from bitlathe.errors import InvalidType, InvalidValue, SystemFailure

AnyPath = str | bytes | os.PathLike[str]


def _encoded(path: AnyPath) -> bytes:
    if not isinstance(path, str | bytes | os.PathLike):
        raise InvalidType(f"path must be a string or a Path, not {type(path).__name__}")
    if b"\0" in (encoded := os.fsencode(os.path.expanduser(path))):
        raise InvalidValue(f"the path {path!r} has a null character")
    return encoded


def _download(name: str) -> str:
    """A third part of the name picks one file of the repository."""
    import huggingface_hub as hub

    owner, model, *file = name.split("/", 2)
    if file:
        return str(hub.hf_hub_download(f"{owner}/{model}", file[0]))
    wanted = ["*.safetensors", "*.json"]
    return str(hub.snapshot_download(name, allow_patterns=wanted, ignore_patterns=["*/*", "consolidated*"]))


def located(path: AnyPath) -> bytes:
    """The path itself, unless nothing is there and it has the form of a name on the Hugging Face hub."""
    encoded = _encoded(path)
    is_name = isinstance(path, str) and re.fullmatch(
        r"\w[\w.-]*/\w[\w.-]*(?<!\.gguf)(?<!\.safetensors)(/.+\.gguf)?", path
    )
    if not is_name or os.path.lexists(encoded):
        return encoded
    try:
        return os.fsencode(_download(str(path)))
    except Exception as error:  # the hub's client has errors of many kinds
        raise SystemFailure(f"there is no file or folder {path!r}, and the hub did not give it: {error}") from error


def load(path: AnyPath, device: Any = "cpu") -> dict[str, Any]:
    """The tensors of a model's folder, a safetensors or GGUF file, or a model on the hub.

    Each quantized layer is a `Weight`, under its module's name. The rest are arrays.
    """
    tensors = _core.load(located(path), device_name(device))
    return {
        name: Weight._holding(held) if is_weight else for_user(DeviceArray(held)) for name, is_weight, held in tensors
    }


def _settled(array: Any) -> Any:
    return array.cpu() if is_torch(array) and array.is_cuda else array  # which waits for PyTorch's stream


def save(path: AnyPath, tensors: Mapping[str, Any]) -> None:
    """Writes weights and arrays to a safetensors file that suits every device."""
    if not isinstance(tensors, Mapping):
        raise InvalidType(
            f"tensors must be a dictionary from names to weights and arrays, not {type(tensors).__name__}"
        )
    held = tuple(
        (name, True, tensor._handle) if isinstance(tensor, Weight) else (name, False, borrow(name, _settled(tensor)))
        for name, tensor in tensors.items()
    )
    _core.save(_encoded(path), held)
