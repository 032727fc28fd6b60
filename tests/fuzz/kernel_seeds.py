"""Writes the tree's own kernels into FOLDER/kernels, for the fuzzer to start from."""

import ast
import re
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
sys.path.insert(0, str(ROOT / "tests/python"))
import kernel_text  # noqa: E402


def with_headers(text):
    """The text once for each of its kernels, with a guess at each constant that has no default."""
    for node in ast.parse(text).body:
        if isinstance(node, ast.FunctionDef) and "bl.kernel" in map(ast.unparse, node.decorator_list):
            needed = node.args.args[: len(node.args.args) - len(node.args.defaults)]
            words = [f"{one.arg}=4" for one in needed if "T.const" in ast.unparse(one)]
            words += [f"{one.arg}.dtype=float32" for one in needed if "T.any" in ast.unparse(one)]
            yield f"# {node.name} {' '.join(words)}\n{text}"


def of_tests():
    """The kernels that the tests give as text."""
    texts, run = [], kernel_text.run
    kernel_text.run = lambda text, *rest: (texts.append(text), run(text, *rest))
    files = [ROOT / f"tests/python/test_{name}.py" for name in ("language", "calls", "simulator", "instructions")]
    pytest.main(["-q", "-k", "not cpu and not cuda", *map(str, files)])
    return texts


files = [file.read_text() for pattern in ("kernels/**/*.py", "examples/*.py") for file in ROOT.glob(pattern)]
for page in ("language", "lower-level"):
    files += re.findall(r"```python\n(.*?)```", (ROOT / f"docs/{page}.md").read_text(), re.DOTALL)
(folder := Path(sys.argv[1], "kernels")).mkdir(parents=True, exist_ok=True)
for i, seed in enumerate(dict.fromkeys([*(seed for text in files for seed in with_headers(text)), *of_tests()])):
    for blanks in range(4):  # the length picks the target
        (folder / f"{i}-{blanks}").write_text(seed + "\n" * blanks)
