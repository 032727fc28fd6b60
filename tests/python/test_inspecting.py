"""`kernel.compile`, and pictures of layouts."""

import json
from xml.etree import ElementTree

import bitlathe as bl
import bitlathe.lang as T
import numpy as np
import pytest
from conftest import command
from kernel_text import kernel_source

SVG = "{http://www.w3.org/2000/svg}"


@bl.kernel
def reverse(x: T.Tensor[T.any, 1], bias: T.Tensor[T.float32, 1], width: T.const = 64):
    with T.grid(1, threads=width):
        line = T.shared(width, x.dtype)
        for i in range(T.thread_index(), width, T.block_size()):
            line[i] = x[i] if bias is None else x[i] + bias[i]
        T.barrier()
        for i in range(T.thread_index(), width, T.block_size()):
            x[i] = line[width - 1 - i]


@bl.kernel
def crowded(x: T.Tensor[T.float32, 1]):
    with T.grid(1, threads=1024):
        values = [x[T.thread_index() + 1024 * i] for i in T.unroll(100)]
        T.barrier()
        for i in T.unroll(100):
            x[T.thread_index() + 1024 * i] = values[99 - i]


def test_figures_for_cuda_come_from_the_cache_too(tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("BITLATHE_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("BITLATHE_LOG", "1")
    x = np.zeros(128, np.float16)
    first = reverse.compile(x, None, width=128, target="cuda:sm_90")
    assert f"Used {first.registers} registers" in capfd.readouterr().err
    assert (first.threads, first.shared_bytes, first.spilled_bytes) == (128, 256, 0)
    assert "__global__" in first.source and "reverse" in first.ir
    assert reverse.compile(x, None, 128, target="cuda:sm_90") == first and "NVRTC took" not in capfd.readouterr().err


def test_spills_are_counted():
    compiled = crowded.compile(np.zeros(1, np.float32), target="cuda:sm_80")
    assert compiled.registers <= 64 and compiled.spilled_bytes >= 4 * (100 - 64)


@pytest.mark.parametrize("target", [None, "cpu:neon"])
def test_compiling_for_a_cpu_runs_nothing(target):
    x = np.arange(64, dtype=np.float32)
    compiled = reverse.compile(x, x, target=target)
    assert compiled.registers is compiled.spilled_bytes is None and "reverse_kernel" in compiled.source and x[0] == 0


def test_an_unknown_target_is_refused():
    with pytest.raises(ValueError, match="there is no target 'cuda'"):
        reverse.compile(np.zeros(64), None, target="cuda")


def test_the_command_gives_the_figures_of_a_binary(tmp_path):
    (tmp_path / "k.py").write_text(kernel_source("x[0] = 1"))
    words = ("compile", tmp_path / "k.py", "--json", "--emit", "binary", "-o", tmp_path / "k", "--target")
    gpu, cpu = (json.loads(command(*words, target).stdout) for target in ("cuda:sm_90", "cpu:scalar"))
    assert gpu["registers"] > 0 and (gpu["spilled_bytes"], gpu["threads"], gpu["shared_bytes"]) == (0, 64, 0)
    assert cpu["registers"] is cpu["spilled_bytes"] is None


def cells(layout):
    """The lines of each cell, row by row."""
    groups = ElementTree.fromstring(layout.svg()).findall(f"{SVG}g/{SVG}g")
    return [" ".join(group.itertext()) for group in groups]


def test_a_picture_has_each_input_at_its_output():
    layout = T.layout(row=2, column=2, lane=[(1, 1)], element=[(0, 1)])
    assert cells(layout) == ["0,0", "0,1", "1,1", "1,0"] and layout._repr_svg_() == layout.svg()
    assert cells(layout.inverse()) == ["0,0", "0,1", "1,1", "1,0"]
    assert cells(layout.compose(layout.inverse())) == ["0,0", "0,1", "1,0", "1,1"]
    assert cells(layout.repeat("lane", "row", 3))[-4:] == ["4,0", "4,1", "5,1", "5,0"]


def test_pictures_of_layouts_that_are_not_one_to_one():
    assert cells(T.layout(offset=4, lane=[2, 0])) == ["0 2", "", "1 3", ""]
    assert cells(T.layout(offset=1, lane=[0, 0, 0])) == ["0 1 2 +5"]
    assert cells(T.layout(lane=[()])) == ["0 1"]
    assert cells(T.layout(a=2, b=2, c=2, i=[(1, 0, 1)])) == ["0", "", "", "", "", "1", "", ""]
    assert cells(T.layout(offset=16, i=[1, 2, 4, 8]).repeat("i", "offset", 3)) == [*map(str, range(48)), *[""] * 16]


def test_names_stay_text():
    name = '</text><script>&"é'
    root = ElementTree.fromstring(T.layout(row=1).repeat(name, "row", 2).svg())
    assert name in "".join(root.itertext()) and not root.findall(f".//{SVG}script")


@pytest.mark.parametrize(
    ("symbol", "message"),
    [
        (T.layout(row=512, column=256), "1 to 65536 cells"),
        (T.layout(row=1, lane=[0] * 21), "at most 1048576 input positions"),
        (T.layout(row=3), "no power of two"),
        (T.float32, "only a layout can be drawn"),
    ],
    ids=range(4),
)
def test_what_cannot_be_drawn(symbol, message):
    assert symbol._repr_svg_() is None
    with pytest.raises(bl.Error, match=message):
        symbol.svg()
