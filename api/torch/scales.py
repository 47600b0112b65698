"""A cache's scale, which is a number or a tensor, and the separate arguments in which a schema takes those."""

from typing import Any, TypeAlias

import torch
from torch import Tensor

from .plain_values import as_number

Scale: TypeAlias = Tensor | float | None


def as_scale(name: str, scale: Any, cache: Tensor) -> Scale:
    """One element is a scale by tensor. It is read as a number only if no kernel could read it where it is."""
    if scale is None or type(scale) is float:
        return scale
    if not isinstance(scale, Tensor):
        return as_number(name, scale, float) * 1.0
    if scale.numel() != 1:
        return scale
    if scale.dtype != torch.float32 or scale.device != cache.device:
        return as_number(name, scale, float) * 1.0
    return scale if not scale.ndim or scale.shape == cache.shape[:-1] else scale.view(())


def tensor_of(scale: Scale) -> Tensor | None:
    return scale if isinstance(scale, Tensor) else None


def number_of(scale: Scale) -> float | None:
    return None if isinstance(scale, Tensor) else scale


def is_by_token(scale: Scale) -> bool:
    """An append writes such a scale."""
    return isinstance(scale, Tensor) and scale.ndim > 1


APPEND_SCALES = ("k_scale", "v_scale", "k_token_scales", "v_token_scales")
"""The tensors of an op that appends. Only the last two are declared as written, so that the others may be shared."""


def scales_for_append(k_scale: Scale, v_scale: Scale) -> list[Tensor | None]:
    """In the order of APPEND_SCALES."""
    pair = k_scale, v_scale
    return [*(None if is_by_token(x) else tensor_of(x) for x in pair), *(x if is_by_token(x) else None for x in pair)]


def take_scales(tensors: dict[str, Any], settings: dict[str, Any]) -> list[Scale]:
    """Remove both scales from an op's arguments, in whichever form they came."""
    found = []
    for name in "kv":
        number = settings.pop(f"{name}_unit")
        found.append(tensors.pop(f"{name}_token_scales", tensors.pop(f"{name}_scale", number)))
    return found
