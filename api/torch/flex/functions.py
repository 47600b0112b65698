"""Attention under score and mask functions, which are traced here, in eager or in a compiled graph."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...functional.calls import Arrays
from ..common import autocast, draw_rng_state, refuse_forward_mode
from ..options import Options
from .block_mask import Built
from .block_op import Sizes, decode_mask, serves
from .dynamo import CAN_FOLLOW, finish, follow, in_subgraph, is_replaying
from .op import attend_traced, empty_results
from .values import Traced, trace

Mod = Callable[..., Any]


def _with_blocks(tensors: Arrays, turned: tuple[str, ...], mask: Traced, blocks: Tensor, built_for: Sizes) -> Arrays:
    shape = tensors["q"].shape
    sizes = shape[0], shape[1 if "q" in turned else 2], *built_for[2:]
    return {**tensors, "block_mask": blocks} if serves(mask.function, built_for, sizes) else tensors


@torch.compiler.allow_in_graph
def _attend_followed(
    tensors: Arrays, options: Any, turned: Any, score: Any, mask: Any, encoded: Any, blocks: Any
) -> Any:
    if not is_replaying.get():
        # The sum only tells Dynamo whether they need gradients.
        sources = (*tensors.values(), *(score[1:] if score else ()))
        link = sum(each.sum() for each in sources if isinstance(each, Tensor) and each.requires_grad)
        out, lse = empty_results(tensors["q"], tensors["v"], turned)
        return out + link, lse + link
    traced = decode_mask(*encoded) if encoded else mask and finish(*mask)
    tensors = _with_blocks(tensors, turned, traced, *blocks) if blocks else dict(tensors)
    return attend_traced(tensors, Options(*options), tuple(turned), score and finish(*score), traced, wants_lse=True)


def attend_with_functions(
    tensors: Arrays,
    options: Options,
    turned: tuple[str, ...],
    score_mod: Mod | None,
    mask_mod: Mod | None,
    built: Built | None = None,
    wants_lse: bool = False,
) -> Any:
    """`out`, and `lse` or perhaps None. `built` is from `mask_mod`, for these lengths."""
    refuse_forward_mode()
    if torch._C._is_any_autocast_enabled():
        tensors = tensors | dict(zip("qkv", autocast(tensors["q"], tensors["k"], tensors["v"]), strict=True))
    if options.dropout_prob and "rng_state" not in tensors:
        tensors = tensors | {"rng_state": draw_rng_state(tensors["q"])}
    device, mask = tensors["q"].device, None if built is None else built.traced
    if torch.compiler.is_dynamo_compiling():
        if not CAN_FOLLOW:
            return _attend_outside_graph(tensors, options, turned, score_mod, mask_mod, built, wants_lse)
        encoded = None if built is None or mask is None else (built.text, mask.function.numbers, mask.tables)
        blocks = None if built is None else (built.blocks, built.sizes)

        def body() -> Any:
            score = None if score_mod is None else follow(score_mod, device, False)
            kept = None if mask_mod is None or encoded is not None else follow(mask_mod, device, True)
            return _attend_followed(tensors, (*options,), turned, score, kept, encoded, blocks)

        return in_subgraph(body)
    if mask is None and mask_mod is not None:
        mask = trace(mask_mod, device, is_mask=True)
    if built is not None and mask is not None:
        tensors = _with_blocks(tensors, turned, mask, built.blocks, built.sizes)
    score = None if score_mod is None else trace(score_mod, device, is_mask=False)
    return attend_traced(tensors, options, turned, score, mask, wants_lse)


_attend_outside_graph = torch.compiler.disable(attend_with_functions)
