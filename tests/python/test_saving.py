"""bl.save, pickles, shards and joins all keep every value."""

import hashlib
import pickle

import bitlathe as bl
import ml_dtypes
import numpy as np
import pytest
from checkpoint_files import read_safetensors, safetensors_bytes
from conftest import python
from hypothesis import given
from hypothesis import strategies as st
from reference import FORMATS, Case, assert_product, on, random_x, to_host

CASES = st.builds(
    Case,
    name=st.sampled_from(FORMATS),
    n=st.sampled_from([6, 48]),
    k=st.sampled_from([6, 90, 384]),
    group=st.sampled_from([None, 16, 40, 128]),
    scales=st.sampled_from([None, np.float16, np.float32, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e8m0fnu]),
    zeros=st.sampled_from([None, "whole", "float"]),
    offsets=st.sampled_from([None, ml_dtypes.bfloat16]),
    global_scale=st.booleans(),
    shuffled=st.booleans(),
)


def assert_equal(w, values):
    np.testing.assert_array_equal(to_host(w.dequantize()), values)


@given(CASES)
def test_a_weight_comes_back(tmp_path, case):
    w, values = case.make("cpu")
    part = w.shard(1, 1, 3)
    bl.save(
        tmp_path / "w", {"a.b": w, "part": part, "x": values.T[::-1], "odd": np.int8([1, 2, 3]), "one": np.array(2.0)}
    )
    loaded = bl.load(tmp_path / "w")
    assert_equal(loaded["a.b"], values)
    assert_equal(loaded["part"], np.split(values, 3, 1)[1])
    assert_equal(pickle.loads(pickle.dumps(w)), values)
    assert (loaded["a.b"].dtype, loaded["a.b"].nbytes, loaded["one"].shape) == (w.dtype, w.nbytes, ())
    np.testing.assert_array_equal(loaded["x"], values.T[::-1])


def test_every_device_writes_the_same_file(device, tmp_path):
    stack = bl.quantize(random_x((3, 20, 96), "float32"), "nvfp4")
    for name in ("cpu", device):
        bl.save(tmp_path / name, {"w": Case("int3", zeros="whole", shuffled=True).make(name)[0], "e": stack.to(name)})
    assert (tmp_path / "cpu").read_bytes() == (tmp_path / device).read_bytes()
    assert_equal(bl.load(tmp_path / "cpu", device)["e"], stack.dequantize())


def test_the_first_version_of_the_format(tmp_path):
    """These arrays must load in every later release."""
    description = (
        b'{"version":1,"format":"int3","shape":[2, 3],"group_size":3,"groups":1,"block_rows":2,"scales":"e8m0"}'
    )
    parts = {"w.bitlathe": np.frombuffer(description, np.uint8), "w.scales": np.uint8([[128]])}
    parts["w.codes"] = np.uint8([[0b11_010_001, 0b1], [0b00_100_000, 0]])
    (path := tmp_path / "w.safetensors").write_bytes(safetensors_bytes(parts))
    assert_equal(w := bl.load(path)["w"], [[2, 4, -2], [0, -8, 0]])
    bl.save(path, {"w": w})
    metadata, written = read_safetensors(path)
    assert metadata["bitlathe_format"] == "1" and written["w.bitlathe"].tobytes().rstrip() == description
    assert all(np.array_equal(written[name], parts[name]) for name in ("w.codes", "w.scales"))
    path.write_bytes(path.read_bytes().replace(b'"bitlathe_format":"1"', b'"bitlathe_format":"2"'))
    with pytest.raises(ValueError, match="reads up to version 1"):
        bl.load(path)


def test_the_safetensors_library_reads_what_is_saved(tmp_path):
    torch, library = pytest.importorskip("torch"), pytest.importorskip("safetensors.torch")
    arrays = {'é"\n': torch.arange(3, dtype=torch.int8), "b": torch.ones(3).bfloat16(), "a.qweight": torch.ones(1, 2).T}
    bl.save(tmp_path / "w", arrays | {"w": Case().make("cpu")[0]})
    for read in (library.load_file(tmp_path / "w"), bl.load(tmp_path / "w")):
        assert all(torch.equal(torch.from_dlpack(read[name]), array) for name, array in arrays.items())


def test_a_save_that_fails_or_is_killed_leaves_the_old_file(tmp_path):
    w, path = Case().make("cpu")[0], tmp_path / "w.safetensors"
    bl.save(path, {"w": w})
    before = hashlib.sha256(path.read_bytes()).digest()
    with pytest.raises(ValueError, match="'w.zeros' is kept"):
        bl.save(path, {"w": w, "w.zeros": np.ones(1)})
    source = f"""
        import bitlathe as bl, numpy as np, resource, signal
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 16, 1 << 16))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.signal(signal.SIGXFSZ, signal.HOW)
        bl.save("{path}", {{"a": np.ones(1 << 20)}})
    """
    assert "File too large" in python(source.replace("HOW", "SIG_IGN")).stderr
    assert list(tmp_path.iterdir()) == [path]
    assert python(source.replace("HOW", "SIG_DFL")).returncode < 0
    assert hashlib.sha256(path.read_bytes()).digest() == before and list(bl.load(tmp_path)) == ["w"]


@given(CASES, st.sampled_from([0, 1, -1]), st.sampled_from([1, 2, 3]))
def test_shards_have_their_share(case, axis, world):
    w, values = case.make("cpu")
    for rank, share in enumerate(np.split(values, world, axis)):
        assert_equal(part := w.shard(axis, rank, world), share)
        x = random_x((2, share.shape[1]), "float32")
        np.testing.assert_allclose(bl.matmul(x, part), x @ share.T, atol=1e-5 * np.abs(values).max() * case.k)


@pytest.mark.parametrize("case", [Case(k=320), Case(k=200, zeros="whole", shuffled=True)])
def test_a_cut_through_a_group_multiplies(device, case):
    w, values = case.make(device)
    x = on(device, random_x((3, case.k // 2), "float16"))
    assert_product(bl.matmul(x, w.shard(1, 1, 2)), x, values[:, case.k // 2 :])


def test_stacks_and_blocks_of_rows():
    codes, scales = np.random.default_rng(0).integers(0, 16, (4, 24, 64), np.uint8), random_x((4, 3, 2), "float32")
    w = bl.Weight.from_codes(codes, "int4", scales, group_size=32, block_rows=8, global_scale=[1.0, 2, 3, 4])
    for axis in range(3):
        assert_equal(pickle.loads(pickle.dumps(w.shard(axis, 1, 2))), np.split(w.dequantize(), 2, axis)[1])
    parts = [w.shard(1, 0, 2), w]
    assert_equal(pickle.loads(pickle.dumps(bl.concat(parts))), np.concatenate([p.dequantize() for p in parts], 1))


def test_joined_weights_keep_their_own_tables(device):
    cases = [Case(n=5), Case(n=40, global_scale=True, zeros="whole"), Case(n=17, scales=None, offsets=np.float16)]
    weights, values = zip(*[case.make(device) for case in cases], strict=True)
    assert_equal(w := bl.concat(weights), np.concatenate(values))
    x = on(device, random_x((3, 256), "float16"))
    assert_product(bl.matmul(x, w), x, np.concatenate(values))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda w: w.shard(0, 0, 3), "3 equal parts"),
        (lambda w: w.shard(2, 0, 1), "axis is 2"),
        (lambda w: w.shard(0, 2, 2), "rank is 2"),
        (lambda w: bl.concat([]), "no weights"),
        (lambda w: bl.concat(w), "list of Weights"),
        (lambda w: bl.concat([w, w.to("sim:sm_80")]), "weight 1 is on sim"),
        (lambda w: bl.concat([w, Case("uint4").make("cpu")[0]]), "weight 1 is uint4"),
        (lambda w: bl.concat([w, Case(k=128).make("cpu")[0]]), "only N may differ"),
        (lambda w: bl.concat([w, Case(group=64).make("cpu")[0]]), "groups of 64"),
        (lambda w: bl.concat([w, Case(shuffled=True).make("cpu")[0]]), "g_idx"),
    ],
)
def test_what_cannot_be_cut_or_joined(call, words):
    with pytest.raises(bl.Error, match=words):
        call(Case().make("cpu")[0])
