import json
import os
import subprocess
import sys

import bitlathe as bl
import bitlathe.lang as T
import numpy as np
import pytest
from conftest import command

SCRIPT = """
import bitlathe as bl
import bitlathe.lang as T
import numpy as np

@bl.autotune([{{"tile": 8}}, {{"tile": 32}}])
@bl.kernel
def fill(y: T.Tensor[T.any, 1], tile: T.const, value: T.const = {value}):
    with T.grid(T.cdiv(len(y), tile)) as block:
        for i in range(block * tile, min((block + 1) * tile, len(y))):
            y[i] = value

if __name__ == "__main__":
    {call}
    print(fill.chosen)
"""


@bl.kernel
def accumulate(x: T.Tensor[T.float32, 1], y: T.Tensor[T.float32, 1], tile: T.const, threads: T.const = 1):
    assert tile < 100
    assert len(y) % tile == 0
    with T.grid(1, threads=threads):
        if T.thread_index() == 0:
            for i in range(len(y)):
                y[i] += x[i]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("BITLATHE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def ones(count):
    return np.ones(count, np.float32)


@pytest.mark.parametrize(
    ("x", "y"),
    [(np.s_[:8], np.s_[8:16]), (np.s_[:16:2], np.s_[31:7:-3]), (np.s_[:8], np.s_[1:9]), (np.s_[:8], np.s_[:8])],
)
def test_tuning_leaves_arrays_as_one_call_does(x, y, cache):
    got, expected = np.arange(32, dtype=np.float32), np.arange(32, dtype=np.float32)
    bl.autotune(tile=[2, 4])(accumulate)(got[x], got[y])
    accumulate(expected[x], expected[y], 2)
    assert np.array_equal(got, expected) and len(list(cache.glob("*.tuning"))) == 1


def test_every_timed_run_reads_the_callers_values():
    @bl.autotune(value=[7, 7.0])
    @bl.kernel
    def append(count: T.Tensor[T.int64, 1], items: T.Tensor[T.int64, 1], value: T.const):
        with T.grid(1):
            items[count[0]] = value
            count[0] += 1 << 50  # a second run would store far outside the process

    count, items = np.zeros(1, np.int64), np.zeros(1, np.int64)
    append(count, items)
    assert (count[0], items[0]) == (1 << 50, 7)


def test_tuning_on_a_gpu_and_under_capture(torch_cuda):
    torch, tuned = torch_cuda, bl.autotune(tile=[2, 4])(accumulate)
    x, y = torch.ones(16, device="cuda"), torch.ones(16, device="cuda")
    tuned(x, y)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        tuned(x, y)
        with pytest.raises(ValueError, match="cannot be tuned while a CUDA graph"):
            tuned(x[:4], y[:4])
    graph.replay()
    assert y.tolist() == [3] * 16


@pytest.mark.parametrize("device", ["cpu", "sim:sm_80"])
def test_candidates_that_fail_are_passed_over(device):
    tuned, y = bl.autotune(tile=[128, 5, 4])(accumulate), ones(8)
    assert tuned.chosen is None
    tuned(ones(8), y, device=device)
    assert tuned.chosen == {"tile": 4} and y.tolist() == [2] * 8
    tuned(ones(5), y[:5], device=device)  # shares the ranking of 8
    assert tuned.chosen == {"tile": 5} and y.tolist() == [3] * 5 + [2] * 3


@pytest.mark.parametrize("device", ["cpu", "sim:sm_80"])
def test_if_all_fail_the_error_has_each_cause(device, cache):
    with pytest.raises(ValueError, match="no candidate of accumulate") as caught:
        bl.autotune(tile=[128, 256, 5])(accumulate)(ones(8), ones(8), device=device)
    for part in ("with tile=128; tile=256:", "this assertion fails", "with tile=5:", "y.shape = (8)"):
        assert part in str(caught.value)
    assert not list(cache.glob("*.tuning"))


def test_a_read_only_array_is_refused():
    with pytest.raises(ValueError, match="y is read-only"):
        bl.autotune(tile=[2, 4])(accumulate)(ones(8), np.broadcast_to(ones(1), 8))


def test_a_given_constant_is_not_tuned(cache):
    tuned = bl.autotune(tile=[2, 4])(accumulate)
    tuned(ones(8), ones(8), 8)
    assert tuned.chosen == {"tile": 8} and not list(cache.glob("*.tuning"))


def test_the_simulator_runs_the_first_and_stores_nothing(cache):
    tuned = bl.autotune([{"tile": 3}, {"tile": 2}], threads=[32, 64])(accumulate)
    tuned(ones(8), ones(8), device="sim:sm_90")
    assert tuned.chosen == {"tile": 2, "threads": 32} and not cache.exists()
    assert tuned.compile(ones(8), ones(8), target="cuda:sm_90").threads == 32
    assert tuned.compile(ones(8), ones(8), 4, threads=96, target="cuda:sm_90").threads == 96


def test_a_fault_in_the_simulator_is_not_passed_over():
    with pytest.raises(bl.errors.SimulationError, match="^(?!no candidate)"):
        bl.autotune(tile=[2, 4])(accumulate)(ones(4), ones(8), device="sim:sm_80")


def test_what_makes_another_process_tune(tmp_path, cache):
    def tunes(call="fill(np.zeros(100, np.float32))", value=1):
        (tmp_path / "script.py").write_text(SCRIPT.format(call=call, value=value))
        words, environment = [sys.executable, tmp_path / "script.py"], os.environ | {"BITLATHE_LOG": "1"}
        done = subprocess.run(words, capture_output=True, text=True, env=environment, check=True)
        return "tuning fill with" in done.stderr, done.stdout

    tuned, chosen = tunes()
    assert tuned and tunes() == tunes("fill(np.zeros(128, np.float32))") == (False, chosen)
    next(cache.glob("*.tuning")).write_text("damaged")
    assert tunes()[0] and not tunes()[0]
    assert tunes("fill(np.zeros(129, np.float32))")[0]
    assert tunes("fill(np.zeros(100, np.int32))")[0]
    assert tunes("fill(np.zeros(100, np.float32), value=2)")[0]
    assert tunes(value=3)[0]


def test_the_command_passes_over_the_decorator(tmp_path):
    (path := tmp_path / "fill.py").write_text(SCRIPT.format(call="pass", value=1))
    done = command("compile", path, "--target", "cpu:scalar", "--json", "-D", "tile=8", "-D", "y.dtype=int8")
    assert json.loads(done.stdout)["kernel"] == "fill"


def test_candidates_may_be_any_python_and_hold_dtypes():
    listed = [{"dtype": dtype} for dtype in (np.int8, T.int16)]

    @bl.autotune(
        listed,
    )
    @bl.kernel
    def size(y: T.Tensor[T.float32, 1], dtype: T.const):
        with T.grid(1):
            y[0] = dtype.size

    size(y := ones(1), device="sim:sm_80")
    assert y[0] == 1 and repr(size.chosen["dtype"]) == repr(T.int8)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: bl.autotune(tile=[]), "tile has no values"),
        (lambda: bl.autotune([]), "no candidates"),
        (lambda: bl.autotune(tile=4), "a list of values for tile, not int"),
        (lambda: bl.autotune(tile=[[4]]), "tile must be a number"),
        (lambda: bl.autotune([4]), "a dict of constants"),
        (lambda: bl.autotune(accumulate), "a list of candidates, not Kernel"),
        (lambda: bl.autotune([{"tile": 2}], tile=[4]), "cannot also have a list"),
        (lambda: bl.autotune(a=range(100), b=range(100)), "10000 candidates"),
        (lambda: bl.autotune(tile=[2])(ones), "right above @bl.kernel"),
        (lambda: bl.autotune([{"tile": 2}, {"tiles": 4}])(accumulate)(ones(8), ones(8)), "no constant 'tiles'"),
    ],
)
def test_mistakes(make, message):
    with pytest.raises(bl.Error, match=message):
        make()
