"""A file that changes under a live object gives the old result or an error, and never a mixture or a crash."""

import os
import threading

import bitlathe as bl
import numpy as np
import pytest
from onnx_graphs import Net
from test_tiers import save_layers


def linear(folder, seed, rows, **options):
    net = Net(folder, seed=seed)
    return net.save(net.linear(net.input("x", net.normal(1, 64), ["batch", 64]), 64, rows), **options)


def result(model, batch):
    return next(iter(model.run({"x": np.ones((batch, 64), "f")}).values()))


@pytest.mark.parametrize("rows", [4096, 16], ids=["as large", "smaller"])
@pytest.mark.parametrize("kind", ["onnx", "external data", "saved"])
def test_a_model_whose_file_is_overwritten(kind, rows, tmp_path):
    options = (
        {"save_as_external_data": True, "location": "data", "size_threshold": 0} if kind == "external data" else {}
    )
    (other := tmp_path / "other").mkdir()
    path, newer = linear(tmp_path, 0, 4096, **options), linear(other, 1, rows, **options)
    expected = result(bl.compile_model(path), 1)
    if kind == "saved":
        for each in (path, newer):
            bl.compile_model(each).save(each.with_name("saved"))
    model = bl.load_model(tmp_path / "saved") if kind == "saved" else bl.compile_model(path)
    for file in other.iterdir():
        (tmp_path / file.name).write_bytes(file.read_bytes())
    try:
        np.testing.assert_allclose(result(model, 3), expected.repeat(3, 0), atol=1e-5)
    except bl.Error as error:
        assert kind == "external data" and "has changed" in str(error)


def test_a_checkpoint_that_shrinks_and_grows_while_it_is_loaded(tmp_path):
    path = save_layers(tmp_path / "m.safetensors", 24, 512)
    whole, expected, done = path.read_bytes(), bl.load(path)["layers.9"].dequantize(), threading.Event()

    def rewrite():
        with open(path, "r+b", buffering=0) as file:
            while not done.wait(0.001):
                os.truncate(path, len(whole) // 8)
                file.seek(len(whole) // 8)
                file.write(whole[len(whole) // 8 :])

    (thread := threading.Thread(target=rewrite)).start()
    refusals = 0
    try:
        for _ in range(2000):
            try:
                np.testing.assert_array_equal(bl.load(path)["layers.9"].dequantize(), expected)
            except bl.Error as error:
                assert "m.safetensors" in str(error)
                refusals += "has changed" in str(error)
            if refusals == 10:
                break
    finally:
        done.set()
        thread.join()
    assert refusals == 10
