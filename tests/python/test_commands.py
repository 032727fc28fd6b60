import gc
import json
import weakref

import bitlathe as bl
import bitlathe.lang as T
import numpy as np
import pytest
from conftest import need, python
from hypothesis import given
from hypothesis import strategies as st
from onnx_graphs import Net
from reference import on, random_x, to_host


@pytest.fixture(params=["cpu", "sim:sm_90", "opencl", "cuda"])
def place(request):
    return need(request.param)


@bl.kernel
def shift(x: T.Tensor[T.float16, 2], y: T.Tensor[T.float16, 2], by: T.float32) -> None:
    assert x.shape == y.shape
    with T.grid(len(x), threads=1) as row:
        for column in range(x.shape[1]):
            assert x[row, column] < 1000
            y[row, column] = T.cast(x[row, column] + by, T.float16)


def weight(seed=0, shape=(64, 64), device="cpu"):
    return bl.quantize(np.random.default_rng(seed).standard_normal(shape, np.float32) / 8, "int4").to(device)


def halves(seed, shape=(2, 64)):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float16)


def test_a_list_runs_when_submitted_on_what_its_arrays_hold_then(place):
    w, stack, bias = weight(0, device=place), weight(1, (3, 32, 64), place), on(place, halves(2, 64))
    ids = on(place, np.array([[0, 2], [1, 0]], np.int32))

    def calls(x, middle):
        shift(bl.matmul(x, w, bias), middle, 0.5, device=place)
        return bl.experts(middle, stack, ids)

    x, middle = on(place, halves(3)), on(place, np.zeros((2, 64), np.float16))
    with bl.record(place) as commands:
        y = calls(x, middle)
    assert len(commands) == 3 and not to_host(middle).any()
    for seed in (4, 5):
        x[...] = on(place, halves(seed))
        assert commands.submit().wait()
        np.testing.assert_array_equal(to_host(y), to_host(calls(x, on(place, halves(0)))))


def test_bindings_replace_arrays_and_their_views_for_one_submission(place):
    w, x, y = weight(device=place), on(place, halves(0)), on(place, np.zeros((2, 64), np.float16))
    with bl.record(place) as commands:
        for row in range(2):
            bl.matmul(x[row], w, out=y[row])
    others = [(on(place, halves(seed)), on(place, halves(9))) for seed in (1, 2, 3)]
    events = [commands.submit(bind=[(x, a), (y, b)]) for a, b in others * 2]
    assert all(event.wait() for event in events) and not to_host(y).any()
    for a, b in others:
        np.testing.assert_array_equal(to_host(b), [to_host(bl.matmul(row, w)) for row in a])


def test_a_model_and_an_einsum(tmp_path, place):
    net = Net(tmp_path)
    name = net.Relu(net.MatMul(net.input("x", net.normal(4, 128)), net.normal(128, 64)))
    model, w = bl.compile_model(net.save(name), place, weights="int4"), weight(device=place)

    def calls(x):
        return bl.einsum("mk,nk->mn", model.run({"x": x})[name], w)

    x, other = on(place, random_x((4, 128), "float32")), on(place, np.ones((4, 128), np.float32))
    with bl.record(place) as commands:
        y = calls(x)
    for given_x in (x, other):
        event, expected = commands.submit(bind=[(x, given_x)]), to_host(calls(given_x))
        event.wait()
        np.testing.assert_array_equal(to_host(y), expected)


@pytest.mark.parametrize("where", ["cpu", "cuda"])
@given(
    st.lists(st.tuples(st.integers(0, 2), st.lists(st.tuples(st.integers(0, 9), st.integers(0, 9)))), max_size=4),
)
def test_overlapping_rows_come_out_as_in_order(where, lists):
    w = weight(device=need(where))
    rows, expected, events = on(where, halves(0, (11, 64))), on(where, halves(0, (11, 64))), []
    for priority, moves in lists:
        with bl.record(where) as commands:
            for source, target in moves:
                bl.matmul(rows[source : source + 2], w, out=rows[target : target + 2])
        events.append(commands.submit(priority))
        for source, target in moves:
            bl.matmul(expected[source : source + 2], w, out=expected[target : target + 2])
    assert all(event.wait() for event in events)
    np.testing.assert_array_equal(to_host(rows), to_host(expected))


def test_a_paused_matmul_gives_the_same_bits():
    w, x, small = weight(0, (1024, 1024)), halves(0, (256, 1024)), halves(1, (1, 1024))
    with bl.record() as batch:
        y = bl.matmul(x, w)
    with bl.record() as urgent:
        z = bl.matmul(small, w)
    event = batch.submit()
    while urgent.submit(priority=1).wait() and not event.done():
        pass
    np.testing.assert_array_equal(y, bl.matmul(x, w))
    np.testing.assert_array_equal(z, bl.matmul(small, w))


def test_a_submission_keeps_all_that_it_needs():
    y = np.zeros((64, 512), np.float16)
    with bl.record() as commands:
        bl.matmul(bl.matmul(halves(0, y.shape), weight(0, (512, 512))), weight(1, (512, 512)), out=y)
    event = commands.submit()
    del commands
    gc.collect()
    expected = bl.matmul(bl.matmul(halves(0, y.shape), weight(0, (512, 512))), weight(1, (512, 512)))
    event.wait()
    np.testing.assert_array_equal(y, expected)


def test_a_failure_reaches_those_after_it_and_the_queue_lives_on():
    x, y, z = np.full((2, 64), 2000, np.float16), halves(0), np.zeros((2, 64), np.float16)
    with bl.record() as first:
        shift(x, y, 1.0)
    with bl.record() as second:
        shift(y, z, 1.0)
    failed = first.submit()
    for event in (second.submit(after=failed), failed):
        with pytest.raises(ValueError, match="< 1000"):
            event.wait()
    assert not z.any()
    x[...] = 1
    late = second.submit(deadline_ms=0, after=[first.submit()])
    assert late.wait(timeout=60) and (z == 3).all() and late.missed_deadline and late.elapsed_ms > 0
    assert not second.submit(deadline_ms=1e6).missed_deadline


def test_a_layer_of_pytorch_s():
    torch = pytest.importorskip("torch")
    layer, x = bl.nn.Linear(weight(), torch.ones(64)), torch.ones(2, 64)
    expected = layer(x)
    with bl.record() as commands:
        y = layer(x)
        with torch.autocast("cpu"), pytest.raises(ValueError, match="autocast would copy it"):
            layer(x)
    assert commands.submit().wait() and torch.equal(y, expected)
    layer.half()
    with pytest.raises(ValueError, match="bias has moved"):
        commands.submit()


def test_waiting_lets_go_of_the_arrays():
    x = halves(0)
    with bl.record() as commands:
        bl.matmul(x, weight())
    [commands.submit() for _ in range(3)][-1].wait()
    watcher = weakref.ref(x)
    del x, commands
    assert watcher() is None


def test_mistakes():
    w, x, y = weight(), halves(0), halves(1)
    with bl.record() as commands:
        bl.matmul(x, w, out=y)
        for words, call in [
            ("K = 3", lambda: bl.matmul(x[:, :3], w)),
            ("x.shape == y.shape", lambda: shift(x, y[:1], 1.0)),
            ("this recording is for cpu", lambda: shift(x, y, 1.0, device="sim:sm_90")),
            ("bytes are swapped", lambda: bl.matmul(x.astype(">f2"), w)),
            ("recording for cpu already", bl.record().__enter__),
            ("block has ended", commands.submit),
        ]:
            with pytest.raises(bl.Error, match=words):
                call()
    for words, options in [
        ("must be 0 or more", {"deadline_ms": float("nan")}),
        ("must be a number", {"deadline_ms": "soon"}),
        ("32 bits", {"priority": 2**40}),
        ("must be an event", {"after": [1]}),
        ("list of pairs", {"bind": (x, y)}),
        ("with float32", {"bind": [(x, x.astype("f"))]}),
        ("only a part", {"bind": [(x[0], y[0])]}),
        ("no recorded call uses", {"bind": [(x.copy(), x)]}),
        ("a second time", {"bind": [(x, x.copy()), (x, x.copy())]}),
        ("read-only", {"bind": [(y, np.broadcast_to(x, x.shape))]}),
    ]:
        with pytest.raises(bl.Error, match=words):
            commands.submit(**options)
    with pytest.raises(KeyError), bl.record():
        raise KeyError
    assert len(commands) == 1 and commands.submit().wait()
    np.testing.assert_array_equal(y, bl.matmul(x, w))


def test_the_timeline(tmp_path):
    with bl.record() as commands:
        bl.matmul(halves(0), weight())
    with bl.trace(tmp_path / "trace.json"):
        commands.submit().wait()
    track, span = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert (span["ph"], span["name"], track["args"]["name"]) == ("X", "matmul 2 x [64, 64]", "cpu queue")
    assert span["dur"] > 0 and span["tid"] == track["tid"]
    with pytest.raises(OSError, match="cannot write"), bl.trace(tmp_path / "absent/trace.json"):
        pytest.fail("the block must not run")


def test_a_forked_child_has_its_own_queue_and_exit_waits():
    done = python("""
        import os, bitlathe as bl, numpy as np
        with bl.record() as commands:
            y = bl.matmul(np.ones((200, 512), "f"), bl.quantize(np.ones((512, 512), "f"), "int4"))
        commands.submit().wait()
        if os.fork() == 0:
            y[...] = 0
            os._exit(0 if commands.submit().wait(60) and abs(y - 512).max() < 1 else 1)
        print(os.wait()[1])
        for _ in range(20):
            commands.submit()
    """)
    assert (done.stdout, done.returncode) == ("0\n", 0), done.stderr
