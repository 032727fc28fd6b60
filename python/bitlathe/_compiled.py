"""What `kernel.compile` returns."""

import dataclasses

from bitlathe import _core
from bitlathe.errors import Error


@dataclasses.dataclass(frozen=True)
class InferredLayout:
    """How a tile lies in the registers of a block's threads."""

    _digits: str
    _tile: object = dataclasses.field(compare=False)

    def __repr__(self) -> str:
        return self._digits

    def svg(self) -> str:
        return _core.tile_picture(self._tile)

    def _repr_svg_(self) -> str | None:
        try:
            return self.svg()
        except Error:
            return None  # a notebook then shows the digits


@dataclasses.dataclass(frozen=True)
class Compiled:
    """What a kernel was compiled to. Registers and spills are for each thread, and None on a CPU."""

    ir: str = dataclasses.field(repr=False)
    source: str = dataclasses.field(repr=False)
    threads: int
    shared_bytes: int
    registers: int | None
    spilled_bytes: int | None
    layouts: dict[str, InferredLayout] = dataclasses.field(repr=False)
