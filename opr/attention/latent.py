"""Latent attention: values that are a view of the keys' first channels."""

from collections.abc import Mapping

from ...handle.errors import ArgumentError
from ..core.algorithm import Tensors
from ..core.rules import Layouts, require
from .cache_scales import SCALES, is_by_token

K_ALONE = "k without v"
"""The name by which `Takes` accepts an append of `k` without `v`, as to a latent (MLA) cache."""


def may_be_latent(layouts: Layouts, keys: str, values: str) -> bool:
    """Whether the argument named `values` has the layout of a view of the first channels of `keys`.

    Latent attention (MLA) passes such a view. Only the addresses can tell that it is one.
    """
    k, v = layouts.get(keys), layouts.get(values)
    if k is None or v is None or not k.ndim or k.shape[:-1] != v.shape[:-1] or k.ndim != v.ndim:
        return False
    steps = zip(v.shape, k.strides, v.strides, strict=True)
    is_in_place = k.alignment == v.alignment and all(length == 1 or ours == theirs for length, ours, theirs in steps)
    return k.dtype == v.dtype and v.shape[-1] < k.shape[-1] and (is_in_place or not k.size)


def latent_views(layouts: Layouts, keys: str, values: str) -> dict[str, str]:
    """For `Operator.views`."""
    if not may_be_latent(layouts, keys, values):
        return {}
    shares_scales = is_by_token(layouts, "k_scale") and layouts["k_scale"] == layouts.get("v_scale")
    return {values: keys} | ({"v_scale": "k_scale"} if shares_scales else {})


def appends_k_alone(arguments: Layouts | Tensors) -> bool:
    return "k" in arguments and "v" not in arguments


def check_k_alone(layouts: Layouts) -> None:
    if appends_k_alone(layouts):
        rule = "k needs it, unless v_cache is a view of k_cache's first channels"
        require(may_be_latent(layouts, "k_cache", "v_cache") and "v_page_table" not in layouts, layouts, "v", rule)
        if any(is_by_token(layouts, name) for name in SCALES):
            is_shared = "v_scale" in latent_views(layouts, "k_cache", "v_cache")
            require(is_shared, layouts, "v_scale", "a latent token has one scale, so it must be k_scale")


def check_views(views: Mapping[str, str], tensors: Tensors) -> None:
    """An append of k alone would leave any other values unwritten."""
    for name, base in views.items():
        if tensors[base].layout.size and tensors[name].ptr != tensors[base].ptr:
            raise ArgumentError(f"k comes without v, so {name} must be a view that starts where {base} does")
