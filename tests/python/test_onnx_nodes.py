"""The `onnx` package's own cases: all whose inputs and outputs are tensors of types that a model may take."""

import contextlib
import copy
import functools
import itertools
import re
import warnings

import bitlathe as bl
import ml_dtypes
import numpy as np
import onnx
import pytest
from conftest import ROOT
from onnx.backend.test.case.node import collect_testcases
from onnx_graphs import expected_of, session_of

DOCS = (ROOT / "docs/models.md").read_text().split("## Operators\n")[1].split("\n## ")[0]
TYPES = r"BOOL|U?INT(8|16|32|64)|B?FLOAT16|FLOAT|DOUBLE"
# Each reason for a refusal, and the docs' words for it. What a pattern captures must be in the docs too.
REFUSALS = {
    r"the operator (\w+)( \(|$)": "the operators",
    r"the operator (ai\.onnx\.ml)\.|opset 0;": "the domain",
    r"training is not supported|training_mode = 1|ai\.onnx\.preview\.training": "training",
    r"it is not supported for float64": "float64 in",
    r"Scatter\w+ with reduction = (mean)": "a scatter with",
    r"Scan before opset 9": "`Scan` before opset 9",
    r"(LinearAttention).*its output 2": "the output `states`",
    r"it takes no turn": "takes no turn",
}
# It counts what `ceil_mode` adds as padding, but only because `pads` is absent. onnxruntime is the judge there.
AGAINST_THE_SCHEMA = ["test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"]
OPSET = onnx.helper.make_opsetid("", 19)
ON_EACH_DEVICE = ("Conv", "MatMul", "Gemm", "MaxPool", "Softmax", "LayerNormalization", "Gather", "DequantizeLinear")


@functools.cache
def all_cases():
    def is_supported(port):
        return re.fullmatch(TYPES, onnx.TensorProto.DataType.Name(port.type.tensor_type.elem_type))

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = collect_testcases("")
    return [case for case in cases if all(map(is_supported, [*case.model.graph.input, *case.model.graph.output]))]


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def is_documented(reason):
    matches = [(found, words) for pattern, words in REFUSALS.items() if (found := re.search(pattern, reason))]
    return any(words in DOCS and (not found.lastindex or f"`{found[1]}`" in DOCS) for found, words in matches)


def assert_close(result, expected, case):
    assert (result.dtype, result.shape) == (expected.dtype, expected.shape), case.name
    if "bernoulli" in case.name:
        assert np.isin(result, [0, 1]).all(), case.name
    elif expected.dtype.kind in "iub":
        np.testing.assert_array_equal(result, expected, case.name)
    else:
        steps = 2 if "attention" in case.name else expected.dtype.name == "bfloat16"  # the reference rounds each step
        relative = max(case.rtol, steps * float(ml_dtypes.finfo(expected.dtype).eps))
        np.testing.assert_allclose(np.float64(result), np.float64(expected), relative, 1e-6, err_msg=case.name)


def passes(case, device, folder):
    """False if it is refused for a reason that the docs give."""
    onnx.save(case.model, folder / "model.onnx")
    try:
        model = bl.compile_model(folder / "model.onnx", device)
        results = [model.run(dict(zip(model.inputs, map(as_array, given), strict=True))) for given, _ in case.data_sets]
    except bl.Error as error:
        assert all(map(is_documented, str(error).splitlines()[1:] or [str(error)])), f"{case.name}: {error}"
        return False
    for found, (given, wanted) in zip(results, case.data_sets, strict=True):
        if case.name in AGAINST_THE_SCHEMA:
            onnx.save(
                onnx.helper.make_model(case.model.graph, opset_imports=[OPSET], ir_version=10), folder / "model.onnx"
            )
            wanted = expected_of(folder / "model.onnx", dict(zip(model.inputs, given, strict=True)))
        for result, expected in zip(found.values(), map(as_array, wanted), strict=True):
            assert_close(result, expected, case)
    return True


def test_each_case_passes_or_is_refused_as_the_docs_say(tmp_path, record_property):
    outcomes = [passes(case, "sim:sm_80", tmp_path) for case in all_cases()]
    record_property("passed", sum(outcomes))
    record_property("refused", outcomes.count(False))
    assert sum(outcomes) > 0.9 * len(outcomes)


@pytest.mark.parametrize("operator", ON_EACH_DEVICE)
def test_some_cases_on_each_device(operator, device, tmp_path):
    cases = [case for case in all_cases() if [node.op_type for node in case.model.graph.node] == [operator]]
    assert any([passes(case, device, tmp_path) for case in cases[: 2 if device == "opencl" else 4]])


def test_a_case_of_each_operator_at_other_sizes(tmp_path):
    """Equal extents change together, and the later sizes share a plan. What onnxruntime refuses is left out."""
    unsuited = "bernoulli|dropout|scatter|unpool|mvn|gemm_linear"  # random, ill-defined on repeats, or newer than 24
    cases = [case for case in all_cases()[::-1] if len(case.model.graph.node) == 1]
    cases = [case for case in cases if not re.search(unsuited, case.name)]
    path, compared = tmp_path / "model.onnx", set()
    for operator, case in {case.model.graph.node[0].op_type: case for case in cases}.items():
        opened = copy.deepcopy(case.model)
        opened.ir_version, opened.opset_import[0].version = 10, min(opened.opset_import[0].version, 24)
        for port in [*opened.graph.input, *opened.graph.output]:
            port.type.tensor_type.ClearField("shape")
        onnx.save(opened, path)
        given = {port.name: as_array(a) for port, a in zip(opened.graph.input, case.data_sets[0][0], strict=True)}
        if operator not in bl._core.onnx_operators() or not given:
            continue
        runs, first = [], next(iter(given.values()))
        for old, new in itertools.product(first.shape[-1:] if first.size < 1000 else (), (5, 7, 3, 8)):
            inputs = {name: np.resize(a, [new if n == old else n for n in a.shape]) for name, a in given.items()}
            with contextlib.suppress(Exception):
                runs.append((inputs, session_of(path).run(None, inputs)))
        model = runs and bl.compile_model(path, "sim:sm_80")
        for inputs, expected in runs:
            for result, wanted in zip(model.run(inputs).values(), expected, strict=True):
                np.testing.assert_allclose(result, wanted, 2e-3, 1e-4, err_msg=case.name, strict=True)
            compared.add(operator)
    assert len(compared) > 120


def test_the_docs_list_the_operators():
    assert sorted(re.findall(r"`([\w.]+)`", DOCS.split("\n\n")[0])) == sorted(bl._core.onnx_operators())
