"""Marks the folders that `save_pretrained` writes for a model with quantized layers.

Without the mark, transformers would open one, find no `weight` in those layers, and fill them at random. It has no hook
for this, and a layer can get into a model in many ways, so the method itself is wrapped. Other models pass through.
"""

import functools
import json
import sys
from typing import Any

from bitlathe import _core
from bitlathe._weight import Weight


def _marking(kind: Any) -> type:
    """A class of configs that writes the mark. An attribute would not do: transformers deletes it before it saves."""

    def to_diff_dict(config: Any) -> Any:
        return kind.to_diff_dict(config) | json.loads(_core.own_folder_settings())

    return type(kind.__name__, (kind,), {"to_diff_dict": to_diff_dict, "__module__": kind.__module__})


@functools.cache
def _wrap(base: Any) -> None:
    plain = base.save_pretrained

    @functools.wraps(plain)
    def save_pretrained(model: Any, *values: Any, **named: Any) -> Any:
        if not any(isinstance(vars(module).get("weight"), Weight) for module in model.modules()):
            return plain(model, *values, **named)
        model._weight_conversions = []  # or it would cut stacks of codes into the tensors of an original checkpoint
        kind = type(model.config)
        model.config.__class__ = _marking(kind)
        try:
            return plain(model, *values, **named)
        finally:
            model.config.__class__ = kind

    base.save_pretrained = save_pretrained


def mark_saved_folders() -> None:
    if base := getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None):
        _wrap(base)
