import math
import runpy
import sys
from math import sqrt

import bitlathe as bl
import bitlathe.lang as T
import numpy as np
import pytest
from conftest import command
from kernel_text import kernel_source, run

HELPERS = """
import factors
import numpy
from math import gcd

SCALE = 100

def k(value):
    return value * SCALE + factors.ONE
"""
FILES = {
    "helpers.py": HELPERS,
    "factors.py": "import helpers\nONE = 1\n",
    "package/__init__.py": "from package import inner\nTWO = 2\n",
    "package/inner.py": HELPERS,
    "folder/größe.py": HELPERS,
    "plotting.py": "show = lambda x: f'{x}'\nTABLE = {}\n",
}
WAYS = {
    "import helpers": "helpers.k(SCALE)",
    "import helpers as h": "h.SCALE * SCALE + h.factors.ONE",
    "from helpers import k as f": "f(7)",
    "from package.inner import k as f": "f(7)",
    "from package import inner": "inner.k(SCALE)",
    "import package.inner": "package.inner.k(SCALE) + package.TWO - 2",
    "import folder.größe as g": "g.k(SCALE)",
}


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes a kernel file among FILES, and lets Python import those."""

    def write(imports, value, **others):
        main = kernel_source(f"x[0] = {value}", grid="1", before=f"import plotting\n{imports}\nSCALE = 7")
        for name, text in (FILES | {f"{name}.py": text for name, text in others.items()} | {"main.py": main}).items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(text, "utf-8")
        return tmp_path / "main.py"

    monkeypatch.syspath_prepend(tmp_path)
    yield write
    for name in list(sys.modules):
        if name.partition(".")[0] in ("helpers", "factors", "package", "folder", "plotting"):
            del sys.modules[name]


def compiled(file, *words):
    return command("compile", file, "--target=cpu:scalar", "--emit=ir", *words)


def launched(file):
    x = np.zeros(1, np.int32)
    runpy.run_path(str(file))["k"](x, device="sim:sm_80")
    return x[0]


@pytest.mark.parametrize("imports", WAYS)
def test_the_command_finds_a_module_beside_the_file(write, imports):
    done = compiled(write(imports, WAYS[imports]))
    assert ", 701:i32" in done.stdout, done.stderr


@pytest.mark.parametrize("imports", [way for way in WAYS if "k as f" not in way])
def test_a_decorated_kernel_uses_a_module_with_names_like_its_own(write, imports):
    assert launched(write(imports, WAYS[imports])) == 701


def test_a_changed_module_is_compiled_anew(write):
    file = write("import helpers", "helpers.k(1)")
    assert launched(file) == 101
    sys.modules["factors"].ONE = 5
    assert launched(file) == 105


def test_a_link_imports_from_beside_its_target(write, tmp_path):
    (link := tmp_path / "folder/link.py").symlink_to(write("import helpers", "helpers.k(7)"))
    assert ", 701:i32" in compiled(link).stdout


def test_the_output_cannot_replace_a_module(write, tmp_path):
    done = compiled(write("import helpers", "1"), "-o", tmp_path / "helpers.py")
    assert "would replace the source" in done.stderr and (tmp_path / "helpers.py").read_text() == HELPERS


MISTAKES = [
    ("import numpy as np", "np.pi", {}, "main.py:9:16: kernels cannot use the module 'numpy'"),
    ("from helpers import g", "g(1)", {}, "main.py:9:16: helpers has no attribute 'g'"),
    ("", "plotting.show(1)", {}, "plotting.py:1:8: 'lambda' is Python that kernels do not have"),
    ("import a", "a.X", {"a": "import b\nX = b.Y", "b": "import a\nY = a.X"}, "cycle of imports a -> b -> a"),
    ("import a", "a.f", {"a": "from b import f", "b": "from a import f"}, "cycle of imports b.f -> a.f -> b.f"),
    ("import a", "a.f0", {"a": "".join(f"from a import f{i + 1} as f{i}\n" for i in range(999))}, "nested more than"),
    ("import math", "math.sqrt(x[0])", {}, "math.sqrt takes a number that is known while compiling"),
    ("import math", "math.log(0)", {}, "math.log has no result for 0"),
]


@pytest.mark.parametrize(("imports", "value", "others", "words"), MISTAKES, ids=[case[3] for case in MISTAKES])
def test_a_failed_import_is_explained(write, imports, value, others, words):
    assert words in compiled(write(imports, value, **others)).stderr


@pytest.mark.parametrize(
    ("value", "words"), [("plotting.TABLE", "'TABLE', which is a dict"), ("plotting.absent", "no attribute 'absent'")]
)
def test_what_a_decorated_kernel_cannot_take_from_a_module(write, value, words):
    with pytest.raises(bl.errors.CompileError, match=rf"(?s)main.py:9:16: .*{words}"):
        launched(write("", value))


def test_an_imported_constant_stands_in_assembly(write):
    imports = (
        'from factors import ONE\n@T.instruction\ndef f(v):\n    T.ptx("add.s32 {result}, {v}, {ONE};")\n    return v'
    )
    assert ", 1;" in command("compile", write(imports, "f(x[0])"), "--target=cuda:sm_80").stdout


def constants() -> np.ndarray:
    return math.pi, math.e, -math.inf, math.log2(8), sqrt(2.0), 1 << math.ceil(2.5), math.tanh(0.5), np.pi


def test_math_on_constants():
    @bl.kernel
    def fill(x: T.Tensor[T.float64, 1]):
        with T.grid(1):
            for i, value in enumerate(constants()):
                x[i] = value

    x = np.zeros(8)
    fill(x, device="sim:sm_80")
    assert tuple(x) == constants()


def test_text_that_is_not_from_disk_imports_no_file(write, monkeypatch):
    monkeypatch.chdir(write("", "1").parent)
    with pytest.raises(bl.errors.CompileError, match="cannot use the module 'helpers'"):
        run(kernel_source("x[0] = helpers.SCALE", before="import helpers"), "sim:sm_80", np.zeros(1, np.int32))
