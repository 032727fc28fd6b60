"""bitlathe as one of transformers' quantizers: it quantizes floats as they load, and opens our own folders."""

import json
import math
from pathlib import Path
from types import EllipsisType
from typing import Any

import torch
from bitlathe import _core
from bitlathe._checkpoint import Patterns, opened, patterns
from bitlathe._weight import Weight, quantize
from bitlathe.errors import Error, InvalidValue
from bitlathe.nn._experts import STACKS, holds_experts
from bitlathe.nn._placing import fill, rename, torch_tensors
from bitlathe.nn._quantize import chosen_layers, is_conv1d, quantize_model, replace_layers
from transformers.core_model_loading import ConversionOps
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

METHOD = "bitlathe"


@register_quantization_config(METHOD)
class Config(QuantizationConfigMixin):  # type: ignore[misc]
    """As transformers' `quantization_config`. The arguments are those of `quantize_model`."""

    group_size: int | EllipsisType | None = ...  # here, as an instance's attributes are written as JSON

    def __init__(
        self,
        dtype: str,
        group_size: int | EllipsisType | None = ...,
        *,
        only: Patterns = (),
        skip: Patterns = (),
        activations: str | None = None,
        search: bool = False,
    ) -> None:
        _core.check_activations(activations)
        sample = quantize(torch.zeros(1, 16), dtype, group_size)  # which refuses bad arguments before any download
        self.quant_method, self.format, self.activations, self.search = METHOD, sample.dtype, activations, search
        self.only, self.skip = list(patterns(only)), list(patterns(skip))
        if group_size is not ...:
            self.group_size = group_size

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], return_unused_kwargs: bool = False, **more: Any) -> Any:
        """A saved folder's has only a version, as each weight describes itself."""
        config = cls.__new__(cls)
        config.__dict__.update(config_dict)
        return (config, more) if return_unused_kwargs else config

    def quantized(self, matrix: Any) -> Weight:
        return quantize(matrix, self.format, self.group_size, search=self.search)

    def apply_to(self, model: Any, activations: str | None) -> None:
        """Its own `activations` go first."""
        options = {name: getattr(self, name) for name in ("only", "skip", "search")}
        quantize_model(model, self.format, self.group_size, activations=self.activations or activations, **options)


def _parameter_names(module: Any) -> tuple[str, ...]:
    return STACKS if holds_experts(module) else ("weight",)


def _is_transposed(module: Any) -> bool:
    return bool(module.is_transposed if holds_experts(module) else is_conv1d(module))


class QuantizeWhileLoading(ConversionOps):  # type: ignore[misc]
    """Keeps a Weight of each tensor, and hands transformers a stand-in that takes no memory."""

    def __init__(self, model: Any, config: Config) -> None:
        self.config, self.layers = config, chosen_layers(model, config.only, config.skip)
        modules = {name: parent._modules[key] for name, parent, key in self.layers}
        self.owners = {f"{name}.{own}": module for name, module in modules.items() for own in _parameter_names(module)}
        self.weights: dict[str, Weight] = {}

    def _quantized(self, name: str, tensor: Any) -> Weight:
        try:
            return self.config.quantized(tensor.mT if _is_transposed(self.owners[name]) else tensor)
        except Error as error:
            raise type(error)(f"{name}: {error}") from None

    def convert(self, input_dict: dict[str, Any], model: Any, **_: Any) -> dict[str, Any]:
        results = {name: value[0] if isinstance(value, list) else value for name, value in input_dict.items()}
        tied = {name for pair in model.all_tied_weights_keys.items() for name in pair}
        for name, tensor in results.items():
            if name in self.owners and tensor.shape != (wanted := model.get_parameter(name).shape):
                raise InvalidValue(f"{name!r} has shape {list(tensor.shape)}, but the config calls for {list(wanted)}")
            if name in self.owners and name not in tied:
                self.weights[name] = self._quantized(name, tensor)
                results[name] = tensor.new_zeros(()).expand(tensor.shape)
        return results

    def finish(self, model: Any) -> None:
        """A layer that the file lacks, such as a new head, stays in floats to be trained."""
        for target, source in list(model.all_tied_weights_keys.items()):
            for name in {target, source} & self.owners.keys():
                self.weights[name] = self._quantized(name, model.get_parameter(name))
        by_module: dict[Any, list[Weight]] = {}
        for name, module in self.owners.items():
            if name in self.weights:
                by_module.setdefault(module, []).append(self.weights[name])
        for module, weights in by_module.items():
            if len(weights) < len(_parameter_names(module)):
                raise InvalidValue(f"the file has only one of the stacks of a {type(module).__name__}")
        replace_layers(self.layers, by_module, self.config.activations)
        model.all_tied_weights_keys = model.get_expanded_tied_weights_keys()


def _main_file(files: list[Path]) -> Path:
    """A folder may hold several variants."""
    for index in files[0].parent.glob("*.safetensors.index*.json"):
        if {files[0].parent / name for name in json.loads(index.read_bytes())["weight_map"].values()} == set(files):
            return index
    return files[0]


class OwnFolder:
    """transformers loads the floats. Meanwhile the parameters that have codes are hidden from it."""

    def __init__(self, model: Any, files: list[str]) -> None:
        with opened(_main_file(list(map(Path, files))), "cpu", (None, None, None), (), True) as (_, _, held):
            tensors = torch_tensors(held)
        extras = ("rope_freqs.weight", ".act.scales", ".gelu_impl.scales")
        self.tensors = {name: own for name, own in tensors.items() if isinstance(own, Weight) or name.endswith(extras)}
        rename(renamed := dict(self.tensors), model)
        self.ties = {pair for pair in model.all_tied_weights_keys.items() if not renamed.keys().isdisjoint(pair)}
        self.hidden = []
        for name in (renamed.keys() | {target for target, _ in self.ties}) & model.state_dict().keys():
            owner, _, key = name.rpartition(".")
            module = model.get_submodule(owner)
            self.hidden.append((module, key, parameter := module._parameters.pop(key)))
            vars(module).update({key: parameter.data, "_is_hf_initialized": True})
        for target, _ in self.ties:
            del model.all_tied_weights_keys[target]
        parts = rf"\.({'|'.join(_core.part_names())})$|^rope_freqs\."
        model._keys_to_ignore_on_load_unexpected = {*(model._keys_to_ignore_on_load_unexpected or ()), parts}

    def finish(self, model: Any) -> None:
        device = model.device
        for module, key, parameter in self.hidden:
            del vars(module)[key]
            module._parameters[key] = parameter
        model.all_tied_weights_keys.update(self.ties)
        fill(model, self.tensors, torch.device("cpu"), None, (), True)
        model.to(device)


@register_quantizer(METHOD)
class Quantizer(HfQuantizer):  # type: ignore[misc]
    is_trainable = True
    _loading: Any = None

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return True

    def validate_environment(self, *_: Any, device_map: Any = None, **__: Any) -> None:
        places = set(map(str, device_map.values())) if isinstance(device_map, dict) else set()
        if "disk" in places or (len(places) > 1 and (self.pre_quantized or "cpu" in places)):
            raise InvalidValue(
                f"device_map has {', '.join(sorted(places))}, but quantized layers are not offloaded by accelerate, and"
                " a saved folder loads onto one device; bl.nn.from_pretrained takes a memory_limit"
            )

    def update_attn_implementation(self, config: Any) -> Any:
        """This is the one hook that sees the config before the files are looked for."""
        vars(config).pop("transformers_weights", None)  # the message that stops transformers without bitlathe
        return config

    update_tp_plan = update_attn_implementation  # the hook that transformers 5.17 has there

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: Any = None, **_: Any) -> None:
        config = self.quantization_config
        self._loading = (
            OwnFolder(model, checkpoint_files) if self.pre_quantized else QuantizeWhileLoading(model, config)
        )

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        return isinstance(self._loading, QuantizeWhileLoading) and param_name in self._loading.owners

    def param_element_size(self, model: Any, param_name: str, param: Any) -> float:
        if not self.param_needs_quantization(model, param_name):
            return float(param.element_size())
        if not hasattr(self, "_element_size"):
            sample = self.quantization_config.quantized(torch.zeros(16, 1024))
            self._element_size: float = sample.nbytes / math.prod(sample.shape)
        return self._element_size

    def get_quantize_ops(self) -> Any:
        return self._loading

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        """The layers describe themselves, so the model ends up as one from `quantize_model`."""
        self.__dict__.pop("_loading").finish(model)
        self.remove_quantization_config(model)
        for module in model.modules():
            module.__dict__.pop("is_quantized", None)
        return model.eval()
