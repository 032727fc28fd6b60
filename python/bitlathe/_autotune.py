"""`@bl.autotune`: hands a kernel's candidates to the core, which times them."""

import functools
from collections.abc import Callable, Iterable, Mapping
from types import FunctionType
from typing import Any

from bitlathe import _core, lang
from bitlathe._compiled import Compiled
from bitlathe._kernel import Kernel, Names, Pairs, _constant, constant_pairs
from bitlathe._program import parsed, source_of
from bitlathe.errors import InvalidType, InvalidValue


def _without_decorators(function: Any) -> FunctionType:
    """A twin whose source starts at its `def`. The candidates are Python's, and may be more than a kernel can spell."""
    _, text, first = source_of(function)
    code = function.__code__.replace(co_firstlineno=first + parsed(text).lineno - 2)
    twin = FunctionType(code, function.__globals__, function.__name__, function.__defaults__, function.__closure__)
    twin.__annotations__, twin.__kwdefaults__ = function.__annotations__, function.__kwdefaults__
    return twin


def _values(pairs: Pairs) -> dict[str, Any]:
    return {name: getattr(lang, value[0]) if isinstance(value, tuple) else value for name, value in pairs}


class TunedKernel(Kernel):
    """A kernel whose first call in each situation finds the fastest of its candidates."""

    def __init__(self, kernel: Kernel, candidates: tuple[Pairs, ...]) -> None:
        super().__init__(kernel._function, kernel._enclosing)
        self._candidates = candidates
        self._latest: Pairs | None = None
        self._tuner: object = None

    @functools.cached_property
    def _definition(self) -> Any:
        return _without_decorators(self._function)

    def _adopt(self, handle: object) -> None:
        self._handle, self._tuner = handle, _core.autotuner(handle, self._candidates)

    @property
    def chosen(self) -> dict[str, Any] | None:
        """The constants that the latest call ran with, tuned or given."""
        return None if self._latest is None else _values(self._latest)

    def _run(self, constants: Pairs, arguments: Pairs, device: str | None, stream: int, read_only: Names) -> None:
        self._latest = _core.run_tuned(self._tuner, constants, arguments, device, stream, read_only)

    def compile(self, /, *values: Any, target: str | None = None, **named: Any) -> Compiled:
        """This tunes nothing: it takes the latest call's choice, or else the first candidate."""
        tuned = self._tuned_after(len(values))
        usual = {name: value for name, value in (self.chosen or _values(self._candidates[0])).items() if name in tuned}
        return super().compile(*values, target=target, **(usual | named))


def _listed(what: str, items: Any) -> list[Any]:
    if not isinstance(items, Iterable) or isinstance(items, str | Mapping | lang._Symbol):
        raise InvalidType(f"bl.autotune takes a list of {what}, not {type(items).__name__}")
    return list(items)


def autotune(
    candidates: Iterable[Mapping[str, Any]] = ({},), /, **choices: Iterable[Any]
) -> Callable[[Kernel], TunedKernel]:
    """Goes above `@bl.kernel`. It tries each of the `candidates` with every combination of the `choices`."""
    listed = _listed("candidates", candidates)
    if not listed:
        raise InvalidValue("bl.autotune is given no candidates")
    for candidate in listed:
        if not isinstance(candidate, Mapping):
            raise InvalidType(f"a candidate is a dict of constants, not {type(candidate).__name__}")
    lists = tuple(
        (name, tuple(_constant(name, value) for value in _listed(f"values for {name}", values)))
        for name, values in choices.items()
    )
    combined = _core.candidates(tuple(constant_pairs(dict(candidate)) for candidate in listed), lists)

    def decorate(kernel: Kernel) -> TunedKernel:
        if type(kernel) is not Kernel:
            raise InvalidType(f"@bl.autotune goes once, right above @bl.kernel, not above a {type(kernel).__name__}")
        return TunedKernel(kernel, combined)

    return decorate
