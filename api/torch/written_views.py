"""Guards for views that compiled code writes to.

Inductor (torch 2.11 and 2.13) takes the offset of such a view as 0 if it depends on a dynamic size, as that of
`buffer[1]` does. Any custom op would then write to the wrong place.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from .common import out_like


def _is_compiled_view(tensor: Tensor) -> bool:
    return torch.compiler.is_dynamo_compiling() and tensor._base is not None


def fix_pool_shapes(*pools: Tensor | None) -> None:
    """A pool of pages keeps its size, so compiling for that size alone costs nothing, and makes offsets constants."""
    for pool in pools:
        if pool is not None and _is_compiled_view(pool):
            torch._dynamo.mark_static(pool._base)


def call_into(op: Callable[..., Tensor], out: Tensor | None, q: Tensor, *rest: object) -> tuple[Tensor, Tensor]:
    """`out, lse` of an op whose arguments start with out, q, keys and values. A view's size follows the tokens, so it
    gets a copy."""
    if out is not None and _is_compiled_view(out):
        lse = op(whole := out.new_empty(out.shape), q, *rest)
        return out.copy_(whole), lse
    out = out_like(q, rest[1]) if out is None else out
    return out, op(out, q, *rest)
