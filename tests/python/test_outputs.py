"""A command replaces only an empty file or an earlier output of its kind. A call never replaces its source, or the
target of a link."""

import json
import os
import signal
import subprocess
import time

import bitlathe as bl
import numpy as np
import pytest
from conftest import COMMAND, command
from onnx_graphs import Net
from reference import random_x
from test_bundles import LINEAR

WRITERS = ["run", "compile", "compile --emit=ir", "compile --emit=binary", "quantize", "bundle create"]


@pytest.fixture
def folder(tmp_path):
    net = Net(tmp_path)
    net.save(net.linear(net.input("x", net.normal(1, 64)), 64, 64), save_as_external_data=True, location="data")
    bl.save(tmp_path / "floats.safetensors", {"up.weight": random_x((64, 128), "float32")})
    return tmp_path


def write(name, folder, output, *more, **environment):
    rest = {"run": [folder / "model.onnx", "--runs=1"], "quantize": [folder / "floats.safetensors"]}
    rest = rest.get(name, [LINEAR, "--target=cpu:scalar"])
    return command(*name.split(), *rest, f"--output={output}", *more, **environment)


@pytest.mark.parametrize("name", WRITERS)
def test_what_a_command_replaces(name, folder):
    output = folder / "out.safetensors"
    command("bundle", "keygen", "-o", folder / "key")
    bl.save(folder / "weights", {"w": bl.quantize(np.ones((16, 32)), "int4")})
    for precious in ("key", "floats.safetensors", "weights", "model.onnx", "data", bl._core.__file__):
        output.write_bytes(before := (folder / precious).read_bytes())
        done = write(name, folder, output)
        assert done.returncode == 1 and "--force" in done.stderr and output.read_bytes() == before, precious
    assert write(name, folder, output, "--force").returncode == 0
    assert write(name, folder, output).returncode == 0
    output.write_bytes(b"")
    assert write(name, folder, output).returncode == 0 and output.stat().st_size > 0


@pytest.mark.parametrize(
    ("name", "source"), [("run", "data"), ("run", "model.onnx"), ("quantize", "floats.safetensors")]
)
def test_not_even_force_replaces_a_source(name, source, folder):
    before = (folder / source).read_bytes()
    assert write(name, folder, folder / source, "--force").returncode == 1 and (folder / source).read_bytes() == before


@pytest.mark.parametrize("source", ["model.onnx", "data"])
def test_a_model_is_not_saved_over_its_source(source, folder):
    before = (folder / source).read_bytes()
    with pytest.raises(ValueError, match="would replace"):
        bl.compile_model(folder / "model.onnx").save(folder / source)
    assert (folder / source).read_bytes() == before


def test_a_link_is_replaced_and_its_target_kept(folder):
    before = (target := folder / "floats.safetensors").read_bytes()
    for i, save in enumerate(
        [lambda path: bl.save(path, {"a": np.ones(3)}), bl.compile_model(folder / "model.onnx").save]
    ):
        (link := folder / f"link{i}").symlink_to(target)
        save(link)
        assert target.read_bytes() == before != link.read_bytes()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_command_leaves_nothing(number, tmp_path):
    bl.save(
        source := tmp_path / "floats.safetensors", {f"{i}.weight": random_x((2048, 2048), "float16") for i in range(8)}
    )
    process = subprocess.Popen([COMMAND, "quantize", source, "-o", tmp_path / "out.safetensors", "--format=nf4"])
    descriptors = f"/proc/{process.pid}/fd"

    def is_writing():
        targets = (os.path.realpath(f"{descriptors}/{name}") for name in os.listdir(descriptors))
        return any(target.startswith(str(tmp_path)) and target != str(source) for target in targets)

    while process.poll() is None and not is_writing():
        time.sleep(0.001)
    process.send_signal(number)
    assert process.wait() == -number and list(tmp_path.iterdir()) == [source]


def test_numbers_and_paths_as_people_type_them(folder):
    done = write("quantize", folder, "~/q.safetensors", "--group-size", "064", HOME=str(folder))
    assert done.returncode == 0, done.stderr
    (tensor,) = json.loads(command("inspect", folder / "q.safetensors", "--json").stdout)["tensors"]
    assert tensor["group_size"] == 64


def test_a_bundle_does_not_replace_what_its_sources_lead_to(folder):
    before = (folder / "data").read_bytes()
    done = command("bundle", "create", folder / "model.onnx", "--target=cpu:scalar", "-o", folder / "data", "--force")
    assert "would replace the source" in done.stderr and (folder / "data").read_bytes() == before
