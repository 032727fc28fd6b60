"""Each folder and module uses only those before it."""

import ast
import graphlib
import re

import pytest
from conftest import ROOT

FOLDERS = [
    "base",
    "compiler",
    "runtime",
    "checkpoints",
    "weights",
    "ops",
    "jit",
    "graph",
    "llm",
    "calibration",
    "bundling",
    "api",
    "cli",
]


def test_the_list_has_every_folder():
    assert {path.name for path in (ROOT / "src").iterdir() if path.is_dir()} == set(FOLDERS)


@pytest.mark.parametrize("folder", FOLDERS)
def test_a_folder_includes_no_later_one(folder):
    later = "|".join(FOLDERS[FOLDERS.index(folder) + 1 :])
    files = (ROOT / "src" / folder).rglob("*.?pp")
    assert not [file for file in files if re.search(f'#include "({later})/', file.read_text())]


def test_the_python_package_has_no_cycle_of_imports():
    """Imports inside functions count too."""
    imports = {}
    for file in (ROOT / "python/bitlathe").rglob("*.py"):
        name = ".".join(file.relative_to(ROOT / "python").with_suffix("").parts).removesuffix(".__init__")
        nodes = list(ast.walk(ast.parse(file.read_text())))
        imports[name] = {node.module for node in nodes if isinstance(node, ast.ImportFrom)} - {"bitlathe"}
        imports[name] |= {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    assert "bitlathe._matmul" in graphlib.TopologicalSorter(imports).static_order()
