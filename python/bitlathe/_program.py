"""Gathers the source of a kernel, and of what it uses of the program around it."""

import ast
import inspect
import re
import symtable
from collections.abc import Callable
from functools import partial
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from bitlathe.errors import InvalidType, InvalidValue
from bitlathe.lang import _spell, _Symbol

Source = tuple[str, str, int]  # the file's name, the text, and its first line
Variable = Callable[[], Any]  # gives its value now

_lines: WeakKeyDictionary[Any, tuple[Any, tuple[list[str], int]]] = WeakKeyDictionary()


def parsed(text: str) -> Any:
    """A definition, which may be indented. Its first line is line 2."""
    return ast.parse(f"if 1:\n{text}").body[0].body[0] if text[0].isspace() else ast.parse(f"\n{text}").body[0]  # type: ignore[attr-defined]


def _with_signature_as_defined(function: Any, text: str) -> str:
    """Python evaluated the defaults and annotations at the `def`, and the names in them may have changed since."""
    given = parsed(text).args
    pairs = list(zip(given.defaults, function.__defaults__ or (), strict=True))
    named = zip(given.kwonlyargs, given.kw_defaults, strict=True)
    pairs += [(node, function.__kwdefaults__[argument.arg]) for argument, node in named if node]
    annotations = [(one.annotation, function.__annotations__.get(one.arg)) for one in given.args + given.kwonlyargs]
    pairs += [(node, value) for node, value in annotations if isinstance(value, _Symbol)]
    pairs = [pair for pair in pairs if any(isinstance(part, ast.Name) and part.id != "T" for part in ast.walk(pair[0]))]
    return _with_values(text, pairs)


def _with_attributes_as_they_are(definition: type, text: str) -> str:
    """They may have been assigned to since the `class` statement."""
    pairs = []
    for node in parsed(text).body:
        match node:
            case ast.Assign([ast.Name(name)], given) | ast.AnnAssign(ast.Name(name), _, given) if given is not None:
                if isinstance(
                    value := vars(definition).get(name), int | float | str | tuple | list | np.generic | _Symbol
                ):
                    pairs.append((given, value))
            case ast.FunctionDef(name):
                full = f"{definition.__qualname__}.{name}"
                if getattr(vars(definition).get(name), "__qualname__", full) != full:
                    raise InvalidValue(
                        f"{full} has been replaced, but a kernel takes a class's methods from its source"
                    )
    return _with_values(text, pairs)


def _with_values(text: str, pairs: list[tuple[Any, Any]]) -> str:
    """Puts each value in the place of its expression, and keeps the lines' numbers."""
    lines = [b"", b"", *text.encode().splitlines(keepends=True)]
    for node, value in sorted(pairs, key=lambda pair: (pair[0].lineno, pair[0].col_offset), reverse=True):
        spelled = _spelled(ast.unparse(node), value).encode() + b"\n" * (node.end_lineno - node.lineno)
        whole = lines[node.lineno][: node.col_offset] + spelled + lines[node.end_lineno][node.end_col_offset :]
        lines[node.lineno : node.end_lineno + 1] = whole.splitlines(keepends=True)
    return b"".join(lines).decode()


def _spelled(name: str, value: Any) -> str:
    try:
        return _spell(value.item() if isinstance(value, np.generic) else value)
    except TypeError:
        raise InvalidType(f"a kernel cannot use '{name}', which is a {type(value).__name__}") from None


def _lines_of(definition: Any) -> tuple[list[str], int]:
    """They are read once, as the file may since have been edited into something that Python has not loaded."""
    code = getattr(definition, "__code__", None)
    if definition not in _lines or _lines[definition][0] is not code:
        _lines[definition] = code, inspect.getsourcelines(definition)
    return _lines[definition][1]


def source_of(definition: Any) -> Source:
    try:
        lines, first = _lines_of(definition)
    except (OSError, TypeError):
        raise InvalidValue(f"the source of {definition.__name__} cannot be found; keep kernels in a file") from None
    if definition.__name__ == "<lambda>":
        raise InvalidValue("a kernel cannot use a lambda; write it with def")
    rewrite = _with_attributes_as_they_are if isinstance(definition, type) else _with_signature_as_defined
    return inspect.getfile(definition), rewrite(definition, "".join(lines)), first


def _free_names(text: str) -> list[str]:
    """The names that a definition takes from around it."""
    names, tables = [], [symtable.symtable(ast.unparse(parsed(text)), "<kernel>", "exec")]
    for table in tables:
        names += [symbol.get_name() for symbol in table.get_symbols() if symbol.is_global()]
        tables += table.get_children()
    return names


def _attribute_paths(text: str) -> list[list[str]]:
    """["a", "b", "c"] for each `a.b.c` in a definition."""
    return [ast.unparse(node).split(".") for node in ast.walk(parsed(text)) if isinstance(node, ast.Attribute)]


def _is_own_module(value: Any) -> bool:
    """The compiler has the others built in."""
    return isinstance(value, ModuleType) and value.__name__.partition(".")[0] not in ("bitlathe", "math")


def variables_of(definition: Any, enclosing: dict[str, Any]) -> dict[str, Variable]:
    """What a definition can name. `enclosing` has the locals at its `def`, which only its annotations need."""
    is_class = isinstance(definition, type)
    scopes = (getattr(inspect.getmodule(definition), "__dict__", {}) if is_class else definition.__globals__, enclosing)
    variables: dict[str, Variable] = {name: partial(scope.get, name) for scope in scopes for name in scope}
    cells = () if is_class else zip(definition.__code__.co_freevars, definition.__closure__ or (), strict=True)
    return variables | {name: partial(_contents, cell, enclosing.get(name)) for name, cell in cells}


def _contents(cell: Any, if_deleted: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return if_deleted


def _holds_list(value: Any) -> bool:
    return isinstance(value, list) or (isinstance(value, tuple) and any(map(_holds_list, value)))


class Watch:
    """Remembers the values that went into a kernel's source, to tell at each call whether one has changed."""

    def __init__(self) -> None:
        self._values: list[tuple[Variable, Any]] = []
        self._lists: list[tuple[Any, str]] = []

    def read(self, variable: Variable) -> Any:
        self._values.append((variable, value := variable()))
        if _holds_list(value):
            self._lists.append((value, repr(value)))
        return value

    def read_parts(self, definition: Any) -> None:
        if not isinstance(definition, type):
            for name in ("__code__", "__defaults__"):  # a notebook's autoreload replaces them
                self.read(partial(getattr, definition, name))
            return
        for name in vars(definition):
            self.read(partial(vars(definition).get, name))

    def has_changed(self) -> bool:
        for variable, value in self._values:
            if variable() is not value:
                return True
        return bool(self._lists) and any(repr(value) != text for value, text in self._lists)


class _Program:
    """The definitions that a function needs, each before its first use. They all share one scope, but what is reached
    as `module.name` has a program for that module, under a heading that src/compiler/lang/imports.hpp describes."""

    def __init__(self, watch: Watch, name: str = "", modules: "dict[ModuleType, _Program] | None" = None) -> None:
        self._watch, self._name = watch, name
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

    def add(self, definition: Any, variables: dict[str, Variable]) -> None:
        if not self._is_new(definition.__name__, repr(id(definition))):
            return
        source = source_of(definition)
        self._watch.read_parts(definition)
        words = [word for word in _free_names(source[1]) if word in variables and word != definition.__name__]
        used = {word: self._watch.read(variables[word]) for word in words}
        for word, value in used.items():
            self._bind(word, value)
        for first, *attributes in _attribute_paths(source[1]):
            self._follow(used.get(first), attributes)
        self._sources.append(source)

    def _follow(self, module: Any, attributes: list[str]) -> None:
        if not attributes or not _is_own_module(module) or not hasattr(module, attributes[0]):
            return
        program, value = self._program_for(module), self._watch.read(partial(getattr, module, attributes[0], None))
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
            self._modules[module] = _Program(self._watch, name, self._modules)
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
        elif isinstance(value, FunctionType) and (value.__module__, value.__name__) == ("bitlathe._kernel", "kernel"):
            text = f"{name} = _bitlathe.kernel"
        elif isinstance(value, FunctionType | type):
            self.add(value, variables_of(value, {}))
            if name == value.__name__:
                return
            text = f"{name} = {value.__name__}"
        else:
            text = f"{name} = {_spelled(name, value)}"
        if self._is_new(name, text):
            self._sources.append((f"<{name}>", text, 1))


def sources_of(function: Any, enclosing: dict[str, Any], watch: Watch) -> tuple[Source, ...]:
    program, name = _Program(watch), function.__name__
    program.add(function, variables_of(function, enclosing))
    return (*program.sources, (program.sources[-1][0], f"{name} = _bitlathe.kernel({name})", 1))
