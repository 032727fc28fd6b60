"""What users and libraries attach to a layer: it moves to the quantized layer, or stands in the way of one."""

import itertools
from typing import Any

import torch
from bitlathe.errors import InvalidValue
from bitlathe.nn._experts import STACKS

HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
HOOK_OPTIONS = (
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
    "_is_full_backward_hook",
)


def _device_hook(module: Any) -> Any:
    """accelerate's, which brings the inputs to the layer's card."""
    hook = getattr(module, "_hf_hook", None)
    return hook if type(hook).__name__ == "AlignDevicesHook" and not getattr(hook, "offload", True) else None


def check_replaceable(module: Any) -> None:
    if any(getattr(type(module), name) is not getattr(torch.nn.Module, name) for name in ("__call__", "_call_impl")):
        raise InvalidValue("its class has its own __call__; skip this layer")
    forward = module._old_forward if _device_hook(module) else module.forward
    if getattr(forward, "__func__", None) is not type(module).forward:
        raise InvalidValue("its forward has been replaced; skip this layer, or quantize before patching it")
    computed = [name for name in ("weight", "bias", *STACKS) if isinstance(vars(module).get(name), torch.Tensor)]
    if computed and module._forward_pre_hooks:
        raise InvalidValue(
            f"a hook computes its {computed[0]}, as those of prune and weight_norm do; skip this layer, or first make"
            " that permanent, as with torch.nn.utils.prune.remove"
        )


def move_hooks(old: Any, new: Any) -> None:
    """The tables themselves move, so a hook's handle still removes it."""
    if any(getattr(old, table) for table in HOOKS):
        vars(new).update({table: vars(old)[table] for table in HOOKS + HOOK_OPTIONS})
        # A hook may keep its state on its layer.
        for name, value in itertools.chain(vars(old).items(), old._parameters.items(), old._modules.items()):
            if not hasattr(new, name) and name not in ("parametrizations", "_hf_hook", "_old_forward"):
                setattr(new, name, value)
        for name, buffer in old._buffers.items():
            new.register_buffer(name, buffer, name not in old._non_persistent_buffers_set)
    if hook := _device_hook(old):
        from accelerate.hooks import add_hook_to_module

        add_hook_to_module(new, hook)
