"""Runs a kernel that is given as text."""

import textwrap

from bitlathe import _core
from bitlathe._arrays import borrow

HEAD = "import bitlathe as bl\nimport bitlathe.lang as T\n"


def kernel_source(body, parameters="x: T.Tensor[T.int32, 1]", grid="1, threads=64", before=""):
    inner = textwrap.indent(textwrap.dedent(body).strip(), " " * 8)
    return f"{HEAD}{before}\n@bl.kernel\ndef k({parameters}):\n    with T.grid({grid}) as block:\n{inner}\n"


def run(source, device, *arrays):
    arguments = tuple((f"argument {i}", borrow("an array", array)) for i, array in enumerate(arrays))
    _core.launch((("k.py", source, 1),), "", (), arguments, device, 0, ())
