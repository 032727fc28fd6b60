"""A kernel sees the values that the names around it have at each call."""

import importlib
import sys

import bitlathe as bl
import bitlathe.lang as T
import numpy as np
import pytest

NUMBER, LIST, HERE = 1, [10], sys.modules[__name__]


class Sizes:
    hundreds = 100

    def thousands(self):
        return 1000


def helper():
    return 0


def other_helper():
    return 5


@bl.kernel
def total(x: T.Tensor[T.int32, 1]):
    with T.grid(1):
        x[0] = NUMBER + LIST[0] + Sizes.hundreds + Sizes().thousands() + helper()


def result_of(kernel):
    kernel(x := np.zeros(1, "i"), device="sim:sm_80")
    return x[0]


@pytest.mark.parametrize(
    ("owner", "name", "value", "expected"),
    [(HERE, "NUMBER", 2, 1112), (Sizes, "hundreds", 200, 1211), (HERE, "helper", other_helper, 1116)],
    ids=["a global", "a class's attribute", "a function"],
)
@pytest.mark.parametrize("kernel", [total, bl.autotune()(total)], ids=["plain", "tuned"])
def test_a_name_gets_another_value(kernel, owner, name, value, expected, monkeypatch):
    assert result_of(kernel) == 1111
    monkeypatch.setattr(owner, name, value)
    assert result_of(kernel) == expected


def test_a_list_changes_in_place(monkeypatch):
    monkeypatch.setattr(HERE, "LIST", [10])
    assert result_of(total) == 1111
    LIST[0] = 20
    assert result_of(total) == 1121


def test_a_local_of_the_enclosing_function_and_a_module_s_attribute(monkeypatch):
    step = 10

    @bl.kernel
    def stepped(x: T.Tensor[T.int32, 1]):
        with T.grid(1):
            x[0] = step + HERE.NUMBER

    assert result_of(stepped) == 11
    step = 20
    assert result_of(stepped) == 21
    monkeypatch.setattr(HERE, "NUMBER", 2)
    assert result_of(stepped) == 22


def test_a_method_that_is_replaced_is_refused(monkeypatch):
    assert result_of(total) == 1111
    monkeypatch.setattr(Sizes, "thousands", other_helper)
    with pytest.raises(ValueError, match="Sizes.thousands has been replaced"):
        result_of(total)


def test_a_file_that_is_edited_but_not_loaded_again(tmp_path, monkeypatch):
    (path := tmp_path / "edited.py").write_text("def number():\n    return 10\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(HERE, "helper", importlib.import_module("edited").number)
    assert result_of(total) == 1121
    path.write_text("def number():\n    return 50000\n")
    monkeypatch.setattr(HERE, "NUMBER", 2)
    assert result_of(total) == 1122
