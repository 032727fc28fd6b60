"""A user's own kernel as an operator of PyTorch."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from bitlathe.errors import InvalidValue

Parameters = tuple[tuple[str, str, bool], ...]  # a name, "tensor" or a number's dtype, and whether it is written
Launch = Callable[[dict[str, Any], tuple[str, ...]], None]  # takes the values, and the names that must not be written


def _declaration(position: int, name: str, kind: str, written: bool, default: Any) -> str:
    if kind == "tensor":
        spelled = f"Tensor(a{position}!)?" if written else "Tensor?"
    elif kind == "bool":
        spelled = "bool"
    else:
        spelled = "SymInt" if "int" in kind else "float"
    return f"{spelled} {name}" if default is inspect.Parameter.empty else f"{spelled} {name}={default}"


def register(name: str, parameters: Parameters, defaults: dict[str, Any], launch: Launch) -> Any:
    words = name.split("::") if isinstance(name, str) else []
    if len(words) != 2 or not all(word.isidentifier() and word.isascii() for word in words):
        raise InvalidValue(f"an operator's name is like 'my_library::name', not {name!r}")
    names = [parameter for parameter, _, _ in parameters]
    mutated = [parameter for parameter, _, written in parameters if written]
    declarations = [_declaration(i, *one, defaults[one[0]]) for i, one in enumerate(parameters)]
    unmarked = tuple(parameter for parameter in names if parameter not in mutated)

    def run(*values: Any) -> None:
        launch(dict(zip(names, values, strict=False)), unmarked)

    operator = torch.library.custom_op(name, run, mutates_args=mutated, schema=f"({', '.join(declarations)}) -> ()")
    operator.register_fake(lambda *values: None)
    return operator
