"""A GPU's graphs, as the sizes and the addresses of their kernels change between runs."""

import bitlathe as bl
import numpy as np
import pytest
from conftest import python
from onnx_graphs import Net, assert_agrees, expected_of, parsed, session_of
from reference import on, to_host


def layers(net, count=6):
    """Enough kernels for several graphs. The library's matmul picks others for other numbers of rows."""
    x = net.input("x", net.normal(1, 64), ["rows", 64])
    for _ in range(count):
        x = net.LayerNormalization(net.Add(x, net.linear(x, 64, 64)), net.normal(64))
    return net.save(x)


def on_host(results):
    return {name: to_host(y) for name, y in results.items()}


@pytest.mark.parametrize("weights", [None, "int8"])
def test_runs_that_are_queued_keep_their_own_sizes_and_arrays(weights, gpu, tmp_path):
    net = Net(tmp_path)
    model, session = bl.compile_model(layers(net), gpu, weights), session_of(net.path)
    lengths = [20, 17, 17, 32, 3, 25, 8, 5, 25, 18] + (net.rng.integers(2, 300, 200).tolist() if gpu == "cuda" else [])
    runs = [net.normal(rows, 64) for rows in lengths]
    arrays = [on(gpu, x) for x in runs]
    results = [model.run({"x": x}, wait=False) for x in arrays]
    model.wait()
    for x, result in zip(runs, results, strict=True):
        assert_agrees(on_host(result), session.run(None, {"x": x}), 5e-2 if weights else 2e-5)


def test_a_copy_that_only_some_runs_skip(gpu, tmp_path):
    text = "g (float[n, 8] past, float[1, 8] new) => (present) { present = Concat<axis = 0>(past, new) }"
    model, rng = bl.compile_model(parsed(tmp_path, text), gpu), np.random.default_rng(0)
    for length, is_in_place in zip(rng.integers(9, 16, 24), rng.random(24) < 0.5, strict=True):
        rows = rng.standard_normal((length + 1, 8), np.float32)
        cache, other = (on(gpu, aligned(np.vstack([start, np.zeros((1, 8))]))) for start in (rows[:-1], -rows[1:]))
        inputs = {"past": cache[:-1], "new": on(gpu, rows[-1:])}
        assert_agrees(on_host(model.run(inputs, {"present": cache if is_in_place else other})), [rows], 0)


STRIDED = {
    "channels last": lambda room: room.reshape(2, 24, 24, 16).swapaxes(1, 3).swapaxes(2, 3),
    "transposed": lambda room: room.reshape(2, 16, 24, 24).swapaxes(2, 3),
    "every other": lambda room: room.reshape(2, 16, 24, 48)[..., ::2],
}


@pytest.mark.parametrize("name", STRIDED)
def test_large_arrays_with_any_strides(name, gpu, tmp_path):
    net, size = Net(tmp_path), 2 * 16 * 24 * 24 * (1 + (name == "every other"))
    x = net.input("x", net.normal(2, 16, 24, 24))
    y = net.Concat(net.Conv(x, net.normal(8, 16, 1, 1)), net.Slice(net.Softmax(x), [0], [8], [1]), axis=1)
    model, given = bl.compile_model(net.save(y), gpu), aligned(net.normal(size))
    expected = expected_of(net.path, {"x": STRIDED[name](given).copy()})
    strided, out = (STRIDED[name](on(gpu, room)) for room in (given, aligned(np.zeros(size))))
    assert_agrees(on_host(model.run({"x": strided})), expected)
    assert_agrees(on_host(model.run({"x": strided}, {y: out})), expected)


@pytest.mark.parametrize("view", [np.transpose, lambda room: room.reshape(64, 512)[:, :256]], ids=["turned", "pitched"])
def test_the_library_s_matmul_with_strides(view, tmp_path):
    net = Net(tmp_path)
    x, size = net.input("x", net.normal(64, 256)), (256, 64) if view is np.transpose else (2 * 256 * 64,)
    y = net.Add(net.linear(x, 256, 256), x)
    model = bl.compile_model(net.save(y), "sim:sm_80", "int8")
    given, out = (view(aligned(net.normal(*size))) for _ in range(2))
    np.testing.assert_allclose(model.run({"x": given}, {y: out})[y], model.run({"x": given.copy()})[y], atol=1e-5)


def test_a_saved_model_takes_new_strides_with_no_compiler(torch_cuda, tmp_path):
    path = parsed(tmp_path, "g (float[256, 256] x) => (y) { y = Neg(x) }")
    bl.compile_model(path, "cuda").save(tmp_path / "saved")
    script = f"""
        import bitlathe as bl, torch
        model, x = bl.load_model({str(tmp_path / "saved")!r}, "cuda"), torch.randn(256, 256, device="cuda").T
        assert all(torch.equal(model.run({{"x": x}})["y"], -x) for _ in range(3))
    """
    done = python(script, BITLATHE_NVRTC="/nowhere", BITLATHE_CACHE_DIR=str(tmp_path / "cache"))
    assert done.returncode == 0, done.stderr


def aligned(array):
    """So that the simulator too uses it where it is."""
    room = np.zeros(array.size + 8, np.float32)
    result = room[-room.ctypes.data % 32 // 4 :][: array.size].reshape(array.shape)
    result[...] = array
    return result
