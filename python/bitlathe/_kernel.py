"""`@bl.kernel`: hands a function's source to the compiler, and a call's arguments to what that makes."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from bitlathe import _core
from bitlathe._arrays import borrow, device_name, dtype_name, is_writable, stream_of
from bitlathe._compiled import Compiled, InferredLayout
from bitlathe._program import Source, Watch, sources_of, variables_of
from bitlathe._weight import Weight
from bitlathe.errors import InvalidType
from bitlathe.lang import _Symbol

Names = tuple[str, ...]
Pairs = tuple[tuple[str, object], ...]
Kind = str | dict[str, Any]  # "tensor", "number", "weight" or "constant"; for a struct, the kind of each field


class Kernel:
    """A function in the tile language. Calling it compiles it for its arrays' device, once, and launches it."""

    _candidates: tuple[Pairs, ...] = ((),)

    def __init__(self, function: Callable[..., Any], enclosing: dict[str, Any]) -> None:
        functools.update_wrapper(self, function)
        self._function, self._enclosing = function, enclosing
        self._valid_forms: set[tuple[object, ...]] = set()  # a count of positional arguments, then keywords
        self._watch: Watch | None = None
        self._sources: tuple[Source, ...] = ()
        self._handle: object = None

    @functools.cached_property
    def _definition(self) -> Any:
        return self._function

    def _refresh(self) -> None:
        """Reads the source at the first call, and again when a name in it has got another value."""
        if self._watch is not None and not self._watch.has_changed():
            return
        watch = Watch()
        if (sources := sources_of(self._definition, self._enclosing, watch)) != self._sources:
            self._adopt(_core.own_kernel(sources, self._function.__name__))
        self._sources, self._watch = sources, watch

    def _adopt(self, handle: object) -> None:
        self._handle = handle

    @functools.cached_property
    def _signature(self) -> inspect.Signature:
        names = {name: variable() for name, variable in variables_of(self._function, self._enclosing).items()}
        return inspect.signature(self._function, globals=names, eval_str=True)

    @functools.cached_property
    def _parameters(self) -> dict[str, tuple[Kind, Any]]:
        """Each one's kind and default."""
        return {name: (_kind_of(one.annotation), one.default) for name, one in self._signature.parameters.items()}

    def _tuned_after(self, count: int) -> set[str]:
        """The constants that candidates set, but for those among the first `count` parameters."""
        return {name for pairs in self._candidates for name, _ in pairs} & set(list(self._parameters)[count:])

    def _bind(self, values: tuple[Any, ...], named: dict[str, Any]) -> tuple[Pairs, Pairs, int, Names]:
        """The constants and the arguments as the core takes them, the stream, and the names of the read-only arrays."""
        if (form := (len(values), *named)) not in self._valid_forms:
            try:
                self._signature.bind(*values, **(dict.fromkeys(self._tuned_after(len(values))) | named))
            except TypeError as error:
                raise InvalidType(f"{self._function.__name__}: {error}") from None
            self._valid_forms.add(form)
        given = dict(zip(self._parameters, values, strict=False), **named)
        constants, launched = [], []
        for name, (kind, default) in self._parameters.items():
            value = given.get(name, default)
            if isinstance(kind, dict):
                parts = [(f"{name}.{field}", kind[field], _field(name, value, field)) for field in kind]
            else:
                parts = [(name, kind, value)] if kind != "constant" or name in given else []
            launched += [part for part in parts if part[1] != "constant"]
            constants += [(key, _constant(key, item)) for key, kind, item in parts if kind == "constant"]
        arguments = [(name, _argument(name, kind, value)) for name, kind, value in launched]
        read_only = [name for name, kind, value in launched if kind == "tensor" and not is_writable(value)]
        self._refresh()
        return tuple(constants), tuple(arguments), stream_of(*[value for _, _, value in launched]), tuple(read_only)

    def __call__(self, /, *values: Any, device: str | None = None, **named: Any) -> None:
        """`device` is needed only to run host arrays somewhere else than on "cpu", such as on "sim:sm_90"."""
        constants, arguments, stream, read_only = self._bind(values, named)
        self._run(constants, arguments, device_name(device), stream, read_only)

    def _run(self, constants: Pairs, arguments: Pairs, device: str | None, stream: int, read_only: Names) -> None:
        _core.run_kernel(self._handle, constants, arguments, device, stream, read_only)

    def compile(self, /, *values: Any, target: str | None = None, **named: Any) -> Compiled:
        """What a call would run. A `target` such as "cuda:sm_90" needs no such device, and takes host arrays."""
        constants, arguments, *_ = self._bind(values, named)
        found = _core.compile_kernel(self._handle, constants, arguments, target)
        return Compiled(*found[:-1], {name: InferredLayout(words, tile) for name, words, tile in found[-1]})

    def as_operator(self, name: str, /, **constants: Any) -> Any:
        """Registers the kernel, with these constants, as PyTorch's operator "library::name", and returns that."""
        from bitlathe._kernel_operator import register

        def launch(values: dict[str, Any], unmarked: Names) -> None:
            fixed, arguments, stream, read_only = self._bind((), values | constants)
            self._run(fixed, arguments, None, stream, read_only + unmarked)

        if structs := [
            key for key, (kind, _) in self._parameters.items() if isinstance(kind, dict) or kind == "weight"
        ]:
            raise InvalidType(f"PyTorch's operators take no struct or weight, but {structs[0]} is one")
        self._refresh()
        parameters = _core.kernel_parameters(self._handle, self._candidates, constant_pairs(constants))
        return register(name, parameters, {key: default for key, (_, default) in self._parameters.items()}, launch)


def _kind_of(annotation: Any) -> Kind:
    if isinstance(annotation, type) and (fields := inspect.get_annotations(annotation, eval_str=True)):
        return {name: _kind_spelled(repr(field)) for name, field in fields.items()}
    return _kind_spelled(repr(annotation))


def _kind_spelled(spelling: str) -> str:
    if spelling.endswith(".const"):
        return "constant"
    if spelling.endswith(".Weight"):
        return "weight"
    return "tensor" if ".Tensor[" in spelling or ".Dense[" in spelling else "number"


def _field(name: str, struct: Any, field: str) -> Any:
    try:
        return struct[field] if isinstance(struct, Mapping) else getattr(struct, field)
    except (KeyError, AttributeError):
        raise InvalidType(f"{name} must have the field {field!r}, but this {type(struct).__name__} has none") from None


def _argument(name: str, kind: Kind, value: Any) -> object:
    if kind == "weight":
        if not isinstance(value, Weight):
            raise InvalidType(f"{name} must be a Weight, not {type(value).__name__}")
        return value._handle
    return _number(name, value) if kind != "tensor" else None if value is None else borrow(name, value)


def constant_pairs(constants: dict[str, Any]) -> Pairs:
    return tuple((name, _constant(name, value)) for name, value in constants.items())


def _number(name: str, value: Any) -> object:
    if isinstance(value, (int, float, np.number, np.bool_)):
        return value.item() if isinstance(value, np.generic) else value
    raise InvalidType(f"{name} must be a number, not {type(value).__name__}")


def _constant(name: str, value: Any) -> object:
    if isinstance(value, _Symbol):
        return (repr(value).rpartition(".")[2],)
    if isinstance(value, type) or type(value).__name__.lower().endswith("dtype"):
        return (dtype_name(value),)
    return value if value is None or isinstance(value, str) else _number(name, value)


def kernel(function: Callable[..., Any]) -> Kernel:
    """Marks a function as a kernel in the tile language."""
    caller = inspect.stack(0)[1].frame
    return Kernel(function, {} if caller.f_locals is caller.f_globals else dict(caller.f_locals))
