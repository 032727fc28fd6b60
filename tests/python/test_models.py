"""Whole models give what transformers gives in floats on the same values."""

import copy
import json
import re

import bitlathe as bl
import numpy as np
import pytest
from checkpoint_files import gpt_oss, gptq, safetensors_bytes
from conftest import DATA, command, need

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")

SIZES = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
MODELS = {
    "llama": SIZES | HEADS | {"tie_word_embeddings": True},
    "gpt2": {"vocab_size": 96, "n_embd": 64, "n_layer": 2, "n_head": 2},
    "mixtral": SIZES | HEADS | {"num_local_experts": 4},
    "qwen3_moe": SIZES | HEADS | {"num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "gpt_oss": SIZES | HEADS | {"num_local_experts": 4, "num_experts_per_tok": 2},
}
TOKENS = torch.arange(3, 17).reshape(2, 7)


@pytest.fixture(params=["cpu", "cuda"])
def place(request):
    return need(request.param)


def random_model(kind, settings=None):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **settings or MODELS[kind], eos_token_id=1, bos_token_id=2)
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter += torch.randn_like(parameter) * 0.05
    return model


def give_values(dense, quantized):
    for name, module in quantized.named_modules():
        if isinstance(getattr(module, "weight", None), bl.Weight):
            values = torch.from_dlpack(module.weight.dequantize()).cpu()
            owner, key = (name, "weight") if values.ndim == 2 else name.rsplit(".", 1)
            own = dense.get_submodule(owner)
            flips = isinstance(own, transformers.Conv1D) or getattr(own, "is_transposed", False)
            getattr(own, key).copy_(values.mT if flips else values)
    return dense


def assert_same(ours, dense):
    tokens = TOKENS.to(ours.device)
    torch.testing.assert_close(ours(tokens).logits.cpu(), dense(TOKENS).logits, rtol=1e-3, atol=1e-4)
    options = {"max_new_tokens": 4, "do_sample": False, "pad_token_id": 0}
    assert torch.equal(ours.generate(tokens, **options).cpu(), dense.generate(TOKENS, **options))


def count_weights(model):
    return sum(isinstance(getattr(module, "weight", None), bl.Weight) for module in model.modules())


@pytest.mark.parametrize("kind", MODELS)
def test_quantize_model(place, kind, tmp_path):
    dense = random_model(kind)
    ours = bl.nn.quantize_model(copy.deepcopy(dense), "int4", 32).to(place)
    assert count_weights(ours) == {"llama": 14, "gpt2": 8}.get(kind, 12)
    assert_same(ours, give_values(dense, ours))
    ours.save_pretrained(tmp_path)
    assert_same(bl.nn.from_pretrained(tmp_path), dense)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "mixtral", "qwen3_moe"])
def test_the_command_and_from_pretrained(place, kind, tmp_path):
    dense = random_model(kind)
    dense.save_pretrained(tmp_path / "floats", max_shard_size="200KB")
    done = command(
        "quantize", tmp_path / "floats", "-o", tmp_path / "out", "--format", "UINT4", "--group-size", 32, "--no-search"
    )
    assert done.returncode == 0, done.stderr
    ours = bl.nn.from_pretrained(tmp_path / "out", place, torch.float32)
    wanted = bl.nn.quantize_model(copy.deepcopy(dense), "uint4", 32)
    assert count_weights(ours) == count_weights(wanted)
    assert_same(ours, give_values(dense, wanted))
    limited = bl.nn.from_pretrained(tmp_path / "out", place, torch.float32, memory_limit="30kB", disk_limit=0)
    assert any(m.weight.tier != "device" for m in limited.modules() if isinstance(getattr(m, "weight", 0), bl.Weight))
    assert torch.equal(*(model(TOKENS.to(place)).logits for model in (limited, ours)))
    listed = json.loads(command("inspect", tmp_path / "out", "--json").stdout)["tensors"]
    assert {(each["format"], each.get("group_size")) for each in listed} == {("uint4", 32), ("float32", None)}
    assert "MB" in command("inspect", tmp_path / "floats").stdout


def test_the_command_keeps_its_source_and_names_a_bad_layer(tmp_path):
    (path := tmp_path / "model.safetensors").write_bytes(
        safetensors_bytes({"a.weight": np.full((16, 32), np.nan, "f")})
    )
    for output, words in (
        (path, "would replace"),
        (tmp_path, "would replace"),
        (tmp_path / "b.safetensors", "'a.weight' in"),
    ):
        done = command("quantize", path, "-o", output)
        assert done.returncode == 1 and words in done.stderr and list(tmp_path.iterdir()) == [path]


def test_the_command_replaces_only_its_own_results(tmp_path):
    for name in ("source", "other"):
        random_model("gpt2").save_pretrained(tmp_path / name)
    random_model("gpt2", MODELS["gpt2"] | {"n_layer": 1}).save_pretrained(tmp_path / "smaller")
    assert "is not an earlier result" in command("quantize", tmp_path / "source", "-o", tmp_path / "other").stderr
    for _ in range(2):
        assert command("quantize", tmp_path / "source/model.safetensors", "-o", tmp_path / "out").returncode == 0
    assert "is not an earlier result" in command("quantize", tmp_path / "smaller", "-o", tmp_path / "out").stderr
    assert count_weights(bl.nn.from_pretrained(tmp_path / "out", dtype="auto")) == 8


def test_the_command_keeps_another_result_and_its_files(tmp_path):
    random_model("gpt2").save_pretrained(source := tmp_path / "source")
    bl.save(adapter := tmp_path / "adapter.safetensors", {"a": np.ones(3)})
    assert "is not an earlier result" in command("quantize", source, "-o", adapter).stderr
    assert "GGUF" in command("quantize", source, "-o", tmp_path / "out.gguf").stderr
    assert command("quantize", source, "-o", tmp_path / "out").returncode == 0
    (source / "generation_config.json").unlink()
    assert "generation_config.json' belongs to no part" in command("quantize", source, "-o", tmp_path / "out").stderr


def test_a_folder_that_was_saved_in_both_forms(tmp_path):
    dense = random_model("gpt2")
    dense.save_pretrained(tmp_path, max_shard_size="200KB")
    assert command("quantize", tmp_path, "-o", tmp_path / "model.safetensors").returncode == 0
    with pytest.raises(ValueError, match="holds two checkpoints"):
        bl.load(tmp_path)
    for shard in tmp_path.glob("model-*"):
        shard.unlink()
    assert count_weights(bl.nn.from_pretrained(tmp_path)) == 8


TRANSLATORS = {
    "switch_transformers": {"d_model": 32, "d_kv": 16, "d_ff": 32, "num_layers": 1, "num_decoder_layers": 1}
    | {"num_heads": 2, "num_experts": 2, "num_sparse_encoder_layers": 0, "num_sparse_decoder_layers": 0},
    "marian": {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "pad_token_id": 0, "decoder_start_token_id": 0},
}


@pytest.mark.parametrize("kind", TRANSLATORS)
def test_saving_keeps_a_scaled_output_and_computed_tables(kind, tmp_path):
    config = transformers.AutoConfig.for_model(kind, vocab_size=96, **TRANSLATORS[kind])
    model = bl.nn.quantize_model(transformers.AutoModelForSeq2SeqLM.from_config(config).eval(), "int8", only="lm_head")
    model.save_pretrained(tmp_path)
    logits = [each(TOKENS, decoder_input_ids=TOKENS).logits for each in (bl.nn.from_pretrained(tmp_path), model)]
    torch.testing.assert_close(*logits)


def write_model(folder, dense, tensors, quantization):
    dense.config.save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": quantization}
    (folder / "config.json").write_text(json.dumps(config, indent=2), "utf-8-sig", newline="\r\n")
    (folder / "model.safetensors").write_bytes(safetensors_bytes(tensors))


def as_gptq(folder, changes=None, left_out=None):
    dense = random_model("llama")
    tensors = {name: tensor.numpy() for name, tensor in dense.named_parameters()}
    for name, module in dense.model.layers.named_modules(prefix="model.layers"):
        if isinstance(module, torch.nn.Linear):
            own, config, values = gptq(shuffled=True, group=32, n=module.out_features, k=module.in_features)
            module.weight.copy_(torch.from_numpy(values))
            del tensors[f"{name}.weight"]
            tensors |= {f"{name}.{key}": value for key, value in (own | {"bias": np.zeros(len(values), "f2")}).items()}
    dense.config.update(changes or {})
    write_model(folder, dense, {key: value for key, value in tensors.items() if key != left_out}, config)
    return dense


def test_a_gptq_model_loads_saves_and_compiles(place, tmp_path):
    dense = as_gptq(tmp_path)
    ours = bl.nn.from_pretrained(tmp_path, place, torch.float32)
    assert_same(ours, dense)
    ours.save_pretrained(tmp_path / "again")
    assert_same(bl.nn.from_pretrained(tmp_path / "again"), dense)
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    with torch.no_grad():
        torch.testing.assert_close(compiled(TOKENS.to(place)).logits.cpu(), dense(TOKENS).logits, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("changes", "left_out", "words"),
    [
        ({"num_hidden_layers": 1}, None, "'model.layers.1.* has no place"),
        ({"num_hidden_layers": 3}, None, "'model.layers.2.* is missing"),
        ({"intermediate_size": 256}, None, r"gate_proj' has shape \[128, 64\], but the config calls for \[256, 64\]"),
        ({}, "model.norm.weight", "'model.norm.weight' is missing"),
    ],
)
def test_a_config_that_describes_another_model(changes, left_out, words, tmp_path):
    as_gptq(tmp_path, changes, left_out)
    with pytest.raises(ValueError, match=f"{tmp_path}.*{words}"):
        bl.nn.from_pretrained(tmp_path)


def test_awq_divides_an_activation(tmp_path):
    dense, scales = random_model("gpt_neox", SIZES | {"num_attention_heads": 4}), torch.rand(128) + 0.5
    tensors = {name: tensor.numpy().copy() for name, tensor in dense.named_parameters()}
    tensors["gpt_neox.layers.1.mlp.dense_4h_to_h.weight"] *= scales.numpy()
    write_model(tmp_path, dense, tensors | {"gpt_neox.layers.1.mlp.act.scales": scales.numpy()}, None)
    assert_same(bl.nn.from_pretrained(tmp_path), dense)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model.layers.0.mlp.up_proj.weight": np.ones((128, 64), np.int8)}, "holds torch.int8 codes"),
        ({"model.layers.0.mlp.factor": np.ones(3, np.float32)}, "factor' has no place"),
    ],
)
def test_tensors_that_would_be_misread(changes, words, tmp_path):
    dense = random_model("llama")
    write_model(tmp_path, dense, {name: tensor.numpy() for name, tensor in dense.named_parameters()} | changes, None)
    with pytest.raises(ValueError, match=words):
        bl.nn.from_pretrained(tmp_path)


@pytest.mark.parametrize("infinity", ["Infinity", '{"__float__": "Infinity"}'])
def test_a_config_with_an_infinity(infinity, tmp_path):
    random_model("gpt2").save_pretrained(tmp_path)
    text = (tmp_path / "config.json").read_text()
    (tmp_path / "config.json").write_text(text.replace("{", f'{{"limits": ["NaN", {infinity}, -Infinity],', 1))
    assert bl.nn.from_pretrained(tmp_path).config.limits == ["NaN", np.inf, -np.inf]
    (tmp_path / "config.json").write_text(text.replace('"n_head": 2', '"n_head": 0'))
    with pytest.raises(bl.Error, match="cannot build the config"):
        bl.nn.from_pretrained(tmp_path)


def test_gpt_oss(place, tmp_path):
    dense = random_model("gpt_oss")
    tensors = {name: tensor.numpy() for name, tensor in dense.named_parameters()}
    for name in [name for name in tensors if name.endswith("_proj")]:
        own, config, values = gpt_oss(tensors.pop(name).transpose(0, 2, 1).shape, len(tensors))
        dense.get_parameter(name).copy_(torch.from_numpy(values).mT)
        tensors |= {f"{name}_{key}": value for key, value in own.items()}
    write_model(tmp_path, dense, tensors, config)
    assert_same(bl.nn.from_pretrained(tmp_path, place, torch.float32), dense)


@pytest.mark.parametrize(("kind", "causal"), [("llama", True), ("qwen2", True), ("qwen3", True), ("qwen3", False)])
def test_a_gguf_model(place, kind, causal, tmp_path):
    gguf = pytest.importorskip("gguf")
    dense, writer = random_model(kind, MODELS["llama"]), gguf.GGUFWriter(tmp_path / "m.gguf", kind)
    writer.add_embedding_length(64), writer.add_feed_forward_length(128), writer.add_block_count(2)
    writer.add_context_length(512), writer.add_head_count(4), writer.add_head_count_kv(2)
    writer.add_eos_token_id(1), writer.add_causal_attention(causal)
    dense.config.is_causal = causal
    writer.add_layer_norm_rms_eps(dense.config.rms_norm_eps), writer.add_token_list(list(map(str, range(96))))
    names, blocks = gguf.get_tensor_name_map(gguf.MODEL_ARCH[kind.upper()], 2), gguf.GGMLQuantizationType.Q8_0
    for name, parameter in dense.named_parameters():
        stored = parameter.numpy().copy()
        if is_quantized := (stored.ndim == 2 and "0.self_attn.k" not in name):
            parameter.copy_(torch.from_numpy(gguf.dequantize(stored := gguf.quantize(stored, blocks), blocks)))
        if kind == "llama" and re.search("[qk]_proj", name):
            stored = stored.reshape(-1, 2, 8, stored.shape[1]).swapaxes(1, 2).reshape(stored.shape)
        writer.add_tensor(
            names.get_name(name, [".weight", ".bias"]), stored, raw_dtype=blocks if is_quantized else None
        )
    writer.add_tensor("rope_freqs.weight", np.arange(1, 9, dtype=np.float32))
    dense.model.rotary_emb.inv_freq /= torch.arange(1, 9)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    ours = bl.nn.from_pretrained(tmp_path / "m.gguf", place, torch.float32)
    assert isinstance(ours.lm_head, bl.nn.Linear) and isinstance(ours.get_input_embeddings(), bl.nn.Embedding)
    assert_same(ours, dense)
    remote = bl.nn.from_pretrained(f"file://{tmp_path}/m.gguf", place, torch.float32)
    assert torch.equal(*(model(TOKENS.to(place)).logits for model in (remote, ours)))
    ours.save_pretrained(tmp_path / "saved")
    assert_same(bl.nn.from_pretrained(tmp_path / "saved/model.safetensors"), dense)
    command("quantize", tmp_path / "m.gguf", "-o", tmp_path / "converted", "--skip", "k_proj")
    assert_same(bl.nn.from_pretrained(tmp_path / "converted"), dense)


@pytest.mark.skipif(not (DATA / "text").is_dir(), reason="the text is absent; set BITLATHE_TEST_DATA")
def test_the_perplexity_of_a_real_model(place):
    name = "distilbert/distilgpt2"
    try:
        ours, tokenizer = bl.nn.from_pretrained(name), transformers.AutoTokenizer.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    text = (DATA / "text/Isaac.Newton-Opticks.txt").read_text()[20000:30000]
    tokens, dense = tokenizer(text, return_tensors="pt").input_ids[:, :512], copy.deepcopy(ours)
    with torch.no_grad():
        bl.nn.quantize_model(ours, "uint4", 32, activations="int8" if place == "cpu" else None)
        wanted = give_values(dense, ours)(tokens, labels=tokens).loss.exp()
        ours, tokens = ours.to(place, torch.float32 if place == "cpu" else torch.float16), tokens.to(place)
        assert wanted < 200 and abs(ours(tokens, labels=tokens).loss.exp().cpu() / wanted - 1) < 0.005


@pytest.mark.parametrize("writer", ["save_pretrained", "a part quantized", "the command"])
def test_our_folder_is_marked_and_one_without_the_mark_still_opens(writer, tmp_path):
    model = random_model("llama")
    model.save_pretrained(tmp_path / "floats")
    if writer == "the command":
        command("quantize", tmp_path / "floats", "-o", tmp_path / "ours")
    else:
        bl.nn.quantize_model(model if writer == "save_pretrained" else model.model.layers[0].mlp, "int4")
        model.save_pretrained(tmp_path / "ours")
        model.config.save_pretrained(tmp_path / "ours")
        assert type(model.config) is transformers.LlamaConfig
    assert "bitlathe.nn.from_pretrained" in (tmp_path / "ours/config.json").read_text()
    transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "floats")
    expected = bl.nn.from_pretrained(tmp_path / "ours")(TOKENS).logits
    config = json.loads((path := tmp_path / "ours/config.json").read_text())
    path.write_text(json.dumps(config | {"quantization_config": {"quant_method": "bitlathe", "version": 3}}))
    with pytest.raises(ValueError, match="up to version 2"):
        bl.load(tmp_path / "ours")
    del config["quantization_config"], config["transformers_weights"]
    path.write_text(json.dumps(config))
    bl.nn.from_pretrained(tmp_path / "ours").save_pretrained(tmp_path / "ours")
    assert torch.equal(bl.nn.from_pretrained(tmp_path / "ours")(TOKENS).logits, expected)
    random_model("llama").save_pretrained(tmp_path / "ours")
    transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "ours")


def test_generation_settings_in_the_config(tmp_path):
    config = transformers.AutoConfig.for_model("bart", vocab_size=96, **TRANSLATORS["marian"])
    transformers.AutoModelForSeq2SeqLM.from_config(config).save_pretrained(tmp_path)
    (tmp_path / "generation_config.json").unlink()
    settings = json.loads((tmp_path / "config.json").read_text()) | {"num_beams": 3, "forced_bos_token_id": 5}
    (tmp_path / "config.json").write_text(json.dumps(settings | {"no_repeat_ngram_size": 2, "max_length": 9}))
    ours, theirs = bl.nn.from_pretrained(tmp_path), transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path)
    assert ours.generation_config.num_beams == 3 and torch.equal(ours.generate(TOKENS), theirs.generate(TOKENS))


def test_cuda_is_pytorch_s_current_card(tmp_path, monkeypatch):
    random_model("gpt2").save_pretrained(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 99)
    asked = []
    monkeypatch.setattr(bl._core, "load", lambda path, device, *_: asked.append(device) or 1 / 0)
    with pytest.raises(ZeroDivisionError):
        bl.nn.from_pretrained(tmp_path, "cuda")
    assert asked == ["cuda:99"]


@pytest.mark.parametrize("packed", [True, False])
def test_a_quantized_embedding_with_a_tied_bias_is_saved_whole(packed, tmp_path):
    config = transformers.BertConfig(**SIZES, num_attention_heads=2)
    transformers.BertForMaskedLM(config).save_pretrained(tmp_path / "floats")
    command("quantize", tmp_path / "floats", "-o", tmp_path / "codes", "--only", "bert.embeddings.word_embeddings")
    ours = bl.nn.from_pretrained(tmp_path / "codes", packed_embeddings=packed)
    assert isinstance(ours.get_input_embeddings(), bl.nn.Embedding if packed else torch.nn.Embedding)
    assert ours.get_input_embeddings().padding_idx == 0
    ours.save_pretrained(tmp_path / "saved")
    assert torch.equal(bl.nn.from_pretrained(tmp_path / "saved")(TOKENS).logits, ours(TOKENS).logits)
