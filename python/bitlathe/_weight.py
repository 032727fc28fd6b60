from __future__ import annotations

import abc
import itertools
import secrets
from collections.abc import Iterable
from types import EllipsisType
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from bitlathe import _core
from bitlathe._arrays import DeviceArray, borrow, bytes_in, device_name, for_user, stream_of
from bitlathe.errors import InvalidType, InvalidValue

_numbers = itertools.count(1 << 32)  # a stored graph may hold any number below that
_living: WeakValueDictionary[int, Weight] = WeakValueDictionary()


def _table(name: str, given: Any) -> object:
    if isinstance(given, int | float | list | tuple | np.generic):
        given = np.asarray(given)
    return None if given is None else borrow(name, given)


class Weight(metaclass=abc.ABCMeta):  # noqa: B024, as a layer's weight registers as one
    """A low-bit matrix [N, K], packed for one device. It never changes."""

    __slots__ = ("__weakref__", "_device", "_dtype", "_handle", "_nbytes", "_number", "_shape", "_token")
    _handle: object
    _shape: tuple[int, ...]
    _dtype: str
    _device: str
    _nbytes: int
    _number: int
    _token: int

    def __init__(self, *_: object) -> None:
        raise InvalidType("make a Weight with bl.quantize or Weight.from_codes")

    @classmethod
    def _holding(cls, handle: object) -> Weight:
        weight = object.__new__(cls)
        weight._handle = handle
        weight._shape, weight._dtype, weight._device, weight._nbytes = _core.describe_weight(handle)
        weight._number, weight._token = next(_numbers), 1 << 61 | secrets.randbits(61)
        _living[weight._number] = _living[weight._token] = weight
        return weight

    def _parts(self) -> dict[str, DeviceArray]:
        """The host arrays that a file would hold."""
        return {name: DeviceArray(part) for name, _, part in _core.parts_of(self._handle)}

    @classmethod
    def _from_parts(cls, borrowed: dict[str, object], device: str) -> Weight:
        return cls._holding(_core.from_parts(tuple((name, False, part) for name, part in borrowed.items()), device))

    @classmethod
    def from_codes(
        cls,
        codes: Any,
        dtype: str,
        scales: Any = None,
        zeros: Any = None,
        group_size: int | None = None,
        *,
        offsets: Any = None,
        global_scale: Any = None,
        g_idx: Any = None,
        block_rows: int = 1,
    ) -> Weight:
        """A weight with the values (decode(code) - zero) * scale * global_scale + offset, on the device of `codes`.

        `codes` is uint8 [N, K], one bit pattern an element. `scales`, `zeros` and `offsets` are
        [ceil(N / block_rows), ceil(K / group_size)]; with no `group_size` a row is one group. `global_scale` is one
        number or one a row, and `g_idx` gives the group of each column.
        """
        tables = {"scales": scales, "zeros": zeros, "offsets": offsets, "global_scale": global_scale, "g_idx": g_idx}
        s, z, o, g, i = (_table(name, given) for name, given in tables.items())
        stream = stream_of(codes, *tables.values())
        return cls._holding(
            _core.from_codes(borrow("codes", codes), dtype, s, z, o, g, i, group_size, block_rows, stream)
        )

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def dtype(self) -> str:
        """The name of the format."""
        return self._dtype

    @property
    def device(self) -> str:
        return self._device

    @property
    def nbytes(self) -> int:
        """The device memory that it takes."""
        return self._nbytes

    def dequantize(self) -> Any:
        """The values as float32: a NumPy array, or for a weight on CUDA an array for `torch.from_dlpack`."""
        return for_user(DeviceArray(_core.dequantize(self._handle)))

    def to(self, device: Any) -> Weight:
        """The same weight on "cpu", "cuda", "cuda:N", "hip", "opencl" or "sim:sm_90". A `torch.device` will do too."""
        return self._holding(_core.move_weight(self._handle, device_name(device)))

    def shard(self, axis: int, rank: int, world: int) -> Weight:
        """Part `rank` of `world` equal parts along an axis. Its values are exactly those of that slice."""
        return self._holding(_core.shard(self._handle, axis, rank, world))

    @property
    def tier(self) -> str:
        """Where it is kept between uses: "device", "pinned", "compressed", "disk" or "source"."""
        return _core.tier_of(self._handle)

    def tier_counters(self) -> dict[str, dict[str, int]]:
        """For each tier of all that were loaded with it: `weights`, `bytes`, `reads` and `bytes_read`."""
        return dict(_core.tier_counters(self._handle))

    def pin(self, pinned: bool = True) -> None:
        """Brings it into its device's memory, and keeps it there."""
        _core.pin(self._handle, pinned)

    def set_priority(self, priority: int) -> None:
        """From its next use, it displaces weights of a lower priority. All start at 0."""
        _core.set_priority(self._handle, priority)

    def __reduce__(self) -> Any:
        parts = {name: (part.dtype, part.shape, bytes_in(part).tobytes()) for name, part in self._parts().items()}
        return unpickled, (parts, self.device)

    @classmethod
    def __torch_function__(cls, function: Any, *_: object, **__: object) -> Any:
        raise InvalidValue(
            f"PyTorch's {getattr(function, '__name__', function)} cannot take a Weight; use bl.matmul, or the `weight`"
            " of a bl.nn.Linear outside torch.compile"
        )

    def __copy__(self) -> Weight:
        return self

    def __deepcopy__(self, memo: object) -> Weight:
        return self

    def __repr__(self) -> str:
        return f"Weight(shape={self.shape}, dtype={self.dtype!r}, device={self.device!r}, nbytes={self.nbytes})"


def unpickled(parts: dict[str, tuple[str, tuple[int, ...], bytes]], device: str) -> Weight:
    """Pickles name this function, so its name and arguments must stay."""
    arrays = {name: DeviceArray(_core.empty(shape, dtype, "cpu")) for name, (dtype, shape, _) in parts.items()}
    for name, array in arrays.items():
        bytes_in(array)[:] = np.frombuffer(parts[name][2], np.uint8)
    return Weight._from_parts({name: borrow(name, array) for name, array in arrays.items()}, device)


def numbered(number: int) -> Weight:
    if (weight := _living.get(number)) is None:
        raise InvalidValue(
            "this graph's weight is gone, or belongs to another process; keep a weight for as long as a graph uses it,"
            " and export a model again in each process"
        )
    return weight


def quantize(a: Any, dtype: str, group_size: int | EllipsisType | None = ..., *, search: bool = False) -> Weight:
    """Rounds the floats `a` [N, K] to a format, with a scale for each `group_size` columns (None: for each row).

    The default is 128, or the group size that the format itself prescribes. `search` looks for the scales with the
    least squared error.
    """
    return Weight._holding(_core.quantize(borrow("a", a), dtype, group_size, stream_of(a), search))


def concat(weights: Iterable[Weight], *, interleave: bool = False) -> Weight:
    """The weights' rows, one after another, as for a fused layer. Each keeps its values.

    `interleave` takes a row of each in turn, which makes of [gate, up] a weight for `matmul(..., gated=True)`.
    """
    given = list(weights) if isinstance(weights, Iterable) else None
    if given is None or not all(isinstance(weight, Weight) for weight in given):
        raise InvalidType("concat takes a list of Weights")
    return Weight._holding(_core.concat(tuple(weight._handle for weight in given), interleave))


def codebook(values: Any) -> str:
    """The format whose code i means values[i]. It has 2 to 256 values."""
    return _core.codebook(_table("values", [] if values is None else values), stream_of(values))
