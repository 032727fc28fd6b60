"""Small ONNX models, and what onnxruntime makes of them."""

import json

import bitlathe as bl
import numpy as np
import onnx
import onnxruntime
from conftest import command
from onnx import helper, numpy_helper


class Net:
    """`net.Relu(x)` adds a node and gives its output's name. An array among the inputs becomes an initializer."""

    def __init__(self, folder, opset=21, seed=0):
        self.path, self.opset, self.rng = folder / "model.onnx", opset, np.random.default_rng(seed)
        self.nodes, self.constants, self.ports, self.inputs = [], [], [], {}

    def normal(self, *shape, scale=1):
        return (self.rng.standard_normal(shape) * scale).astype(np.float32)

    def input(self, name, array, shape=None):
        self.inputs[name] = array
        self.ports.append(
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), shape or array.shape)
        )
        return name

    def named(self, value):
        if isinstance(value, str):
            return value
        array = np.float32(value) if isinstance(value, float) else np.asarray(value)
        self.constants.append(numpy_helper.from_array(np.asarray(array), f"c{len(self.constants)}"))
        return self.constants[-1].name

    def __getattr__(self, operator):
        def add(*inputs, outputs=1, **attributes):
            names = [f"t{len(self.nodes)}.{i}" for i in range(outputs)]
            self.nodes.append(helper.make_node(operator, [*map(self.named, inputs)], names, **attributes))
            return names[0] if outputs == 1 else names

        return add

    def convolved(self, x, channels, filters, size, group=1, **attributes):
        """With a batch normalization."""
        w = self.normal(filters, channels // group, size, size, scale=(group / channels) ** 0.5 / size)
        y = self.Conv(x, w, self.normal(filters), pads=[size // 2] * 4, group=group, **attributes)
        return self.BatchNormalization(y, *(self.normal(filters) for _ in range(3)), self.normal(filters) ** 2 + 1)

    def linear(self, x, columns, rows):
        return self.Add(self.MatMul(x, self.normal(columns, rows, scale=columns**-0.5)), self.normal(rows))

    def save(self, *outputs, **options):
        ports = [onnx.ValueInfoProto(name=name) for name in outputs]
        opsets = [helper.make_opsetid("", self.opset), helper.make_opsetid("com.microsoft", 1)]
        graph = helper.make_graph(self.nodes, "net", self.ports, ports, self.constants)
        onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), self.path, **options)
        return self.path


def parsed(folder, text, opset=21):
    """Saves a graph in ONNX's text form. Functions of the domain `local` may follow it."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "local": 1]>'
    onnx.save(onnx.parser.parse_model(header + text), folder / "model.onnx")
    return folder / "model.onnx"


def session_of(path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level, options.log_severity_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL, 4
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(path, options)


def expected_of(path, inputs):
    return session_of(path).run(None, inputs)


def assert_agrees(results, expected, tolerance=2e-5):
    """The tolerance is a share of each output's largest value."""
    for result, wanted in zip(results.values(), expected, strict=True):
        assert (result.dtype, result.shape) == (wanted.dtype, wanted.shape)
        np.testing.assert_allclose(result, wanted, rtol=0, atol=tolerance * np.abs(wanted).max(initial=0))


def check(path, inputs, device="cpu", tolerance=2e-5, **options):
    assert_agrees(bl.compile_model(path, device, **options).run(inputs), expected_of(path, inputs), tolerance)


def check_each(path, runs, device="sim:sm_80", tolerance=2e-5):
    """One model takes all of the inputs in turn, so later ones meet the plans of earlier ones."""
    model, session = bl.compile_model(path, device), session_of(path)
    for inputs in runs:
        print({name: array.shape if array.size > 4 else array for name, array in inputs.items()})  # shown on failure
        assert_agrees(model.run(inputs), session.run(None, inputs), tolerance)


def kernels_of(path, *words):
    done = command("run", path, "--explain", "--json", "--runs", "1", *words)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)["kernels"]
