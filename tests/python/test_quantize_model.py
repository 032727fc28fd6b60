"""`quantize_model` keeps a model's function, or refuses and changes nothing."""

import copy
import warnings

import bitlathe as bl
import pytest
from test_models import TOKENS, count_weights, random_model

torch = pytest.importorskip("torch")


@pytest.fixture
def model():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Tanh(), torch.nn.Linear(64, 64))


def assert_same_function(model):
    x = torch.randn(3, 64)
    before = model(x)
    assert count_weights(bl.nn.quantize_model(model, "float16")) == 2
    torch.testing.assert_close(model(x), before, atol=5e-3, rtol=0)


def test_hooks_move_to_the_new_layer_with_their_state_and_handles(model):
    model[0].register_buffer("gain", torch.rand(64))
    model[0].register_forward_pre_hook(
        lambda layer, values, named: ((values[0] * layer.gain,), named), with_kwargs=True
    )
    handle = model[2].register_forward_hook(lambda layer, values, y: y + 100)
    model[2].register_full_backward_hook(lambda layer, gradients, _: (gradients[0] * 0,))
    assert_same_function(model)
    handle.remove()
    (y := model(x := torch.randn(64, requires_grad=True))).sum().backward()
    assert y.max() < 50 and not x.grad.any()


def test_a_parametrized_weight(model):
    torch.nn.utils.parametrizations.weight_norm(model[2]).parametrizations.weight.original0.data *= 2
    assert_same_function(model)


def test_the_hooks_of_accelerate(model):
    hooks = pytest.importorskip("accelerate.hooks")
    for layer in (model[0], model[2]):
        hooks.add_hook_to_module(layer, hooks.AlignDevicesHook("cpu"))
    hooks.remove_hook_from_module(model[2])
    assert_same_function(model)
    assert model[0]._hf_hook.execution_device == "cpu"


def pruned(layer):
    from torch.nn.utils import prune

    prune.l1_unstructured(layer, "weight", 0.5)


def normalized(layer):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        torch.nn.utils.weight_norm(layer)


def patched(layer):
    layer.forward = lambda x: torch.nn.functional.linear(x, layer.weight * 2)


def with_its_own_call(layer):
    layer.__class__ = type("Doubling", (torch.nn.Linear,), {"__call__": lambda own, x: own.forward(x) * 2})


def spoiled(layer):
    layer.weight.data[0, 0] = torch.nan


@pytest.mark.parametrize(
    "change", [pruned, normalized, torch.nn.utils.spectral_norm, patched, with_its_own_call, spoiled]
)
def test_a_layer_is_refused_by_name_and_nothing_changes(change, model):
    change(model[2])
    layers = list(model)
    with pytest.raises(ValueError, match="^2: "):
        bl.nn.quantize_model(model, "int4")
    assert list(model) == layers
    assert bl.nn.quantize_model(model, "int8", skip="2")[0].weight.dtype == "int8"


def test_a_failure_leaves_experts_whole():
    model = random_model("mixtral")
    before = model(TOKENS).logits
    patched(model.model.layers[1].self_attn.q_proj)
    with pytest.raises(ValueError, match="model.layers.1.self_attn.q_proj: its forward"):
        bl.nn.quantize_model(model, "int4", 32)
    del model.model.layers[1].self_attn.q_proj.forward
    assert torch.equal(model(TOKENS).logits, before)


def test_adapters_stay_trainable():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=16, target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    model = peft.get_peft_model(random_model("llama"), config)
    skipping = bl.nn.quantize_model(copy.deepcopy(model), "int8", 16, skip="q_proj")
    trainable = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    bl.nn.quantize_model(model, "int8", 16)(TOKENS, labels=TOKENS).loss.backward()
    assert [sum(isinstance(own, bl.nn.Linear) for own in each.modules()) for each in (model, skipping)] == [14, 12]
    assert {name for name, own in model.named_parameters() if own.grad is not None and own.grad.any()} == trainable
