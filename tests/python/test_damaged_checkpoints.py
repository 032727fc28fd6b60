"""What is damaged, contradictory or not supported is refused by name."""

import contextlib
import struct

import bitlathe as bl
import numpy as np
import pytest
from checkpoint_files import LAYER, WRITERS, gguf_bytes, safetensors_bytes, write_folder
from conftest import python
from hypothesis import given, settings
from hypothesis import strategies as st

GGUF = gguf_bytes(
    {"w.weight": (2, (2, 32), bytes(36)), "norm": (0, (3,), bytes(12))}, b"\7" + bytes(7) + b"split.k" + bytes(5), 1
)
TENSORS = {"first": np.zeros(4, np.float32), "second": np.zeros((2, 2), np.float16)}


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("gptq 4 bits", {"bits": 8}, "up_proj' in .*model.safetensors.*bits in .*config.json' is 8"),
        ("gptq 4 bits", {"bits": "4"}, 'is "4", but it must be a whole number'),
        ("gptq 4 bits", {"group_size": 64}, r"up_proj.*\[64, 3\] scales.*calls for \[64, 5\]"),
        ("gptq 4 bits", {"group_size": 0}, "group_size .* is 0"),
        ("gptq 4 bits", {"quant_method": "awq"}, "g_idx.*does not apply"),
        ("gptq 4 bits", {"quant_method": "fp8"}, "belongs to a layer of gptq"),
        ("gptq 4 bits", {"quant_method": "hqq"}, '"hqq", but bitlathe supports only'),
        ("gptq 4 bits", {"checkpoint_format": "marlin"}, '"marlin"'),
        ("gptq 4 bits, zero of 0", {"meta": {"quantizer": "gptqmodel:0.8.1"}}, "zero point of 0"),
        ("awq", {"version": "gemv"}, '"gemv"'),
        ("awq", {"group_size": 128}, "config's group size"),
        ("pack-quantized 4 bits", {"format": "marlin-24"}, '"marlin-24"'),
        (
            "pack-quantized 4 bits",
            {"config_groups": {"a": {"weights": {"num_bits": 8}}}},
            "suits the type and num_bits",
        ),
        ("pack-quantized 4 bits", {"transform_config": {"config_groups": {"a": {"kind": "new"}}}}, "kind"),
        ("fp8 blocks", {"weight_block_size": [64, 64]}, "weight_scale_inv has"),
        ("modelopt", {"quant_algo": "NVFP4_AWQ"}, '"NVFP4_AWQ"'),
        ("bitlinear", {"quantization_mode": "online"}, '"online"'),
    ],
)
def test_a_config_that_does_not_fit(name, change, words, tmp_path):
    tensors, config, _ = WRITERS[name]()
    with pytest.raises(ValueError, match=words):
        bl.load(write_folder(tmp_path, tensors, config | change))


@pytest.mark.parametrize("name", [name for name in WRITERS if "bits" not in name] + ["pack-quantized 3 bits"])
def test_each_tensor_is_needed_whole(name, tmp_path):
    tensors, config, values = WRITERS[name]()
    for key, tensor in tensors.items():
        others = {other: own for other, own in tensors.items() if other != key}
        is_optional = key == "g_idx" and not config["desc_act"]
        spoilt = [others | {key: tensor[:-1]}, others | {key: tensor[..., :-1]}] if tensor.size > 1 else []
        for damaged in spoilt + ([] if is_optional else [others]):
            with contextlib.suppress(bl.Error):  # a layer's last row or column can go if no other tensor counts them
                loaded = bl.load(write_folder(tmp_path, damaged, config))
                is_uncounted = key == "weight" or (key == "qweight" and "g_idx" not in tensors)
                assert is_uncounted and loaded[LAYER].shape != values.shape, f"without all of {key}"


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"data_offsets": [16, 2**40]}, "second.data_offsets .* truncated"),
        ({"data_offsets": [8, 16]}, "'second' .* starts at byte 8"),
        ({"data_offsets": [24, 16]}, "a start and an end"),
        ({"data_offsets": [16, 2**64 - 1]}, "below 2"),
        ({"shape": [2**40, 2**40]}, "'second' .* impossible shape"),
        ({"shape": [-2, -2]}, "impossible shape"),
        ({"shape": [2**15, 2**15]}, "takes 2147483648 bytes"),
        ({"shape": None}, "second.shape .* missing"),
        ({"dtype": "C64"}, '"C64"'),
    ],
)
def test_a_header_that_lies(change, words, tmp_path):
    (path := tmp_path / "m.safetensors").write_bytes(
        safetensors_bytes(TENSORS, lambda all: all["second"].update(change))
    )
    with pytest.raises(ValueError, match=words) as error:
        bl.load(path)
    assert str(path) in str(error.value)


@pytest.mark.parametrize("content", [safetensors_bytes(TENSORS), GGUF], ids=["safetensors", "gguf"])
def test_every_truncation(content, tmp_path):
    (path := tmp_path / "model").write_bytes(content)
    assert len(bl.load(path)) == 2
    for size in range(len(content)):
        path.write_bytes(content[:size])
        with pytest.raises(ValueError, match=f"{path}.*truncated"):
            bl.load(path)


@settings(max_examples=300)
@given(st.sampled_from([safetensors_bytes(TENSORS), GGUF]), st.integers(0, 200), st.binary(min_size=1, max_size=8))
def test_any_bytes_load_or_are_refused(tmp_path, content, place, new):
    (path := tmp_path / "model").write_bytes(content[:place] + new + content[place + len(new) :])
    try:
        assert len(bl.load(path)) <= 2
    except bl.Error as error:
        assert str(path) in str(error)


def test_a_gguf_type_that_is_not_supported(tmp_path):
    (tmp_path / "m.gguf").write_bytes(gguf_bytes({"w": (15, (1, 256), bytes(292))}))
    with pytest.raises(ValueError, match="'w' in .*m.gguf' is Q8_K"):
        bl.load(tmp_path)


def test_huge_claims_take_no_memory(tmp_path):
    texts = [b'{"a":' + b"[" * 10**7, b'{"a":[' + b"1," * 4 * 10**7 + b"1]}"]
    lists = b"\1" + bytes(7) + b"k" + struct.pack("<IIQ", 9, 8, 2**62)
    files = [struct.pack("<Q", len(text)) + text for text in texts] + [
        gguf_bytes({}, lists, 1),
        gguf_bytes({}, b"", 2**60),
    ]
    files += [struct.pack("<Q", 2**63) + b"{}", gguf_bytes({"w": (2, (2**26, 2**26), bytes(18))})]
    for i, content in enumerate(files):
        (tmp_path / f"file{i}").write_bytes(content)
    source = f"""
        import bitlathe as bl, resource
        resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))
        for i in range({len(files)}):
            try:
                bl.load(f"{tmp_path}/file{{i}}")
            except ValueError as error:
                print(f"file{{i}}" in str(error))
    """
    assert python(source, OPENBLAS_NUM_THREADS="1").stdout == "True\n" * len(files)


def test_paths_that_hold_no_checkpoint(tmp_path):
    with pytest.raises(OSError, match="No such file"):
        bl.load(tmp_path / "none")
    with pytest.raises(ValueError, match="no .safetensors or .gguf"):
        bl.load(tmp_path)
    for name in ("a.gguf", "b.gguf"):
        (tmp_path / name).write_bytes(GGUF)
    with pytest.raises(ValueError, match="name one of a.gguf, b.gguf"):
        bl.load(tmp_path)
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../a.safetensors"}}')
    with pytest.raises(ValueError, match="must be in its folder"):
        bl.load(tmp_path)
    with pytest.raises(TypeError, match="path"):
        bl.load(3)
