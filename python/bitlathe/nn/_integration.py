"""Joins bitlathe to transformers and PEFT once both sides are imported. We never import them: that is slow."""

import importlib
import importlib.util
import sys
from collections.abc import Callable
from typing import Any

from bitlathe.nn._methods import wrap_methods, wrap_peft
from bitlathe.nn._saving import mark_saved_folders

MODELS = "transformers.modeling_utils"


class _Watcher:
    """A finder of modules that leaves the finding to the others."""

    def __init__(self, name: str, join: Callable[[Any], None]) -> None:
        self.name, self.join, self.is_finding = name, join, False

    def find_spec(self, name: str, *_: Any) -> Any:
        if name != self.name or self.is_finding:
            return None
        self.is_finding = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self.is_finding = False
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_join(module: Any) -> None:
            execute(module)
            self.join(module)

        spec.loader.exec_module = execute_and_join
        return spec


def _when_imported(name: str, join: Callable[[Any], None]) -> None:
    if name in sys.modules:
        join(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Watcher(name, join))


def _check_version() -> None:
    importlib.import_module("transformers.utils.versions").require_version("transformers>=5.17")


def quantizer_module() -> Any:
    _check_version()
    importlib.import_module(MODELS)
    return importlib.import_module("bitlathe.nn._quantizer")


def _join_models(module: Any) -> None:
    mark_saved_folders(module.PreTrainedModel, sys.modules["transformers.configuration_utils"].PretrainedConfig)
    try:
        _check_version()
    except ImportError:  # an older transformers still serves `quantize_model`
        return
    wrap_methods(module.PreTrainedModel)
    quantizer_module()


def _join_lora(peft: Any) -> None:
    importlib.import_module("bitlathe.nn._lora").wrap_dispatcher(peft.tuners.lora.model)


def join_transformers() -> None:
    _when_imported(MODELS, _join_models)
    _when_imported("peft.utils.other", lambda module: wrap_peft(module.ModulesToSaveWrapper))
    _when_imported("peft", _join_lora)
