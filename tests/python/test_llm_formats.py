"""Whole models in each format of checkpoint give the logits of transformers on the decoded weights."""

import copy
import re

import bitlathe as bl
import numpy as np
import pytest
from checkpoint_files import BF16, E4M3, awq, compressed_config, gptq, integers, safetensors_bytes, words
from conftest import command, need
from gguf_models import write_gguf
from llm_files import logits_of, random_model, random_tokens, torch, update_json
from test_llm_models import check_decoding, error_of, tolerance

SIZES = {"hidden_size": 128, "intermediate_size": 192, "num_attention_heads": 4, "num_key_value_heads": 2}
SIZES |= {"head_dim": 32, "num_hidden_layers": 1}
TOKENS = random_tokens(21)


@pytest.fixture(params=["cpu", "cuda"])
def place(request):
    return need(request.param)


def assert_same(path, place, model, is_bfloat16=False, at_least=0, **options):
    for activations in (None, "auto"):
        llm = bl.LLM(path, place, activations=activations, **options)
        most = max(tolerance(llm, activations, is_bfloat16), at_least if activations else 0)
        assert error_of(llm.logits(TOKENS), logits_of(model, TOKENS)) < most
        check_decoding(llm, model, [TOKENS[:4], TOKENS[4:7]], 2, most)


@pytest.mark.parametrize("gpu", ["sim:sm_90", "cuda"])
def test_a_gpu_rounds_activations_only_where_it_gains(gpu, tmp_path):
    random_model("llama", **SIZES).save_pretrained(tmp_path)
    exact, rounding = (bl.LLM(tmp_path, need(gpu), weights="int4", activations=kind) for kind in ("auto", "int8"))
    np.testing.assert_array_equal(rounding.logits(TOKENS), exact.logits(TOKENS))
    first, second = (
        llm.generate(random_tokens(130), max_tokens=1, temperature=0, logprobs=1) for llm in (exact, rounding)
    )
    assert first.tokens == second.tokens and 1e-4 < abs(first.logprobs[0].chosen - second.logprobs[0].chosen) < 0.1


# Each of these takes a matrix and its number in the model. It gives tensors, their config, and their values.


def first_rows(tensors, config, values, rows, packed):
    """A writer's numbers follow from the shape, so each matrix is cut from one of another height."""
    kept = {name: array[:, : rows // 8 if name in packed else rows] for name, array in tensors.items()}
    return kept | {"scales": kept["scales"] / 4}, config, values[:rows] / 4


def as_gptq(matrix, number, shuffled=False):
    tensors, config, values = gptq(shuffled=shuffled, group=64, n=len(matrix) + 8 * number, k=matrix.shape[1])
    groups = tensors.pop("g_idx")
    tensors, config, values = first_rows(tensors, config, values, len(matrix), ["qzeros"])
    return tensors | {"g_idx": groups}, config, values


def as_act_order(matrix, number):
    return as_gptq(matrix, number, shuffled=True)


def as_shared_act_order(matrix, number):
    """Projections of the same input have the same order, as they do in published models."""
    tensors, config, _ = as_gptq(matrix, number)
    codes = (tensors["qweight"].T[:, :, None] >> np.arange(0, 32, 4) & 15).reshape(matrix.shape)
    zeros = (tensors["qzeros"][:, :, None] >> np.arange(0, 32, 4) & 15).reshape(-1, len(matrix)) + 1
    groups = np.random.default_rng(0).permutation(tensors["g_idx"])
    values = np.float32(codes - zeros[groups].T) * tensors["scales"][groups].T
    return tensors | {"g_idx": groups}, config | {"desc_act": True}, values


def as_awq(matrix, number):
    return first_rows(*awq(len(matrix) + 8 * number, matrix.shape[1]), len(matrix), ["qweight", "qzeros"])


def as_compressed_tensors(matrix, number):
    rows, columns = matrix.shape
    codes, scales, _, _, values = integers(4, rows + number, columns, 32, True, False)
    tensors = {"weight_packed": words(codes[:rows], 4), "weight_scale": scales[:rows] / 2}
    config = compressed_config(
        "pack-quantized", num_bits=4, type="int", symmetric=True, strategy="group", group_size=32
    )
    return tensors | {"weight_shape": np.int64(matrix.shape)}, config, values[:rows] / 2


def as_bitsandbytes(matrix, number):
    library = pytest.importorskip("bitsandbytes.functional")
    packed, state = library.quantize_4bit(torch.tensor(matrix), compress_statistics=True, quant_type="nf4")
    tensors = {"weight": packed} | {f"weight.{key}": value for key, value in state.as_dict(packed=True).items()}
    values = library.dequantize_4bit(packed, state).numpy()
    return {key: value.numpy() for key, value in tensors.items()}, {"quant_method": "bitsandbytes"}, values


def as_fp8_blocks(matrix, number):
    """The keys and the values each fill half a block."""
    scales = np.random.default_rng(number).uniform(0.002, 0.01, [-(-size // 128) for size in matrix.shape]).astype(BF16)
    each = np.float32(scales).repeat(128, 0).repeat(128, 1)[: len(matrix), : matrix.shape[1]]
    codes, config = (matrix / each).astype(E4M3), {"quant_method": "fp8", "weight_block_size": [128, 128]}
    return {"weight": codes, "weight_scale_inv": scales}, config, np.float32(codes) * each


def as_fp8_tensor(matrix, number):
    scale = np.array(0.002 * (number + 1), np.float32)
    tensors = {"weight": (codes := (matrix / scale).astype(E4M3)), "weight_scale": scale, "input_scale": scale}
    return tensors, {"quant_method": "fp8", "activation_scheme": "static"}, np.float32(codes) * scale


WRITERS = [as_gptq, as_act_order, as_shared_act_order, as_awq, as_compressed_tensors, as_bitsandbytes]
WRITERS += [as_fp8_blocks, as_fp8_tensor]


def write_quantized(folder, model, writer, kept="lm_head"):
    tensors = {name: tensor.numpy() for name, tensor in model.named_parameters()}
    linears = [pair for pair in model.named_modules() if isinstance(pair[1], torch.nn.Linear)]
    for number, (name, module) in enumerate(pair for pair in linears if not re.search(kept, pair[0])):
        stored, config, values = writer(tensors.pop(f"{name}.weight"), number)
        tensors |= {f"{name}.{key}": array for key, array in stored.items()}
        module.weight.copy_(torch.from_numpy(values))
    model.config.save_pretrained(folder)
    update_json(folder / "config.json", quantization_config=config)
    (folder / "model.safetensors").write_bytes(safetensors_bytes(tensors))
    return folder


@pytest.mark.parametrize("name", ["qwen2", "phi3"])
@pytest.mark.parametrize("writer", WRITERS)
def test_a_quantized_folder(place, writer, name, tmp_path):
    """Qwen2's projections have biases and must be joined. Phi-3's gate and up must be taken apart."""
    model = random_model(name, **SIZES)
    assert_same(write_quantized(tmp_path, model, writer), place, model)


@pytest.mark.parametrize(("gpu", "name"), [("sim:sm_80", "llama_biased"), ("sim:sm_90", "phi3"), ("cuda", "phi3")])
def test_act_order_is_folded_into_the_projections_before(gpu, name, tmp_path):
    """Phi-3 has its gate and its up projection in one."""
    gpu = need(gpu)
    model = random_model(name, **SIZES)
    in_order = bl.LLM(write_quantized(tmp_path / "a", model, as_gptq), gpu)
    llm = bl.LLM(write_quantized(tmp_path / "b", model, as_shared_act_order), gpu)
    assert llm._bytes_read - in_order._bytes_read == 3 * 4 * SIZES["hidden_size"]  # the others' lists of columns
    assert error_of(llm.logits(TOKENS[:3]), logits_of(model, TOKENS[:3])) < tolerance(llm, "auto")


def test_a_quantized_head_and_projections_that_are_left_in_floats(place, tmp_path):
    model = random_model("llama", **SIZES, vocab_size=208)
    assert_same(write_quantized(tmp_path, model, as_gptq, kept="k_proj|up_proj"), place, model)


@pytest.mark.parametrize("name", ["llama_biased", "phi3"])
def test_rounding_while_loading(place, name, tmp_path):
    """The embedding and the head keep their floats."""
    model = random_model(name, **SIZES)
    model.save_pretrained(tmp_path, max_shard_size="200KB")
    for parameter in model.model.layers.parameters():
        if parameter.ndim == 2:
            parameter.copy_(torch.from_numpy(bl.quantize(parameter.numpy(), "int4").dequantize()))
    assert_same(tmp_path, place, model, weights="int4")


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_floats_of_16_bits(place, dtype, tmp_path):
    model = random_model("qwen3", **SIZES)
    copy.deepcopy(model).to(getattr(torch, dtype)).save_pretrained(tmp_path)
    for parameter in model.parameters():
        parameter.copy_(parameter.to(getattr(torch, dtype)))
    assert_same(tmp_path, place, model, is_bfloat16=dtype == "bfloat16")


def give_values(model, folder):
    weights = {name: held for name, held in bl.load(folder).items() if isinstance(held, bl.Weight)}
    for name, weight in weights.items():
        model.get_submodule(name).weight.copy_(torch.from_numpy(weight.dequantize()))
    return len(weights)


def test_a_folder_that_was_saved_from_pytorch(place, tmp_path):
    model = random_model("llama", **SIZES)
    bl.nn.quantize_model(copy.deepcopy(model), "uint3", 32).save_pretrained(tmp_path)
    assert give_values(model, tmp_path) == 7
    assert_same(tmp_path, place, model)


def test_a_folder_of_the_command_with_a_quantized_embedding(place, tmp_path):
    model = random_model("llama_biased", **SIZES)
    model.save_pretrained(tmp_path / "floats")
    only = ["--only", "*embed_tokens", "--only", "*_proj"]
    done = command("quantize", tmp_path / "floats", "-o", tmp_path / "codes", "--format", "nf4", *only)
    assert done.returncode == 0 and give_values(model, tmp_path / "codes") == 8, done.stderr
    assert_same(tmp_path / "codes", place, model)


# Of a block of each K-quant: where its float16 scale lies, and the mean code if a scale for the minimums follows it.
K_QUANTS = {"Q2_K": (80, 1.5), "Q3_K": (108, None), "Q4_K": (0, 7.5), "Q5_K": (0, 15.5), "Q6_K": (208, None)}


def random_k_quant(matrix, kind):
    """The gguf library only decodes these. So the codes are random, and the values have the matrix's spread."""
    gguf, (offset, mean) = pytest.importorskip("gguf"), K_QUANTS[kind.name]
    rng = np.random.default_rng(matrix[0].view(np.uint32))
    blocks = rng.integers(0, 256, (matrix.size // 256, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8)
    scales = blocks[:, offset : offset + (4 if mean else 2)].view(np.float16)
    scales[:] = rng.uniform(0.5, 1, (len(blocks), 1)) * ([1, mean] if mean else 1)
    scales *= matrix.std() / gguf.dequantize(blocks, kind).std()
    return blocks.reshape(len(matrix), -1)


WITH_ROUNDED_SCALES = 0.07  # between the errors of float16 and of bfloat16
MIXES = {
    "Q4_K_M": {"v_proj|down_proj|lm_head": "Q6_K", "": "Q4_K"},
    "Q2_K": {"v_proj": "Q4_K", "o_proj|down_proj": "Q3_K", "lm_head": "Q5_K", "": "Q2_K"},
}


def k_quant_model(path, name, mix, monkeypatch):
    def type_of(tensor):
        return next(kind for pattern, kind in MIXES[mix].items() if re.search(pattern, tensor))

    monkeypatch.setattr(pytest.importorskip("gguf"), "quantize", random_k_quant)
    model = random_model(name, **SIZES | {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 8})
    return write_gguf(path, model, type_of), model


@pytest.mark.parametrize(("name", "mix"), [("llama", "Q4_K_M"), ("llama", "Q2_K"), ("phi3", "Q4_K_M")])
def test_gguf_with_k_quants(place, name, mix, tmp_path, monkeypatch):
    path, model = k_quant_model(tmp_path / "m.gguf", name, mix, monkeypatch)
    assert_same(path, place, model, at_least=WITH_ROUNDED_SCALES)


def test_k_quants_whose_scales_wgmma_rounds(tmp_path, monkeypatch):
    path, model = k_quant_model(tmp_path / "m.gguf", "llama", "Q4_K_M", monkeypatch)
    assert error_of(bl.LLM(path, "sim:sm_90").logits(TOKENS), logits_of(model, TOKENS)) < WITH_ROUNDED_SCALES


@pytest.mark.parametrize("name", ["mixtral", "qwen3_5_moe", "gemma4_moe"])
def test_experts_in_the_form_that_transformers_holds_them(name, tmp_path):
    model = random_model(name)
    model.save_pretrained(tmp_path, save_original_format=False)
    assert error_of(bl.LLM(tmp_path, "cpu", activations=None).logits(TOKENS), logits_of(model, TOKENS)) < 2e-4


def test_gpt_oss_as_it_is_published(place, tmp_path):
    model = random_model("gpt_oss")
    tensors = {name: tensor.numpy() for name, tensor in model.named_parameters()}
    levels, rng = np.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6]), np.random.default_rng(0)
    for name in [name for name in tensors if tensors[name].ndim == 3]:
        stack = tensors.pop(name).swapaxes(1, 2)
        codes = rng.integers(0, 16, (*stack.shape[:2], stack.shape[2] // 32, 32), np.uint8)
        scales = rng.integers(121, 124, codes.shape[:3], np.uint8)
        stack[:] = (levels[codes] * np.exp2(scales[..., None] - 127.0)).reshape(stack.shape)
        tensors |= {f"{name}_blocks": codes[..., ::2] | codes[..., 1::2] << 4, f"{name}_scales": scales}
    model.config.save_pretrained(tmp_path)
    update_json(tmp_path / "config.json", quantization_config={"quant_method": "mxfp4"}, swiglu_limit=7.0)
    (tmp_path / "model.safetensors").write_bytes(safetensors_bytes(tensors))
    assert error_of(bl.LLM(tmp_path, place, activations=None).logits(TOKENS), logits_of(model, TOKENS)) < 2e-4


def test_stacks_whose_gate_and_up_differ_in_type(place, tmp_path):
    model = random_model("gpt_oss")
    path = write_gguf(tmp_path / "m.gguf", model, lambda name: "MXFP4" if "experts.gate" in name else "Q8_0")
    assert error_of(bl.LLM(path, place, activations=None).logits(TOKENS), logits_of(model, TOKENS)) < 2e-4


@pytest.mark.parametrize("name", ["gpt_oss", "qwen3_5_moe", "gemma4"])
def test_a_gguf_file_that_the_command_has_made_a_folder_of(name, tmp_path):
    path = write_gguf(tmp_path / "m.gguf", model := random_model(name), lambda _: "Q8_0")
    done = command("quantize", path, "-o", tmp_path / "folder")
    assert done.returncode == 0, done.stderr
    logits = bl.LLM(tmp_path / "folder", "cpu", activations=None).logits(TOKENS)
    assert error_of(logits, logits_of(model, TOKENS)) < 2e-4
