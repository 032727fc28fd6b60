"""The `onnx` package's own cases, for each operator that the docs list."""

import functools
import re
import warnings

import bitlathe as bl
import numpy as np
import onnx
import pytest
from conftest import ROOT
from onnx.backend.test.case.node import collect_testcases
from onnx_graphs import expected_of

OPERATORS = [name for name in bl._core.onnx_operators() if "." not in name]
# What the docs say is refused. A case is skipped only if each reason that it is given matches.
REFUSED = re.compile(
    r"(string|float8\w+|float4e2m1|complex\d+|a sequence, map or optional|the element type \d+) is not supported"
    r"|integers of \d bits are supported only within a model|a cast to \d bits"
    r"|training is not supported|BatchNormalization with training_mode = 1|MaxPool: its output 1"
    r"|Mod: it is not supported for b?float|Pow: it is not supported for u?int|: it is not supported for float64"
)
# It counts what `ceil_mode` adds as padding, but only because `pads` is absent. onnxruntime is the judge there.
AGAINST_THE_SCHEMA = ["test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"]
OPSET = onnx.helper.make_opsetid("", 19)
ON_EACH_DEVICE = ("Conv", "MatMul", "Gemm", "MaxPool", "Softmax", "LayerNormalization", "Gather", "DequantizeLinear")


@functools.cache
def all_cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return collect_testcases("")


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def passes(case, device, folder):
    """False if it is refused for a reason that the docs give."""
    onnx.save(case.model, folder / "model.onnx")
    try:
        model = bl.compile_model(folder / "model.onnx", device)
        results = [model.run(dict(zip(model.inputs, map(as_array, given), strict=True))) for given, _ in case.data_sets]
    except bl.Error as error:
        assert all(map(REFUSED.search, str(error).splitlines()[1:] or [str(error)])), f"{case.name}: {error}"
        return False
    for found, (given, wanted) in zip(results, case.data_sets, strict=True):
        if case.name in AGAINST_THE_SCHEMA:
            onnx.save(
                onnx.helper.make_model(case.model.graph, opset_imports=[OPSET], ir_version=10), folder / "model.onnx"
            )
            wanted = expected_of(folder / "model.onnx", dict(zip(model.inputs, given, strict=True)))
        for result, expected in zip(found.values(), map(as_array, wanted), strict=True):
            assert (result.dtype, result.shape) == (expected.dtype, expected.shape), case.name
            if expected.dtype.kind in "iub":
                np.testing.assert_array_equal(result, expected, case.name)
            else:
                relative = max(case.rtol, 2**-7) if expected.dtype.name == "bfloat16" else case.rtol
                np.testing.assert_allclose(np.float64(result), np.float64(expected), relative, 1e-6, err_msg=case.name)
    return True


def cases_of(operator):
    return [case for case in all_cases() if [node.op_type for node in case.model.graph.node] == [operator]]


@pytest.mark.parametrize("operator", OPERATORS)
def test_each_case_of_an_operator(operator, tmp_path, record_property):
    outcomes = [passes(case, "sim:sm_80", tmp_path) for case in cases_of(operator)]
    record_property("passed", sum(outcomes))
    record_property("refused", outcomes.count(False))
    assert any(outcomes)


@pytest.mark.parametrize("operator", ON_EACH_DEVICE)
def test_some_cases_on_each_device(operator, device, tmp_path):
    assert any([passes(case, device, tmp_path) for case in cases_of(operator)[: 2 if device == "opencl" else 4]])


def test_the_docs_list_the_operators():
    listed = re.search(r"## Operators\n(.*?)\n\n", (ROOT / "docs/models.md").read_text(), re.S)[1]
    assert sorted(re.findall(r"`([\w.]+)`", listed)) == sorted(bl._core.onnx_operators())
