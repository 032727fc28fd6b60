"""Through transformers' own loading and methods, and PEFT."""

import copy
import importlib
import pickle
import weakref

import bitlathe as bl
import pytest
from conftest import command, python
from test_models import (
    MODELS,
    SIZES,
    TOKENS,
    assert_same,
    count_weights,
    give_values,
    random_model,
    torch,
    transformers,
)

peft, Auto = pytest.importorskip("peft"), transformers.AutoModelForCausalLM
importlib.import_module("bitlathe.nn")  # or transformers would not open our folders


def saved(kind, folder, settings=None):
    (dense := random_model(kind, settings)).save_pretrained(folder)
    return dense


@pytest.mark.parametrize("kind", MODELS)
def test_quantizing_while_loading_and_loading_the_result(kind, tmp_path):
    dense = saved(kind, tmp_path / "floats")
    options = {"quantization_config": bl.nn.Config("int4", 32), "device_map": "auto", "attn_implementation": "eager"}
    ours = Auto.from_pretrained(tmp_path / "floats", **options).cpu()
    wanted = bl.nn.quantize_model(copy.deepcopy(dense), "int4", 32)
    assert count_weights(ours) == count_weights(wanted) and ours.config._attn_implementation == "eager"
    assert ours.num_parameters() == dense.num_parameters() > 2 * ours.num_parameters(only_trainable=True)
    packed = ours.num_parameters() - sum(own.numel() for own in ours.parameters())
    saving = dense.get_memory_footprint() - ours.get_memory_footprint()
    assert 4 - 1.5 < saving / packed < 4 - 0.5
    ours.tie_weights()
    assert_same(ours, give_values(dense, wanted))
    ours.save_pretrained(tmp_path / "ours")
    again, report = Auto.from_pretrained(tmp_path / "ours", output_loading_info=True)
    assert not any(report.values()) and count_weights(again) == count_weights(ours)
    assert_same(again, dense)
    assert_same(bl.nn.from_pretrained(tmp_path / "floats", **options).cpu(), dense)


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_a_folder_of_the_command(kind, tmp_path):
    dense = saved(kind, tmp_path / "floats")
    assert command("quantize", tmp_path / "floats", "-o", tmp_path / "ours", "--no-calibration").returncode == 0
    ours, wanted = Auto.from_pretrained(tmp_path / "ours"), bl.nn.from_pretrained(tmp_path / "ours")
    assert_same(ours, wanted)
    ours.tie_weights()
    assert ours.num_parameters() == dense.num_parameters() and isinstance(ours.lm_head.weight, bl.Weight)
    assert (ours.lm_head.weight is ours.model.embed_tokens.weight) == (kind == "llama")
    ours.resize_token_embeddings(100)
    torch.testing.assert_close(ours(TOKENS).logits[..., :96], wanted(TOKENS).logits, rtol=1e-3, atol=1e-4)
    assert ours.lm_head.weight.requires_grad
    assert ours(TOKENS).logits.shape[-1] == 100 and (ours.lm_head.weight is ours.model.embed_tokens.weight) == (
        kind == "llama"
    )
    ours.save_pretrained(tmp_path / "resized")
    assert_same(Auto.from_pretrained(tmp_path / "resized"), ours)


def test_a_new_head_stays_in_floats_and_a_tied_one_can_be_quantized(tmp_path):
    dense = saved("llama", tmp_path)
    config = bl.nn.Config("int8", only="*")
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path, quantization_config=config)
    assert type(classifier.score) is torch.nn.Linear and count_weights(classifier) == 14
    ours = Auto.from_pretrained(tmp_path, quantization_config=config)
    ours.tie_weights()
    assert count_weights(ours) == 15 and torch.equal(ours.model.embed_tokens.weight, dense.model.embed_tokens.weight)
    ours.save_pretrained(tmp_path / "ours")
    assert_same(Auto.from_pretrained(tmp_path / "ours"), ours)


def test_refusals(tmp_path):
    saved("llama", tmp_path / "sub")
    with pytest.raises(ValueError, match="no weight format 'int9'"):
        bl.nn.Config("int9")
    with pytest.raises(ValueError, match="not offloaded"):
        Auto.from_pretrained(tmp_path / "sub", quantization_config=bl.nn.Config("int4"), device_map={"": "disk"})
    with pytest.raises(TypeError, match="'revison' is neither"):
        bl.nn.from_pretrained(tmp_path / "sub", revison="main")
    assert not bl.nn.from_pretrained(tmp_path, subfolder="sub", use_cache=False, revision="main").config.use_cache


def test_only_a_process_that_has_imported_bl_nn_opens_our_folders(tmp_path):
    bl.nn.quantize_model(random_model("llama"), "int4").save_pretrained(tmp_path)
    done = python(f"""
        import sys, bitlathe.nn
        assert "transformers" not in sys.modules
        from transformers import AutoModelForCausalLM, quantizers
        print(AutoModelForCausalLM.from_pretrained("{tmp_path}").model.layers[0].mlp.up_proj.weight)
        for table in (quantizers.auto.AUTO_QUANTIZER_MAPPING, quantizers.auto.AUTO_QUANTIZATION_CONFIG_MAPPING):
            del table["bitlathe"]
        AutoModelForCausalLM.from_pretrained("{tmp_path}")
    """)
    assert "dtype='int4'" in done.stdout and "bitlathe.nn.from_pretrained" in done.stderr.splitlines()[-1]


def test_floats_that_transformers_converts(tmp_path):
    """Its file has q, k and v in one matrix."""
    config = transformers.AutoConfig.for_model("nomic_bert", **SIZES, num_attention_heads=4)
    (dense := transformers.AutoModel.from_config(config).eval()).save_pretrained(tmp_path)
    assert any("Wqkv" in name for name in bl.load(tmp_path))
    torch.testing.assert_close(bl.nn.from_pretrained(tmp_path)(TOKENS)[0], dense(TOKENS)[0])


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("mamba", {"hidden_size": 64, "num_hidden_layers": 1, "vocab_size": 96, "tie_word_embeddings": False}),
        ("rwkv", SIZES | {"rescale_every": 0}),
    ],
)
def test_models_that_read_a_weight_as_a_tensor(kind, settings):
    dense = random_model(kind, settings)
    ours = bl.nn.quantize_model(copy.deepcopy(dense), "int8", 16, only="*")
    torch.testing.assert_close(ours(TOKENS).logits, give_values(dense, ours)(TOKENS).logits, rtol=1e-3, atol=1e-4)
    assert count_weights(ours) > 3


def test_a_layers_weight_is_a_weight_and_a_tensor():
    packed = bl.quantize(torch.randn(24, 32), "int4", 16)
    layer, values, x = (
        bl.nn.Linear(packed),
        torch.from_numpy(packed.dequantize()),
        torch.randn(3, 32, requires_grad=True),
    )
    weight = layer.weight
    assert (weight.dtype, weight.device, weight.shape, weight.nbytes) == ("int4", "cpu", (24, 32), packed.nbytes)
    assert torch.equal(bl.matmul(x, weight), layer(x)) and bl.concat([weight, weight.shard(0, 0, 2)]).shape == (36, 32)
    assert torch.equal(x @ weight.T, x @ values.T) and torch.equal(weight.chunk(2)[1], values[12:])
    assert x.to(layer.bfloat16().weight.dtype).dtype == layer.weight.dtype == torch.bfloat16
    twin, thawed = copy.deepcopy(layer.float()), pickle.loads(pickle.dumps(layer))
    layer.weight[3].zero_()
    assert type(layer) is torch.nn.Linear and not layer(x)[:, 3].any() and torch.equal(layer.weight[4:], values[4:])
    assert torch.equal(twin(x), thawed(x)) and twin(x)[:, 3].all() and isinstance(twin, bl.nn.Linear)
    alive = weakref.ref(packed)
    del packed, weight, twin
    assert alive() is None


def test_a_layer_that_the_first_release_pickled():
    layer = bl.nn.Linear(bl.quantize(torch.randn(16, 32), "int4"), torch.randn(16))
    state = {name: value for name, value in vars(layer).items() if name not in ("_weight", "packed", "floats")}
    old = bl.nn.Linear.__new__(bl.nn.Linear)
    old.__setstate__(state | {"weight": layer.packed})
    assert torch.equal(old(x := torch.randn(2, 32)), layer(x))


@pytest.mark.parametrize(("kind", "options"), [("llama", {}), ("llama", {"use_dora": True}), ("gpt2", {})])
def test_an_adapter_trains_loads_and_merges(kind, options, tmp_path):
    saved(kind, tmp_path / "floats")

    def base():
        return Auto.from_pretrained(tmp_path / "floats", quantization_config=bl.nn.Config("nf4", 32))

    model = peft.get_peft_model(base(), peft.LoraConfig(target_modules="all-linear", **options))
    optimizer, losses = torch.optim.Adam([own for own in model.parameters() if own.requires_grad], 3e-3), []
    for _ in range(4):
        optimizer.zero_grad()
        losses.append(model(TOKENS, labels=TOKENS).loss)
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] - 0.1 and count_weights(model) >= count_weights(base())
    model.save_pretrained(tmp_path / "adapter")
    again = peft.PeftModel.from_pretrained(base(), tmp_path / "adapter")
    assert torch.equal(again(TOKENS).logits, wanted := model.eval()(TOKENS).logits)
    merged = again.merge_and_unload()
    merged.save_pretrained(tmp_path / "merged")
    assert "bitlathe" not in (tmp_path / "merged/config.json").read_text()
    for each in (merged, Auto.from_pretrained(tmp_path / "merged")):
        torch.testing.assert_close(each(TOKENS).logits, wanted, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("shard", ["1GB", "20KB"])
def test_a_variant_beside_another(shard, tmp_path):
    models = {name: bl.nn.quantize_model(random_model("llama"), name or "int8") for name in (None, "int2")}
    for name, model in models.items():
        model.save_pretrained(tmp_path, variant=name, max_shard_size=shard)
    for name, model in models.items():
        assert torch.equal(Auto.from_pretrained(tmp_path, variant=name)(TOKENS).logits, model(TOKENS).logits)


def test_the_recipe_of_qlora_with_a_trained_head(tmp_path):
    saved("llama", tmp_path / "floats")
    options = {"quantization_config": bl.nn.Config("nf4", 32, only="*"), "dtype": torch.bfloat16}
    base = peft.prepare_model_for_kbit_training(Auto.from_pretrained(tmp_path / "floats", **options))
    model = peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"])).train()
    model(TOKENS, labels=TOKENS).loss.backward()
    assert base.is_gradient_checkpointing and (head := base.lm_head.modules_to_save.default.weight).grad.any()
    head.data *= 2
    model.save_pretrained(tmp_path / "adapter")
    wanted = model.eval()(TOKENS).logits
    assert torch.equal(Auto.from_pretrained(tmp_path / "adapter", **options)(TOKENS).logits, wanted)
    torch.testing.assert_close(model.merge_and_unload().float()(TOKENS).logits, wanted.float(), rtol=0.05, atol=0.1)


def test_the_data_of_a_weight_is_changed_and_put_back():
    first, second, third = (bl.nn.Linear(packed := bl.quantize(torch.ones(16, 32), "int4")) for _ in range(3))
    x, wanted = torch.ones(32), torch.from_numpy(packed.dequantize()).sum(1)
    data = first.weight.data
    first.weight.data = data.add_(1)
    torch.testing.assert_close(first(x), wanted + 32)
    data, second.weight.data = second.weight.data, torch.zeros(16, 32)
    assert not second(x).any()
    second.weight.data = data
    torch.testing.assert_close(second(x), wanted)
    assert third.weight.device == torch.device("cpu") and third.weight.device.index is None
    third.weight.to("cpu").requires_grad = True
    third(x).sum().backward()
    assert third.weight.grad.all()


@pytest.mark.parametrize("is_cast", [False, True])
def test_our_lora_layer_computes_what_pefts_does(is_cast):
    torch.manual_seed(0)
    model = bl.nn.quantize_model(torch.nn.Sequential(torch.nn.Linear(64, 48)), "int4", 32)
    config = peft.LoraConfig(target_modules=["0"], lora_alpha=24, init_lora_weights=False)
    layer, x = peft.inject_adapter_in_model(config, model)[0], torch.randn(2, 5, 64, requires_grad=True)
    assert type(layer) is not peft.tuners.lora.Linear
    results = []
    for forward in type(layer).forward, peft.tuners.lora.Linear.forward:
        with torch.autocast("cpu", torch.bfloat16, is_cast):
            y = forward(layer, x)
        trained = [x, *(each for each in layer.parameters() if each.requires_grad)]
        results.append([y, *torch.autograd.grad(y.square().sum(), trained)])
    for ours, theirs in zip(*results, strict=True):
        assert ours.dtype == theirs.dtype and (ours - theirs).norm() < (0.02 if is_cast else 1e-5) * theirs.norm()


def test_activations_reach_the_layers_that_a_config_quantizes(tmp_path):
    random_model("llama").save_pretrained(tmp_path)
    model = bl.nn.from_pretrained(tmp_path, activations="int8", quantization_config=bl.nn.Config("int4", 32))
    assert {layer.activations for layer in model.modules() if isinstance(layer, bl.nn.Linear)} == {"int8"}
