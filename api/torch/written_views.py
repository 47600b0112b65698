"""Guards for views that compiled code writes to.

Inductor (torch 2.11 and 2.13) takes the offset of such a view as 0 if it depends on a dynamic size, as that of
`buffer[1]` does. Any custom op would then write to the wrong place.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensor

from ..handle.errors import ArgumentError
from ..opr.attention.latent import appends_k_alone
from .alias_guard import guard_aliasing
from .common import out_like


def _is_compiled_view(tensor: Tensor) -> bool:
    return torch.compiler.is_dynamo_compiling() and tensor._base is not None


def fix_pool_shapes(*pools: Tensor | None) -> None:
    """A pool of pages keeps its size, so compiling for that size alone costs nothing, and makes offsets constants."""
    for pool in pools:
        if pool is not None and _is_compiled_view(pool):
            torch._dynamo.mark_static(pool._base)


@torch.compiler.allow_in_graph
def _width_of_view(keys: Tensor, values: Tensor) -> Tensor:
    """An empty tensor as wide as `values`. Dynamo's fake tensors show what shares memory. The functional ones of the
    pass after it do not."""
    is_alias = isinstance(keys, FunctionalTensor) or torch._C._is_alias_of(keys, values)
    is_alike = values.shape[:-1] == keys.shape[:-1] and values.stride() == keys.stride()
    if not (is_alias and is_alike and keys.storage_offset() == values.storage_offset()):
        raise ArgumentError("k comes without v, so v_cache must be a view that starts where k_cache does")
    return keys.new_empty((0, values.shape[-1]))


def without_latent_values(tensors: dict[str, Any]) -> dict[str, Any]:
    """An op may not write to two views of one memory. For an append of k alone, its values only show their width."""
    if not appends_k_alone(tensors):
        return tensors
    if tensors.get("v_token_scales") is not tensors.get("k_token_scales"):
        raise ArgumentError("k comes without v, so a v_scale by token must be the very tensor that k_scale is")
    width = _width_of_view(tensors["k_cache"], tensors["v_cache"])
    guard_aliasing(tensors["k_cache"], tensors["v_cache"])
    return tensors | {"v_cache": width, "v_token_scales": None}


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
