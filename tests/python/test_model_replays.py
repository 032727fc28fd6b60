"""A GPU's graphs, as the sizes and the addresses of their kernels change between runs."""

import bitlathe as bl
import numpy as np
import pytest
from onnx_graphs import Net, assert_agrees, parsed, session_of


def layers(net, count=6):
    """Enough kernels for several graphs. The library's matmul picks others for other numbers of rows."""
    x = net.input("x", net.normal(1, 64), ["rows", 64])
    for _ in range(count):
        x = net.LayerNormalization(net.Add(x, net.linear(x, 64, 64)), net.normal(64))
    return net.save(x)


def placed(array, device):
    return pytest.importorskip("torch").from_numpy(array).cuda() if device == "cuda" else array


def on_host(results):
    return {name: y if isinstance(y, np.ndarray) else y.cpu().numpy() for name, y in results.items()}


@pytest.mark.parametrize("weights", [None, "int8"])
def test_runs_that_are_queued_keep_their_own_sizes_and_arrays(weights, gpu, tmp_path):
    net = Net(tmp_path)
    model, session = bl.compile_model(layers(net), gpu, weights), session_of(net.path)
    lengths = [20, 17, 17, 32, 3, 25, 8, 5, 25, 18] + (net.rng.integers(2, 300, 200).tolist() if gpu == "cuda" else [])
    runs = [net.normal(rows, 64) for rows in lengths]
    arrays = [placed(x, gpu) for x in runs]
    results = [model.run({"x": x}, wait=False) for x in arrays]
    model.wait()
    for x, result in zip(runs, results, strict=True):
        assert_agrees(on_host(result), session.run(None, {"x": x}), 5e-2 if weights else 2e-5)


def test_a_copy_that_only_some_runs_skip(gpu, tmp_path):
    text = "g (float[n, 8] past, float[1, 8] new) => (present) { present = Concat<axis = 0>(past, new) }"
    model, rng = bl.compile_model(parsed(tmp_path, text), gpu), np.random.default_rng(0)
    for length, is_in_place in zip(rng.integers(9, 16, 24), rng.random(24) < 0.5, strict=True):
        rows = rng.standard_normal((length + 1, 8), np.float32)
        cache, other = (placed(aligned(np.vstack([start, np.zeros((1, 8))])), gpu) for start in (rows[:-1], -rows[1:]))
        inputs = {"past": cache[:-1], "new": placed(rows[-1:], gpu)}
        assert_agrees(on_host(model.run(inputs, {"present": cache if is_in_place else other})), [rows], 0)


def aligned(array):
    """So that the simulator too uses it where it is."""
    room = np.zeros(array.size + 8, np.float32)
    result = room[-room.ctypes.data % 32 // 4 :][: array.size].reshape(array.shape)
    result[...] = array
    return result
