import itertools
import json
import os
from concurrent.futures import ThreadPoolExecutor

import bitlathe as bl
import numpy as np
import pytest
from checkpoint_files import WRITERS, gguf_bytes, safetensors_bytes, write_folder
from conftest import need, python
from reference import on, random_x, to_host

COUNT, SIDE = 12, 256


def save_layers(path, count=COUNT, side=SIDE, sparse=False):
    def layer(seed):
        a = np.random.default_rng(seed).standard_normal((side, side), np.float32) / side**0.5
        return bl.quantize(np.where(abs(a) > 2 / side**0.5, a, 0) if sparse else a, "int4")

    bl.save(path, {f"layers.{i}": layer(i) for i in range(count)})
    return path


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_layers(tmp_path_factory.mktemp("tiers") / "model.safetensors")


def through(weights, x):
    for i in range(len(weights)):
        x = bl.matmul(x, weights[f"layers.{i}"])
    return x


def layers_of(path, count, where="cpu"):
    return count * bl.load(path, where)["layers.0"].nbytes


def tiers_of(weights):
    return {w.tier for w in weights.values()}


@pytest.mark.parametrize("where", ["cpu", "opencl", "cuda"])
@pytest.mark.parametrize(
    ("sparse", "limits", "tiers"),
    [
        (False, {"host_limit": "1MB"}, {"pinned"}),
        (False, {"host_limit": 0}, {"disk"}),
        (False, {"host_limit": "80 KiB", "disk_limit": "0.1mb"}, {"pinned", "disk", "source"}),
        (True, {"host_limit": "200kB"}, {"compressed"}),
    ],
)
def test_each_tier_gives_the_same_bits(tmp_path, where, sparse, limits, tiers):
    path = save_layers(tmp_path / "model.safetensors", sparse=sparse)
    whole, x = bl.load(path, need(where)), on(where, random_x((3, SIDE), "float16"))
    limit = sum(w.nbytes for w in whole.values()) // 4
    weights, expected = bl.load(path, where, memory_limit=limit, **limits), to_host(through(whole, x))
    assert tiers_of(weights) == {"device", *tiers}
    with bl.record(where) as commands:
        y = through(weights, x)
    events = [commands.submit() for _ in range(2)]
    with ThreadPoolExecutor(3) as pool:
        for result in pool.map(lambda _: to_host(through(weights, x)), range(4)):
            np.testing.assert_array_equal(result, expected)
    assert all(event.wait() for event in events)
    np.testing.assert_array_equal(to_host(y), expected)
    counters = weights["layers.0"].tier_counters()
    assert counters["device"]["bytes"] <= limit and all(counters[tier]["reads"] for tier in tiers)
    assert sum(counter["weights"] for counter in counters.values()) == COUNT


@pytest.mark.parametrize("where", ["cpu", "cuda"])
def test_the_timeline_shows_each_load_before_its_use(model, tmp_path, where):
    weights = bl.load(model, need(where), memory_limit=layers_of(model, 4, where), host_limit="1MB")
    with bl.trace(tmp_path / "trace.json"):
        to_host(through(weights, on(where, random_x((1, SIDE), "float16"))))
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    tracks = {event["tid"]: event["args"]["name"].split(" ", 1)[1] for event in events if event["ph"] == "M"}
    spans = sorted((e["tid"], e["ts"], e["ts"] + e["dur"], e["name"]) for e in events if e["ph"] == "X")
    assert all(a[0] != b[0] or a[2] <= b[1] + 1e-3 for a, b in itertools.pairwise(spans))
    uses = {name: start for row, start, _, name in spans if tracks[row] == "using weights"}
    loads = {name: end for row, _, end, name in reversed(spans) if tracks[row] == "from pinned"}
    assert sorted(uses, key=uses.get) == [f"layers.{i}" for i in range(COUNT)]
    assert len(loads) == COUNT - 2 and all(end <= uses[name] + 50 for name, end in loads.items())


def test_a_weight_that_does_not_shrink_leaves_room_for_those_that_do(tmp_path):
    sparse = bl.load(save_layers(path := tmp_path / "model.safetensors", sparse=True))
    bl.save(path, sparse | {"a": bl.quantize(random_x((SIDE, SIDE), "float32"), "int4")})
    weights = bl.load(path, memory_limit=layers_of(path, 2), host_limit=layers_of(path, 6))
    assert (weights.pop("a").tier, tiers_of(weights)) == ("pinned", {"compressed"})


@pytest.mark.parametrize("slots", [1, 2])
def test_urgent_work_pauses_a_kernel_and_always_finds_a_slot(tmp_path, slots):
    path = save_layers(tmp_path / "model.safetensors", 3, 1024)
    weights, whole = bl.load(path, memory_limit=layers_of(path, slots)), bl.load(path)
    lists, xs, ys = [], [np.ones((m, 1024), "f") for m in (8000, 500, 1)], []
    for i, x in enumerate(xs):
        with bl.record() as commands:
            ys.append(bl.matmul(x, weights[f"layers.{i}"]))
        lists.append(commands)

    def overtakes():
        before, batch = weights["layers.0"].tier_counters()["disk"]["reads"], lists[0].submit()
        while weights["layers.0"].tier_counters()["disk"]["reads"] == before and not batch.wait(1e-3):
            pass
        batch.wait(5e-3)  # until its kernel has started
        events = [lists[i].submit(priority=i) for i in (1, 2)]
        first = events[1].wait(60) and not batch.done()
        assert batch.wait(60) and events[0].wait(60)
        return first

    assert any(overtakes() or slots == 1 for _ in range(10))  # this thread may come too late now and then
    for i, (x, y) in enumerate(zip(xs, ys, strict=True)):
        np.testing.assert_array_equal(y, bl.matmul(x, whole[f"layers.{i}"]))


def test_with_room_for_one_layer_all_else_that_a_weight_does_works(model, tmp_path):
    whole, weights = bl.load(model), bl.load(model, memory_limit=layers_of(model, 1))
    bl.save(tmp_path / "again.safetensors", weights)
    assert (tmp_path / "again.safetensors").read_bytes() == model.read_bytes()
    for use in (
        lambda a, b: bl.concat([a, b]).dequantize(),
        lambda a, b: a.shard(1, 1, 2).dequantize() + b.to("sim:sm_80").to("cpu").dequantize()[:, :128],
        lambda a, b: bl.einsum("ij,kj->ik", a, b),
    ):
        np.testing.assert_array_equal(*(use(each["layers.1"], each["layers.2"]) for each in (whole, weights)))


def test_pins_priorities_and_heat_decide_what_is_resident(model):
    weights, x = bl.load(model, memory_limit=layers_of(model, 4)), random_x((1, SIDE), "float32")
    expected = through(weights, x)
    pinned, preferred, hot = [w for w in weights.values() if w.tier == "disk"][:3]
    pinned.pin()
    for _ in range(20):
        bl.matmul(x, hot)
    assert (pinned.tier, hot.tier) == ("device", "device")
    preferred.set_priority(1)
    np.testing.assert_array_equal(through(weights, x), expected)
    assert (pinned.tier, preferred.tier, hot.tier) == ("device", "device", "disk")
    preferred.pin()
    with pytest.raises(ValueError, match="cannot be pinned"):
        hot.pin()
    assert tiers_of(bl.load(model, memory_limit="1GB")) == {"device"}


@pytest.mark.parametrize("limit", ["", "MB", "-1", -1, "12 parsecs", "1MB 2", "1,5GB", "nan", True, 1000])
def test_bad_limits(model, limit):
    with pytest.raises(ValueError, match="smaller than one layer: 'layers.0'" if limit == 1000 else "such as '256MB'"):
        bl.load(model, memory_limit=limit)


@pytest.mark.parametrize("change", ["cut", "written", "written with the old time"])
def test_a_file_that_changes_underneath(tmp_path, change):
    path = save_layers(tmp_path / "model.safetensors")
    weights, before = bl.load(path, memory_limit=layers_of(path, 3), disk_limit=0), path.stat()
    with path.open("r+b") as file:
        file.seek(before.st_size // 2)
        file.truncate() if change == "cut" else file.write(bytes(before.st_size // 4))
    if "old time" in change:
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(bl.Error, match="model.safetensors' has changed"):
        through(weights, random_x((1, SIDE), "float32"))


def test_a_full_disk_and_a_fork(model):
    done = python(f"""
        import os, resource, bitlathe as bl
        weights = bl.load({str(model)!r}, memory_limit="100kB")
        if os.fork() == 0:
            try:
                weights["layers.0"].dequantize()
            except bl.Error as error:
                del weights
                print(error, flush=True)
            os._exit(0)
        os.wait()
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
        bl.load({str(model)!r}, memory_limit="100kB")
    """)
    assert "do not survive a fork" in done.stdout and "cannot keep weights on the disk" in done.stderr


@pytest.mark.parametrize("name", WRITERS)
def test_each_format_is_read_again_from_its_source(name, tmp_path):
    tensors, config, _ = WRITERS[name]()
    write_folder(tmp_path, tensors, config)
    both = {f"{layer}.{part}": tensor for layer in "ab" for part, tensor in tensors.items()}
    (tmp_path / "model.safetensors").write_bytes(safetensors_bytes(both))
    expected = bl.load(tmp_path)["a"]
    for w in bl.load(tmp_path, memory_limit=expected.nbytes, disk_limit=0).values():
        np.testing.assert_array_equal(w.dequantize(), expected.dequantize())
        assert w.tier == "source"


def test_gguf_is_read_again_from_its_source(tmp_path):
    block = [np.float16(scale).tobytes() + bytes(range(32)) for scale in (1, 2)]
    path = tmp_path / "m.gguf"
    path.write_bytes(gguf_bytes({f"{i}.weight": (8, (1, 32), block[i]) for i in range(2)}))
    for name, w in bl.load(path, memory_limit=bl.load(path)["0"].nbytes, disk_limit=0).items():
        assert (w.tier, w.dequantize().tolist()) == ("source", [[(int(name) + 1) * code for code in range(32)]])
