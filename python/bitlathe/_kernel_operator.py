"""A user's own kernel as an operator of PyTorch."""

import inspect
from typing import Any

import torch
from bitlathe import _core
from bitlathe._arrays import stream_of
from bitlathe._kernel import Kernel, constant_pairs
from bitlathe.errors import InvalidValue


def _declaration(position: int, name: str, kind: str, written: bool, default: Any) -> str:
    if kind == "tensor":
        spelled = f"Tensor(a{position}!)?" if written else "Tensor?"
    elif kind == "bool":
        spelled = "bool"
    else:
        spelled = "SymInt" if "int" in kind else "float"
    return f"{spelled} {name}" if default is inspect.Parameter.empty else f"{spelled} {name}={default}"


def register(kernel: Kernel, name: str, constants: dict[str, Any]) -> Any:
    words = name.split("::") if isinstance(name, str) else []
    if len(words) != 2 or not all(word.isidentifier() and word.isascii() for word in words):
        raise InvalidValue(f"an operator's name is like 'my_library::name', not {name!r}")
    kernel._refresh()
    parameters = _core.kernel_parameters(kernel._handle, kernel._candidates, constant_pairs(constants))
    names = [parameter for parameter, _, _ in parameters]
    mutated = [parameter for parameter, _, written in parameters if written]
    declarations = [_declaration(i, *one, kernel._parameters[one[0]][1]) for i, one in enumerate(parameters)]
    unmarked = tuple(parameter for parameter in names if parameter not in mutated)

    def run(*values: Any) -> None:
        fixed, arguments, read_only = kernel._bind((), dict(zip(names, values, strict=False), **constants))
        kernel._run(fixed, arguments, None, stream_of(*values), read_only + unmarked)

    operator = torch.library.custom_op(name, run, mutates_args=mutated, schema=f"({', '.join(declarations)}) -> ()")
    operator.register_fake(lambda *values: None)
    return operator
