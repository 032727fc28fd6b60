"""`@bl.kernel`: hands a function's source, and what it uses of its module, to the compiler."""

import ast
import functools
import inspect
import re
import symtable
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import numpy as np
from bitlathe import _core
from bitlathe._arrays import borrow, device_name, dtype_name, is_writable, stream_of
from bitlathe._compiled import Compiled, InferredLayout
from bitlathe.errors import InvalidType, InvalidValue
from bitlathe.lang import _spell, _Symbol

Source = tuple[str, str, int]  # the file's name, the text, and its first line


def _parsed(text: str) -> Any:
    """A definition, which may be indented. Its first line is line 2."""
    return ast.parse(f"if 1:\n{text}").body[0].body[0] if text[0].isspace() else ast.parse(f"\n{text}").body[0]  # type: ignore[attr-defined]


def _with_signature_as_defined(function: Any, text: str) -> str:
    """Python evaluated the defaults and annotations at the `def`, and the names in them may have changed since."""
    given = _parsed(text).args
    pairs = list(zip(given.defaults, function.__defaults__ or (), strict=True))
    named = zip(given.kwonlyargs, given.kw_defaults, strict=True)
    pairs += [(node, function.__kwdefaults__[argument.arg]) for argument, node in named if node]
    annotations = [(one.annotation, function.__annotations__.get(one.arg)) for one in given.args + given.kwonlyargs]
    pairs += [(node, value) for node, value in annotations if isinstance(value, _Symbol)]
    lines = [b"", b"", *text.encode().splitlines(keepends=True)]
    for node, value in sorted(pairs, key=lambda pair: (pair[0].lineno, pair[0].col_offset), reverse=True):
        if any(isinstance(part, ast.Name) and part.id != "T" for part in ast.walk(node)):
            spelled = _spelled(ast.unparse(node), value).encode() + b"\n" * (node.end_lineno - node.lineno)
            whole = lines[node.lineno][: node.col_offset] + spelled + lines[node.end_lineno][node.end_col_offset :]
            lines[node.lineno : node.end_lineno + 1] = whole.splitlines(keepends=True)
    return b"".join(lines).decode()


def _spelled(name: str, value: Any) -> str:
    try:
        return _spell(value.item() if isinstance(value, np.generic) else value)
    except TypeError:
        raise InvalidType(f"a kernel cannot use '{name}', which is a {type(value).__name__}") from None


def _source_of(definition: Any) -> Source:
    try:
        lines, first = inspect.getsourcelines(definition)
    except (OSError, TypeError):
        raise InvalidValue(f"the source of {definition.__name__} cannot be found; keep kernels in a file") from None
    if definition.__name__ == "<lambda>":
        raise InvalidValue("a kernel cannot use a lambda; write it with def")
    text = "".join(lines)
    return (
        inspect.getfile(definition),
        text if isinstance(definition, type) else _with_signature_as_defined(definition, text),
        first,
    )


def _free_names(text: str) -> list[str]:
    """The names that a definition takes from around it."""
    names, tables = [], [symtable.symtable(ast.unparse(_parsed(text)), "<kernel>", "exec")]
    for table in tables:
        names += [symbol.get_name() for symbol in table.get_symbols() if symbol.is_global()]
        tables += table.get_children()
    return names


def _attribute_paths(text: str) -> list[list[str]]:
    """["a", "b", "c"] for each `a.b.c` in a definition."""
    return [ast.unparse(node).split(".") for node in ast.walk(_parsed(text)) if isinstance(node, ast.Attribute)]


def _is_own_module(value: Any) -> bool:
    """The compiler has the others built in."""
    return isinstance(value, ModuleType) and value.__name__.partition(".")[0] not in ("bitlathe", "math")


def _names_seen_by(definition: Any) -> dict[str, Any]:
    if isinstance(definition, type):
        return vars(inspect.getmodule(definition))
    cells = zip(definition.__code__.co_freevars, definition.__closure__ or (), strict=True)
    return {**definition.__globals__, **{name: cell.cell_contents for name, cell in cells}}


class _Program:
    """The definitions that a function needs, each before its first use. They all share one scope, but what is reached
    as `module.name` has a program for that module, under a heading that src/lang/imports.hpp describes."""

    def __init__(self, name: str = "", modules: "dict[ModuleType, _Program] | None" = None) -> None:
        self._name = name
        self._modules = {} if modules is None else modules  # shared by all of a kernel's programs
        self._sources: list[Source] = [("<imports>", "import bitlathe as _bitlathe", 1)]
        self._refusals: list[Source] = []
        self._meanings: dict[str, str] = {}

    @property
    def sources(self) -> list[Source]:
        sources: list[Source] = []
        for module in self._modules.values():
            sources += [(f"<module {module._name}>", "", 1), *module._sources, *module._refusals]
        return [*sources, ("<main>", "", 1), *self._sources]

    def add(self, definition: Any, names: dict[str, Any]) -> None:
        if not self._is_new(definition.__name__, repr(id(definition))):
            return
        source = _source_of(definition)
        used = {word: names[word] for word in _free_names(source[1]) if word in names and word != definition.__name__}
        for word, value in used.items():
            self._bind(word, value)
        for first, *attributes in _attribute_paths(source[1]):
            self._follow(used.get(first), attributes)
        self._sources.append(source)

    def _follow(self, module: Any, attributes: list[str]) -> None:
        if not attributes or not _is_own_module(module) or not hasattr(module, attributes[0]):
            return
        program, value = self._program_for(module), getattr(module, attributes[0])
        try:
            program._bind(attributes[0], value)
        except (TypeError, ValueError) as error:  # no matter if it is only named, as in `-> np.ndarray`
            program._refusals.append((f"<module {program._name}.{attributes[0]}>", str(error), 1))
        self._follow(value, attributes[1:])

    def _program_for(self, module: ModuleType) -> "_Program":
        if module not in self._modules:
            name = re.sub(r"\W|^(?=\d)", "_", module.__name__)
            while any(name == other._name for other in self._modules.values()):
                name += "_"
            self._modules[module] = _Program(name, self._modules)
        return self._modules[module]

    def _is_new(self, name: str, meaning: str) -> bool:
        if self._meanings.get(name, meaning) != meaning:
            raise InvalidValue(f"this kernel's functions mean two different things by '{name}'; rename one")
        new = name not in self._meanings
        self._meanings[name] = meaning
        return new

    def _bind(self, name: str, value: Any) -> None:
        if isinstance(value, ModuleType):
            text = f"import {self._program_for(value)._name if _is_own_module(value) else value.__name__} as {name}"
        elif isinstance(value, BuiltinFunctionType) and value.__module__ == "math":
            text = f"from math import {value.__name__} as {name}"
        elif getattr(value, "__module__", None) == "typing":
            text = f"from typing import {name}"
        elif value is kernel:
            text = f"{name} = _bitlathe.kernel"
        elif isinstance(value, FunctionType | type):
            self.add(value, _names_seen_by(value))
            if name == value.__name__:
                return
            text = f"{name} = {value.__name__}"
        else:
            text = f"{name} = {_spelled(name, value)}"
        if self._is_new(name, text):
            self._sources.append((f"<{name}>", text, 1))


Names = tuple[str, ...]
Pairs = tuple[tuple[str, object], ...]


class Kernel:
    """A function in the tile language. Calling it compiles it for its arrays' device, once, and launches it."""

    _candidates: tuple[Pairs, ...] = ((),)

    def __init__(self, function: Callable[..., Any], enclosing: dict[str, Any]) -> None:
        functools.update_wrapper(self, function)
        self._function, self._enclosing = function, enclosing
        self._valid_forms: set[tuple[object, ...]] = set()  # a count of positional arguments, then keywords

    @functools.cached_property
    def _sources(self) -> tuple[Source, ...]:
        program = _Program()
        program.add(self._function, self._names)
        name = self._function.__name__
        return (*program.sources, (program.sources[-1][0], f"{name} = _bitlathe.kernel({name})", 1))

    @functools.cached_property
    def _names(self) -> dict[str, Any]:
        return _names_seen_by(self._function) | self._enclosing

    @functools.cached_property
    def _signature(self) -> inspect.Signature:
        return inspect.signature(self._function, globals=self._names, eval_str=True)

    @functools.cached_property
    def _handle(self) -> object:
        return _core.own_kernel(self._sources, self._function.__name__)

    @functools.cached_property
    def _parameters(self) -> dict[str, tuple[str, Any]]:
        """Each one's kind and default."""
        return {name: (_kind_of(one.annotation), one.default) for name, one in self._signature.parameters.items()}

    def _tuned_after(self, count: int) -> set[str]:
        """The constants that candidates set, but for those among the first `count` parameters."""
        return {name for pairs in self._candidates for name, _ in pairs} & set(list(self._parameters)[count:])

    def _bind(self, values: tuple[Any, ...], named: dict[str, Any]) -> tuple[Pairs, Pairs, Names]:
        """The constants and the arguments as the core takes them, and the names of the read-only arrays."""
        if (form := (len(values), *named)) not in self._valid_forms:
            try:
                self._signature.bind(*values, **(dict.fromkeys(self._tuned_after(len(values))) | named))
            except TypeError as error:
                raise InvalidType(f"{self._function.__name__}: {error}") from None
            self._valid_forms.add(form)
        given = dict(zip(self._parameters, values, strict=False), **named)
        constants, arguments, read_only = [], [], []
        for name, (kind, default) in self._parameters.items():
            value = given.get(name, default)
            if kind == "tensor":
                arguments.append((name, None if value is None else borrow(name, value)))
                if not is_writable(value):
                    read_only.append(name)
            elif kind == "number":
                arguments.append((name, _number(name, value)))
            elif name in given:
                constants.append((name, _constant(name, value)))
        return tuple(constants), tuple(arguments), tuple(read_only)

    def __call__(self, /, *values: Any, device: str | None = None, **named: Any) -> None:
        """`device` is needed only to run host arrays somewhere else than on "cpu", such as on "sim:sm_90"."""
        constants, arguments, read_only = self._bind(values, named)
        self._run(constants, arguments, device_name(device), stream_of(*values, *named.values()), read_only)

    def _run(self, constants: Pairs, arguments: Pairs, device: str | None, stream: int, read_only: Names) -> None:
        _core.run_kernel(self._handle, constants, arguments, device, stream, read_only)

    def compile(self, /, *values: Any, target: str | None = None, **named: Any) -> Compiled:
        """What a call would run. A `target` such as "cuda:sm_90" needs no such device, and takes host arrays."""
        constants, arguments, _ = self._bind(values, named)
        found = _core.compile_kernel(self._handle, constants, arguments, target)
        return Compiled(*found[:-1], {name: InferredLayout(words, tile) for name, words, tile in found[-1]})

    def as_operator(self, name: str, /, **constants: Any) -> Any:
        """Registers the kernel, with these constants, as PyTorch's operator "library::name", and returns that."""
        from bitlathe._kernel_operator import register

        return register(self, name, constants)


def _kind_of(annotation: Any) -> str:
    spelling = repr(annotation)
    if spelling.endswith(".const"):
        return "constant"
    return "tensor" if ".Tensor[" in spelling or ".Dense[" in spelling else "number"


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
