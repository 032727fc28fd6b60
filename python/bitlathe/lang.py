"""The names of the tile language, as Python sees them: `import bitlathe.lang as T`.

A kernel's source is compiled, never run by Python. These stand-ins only let Python evaluate its annotations, its
defaults and the constants beside it. Each remembers how it was written.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from bitlathe import _core
from bitlathe.errors import Error


def _spell(value: object) -> str:
    """Source text for a constant. Raises TypeError if kernels have no such thing."""
    if isinstance(value, tuple | list):
        return "(" + "".join(f"{_spell(item)}, " for item in value) + ")"
    if isinstance(value, float) and not math.isfinite(value):
        return str(value).replace("inf", "_bitlathe.lang.inf").replace("nan", "_bitlathe.lang.nan")
    if value is None or type(value) in (bool, int, float, str, _Symbol):
        return repr(value)
    raise TypeError(value)


class _Symbol:
    def __init__(self, source: str) -> None:
        self._source = source

    def __repr__(self) -> str:
        return self._source

    def __getattr__(self, name: str) -> _Symbol:
        if name.startswith("_"):
            raise AttributeError(name)
        return _Symbol(f"{self}.{name}")

    def __getitem__(self, index: object) -> _Symbol:
        return _Symbol(f"{self}[{_spell(index)}]")

    def __call__(self, *values: object, **named: object) -> _Symbol:
        arguments = [*map(_spell, values), *(f"{name}={_spell(value)}" for name, value in named.items())]
        return _Symbol(f"{self}({', '.join(arguments)})")

    def __eq__(self, other: object) -> Any:
        return _Symbol(f"({self} == {_spell(other)})") if isinstance(other, _Symbol | int | float) else NotImplemented

    def __ne__(self, other: object) -> Any:
        return _Symbol(f"({self} != {_spell(other)})") if isinstance(other, _Symbol | int | float) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._source)

    def __bool__(self) -> bool:
        raise TypeError(f"{self} is known only inside a kernel")

    def svg(self) -> str:
        """A picture of a layout."""
        return _core.layout_picture(self._source)

    def _repr_svg_(self) -> str | None:
        try:
            return self.svg()
        except Error:
            return None  # a notebook then shows the spelling


def instruction(function: Callable[..., Any] | None = None, **options: str) -> Any:
    """Marks a function as an instruction. The compiler reads the mark, and its options, from the source."""
    return function or (lambda marked: marked)


def __getattr__(name: str) -> Any:
    return getattr(_Symbol("_bitlathe.lang"), name)
