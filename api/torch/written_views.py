"""Guards for views that compiled code writes to.

Inductor (torch 2.11 and 2.13) takes the offset of such a view as 0 if it depends on a dynamic size, as that of
`buffer[1]` does. Any custom op would then write to the wrong place.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..handle.errors import ArgumentError
from ..opr.attention.latent import appends_k_alone
from .common import is_eager, out_like


def _is_compiled_view(tensor: Tensor) -> bool:
    return torch.compiler.is_dynamo_compiling() and tensor._base is not None


def fix_pool_shapes(*pools: Tensor | None) -> None:
    """A pool of pages keeps its size, so compiling for that size alone costs nothing, and makes offsets constants."""
    for pool in pools:
        if pool is not None and _is_compiled_view(pool):
            torch._dynamo.mark_static(pool._base)


def without_latent_values(tensors: dict[str, Any]) -> dict[str, Any]:
    """An op may not write to two views of one memory. For an append of k alone, its values only show their width."""
    if not appends_k_alone(tensors):
        return tensors
    keys, values = tensors["k_cache"], tensors["v_cache"]
    is_view = values._base is not None and (values._base is keys or values._base is keys._base)
    if not (is_view and values.stride() == keys.stride()) or (is_eager(keys) and keys.data_ptr() != values.data_ptr()):
        raise ArgumentError("k comes without v, so v_cache must be a view that starts where k_cache does")
    if tensors.get("v_token_scales") is not tensors.get("k_token_scales"):
        raise ArgumentError("k comes without v, so a v_scale by token must be the very tensor that k_scale is")
    return tensors | {"v_cache": values.new_empty((0, values.shape[-1])), "v_token_scales": None}


def restore_latent_values(tensors: dict[str, Any]) -> None:
    """Inside the op."""
    if appends_k_alone(tensors):
        tensors["v_cache"] = tensors["k_cache"][..., : tensors["v_cache"].shape[-1]]
        if "k_token_scales" in tensors:
            tensors["v_token_scales"] = tensors["k_token_scales"]


def call_into(op: Callable[..., Tensor], out: Tensor | None, q: Tensor, *rest: object) -> tuple[Tensor, Tensor]:
    """`out, lse` of an op whose arguments start with out, q, keys and values. A view's size follows the tokens, so it
    gets a copy."""
    if out is not None and _is_compiled_view(out):
        lse = op(whole := out.new_empty(out.shape), q, *rest)
        return out.copy_(whole), lse
    out = out_like(q, rest[1]) if out is None else out
    return out, op(out, q, *rest)
