"""Published models as ONNX files, with inputs. Those that have no such file are exported into a folder, once."""

import functools
import types
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
import numpy as np
import torch
import transformers
from torch import Tensor

Arrays = dict[str, Any]
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LONGEST = 256  # of a fixed cache


class Export(NamedTuple):
    model: Any
    forward: Callable[..., Any]  # of the model and the inputs
    inputs: Arrays
    open_axes: dict[str, dict[int, str]]


class Wrapped(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, model: Any, function: Callable[..., Any]) -> None:
        super().__init__()
        self.model, self.function = model, function

    def forward(self, *inputs: Tensor) -> Any:
        return self.function(self.model, *inputs)


def normal(*shape: int) -> Any:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def tokens(count: int) -> Any:
    return np.random.default_rng(count).integers(100, 30000, (1, count))


def of_images(load: Callable[[], Any], side: int, outputs: int = 1) -> Callable[[], Export]:
    def forward(model: Any, x: Tensor) -> Any:
        result = model(x)
        return result if isinstance(result, Tensor) else result[:outputs]

    return lambda: Export(load(), forward, {"x": normal(1, 3, side, side)}, {})


def inception() -> Any:
    import torchvision

    return torchvision.models.inception_v3(aux_logits=False, init_weights=True)  # its weights are not on the hub


def cache_inputs(prefix: str, layers: int, *shape: int) -> Arrays:
    return {f"{prefix}_{kind}{layer}": normal(*shape) for layer in range(layers) for kind in ("keys", "values")}


def cache_of(arrays: tuple[Tensor, ...]) -> Any:
    return transformers.DynamicCache(list(zip(arrays[::2], arrays[1::2], strict=True)))


def arrays_of(cache: Any) -> list[Tensor]:
    return [array for layer in cache.layers for array in (layer.keys, layer.values)]


def whisper() -> Any:
    return transformers.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")


def whisper_encoder() -> Export:
    return Export(whisper().model.encoder, lambda model, x: model(x)[0], {"x": normal(1, 80, 3000)}, {})


def whisper_decoder() -> Export:
    def forward(model: Any, ids: Tensor, *arrays: Tensor) -> Any:
        cache = transformers.EncoderDecoderCache(cache_of(arrays[:8]), cache_of(arrays[8:]))
        states = torch.zeros(1, 1500, 384)  # the cache has all that is needed of them
        hidden = model.model.decoder(ids, encoder_hidden_states=states, past_key_values=cache, use_cache=True)[0]
        return model.proj_out(hidden), *arrays_of(cache.self_attention_cache)

    own = cache_inputs("past", 4, 1, 6, 20, 64)
    inputs = {"ids": tokens(1), **own, **cache_inputs("cross", 4, 1, 6, 1500, 64)}
    return Export(whisper(), forward, inputs, dict.fromkeys(own, {2: "past"}))


def language_model(name: str) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


def growing_cache() -> Export:
    def forward(model: Any, ids: Tensor, mask: Tensor, *arrays: Tensor) -> Any:
        result = model(ids, attention_mask=mask, past_key_values=cache_of(arrays), use_cache=True)
        return result.logits, *arrays_of(result.past_key_values)

    past = cache_inputs("past", 30, 1, 3, 100, 64)
    inputs = {"ids": tokens(1), "mask": np.ones((1, 101), np.int64), **past}
    return Export(language_model(SMOL), forward, inputs, {"mask": {1: "total"}} | dict.fromkeys(past, {2: "past"}))


def fixed_cache() -> Export:
    def forward(model: Any, ids: Tensor, positions: Tensor, *arrays: Tensor) -> Any:
        held = list(arrays)

        class Written(transformers.DynamicCache):  # type: ignore[misc]
            def update(self, keys: Tensor, values: Tensor, layer: int, *_: Any, **__: Any) -> Any:
                for i, new in (2 * layer, keys), (2 * layer + 1, values):
                    held[i] = held[i].index_copy(2, positions, new)
                return held[2 * layer], held[2 * layer + 1]

        mask = torch.where(torch.arange(LONGEST) <= positions[:, None], 0.0, -1e9)[None, None]
        return model(ids, attention_mask=mask, position_ids=positions[None], past_key_values=Written()).logits, *held

    inputs = {"ids": tokens(1), "positions": np.array([100], np.int64), **cache_inputs("past", 30, 1, 3, LONGEST, 64)}
    return Export(language_model(SMOL), forward, inputs, {})


def gpt2() -> Export:
    def forward(model: Any, x: Tensor) -> Any:
        return model(x, use_cache=False, attention_mask=torch.ones_like(x)).logits

    return Export(language_model("openai-community/gpt2"), forward, {"x": tokens(1)}, {})


def from_hub(auto: str, name: str) -> Callable[[], Any]:
    return lambda: getattr(transformers, auto).from_pretrained(name)


EXPORTS = {
    "resnet50": of_images(from_hub("AutoModelForImageClassification", "microsoft/resnet-50"), 224),
    "inception": of_images(inception, 299),
    "dinov2": of_images(from_hub("AutoModel", "facebook/dinov2-small"), 224),
    "detr": of_images(from_hub("AutoModelForObjectDetection", "facebook/detr-resnet-50"), 480, outputs=2),
    "whisper-encoder": whisper_encoder,
    "whisper-decoder": whisper_decoder,
    "smollm2-growing": growing_cache,
    "smollm2-fixed": fixed_cache,
    "gpt2": gpt2,
}


def sentence() -> Arrays:
    ones = np.ones((1, 128), np.int64)
    return {"input_ids": tokens(128), "attention_mask": ones, "token_type_ids": 0 * ones}


def phonemes(count: int) -> Any:
    return np.pad(np.random.default_rng(0).integers(14, 60, (1, count)), ((0, 0), (1, 1)))


def piper() -> Arrays:
    """With no noise."""
    return {"input": phonemes(60), "input_lengths": np.array([62], np.int64), "scales": np.array([0, 1, 0], np.float32)}


def kokoro() -> Arrays:
    return {"input_ids": phonemes(20), "style": normal(1, 256) / 8, "speed": np.array([1], np.float32)}


FILES = {
    "minilm": ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx", sentence),
    "minilm-int8": ("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx", sentence),
    "piper": ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx", piper),
    "kokoro": ("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx", kokoro),
}


def export(given: Export, path: Path, dynamo: bool, opset: int | None = None) -> None:
    arguments, names = tuple(map(torch.from_numpy, given.inputs.values())), list(given.inputs)
    shapes = tuple(dict.fromkeys(given.open_axes.get(name, {}), torch.export.Dim.DYNAMIC) for name in names)
    axes: Arrays = {"dynamic_shapes": (shapes,), "verbose": False} if dynamo else {"dynamic_axes": given.open_axes}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = Wrapped(given.model, given.forward).eval()
        torch.onnx.export(model, arguments, path, input_names=names, dynamo=dynamo, opset_version=opset, **axes)


QUANTIZED = {"resnet50-int8": "QDQ", "resnet50-int8-qlinear": "QOperator"}


def quantized(title: str, folder: Path) -> tuple[Path, Arrays]:
    """By onnxruntime's quantizer, with unsigned activations as it advises for x86, and a scale for each filter."""
    from onnxruntime import quantization as q

    (source, inputs), path = located("resnet50", folder, dynamo=False), folder / f"{title}.onnx"
    if not path.exists():
        reader = types.SimpleNamespace(get_next=functools.partial(next, iter([inputs]), None))
        form = q.QuantFormat[QUANTIZED[title]]
        q.quantize_static(source, path, reader, form, per_channel=True, activation_type=q.QuantType.QUInt8)
    return path, inputs


def located(title: str, folder: Path, dynamo: bool = True) -> tuple[Path, Arrays]:
    """`dynamo` chooses between PyTorch's two exporters."""
    if title in QUANTIZED:
        return quantized(title, folder)
    if title in FILES:
        name, file, inputs = FILES[title]
        return Path(huggingface_hub.hf_hub_download(name, file)), inputs()
    path = folder / f"{title}{'' if dynamo else '-traced'}.onnx"
    if not path.with_suffix(".npz").exists():
        folder.mkdir(parents=True, exist_ok=True)
        export(given := EXPORTS[title](), path, dynamo, 23 if dynamo else None)
        np.savez(path.with_suffix(".npz"), **given.inputs)
    return path, dict(np.load(path.with_suffix(".npz")))


def shortened(title: str, inputs: Arrays, by: int = 3) -> Arrays:
    """With fewer tokens, if the model takes any number of them."""
    if title in ("whisper-decoder", "smollm2-growing"):
        axes = {name: 1 if name == "mask" else 2 for name in inputs if name.startswith(("past", "mask"))}
    else:
        axes = {name: 1 for name, x in inputs.items() if title in FILES and x.ndim == 2 and x.dtype == np.int64}
    shorter = inputs | {name: np.delete(inputs[name], np.s_[1 : 1 + by], axis) for name, axis in axes.items()}
    return shorter | {name: x - by for name, x in inputs.items() if name == "input_lengths"}
