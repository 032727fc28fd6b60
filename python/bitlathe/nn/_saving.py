"""Marks the folders that `save_pretrained` writes for a model with quantized layers.

Without the mark, transformers would open one, find no `weight` in those layers, and fill them at random. It has no hook
for this, and a layer can get into a model in many ways, so the methods are wrapped. Other models pass through.
"""

import functools
import json
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from bitlathe import _core
from bitlathe.nn._packed import has_packed_layers

_is_quantized: ContextVar[bool | None] = ContextVar("whether the model that is being saved is quantized", default=None)


def _marking(kind: Any) -> type:
    """A class of configs that writes the mark. An attribute would not do: transformers deletes it before it saves."""

    def to_diff_dict(config: Any) -> Any:
        return kind.to_diff_dict(config) | json.loads(_core.own_folder_settings())

    return type(kind.__name__, (kind,), {"to_diff_dict": to_diff_dict, "__module__": kind.__module__})


def _is_marked(folder: Any) -> bool:
    try:
        return bool(
            json.loads(Path(folder, "config.json").read_bytes())["quantization_config"]["quant_method"] == "bitlathe"
        )
    except (OSError, ValueError, KeyError, TypeError):
        return False


def mark_saved_folders(models: Any, configs: Any) -> None:
    save_model, save_config = models.save_pretrained, configs.save_pretrained

    @functools.wraps(save_model)
    def save_model_with_mark(model: Any, *values: Any, **named: Any) -> Any:
        is_quantized = has_packed_layers(model)
        if is_quantized:
            model._weight_conversions = []  # or it would cut stacks of codes into the tensors of an original checkpoint
        earlier = _is_quantized.set(is_quantized)
        try:
            return save_model(model, *values, **named)
        finally:
            _is_quantized.reset(earlier)

    @functools.wraps(save_config)
    def save_config_with_mark(config: Any, save_directory: Any, *values: Any, **named: Any) -> Any:
        """A config that is saved by itself keeps the mark that its folder has."""
        kind, is_quantized = type(config), _is_quantized.get()
        if _is_marked(save_directory) if is_quantized is None else is_quantized:
            config.__class__ = _marking(kind)
        try:
            return save_config(config, save_directory, *values, **named)
        finally:
            config.__class__ = kind

    models.save_pretrained, configs.save_pretrained = save_model_with_mark, save_config_with_mark
