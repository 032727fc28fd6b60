import bitlathe as bl
import numpy as np
import pytest
from conftest import need
from reference import on, random_x, to_host
from test_experts import routes, stack


def loaded(folder, device, w, experts, **limits):
    """With room for so many experts, two of them on their way."""
    bl.save(path := folder / "stack.safetensors", {"w": w})
    whole = bl.load(path, device)["w"]
    return whole, bl.load(path, device, memory_limit=whole.nbytes * experts // w.shape[0], **limits)["w"]


@pytest.mark.parametrize(
    ("name", "dtype", "tokens", "shape"),
    [
        ("int4", "float16", 1, (5, 40, 256)),
        ("nvfp4", "bfloat16", 21, (5, 40, 144)),
        ("nf4", "float32", 6, (4, 20, 128)),
    ],
)
def test_the_same_bits(device, tmp_path, name, dtype, tokens, shape):
    whole, moving = loaded(tmp_path, device, stack(name, shape)[0], 3)
    assert sum(tier["weights"] for tier in moving.tier_counters().values()) == shape[0] and moving.tier != "device"
    ids, bias = on(device, routes(tokens, 2, shape[0])), on(device, random_x(shape[:2], dtype, 1))
    for x, factors in [
        ((tokens, shape[2]), None),
        ((tokens, 2, shape[2]), on(device, random_x((tokens, 2), "float32"))),
    ]:
        results = [bl.experts(on(device, random_x(x, dtype)), w, ids, factors, bias=bias) for w in (whole, moving)]
        np.testing.assert_array_equal(*map(to_host, results))
    np.testing.assert_array_equal(to_host(moving.dequantize()), to_host(whole.dequantize()))


@pytest.mark.parametrize("tokens", [2, 9, 150])
def test_each_plan_of_a_real_gpu(tmp_path, tokens):
    whole, moving = loaded(tmp_path, need("cuda"), stack("uint4", (5, 72, 1024))[0], 3)
    x, ids = on("cuda", random_x((tokens, 1024), "float16")), on("cuda", routes(tokens, 2, 5))
    for plan in bl._core.plans(whole._handle, 2 * tokens, "float16", False):
        results = [on("cuda", np.full((tokens, 2, 72), np.nan, np.float16)) for _ in range(2)]
        for w, y in zip((whole, moving), results, strict=True):
            given = [bl._arrays.borrow("", array) for array in (x, ids, y)]
            bl._core.experts(given[0], w._handle, *given[1:], None, None, None, 0, plan, False)
        np.testing.assert_array_equal(*map(to_host, results), err_msg=str(plan))


@pytest.mark.parametrize("where", ["cpu", "cuda"])
def test_hot_experts_stay_and_only_chosen_ones_are_read(tmp_path, where):
    whole, moving = loaded(tmp_path, need(where), stack(shape=(16, 64, 256))[0], 5, host_limit=0)
    x, ids = on(where, random_x((1, 256), "float16")), on(where, np.array([[1, 2, 8]]))
    with bl.record(where) as commands:
        y = bl.experts(x, moving, ids)

    def reads_in(calls):
        before = moving.tier_counters()["disk"]["reads"]
        assert all(commands.submit().wait() for _ in range(calls))
        np.testing.assert_array_equal(to_host(y), to_host(bl.experts(x, whole, ids)))
        return moving.tier_counters()["disk"]["reads"] - before

    assert 1 <= reads_in(1) <= 3
    reads_in(10)
    assert reads_in(10) == 0
    ids[0] = on(where, np.array([3, 9, 15]))
    assert reads_in(60) > 0 and reads_in(10) == 0
    with pytest.raises(ValueError, match=r"expert_ids\[0, 1\] is 16"):
        bl.experts(x, moving, on(where, np.array([[0, 16]])))


def test_all_else_that_a_stack_does(tmp_path):
    w = stack("nvfp4", (6, 40, 64))[0]
    bl.save(path := tmp_path / "two.safetensors", {"a": w, "b": w})
    a, b = bl.load(path, memory_limit=w.nbytes * 3 // 2).values()
    bl.save(tmp_path / "again.safetensors", {"a": a, "b": b})
    assert (tmp_path / "again.safetensors").read_bytes() == path.read_bytes() and a.nbytes == w.nbytes
    np.testing.assert_array_equal(a.shard(0, 1, 2).dequantize(), w.dequantize()[3:])
    a.pin()
    assert (a.tier, b.tier) == ("device", "disk")
    with pytest.raises(ValueError, match="cannot be pinned with the rest of its stack"):
        b.pin()
    a.pin(False), b.set_priority(1)
    bl.experts(np.ones((1, 64), "f"), b, np.arange(6)[None])
    assert (a.tier, b.tier) == ("disk", "device")


@pytest.mark.parametrize(("disk", "memory", "blocks"), [(0, 1, 2), (1, 0.5, 12)])
def test_experts_that_are_read_again_from_their_source(tmp_path, disk, memory, blocks):
    """Padding makes these so much larger than in the file that a disk_limit of the file's size is short."""
    w = stack("int4", (6, 3, 32))[0]
    bl.save(path := tmp_path / "two.safetensors", {"a": w, "b": w})
    weights = bl.load(path, memory_limit=memory * w.nbytes, disk_limit=disk * path.stat().st_size)
    for each in weights.values():
        np.testing.assert_array_equal(each.dequantize(), w.dequantize())
    counters = each.tier_counters()
    assert counters["source"]["reads"] and sum(tier["weights"] for tier in counters.values()) == blocks


def test_a_cuda_graph_is_refused(tmp_path, torch_cuda):
    _, moving = loaded(tmp_path, "cuda", stack()[0], 3)
    x, ids = on("cuda", random_x((1, 256), "float16")), on("cuda", routes(1, 2, 5))
    with pytest.raises(ValueError, match="part of a CUDA graph"), torch_cuda.cuda.graph(torch_cuda.cuda.CUDAGraph()):
        bl.experts(x, moving, ids)
