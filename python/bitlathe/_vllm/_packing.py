"""From what was copied to a `Target` to weights on its device."""

import re
from typing import Any

import torch
from bitlathe import _core
from bitlathe._arrays import device_name
from bitlathe._vllm._stand_ins import Target, Window, experts_of
from bitlathe._weight import Weight, quantize
from bitlathe.errors import InvalidValue

Cut = tuple[object, ...]  # a layer of the checkpoint or a weight, and then a Window of it


def is_quantized(target: Target) -> bool:
    return any(piece is not None for piece in target.pieces.values())


def _wide(floats: Any) -> Weight:
    return quantize(floats, "bfloat16" if floats.dtype == torch.bfloat16 else "float16")


def _cut(target: Target, window: Window) -> Cut:
    if (piece := target.pieces[window]) is not None:
        return (piece.owner.layer, *piece.window())  # type: ignore[misc]
    return (_wide(target.floats_in(window))._handle, 0, 0, window.rows, 0, window.columns)


def whole_windows(target: Target, rows: int) -> list[list[Window]]:
    """Each expert's, which must fill so many rows."""
    windows: list[list[Window]] = [[] for _ in experts_of(target)]
    for window in sorted(target.pieces):
        windows[window.expert].append(window)
    for of_expert in windows:
        ends = [0, *(window.first_row + window.rows for window in of_expert)]
        if ends != [*(window.first_row for window in of_expert), rows]:
            raise InvalidValue(f"the checkpoint lacks a part of '{target.name}', or has it in another shape")
    return windows


def packed(target: Target, rows: int, interleave: bool = False) -> list[Weight]:
    """One weight, or if the pieces differ in their formats one for each, which is then not interleaved."""
    if target.is_plain:
        return [_wide(target.buffer)]
    cuts = [tuple(_cut(target, window) for window in of_expert) for of_expert in whole_windows(target, rows)]
    is_stack, device = len(target.shape) == 3, device_name(target.device)
    try:
        return [Weight._holding(_core.assemble(tuple(cuts), is_stack, interleave and len(cuts[0]) == 2, device))]
    except InvalidValue:  # any cause but unlike formats is raised again below
        parts = [tuple((cut,) for cut in part) for part in zip(*cuts, strict=True)]
    try:
        return [Weight._holding(_core.assemble(part, is_stack, False, device)) for part in parts]
    except InvalidValue as error:
        need = ", whose experts need one format and no act-order" if is_stack else ""
        raise InvalidValue(f"cannot load '{target.name}'{need}: {error}") from None


def random_weight(target: Target, settings: dict[str, Any]) -> Weight | None:
    """For vLLM's dummy loader, which reads only the config. None if that leaves the layer in floats."""
    skipped = [*settings.get("ignore", ()), *(settings.get("modules_to_not_convert") or ())]
    if any(re.match(each[3:], target.name) if each.startswith("re:") else each in target.name for each in skipped):
        return None
    scheme = next((group["weights"] for group in settings.get("config_groups", {}).values()), settings)
    if (bits := scheme.get("num_bits", scheme.get("bits"))) is None or scheme.get("type", "int") != "int":
        raise InvalidValue("with --load-format dummy, the config must state a width of integers, as GPTQ's does")
    is_signed = scheme.get("symmetric", scheme.get("sym", False))
    values = torch.empty(target.shape, dtype=target.dtype, device=target.device).uniform_(-1e-3, 1e-3)
    return quantize(values, f"{'' if is_signed else 'u'}int{bits}", max(scheme.get("group_size") or 0, 0) or None)
