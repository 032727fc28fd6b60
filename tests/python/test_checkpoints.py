"""Each format loads exactly: from its description, from its own library, and from slices of published checkpoints."""

import json

import bitlathe as bl
import numpy as np
import pytest
import safetensors.numpy
from checkpoint_files import BF16, LAYER, WRITERS, gguf_bytes, gptq, read_safetensors, safetensors_bytes, write_folder
from conftest import DATA, need
from reference import assert_product, on, random_x, to_host

SLICES = {path.stem: path for path in sorted(DATA.glob("*slices/[!o]*.safetensors"))}
GGUF_TYPES = [f"Q{bits}_K" for bits in range(2, 7)]
GGUF_TYPES += ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "IQ4_NL", "IQ4_XS", "TQ2_0", "MXFP4", "NVFP4"]
GRID_TYPES = ["IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"]
GGUF_TYPES += ["TQ1_0", *GRID_TYPES]


def assert_holds(w, values, tolerance=0):
    np.testing.assert_allclose(to_host(w.dequantize()), values, rtol=tolerance)
    for m in (3, 70) if w.device in ("cpu", "cuda:0") else (3,):
        x = on(w.device, random_x((m, values.shape[-1]), "bfloat16"))
        if values.ndim == 2:
            assert_product(bl.matmul(x, w), x, values, listed=True)
        else:
            assert_product(bl.experts(x, w, on(w.device, np.ones((m, 1), np.int32)))[:, 0], x, values[1])


@pytest.fixture(params=["cpu", "sim:sm_90", "cuda"])
def place(request):
    return need(request.param)


@pytest.mark.parametrize("name", WRITERS)
def test_a_format_as_it_is_described(place, name, tmp_path):
    tensors, config, values = WRITERS[name]()
    loaded = bl.load(write_folder(tmp_path, tensors, config), place)
    assert list(loaded) == [LAYER]
    assert_holds(loaded[LAYER], values)


def slice_config(metadata):
    method = {"bnb": "bitsandbytes"}.get(scheme := metadata["scheme"].partition("_")[0], scheme)
    blocks = [128, 128] if metadata["scheme"] == "fp8_block" else None
    integers = {"bits": int(metadata["bits"]), "group_size": 128} if method in ("gptq", "awq") else {}
    return {"quant_method": method, "weight_block_size": blocks} | integers


@pytest.mark.skipif(not SLICES, reason="the checkpoint slices are absent; set BITLATHE_TEST_DATA")
@pytest.mark.parametrize("name", list(SLICES) or ["none"])
def test_a_real_layer(place, name, tmp_path):
    metadata, tensors = read_safetensors(SLICES[name])
    expected = tensors.pop("expected")
    if name.startswith("gguf"):
        content = (int(metadata["ggml_type_id"]), expected.shape, tensors["weight"].tobytes())
        (tmp_path / "model.gguf").write_bytes(gguf_bytes({f"{LAYER}.weight": content}))
    else:
        write_folder(tmp_path, tensors, slice_config(metadata))
        np.testing.assert_array_equal(bl.load(SLICES[name])[""].dequantize(), expected)
    w = bl.load(tmp_path, place)[LAYER]
    assert w.dtype == "nf4" or "nf4" not in name
    if name == "gguf_q8_0_llama32":  # its values were stored as bfloat16
        np.testing.assert_array_equal(to_host(w.dequantize()).astype(BF16).astype("f"), expected)
        expected = to_host(w.dequantize())
    assert_holds(w, expected)


def random_blocks(gguf, kind, shape):
    """Any bytes, of which those are drawn again that give a block a huge value."""
    rng, (weights, size) = np.random.default_rng(kind), gguf.GGML_QUANT_SIZES[kind]
    blocks = rng.integers(0, 256, (40 * np.prod(shape) // weights, size), np.uint8)
    if kind.name == "NVFP4":
        blocks[:, :4] %= 0x7F
    with np.errstate(all="ignore"):
        largest = np.abs(gguf.dequantize(blocks, kind)).max(1)
    return blocks[(largest < 100) & (largest > 1e-4)][: np.prod(shape) // weights].reshape(*shape[:-1], -1)


@pytest.mark.parametrize("name", GGUF_TYPES)
def test_a_file_of_the_gguf_library(place, name, tmp_path):
    gguf = pytest.importorskip("gguf")
    kind, writer = gguf.GGMLQuantizationType[name], gguf.GGUFWriter(tmp_path / "m.gguf", "llama")
    tensors = {"blk.0.ffn_up": random_blocks(gguf, kind, (19, 512)), "experts": random_blocks(gguf, kind, (2, 8, 256))}
    writer.add_custom_alignment(64)
    writer.add_token_list(["a", "bc"])
    writer.add_tensor("norm.weight", np.arange(3, dtype=np.float16))
    for key, blocks in tensors.items():
        writer.add_tensor(f"{key}.weight", blocks, raw_dtype=kind)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    loaded = bl.load(tmp_path / "m.gguf", place)
    assert to_host(loaded.pop("norm.weight")).tolist() == [0, 1, 2]
    for key, blocks in tensors.items():
        assert_holds(loaded[key], gguf.dequantize(blocks, kind))


@pytest.mark.parametrize("name", GGUF_TYPES)
def test_a_gguf_tensor_keeps_its_size(place, name, tmp_path):
    gguf = pytest.importorskip("gguf")
    blocks = random_blocks(gguf, kind := gguf.GGMLQuantizationType[name], (64, 2048))
    (tmp_path / "m.gguf").write_bytes(gguf_bytes({"w.weight": (kind, (64, 2048), blocks.tobytes())}))
    w = bl.load(tmp_path / "m.gguf", place)["w"]
    bl.save(tmp_path / "w", {"w": w})
    stored = sum(part.nbytes for part in read_safetensors(tmp_path / "w")[1].values())
    assert w.nbytes <= (1.15 if name in GRID_TYPES else 1.24 if name == "TQ1_0" else 1.03) * blocks.nbytes
    assert stored <= 1.03 * blocks.nbytes or name in ("TQ1_0", *GRID_TYPES)
    assert bl.load(tmp_path / "w", place)["w"].nbytes == w.nbytes


def grid_weight(name, folder, shape=(24, 768)):
    gguf = pytest.importorskip("gguf")
    blocks = random_blocks(gguf, kind := gguf.GGMLQuantizationType[name], shape)
    (folder / "m.gguf").write_bytes(gguf_bytes({"w.weight": (kind, shape, blocks.tobytes())}))
    return bl.load(folder / "m.gguf")["w"], gguf.dequantize(blocks, kind)


@pytest.mark.parametrize("name", GRID_TYPES)
def test_a_grid_on_each_device(device, name, tmp_path):
    w, values = grid_weight(name, tmp_path)
    w = w.to(device)
    np.testing.assert_array_equal(w.to("cpu").dequantize(), values)
    np.testing.assert_array_equal(to_host(bl.embedding(on(device, np.int32([17, 2])), w)), values[[17, 2]])
    for m in (1, 2, 20) if name in ("IQ1_M", "IQ2_XS", "IQ3_S") or device in ("cpu", "cuda") else (1,):
        x = on(device, random_x((m, 768), "float16"))
        assert_product(bl.matmul(x, w), x, values, listed=True)


@pytest.mark.parametrize("name", GRID_TYPES)
@pytest.mark.parametrize("m", [1, 6, 130])
def test_a_grid_beside_int8_on_the_cpu(name, m, tmp_path):
    (w, values), x = grid_weight(name, tmp_path), np.random.default_rng(m).integers(-127, 128, (m, 768)).astype("f")
    x[:, ::16] = 127
    assert_product(bl.matmul(x, w, activations="int8"), x, values)


@pytest.mark.parametrize(
    ("part", "change", "words"),
    [
        (
            "codes",
            lambda codes: np.resize(np.uint8([0xDB, 0xB6, 0x6D]), codes.shape),
            r"'w' in .*codes\[0, 0\] on do not lie on the grid",
        ),
        ("codes", lambda codes: codes ^ np.eye(*codes.shape, dtype=np.uint8)[0] * 4, "damaged"),
        ("bitlathe", lambda text: np.frombuffer(text.tobytes().replace(b"iq2_xs", b"iq3_xs"), np.uint8), "grid"),
    ],
)
def test_saved_codes_must_lie_on_their_grid(part, change, words, tmp_path):
    bl.save(tmp_path / "w", {"w": grid_weight("IQ2_XS", tmp_path)[0]})
    tensors = safetensors.numpy.load_file(tmp_path / "w")
    safetensors.numpy.save_file(tensors | {f"w.{part}": change(tensors[f"w.{part}"])}, tmp_path / "bad.safetensors")
    with pytest.raises(bl.Error, match=words):
        bl.load(tmp_path / "bad.safetensors", "sim:gfx942")


@pytest.mark.parametrize("limit", [None, 3000])
def test_the_global_scales_of_nvfp4_in_gguf(limit, tmp_path):
    gguf = pytest.importorskip("gguf")
    kind, tensors, values = gguf.GGMLQuantizationType.NVFP4, {}, {}
    for name, shape, factors in (("a", (5, 128), [3e-4]), ("b", (3, 16, 128), [2, 0.1, 7]), ("c", (2, 16, 64), [5])):
        blocks, factors = random_blocks(gguf, kind, shape), np.float32(factors)
        tensors[f"{name}.weight"] = kind, shape, blocks.tobytes()
        tensors[f"{name}.scale"] = 0, factors.shape, factors.tobytes()
        values[name] = (gguf.dequantize(blocks, kind).T * factors).T
    (tmp_path / "m.gguf").write_bytes(gguf_bytes(tensors))
    loaded = bl.load(tmp_path, memory_limit=limit, **{"disk_limit": 0} if limit else {})
    assert list(loaded) == list(values)
    for name, w in loaded.items():
        assert_holds(w, values[name])
    for scale, words in (([1, 2], "one for each expert"), ([np.inf], "not finite")):
        (tmp_path / "m.gguf").write_bytes(
            gguf_bytes(tensors | {"b.scale": (0, (len(scale),), np.float32(scale).tobytes())})
        )
        with pytest.raises(ValueError, match=f"'b.scale' in .* {words}"):
            bl.load(tmp_path)


@pytest.mark.parametrize("kind", ["nf4", "fp4"])
@pytest.mark.parametrize(("shape", "nested"), [((150, 256), True), ((24, 96), False)])
def test_a_file_of_bitsandbytes(place, kind, shape, nested, tmp_path):
    torch, bnb = pytest.importorskip("torch"), pytest.importorskip("bitsandbytes.functional")
    a = torch.from_numpy(random_x(shape, "float32"))
    packed, state = bnb.quantize_4bit(a, blocksize=64, compress_statistics=nested, quant_type=kind)
    tensors = {"weight": packed} | {f"weight.{key}": value for key, value in state.as_dict(packed=True).items()}
    write_folder(tmp_path, {key: value.numpy() for key, value in tensors.items()}, {"quant_method": "bitsandbytes"})
    assert_holds(bl.load(tmp_path, place)[LAYER], bnb.dequantize_4bit(packed, state).numpy(), 2e-7 * (kind == "fp4"))


@pytest.mark.parametrize(
    "preset",
    [
        "W4A16",
        "W4A16_ASYM",
        "W8A16",
        "W8A8",
        "FP8",
        "FP8_DYNAMIC",
        "FP8_BLOCK",
        "NVFP4A16",
        "MXFP4A16",
        "MXFP6A16",
        "MXFP8A16",
    ],
)
def test_a_file_of_compressed_tensors(preset, tmp_path):
    torch, library = pytest.importorskip("torch"), pytest.importorskip("compressed_tensors")
    from compressed_tensors import quantization
    from safetensors.torch import save_file

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(256, 384, bias=False)).requires_grad_(False)
    quantization.apply_quantization_config(model, quantization.QuantizationConfig(config_groups={preset: ["Linear"]}))
    for name, parameter in model[0].named_parameters():
        if name.endswith("scale"):
            scales = torch.rand(parameter.shape) * 0.01 + 0.003
            if "NVFP4" in preset:
                scales = (scales * 1e4).to(torch.float8_e4m3fn).float() * (70 if "global" in name else 1)
            parameter.copy_(scales.log2().round().exp2() if "MX" in preset else scales)
        elif name.endswith("zero_point"):
            parameter.copy_(torch.randint(-8, 8, parameter.shape) * ("ASYM" in preset))
    compressor = library.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    save_file({key: value.contiguous() for key, value in model.state_dict().items()}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text("{}")
    compressor.update_config(tmp_path)
    compressor.decompress_model(model)
    expected = model[0].weight
    tolerance = {torch.float32: 0, torch.bfloat16: 2**-7}[expected.dtype]  # it decodes NVFP4 to bfloat16
    np.testing.assert_allclose(bl.load(tmp_path)["0"].dequantize(), expected.float(), rtol=tolerance)


@pytest.mark.parametrize(
    ("packing", "bits", "symmetric"),
    [("", 4, True), ("", 4, False), ("", 3, False), (":gptqmodel", 2, False), (":auto_gptq", 4, False)],
)
def test_a_file_of_auto_round(packing, bits, symmetric, tmp_path):
    library = pytest.importorskip("auto_round", reason="auto-round is not in the test extra, as it brings datasets")
    import tokenizers
    from auto_round.export.export_to_awq.utils import dequantize_gemm
    from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp
    from safetensors.torch import load_file
    from test_models import random_model, torch, transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a"))
    options = {"bits": bits, "sym": symmetric, "group_size": 32, "iters": 0, "disable_opt_rtn": True}
    writer = library.AutoRound(
        random_model("llama"), transformers.PreTrainedTokenizerFast(tokenizer_object=words), device_map="cpu", **options
    )
    writer.quantize_and_save(str(tmp_path), format=f"auto_round{packing}")
    folder, name = next(tmp_path.rglob("config.json")).parent, "model.layers.1.mlp.down_proj"
    packing = json.loads((folder / "config.json").read_text())["quantization_config"]["packing_format"]
    tensors, w = load_file(folder / "model.safetensors"), bl.load(folder)[name]
    parts = tensors[f"{name}.qweight"], tensors[f"{name}.qzeros"], tensors[f"{name}.scales"].float()
    if "awq" in packing:
        expected = dequantize_gemm(*parts, bits, 32)
    else:
        layer = (qlinear_torch_zp if "auto_gptq" in packing else qlinear_torch).QuantLinear(
            bits, 32, *w.shape[::-1], False
        )
        layer.qweight, layer.qzeros, layer.scales = parts
        expected = layer(torch.eye(w.shape[1]))
    np.testing.assert_array_equal(w.dequantize(), expected.T)


def test_shards_may_split_a_layer(tmp_path):
    tensors, config, values = gptq()
    write_folder(tmp_path, {}, config).joinpath("model.safetensors").unlink()
    places = {f"{LAYER}.{name}": f"model-0000{i % 2 + 1}-of-00002.safetensors" for i, name in enumerate(tensors)}
    for file in set(places.values()):
        own = {key: tensors[key.rpartition(".")[2]] for key in places if places[key] == file}
        (tmp_path / file).write_bytes(safetensors_bytes(own))
    np.testing.assert_array_equal(bl.load(tmp_path)[LAYER].dequantize(), values)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    np.testing.assert_array_equal(bl.load(tmp_path)[LAYER].dequantize(), values)
    (tmp_path / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(OSError, match="00002-of-00002.safetensors', which holds '.*g_idx', is missing"):
        bl.load(tmp_path)
    (tmp_path / "model.safetensors.index.json").unlink()
    with pytest.raises(OSError, match="00002-of-00002"):
        bl.load(tmp_path)


def test_settings_that_vary_by_layer_in_a_file_of_their_own_saved_on_windows(tmp_path):
    (first, config, values), (second, _, others) = gptq(), gptq(8, group=64)
    tensors = {f"{layer}.{key}": value for layer, own in (("a", first), ("b", second)) for key, value in own.items()}
    (tmp_path / "weights.safetensors").write_bytes(safetensors_bytes(tensors))
    config |= {"quant_method": " GPTQ", "dynamic": {r"+:b": {"bits": 8, "group_size": 64}, "-:c": {}}}
    (tmp_path / "quantize_config.json").write_text(json.dumps(config, indent="\t"), "utf-8-sig", newline="\r\n")
    loaded = bl.load(tmp_path)
    np.testing.assert_array_equal(loaded["a"].dequantize(), values)
    np.testing.assert_array_equal(loaded["b"].dequantize(), others)


def test_a_gptq_format_that_only_the_older_file_states(tmp_path):
    tensors, config, values = gptq(version=2)
    (tmp_path / "quantize_config.json").write_text(json.dumps(config))
    write_folder(tmp_path, tensors, config | {"checkpoint_format": None})
    np.testing.assert_array_equal(bl.load(tmp_path)[LAYER].dequantize(), values)


def test_arrays_are_copies_that_outlive_their_file(tmp_path):
    tensors = {"odd": np.uint8([1]), "a": np.float32([[1, 2]]), "b": np.array([3], BF16), "none": np.zeros((0, 2), "f")}
    (path := tmp_path / "x.safetensors").write_bytes(safetensors_bytes(tensors))
    loaded = bl.load(path)
    path.write_bytes(b"")
    loaded["a"] += 1
    assert loaded["a"].tolist() == [[2, 3]] and loaded["none"].shape == (0, 2)
    assert np.asarray(loaded["b"]).dtype == BF16 and to_host(loaded["b"]) == 3
