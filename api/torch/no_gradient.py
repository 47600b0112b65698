"""Ops that write to their inputs have no gradient. A backward pass through one says so in plain words."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..handle.errors import UnsupportedError


@torch.library.custom_op("oprkit::refuse_gradient", mutates_args=())
def _refuse(diff: Tensor) -> Tensor:
    """An op, so that torch.compile, which traces the backward pass unasked, meets the error only if that runs."""
    raise UnsupportedError("attention over a KV cache is for inference and has no gradient; train without the cache")


_refuse.register_fake(lambda diff: diff.new_empty(()))


class _Refusal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: Tensor, *sources: Tensor) -> Tensor:
        ctx.shapes = [each.shape for each in sources]
        return result.clone()

    @staticmethod
    def backward(ctx: Any, diff: Tensor) -> tuple[Tensor | None, ...]:
        return None, *(_refuse(diff).expand(shape) for shape in ctx.shapes)


def call_without_gradient(op: Callable[..., tuple[Tensor, ...]], *arguments: Any) -> tuple[Tensor, ...]:
    sources = [each for each in arguments if isinstance(each, Tensor) and each.requires_grad]
    if not (sources and torch.is_grad_enabled()):
        return op(*arguments)
    results = op(*(each.detach() if isinstance(each, Tensor) else each for each in arguments))
    return tuple(_Refusal.apply(result, *sources) for result in results)
