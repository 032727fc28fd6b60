import contextlib
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeGuard

from bitlathe import _core
from bitlathe._arrays import DeviceArray, borrow, device_name, for_user, is_torch
from bitlathe._weight import Weight
from bitlathe.errors import InvalidType, InvalidValue, SystemFailure

AnyPath = str | bytes | os.PathLike[str]
Size = int | str | None
Patterns = str | Iterable[str] | None

WEIGHT_FILES = ("*.safetensors", "*.json")


def _encoded(path: AnyPath) -> bytes:
    if not isinstance(path, str | bytes | os.PathLike):
        raise InvalidType(f"path must be a string or a Path, not {type(path).__name__}")
    if b"\0" in (encoded := os.fsencode(os.path.expanduser(path))):
        raise InvalidValue(f"the path {path!r} has a null character")
    return encoded


def _download(name: str, wanted: tuple[str, ...], subfolder: str, options: dict[str, Any]) -> str:
    """A third part of the name picks one file of the repository, with its other shards."""
    import huggingface_hub as hub

    owner, model, *file = name.split("/", 2)
    if file:
        first = Path(hub.hf_hub_download(f"{owner}/{model}", file[0], **options))
        revision = first.parents[file[0].count("/")].name  # the cache has a folder for each commit
        for shard in set(_core.shards_of(file[0])) - {file[0]}:
            hub.hf_hub_download(f"{owner}/{model}", shard, **options | {"revision": revision})
        return str(first)
    inner = f"{subfolder}/" if subfolder else ""
    wanted_files, unwanted = ([inner + each for each in names] for names in (wanted, ("*/*", "consolidated*")))
    return str(
        Path(hub.snapshot_download(name, allow_patterns=wanted_files, ignore_patterns=unwanted, **options), inner)
    )


def is_url(path: AnyPath) -> TypeGuard[str]:
    return isinstance(path, str) and re.match(r"[\w+:]+://", path) is not None


def located(path: AnyPath, wanted: tuple[str, ...] = WEIGHT_FILES, subfolder: str = "", **hub_options: Any) -> bytes:
    """The path itself, unless nothing is there and it has the form of a name on the Hugging Face hub."""
    encoded = _encoded(path)
    is_name = isinstance(path, str) and re.fullmatch(
        r"\w[\w.-]*/\w[\w.-]*(?<!\.gguf)(?<!\.safetensors)(/.+\.gguf)?", path
    )
    if not is_name or os.path.lexists(encoded):
        return os.path.join(encoded, _encoded(subfolder)) if subfolder else encoded
    try:
        return os.fsencode(_download(str(path), wanted, subfolder, hub_options))
    except ImportError:
        raise SystemFailure(
            f"there is no file or folder {path!r}; for names on the hub, install huggingface_hub or our extra 'text'"
        ) from None
    except Exception as error:  # the hub's client has errors of many kinds
        raise SystemFailure(f"there is no file or folder {path!r}, and the hub did not give it: {error}") from error


def patterns(given: Patterns) -> tuple[str, ...]:
    if not isinstance(given, Iterable | None):
        raise InvalidType(f"patterns of names must be a string or a list of them, not {type(given).__name__}")
    return (given,) if isinstance(given, str) else tuple(given or ())


@contextlib.contextmanager
def reached(path: AnyPath, wanted: tuple[str, ...] = WEIGHT_FILES) -> Iterator[tuple[bytes, object]]:
    """A local path and None; or for a URL, a path in an empty folder, and what reads the remote files."""
    if is_url(path):
        import tempfile

        from bitlathe._remote import Remote

        remote = Remote(path)
        with tempfile.TemporaryDirectory() as folder:
            yield os.fsencode(os.path.join(folder, remote.name)), remote
    else:
        yield located(path, wanted), None


@contextlib.contextmanager
def opened(
    path: AnyPath, device: Any, limits: tuple[Size, Size, Size], ignore: Patterns, as_model: bool
) -> Iterator[tuple[Path, str, Any]]:
    """A local path with the checkpoint's settings, the config if `as_model`, and the tensors as the core gives them."""
    memory, host, disk = (None if size is None else str(size) for size in limits)
    with reached(path) as (found, remote):
        local = Path(os.fsdecode(os.path.dirname(found) if remote else found))
        yield local, *_core.load(found, device, memory, host, disk, remote, as_model, patterns(ignore))


def load(
    path: AnyPath,
    device: Any = "cpu",
    memory_limit: Size = None,
    *,
    host_limit: Size = None,
    disk_limit: Size = None,
    ignore: Patterns = (),
) -> dict[str, Any]:
    """The tensors of a model's folder, a safetensors or GGUF file, a model on the hub, or a URL that fsspec reads.

    Each quantized layer is a `Weight`, under its module's name. The rest are arrays. Weights beyond `memory_limit`,
    such as "256MB", are kept in RAM up to `host_limit`, then on disk up to `disk_limit`, and come in for each use.
    A setting or a layer's tensor that bitlathe does not apply is refused, unless `ignore` names it.
    """
    with opened(path, device_name(device), (memory_limit, host_limit, disk_limit), ignore, False) as (_, _, tensors):
        return {
            name: Weight._holding(held) if is_weight else for_user(DeviceArray(held))
            for name, is_weight, held in tensors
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
