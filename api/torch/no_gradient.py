"""Ops for inference have no gradient. Asking one for it raises, in plain words."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from ..handle.errors import UnsupportedError


@torch.library.custom_op("oprkit::refuse_gradient", mutates_args=())
def _refuse(diff: Tensor) -> Tensor:
    """An op, so that torch.compile, which traces the backward pass unasked, meets the error only if that runs."""
    raise UnsupportedError(
        "attention over a KV cache, or with k_scale, v_scale, draft_mask, shared_prefix or key_slots, is for inference "
        "and has no gradient; train without them"
    )


_refuse.register_fake(lambda diff: diff.new_empty(()))


class _Refusal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: Tensor, *sources: Tensor) -> Tensor:
        ctx.shapes = [each.shape for each in sources]
        return result.clone()

    @staticmethod
    def backward(ctx: Any, diff: Tensor) -> tuple[Tensor | None, ...]:
        return None, *(_refuse(diff).expand(shape) for shape in ctx.shapes)


def refuse_gradient_now(what: str, tensors: Mapping[str, Tensor | None]) -> None:
    """For a call that only writes to its arguments, and so has no result on which a backward pass could raise."""
    if torch.is_grad_enabled():
        for name, tensor in tensors.items():
            if tensor is not None and tensor.requires_grad:
                raise UnsupportedError(f"{name} requires grad, but {what} has no gradient; detach it, or use no_grad()")


def call_without_gradient(op: Callable[..., tuple[Tensor, ...]], *arguments: Any) -> tuple[Tensor, ...]:
    sources = [each for each in arguments if isinstance(each, Tensor) and each.requires_grad]
    if not (sources and torch.is_grad_enabled()):
        return op(*arguments)
    results = op(*(each.detach() if isinstance(each, Tensor) else each for each in arguments))
    return tuple(_Refusal.apply(result, *sources) for result in results)
