"""A class with annotated fields as a kernel's parameter."""

from types import SimpleNamespace

import bitlathe as bl
import bitlathe.lang as T
import numpy as np
import pytest
from conftest import command
from kernel_text import kernel_source, run
from reference import on, to_host


class Affine:
    values: T.Tensor[T.any, 1]
    offsets: T.Tensor[T.float32, 1]
    factor: T.float32

    def read(self):
        scaled = T.cast(T.read(self.values[0], (64,)), T.float32) * self.factor
        return scaled if self.offsets is None else scaled + T.read(self.offsets[0], (64,))


class Result:
    y: T.Tensor[T.float32, 1]


@bl.kernel
def add(a: Affine, b: Affine, result: Result):
    assert len(a.values) == len(b.values)
    with T.grid(1):
        T.copy(a.read() + b.read(), result.y[0])


def test_fields_of_any_dtype_that_may_be_left_out(device):
    x, y = np.arange(50, dtype=np.float32), on(device, np.zeros(50, np.float32))
    a = {"values": on(device, x.astype(np.float16)), "offsets": on(device, x), "factor": 2}
    b = SimpleNamespace(values=on(device, x.astype(np.int8)), offsets=None, factor=0.5)
    add(a, b, result={"y": y}, device=device)
    np.testing.assert_array_equal(to_host(y), 3.5 * x)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"offsets": np.ones(4)}, "b.offsets is float64 but must be float32"),
        ({"factor": "two"}, "b.factor must be a number"),
        ({"values": np.ones(5, "f")}, "fail this check"),
    ],
)
def test_an_error_names_the_field(change, words):
    a = {"values": np.ones(4, "f"), "offsets": None, "factor": 1}
    with pytest.raises(bl.Error, match=words):
        add(a, a | change, {"y": np.ones(4, "f")}, device="sim:sm_80")


def test_what_a_call_must_give():
    a = {"values": np.ones(4, "f"), "offsets": None, "factor": 1}
    with pytest.raises(TypeError, match="result must have the field 'y', but this ndarray has none"):
        add(a, a, np.ones(4, "f"))
    with pytest.raises(ValueError, match="result.y is read-only"):
        add(a, a, {"y": np.broadcast_to(np.float32(1), 4)}, device="sim:sm_80")
    pytest.importorskip("torch")
    with pytest.raises(TypeError, match="take no struct or weight, but a is one"):
        add.as_operator("structs::add")


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ("inner: S", "a field is a tensor, a number or a T.const, but 'inner'"),
        ("n: T.int32\n    n: T.int64", "S has the field 'n' twice"),
        ("n: T.const = 1", "'n' is a field and a T.const, so it can have no default"),
        ("n = 1", "a class with such fields, but 's' is marked"),
    ],
)
def test_a_class_that_is_no_struct(fields, words):
    with pytest.raises(bl.errors.CompileError, match=words):
        run(kernel_source("pass", "s: S", before=f"class S:\n    {fields}\n"), "sim:sm_80")


def test_annotations_elsewhere_are_still_for_python_alone():
    before = "class Plain:\n    shape: 'tuple[int]'\n    later: Undefined\n    size: int = 7\n"
    run(
        kernel_source("n: Unknown = Plain.size\nx[0] = n", grid="1, threads=32", before=before),
        "cpu",
        x := np.zeros(1, "i"),
    )
    assert x[0] == 7


def test_a_bundled_kernel_takes_the_fields_in_order(tmp_path):
    before = "class Pair:\n    x: T.Tensor[T.any, 1]\n    n: T.int32\n"
    (tmp_path / "k.py").write_text(kernel_source("pair.x[0] = pair.n", "pair: Pair", before=before))
    words = ["create", tmp_path / "k.py", "--target=cpu:scalar", "-Dpair.x.dtype=int32", "-o", tmp_path / "b"]
    assert command("bundle", *words).returncode == 0
    bl.load_bundle(tmp_path / "b").kernels["k"](x := np.zeros(1, "i"), 5)
    assert x[0] == 5
