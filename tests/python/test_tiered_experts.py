from pathlib import Path

import bitlathe as bl
import numpy as np
import pytest
from checkpoint_files import gguf_bytes, gpt_oss, write_folder
from conftest import need
from reference import on, random_x, to_host
from test_experts import routes, stack


def bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1])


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
    with pytest.raises(ValueError, match="'b' cannot be pinned"):
        b.pin()
    a.pin(False), b.set_priority(1)
    bl.experts(np.ones((1, 64), "f"), b, np.arange(6)[None])
    assert (a.tier, b.tier) == ("disk", "device")


def write_own(folder):
    """Only the last expert's zeros are not whole, so alone the others would have another table."""
    codes, scales = np.random.default_rng(0).integers(0, 16, (6, 16, 64), np.uint8), random_x((6, 16, 4), "float16")
    zeros, g_idx = np.full((6, 16, 4), 3.0) + (np.arange(6) == 5)[:, None, None] / 4, np.arange(64) % 4
    w = bl.Weight.from_codes(codes, "uint4", scales, zeros, group_size=16, g_idx=g_idx, global_scale=np.arange(1.0, 7))
    bl.save(folder / "model.safetensors", {"w": w})


def write_gguf(folder):
    blocks = b"".join(np.float16(i).tobytes() + bytes(range(32)) for i in range(6 * 16))
    (folder / "m.gguf").write_bytes(gguf_bytes({"w.weight": (8, (6, 16, 32), blocks)}))


def write_gpt_oss(folder):
    write_folder(folder, *gpt_oss((6, 24, 96))[:2])


@pytest.mark.parametrize("write", [write_own, write_gguf, write_gpt_oss])
def test_an_expert_is_read_again_alone(tmp_path, write):
    write(tmp_path)
    (whole,) = bl.load(tmp_path).values()
    (moving,) = bl.load(tmp_path, memory_limit=whole.nbytes // 4, disk_limit=0).values()
    np.testing.assert_array_equal(moving.dequantize(), whole.dequantize())
    assert moving.tier_counters()["source"]["reads"] == 6

    (path,) = [file for file in tmp_path.iterdir() if file.suffix != ".json"]
    x, ids, before = random_x((1, whole.shape[2]), "float32"), np.array([[1]]), bytes_read()
    y = bl.experts(x, moving, ids)
    assert bytes_read() - before < path.stat().st_size / 3
    np.testing.assert_array_equal(y, bl.experts(x, whole, ids))


def test_a_stack_that_fits_is_an_ordinary_weight(device, tmp_path):
    whole, fitting = loaded(tmp_path, device, stack("nvfp4", (5, 64, 256))[0], 5)  # no expert needs padding
    assert fitting.tier_counters()["device"] == whole.tier_counters()["device"]
    np.testing.assert_array_equal(to_host(fitting.dequantize()), to_host(whole.dequantize()))


def test_a_cuda_graph_is_refused(tmp_path, torch_cuda):
    _, moving = loaded(tmp_path, "cuda", stack()[0], 3)
    x, ids = on("cuda", random_x((1, 256), "float16")), on("cuda", routes(1, 2, 5))
    with pytest.raises(ValueError, match="part of a CUDA graph"), torch_cuda.cuda.graph(torch_cuda.cuda.CUDAGraph()):
        bl.experts(x, moving, ids)
