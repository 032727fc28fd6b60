"""Long reductions with few results, which a GPU takes in parts."""

import pytest
from onnx import TensorProto
from onnx_graphs import Net, check, check_each, kernels_of

# Each takes [2, 16, length]. The counts are of its kernels.
LONG = {
    "across memory": (lambda net, x: net.ReduceMean(net.Reshape(x, [2, -1, 16]), [1]), 150, 2),
    "a maximum of all": (lambda net, x: net.ReduceMax(x), 520, 2),
    "integers": (lambda net, x: net.ReduceSum(net.Cast(net.Mul(x, 9.0), to=TensorProto.INT64), [1, 2]), 1027, 2),
    "a pool of channels": (lambda net, x: net.GlobalAveragePool(net.Conv(x, net.normal(16, 16, 1))), 203, 3),
    "long rows": (lambda net, x: net.Softmax(net.Reshape(x, [2, -1])), 2056, 5),
}


@pytest.mark.parametrize("name", LONG)
def test_a_long_reduction(name, gpu, tmp_path):
    net, (build, length, count) = Net(tmp_path), LONG[name]
    path = net.save(build(net, net.input("x", net.normal(2, 16, 1), [2, 16, "n"])))
    check_each(path, ({"x": net.normal(2, 16, n) - 3} for n in (length, length + 8, length + 5)), gpu)
    assert len(kernels_of(path, "--device", "sim:sm_80", "--dim", f"n={length}")) == count


def test_a_normalization_whose_rows_lie_side_by_side(gpu, tmp_path):
    net = Net(tmp_path)
    x = net.Conv(net.input("x", net.normal(1, 1, 8200)), net.normal(32, 1, 1))
    y = net.InstanceNormalization(x, net.normal(32), net.normal(32))
    check(net.save(net.Conv(y, net.normal(8, 32, 1))), net.inputs, gpu, 1e-4)
