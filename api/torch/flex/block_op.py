"""`oprkit::create_block_mask`: a traced mask function's lists of blocks, as an opaque vector."""

from typing import Any

import torch
from torch import Tensor

from ...functional.arrays import allocate_torch
from ...functional.calls import call_at
from ...opr.attention.block_mask import CreateBlockMask, MaskGeometry
from ...opr.attention.functions import Function
from ...opr.attention.scores import TABLES
from ...opr.core.call import Site
from ..common import has_dispatch_mode, is_eager, require_one_device
from .values import MASK_TABLES, Traced

Sizes = tuple[int, int, int, int]
"""Batch, heads, queries and keys."""

_SITE = Site(CreateBlockMask, ("mask_mod", "batch", "heads", "queries", "keys"), allocate_torch)


def _empty_blocks(like: Tensor, function: Function, sizes: Sizes) -> Tensor:
    geometry = MaskGeometry.of_sizes(function, *sizes)
    return like.new_empty(geometry.words if geometry.fits else 0, dtype=torch.int32)


def _build(like: Tensor, mask: Traced, sizes: Sizes) -> Tensor:
    blocks = _empty_blocks(like, mask.function, sizes)
    arrays = dict(zip(TABLES, mask.readable_tables(), strict=False)) | {"block_mask": blocks}
    call_at(_SITE, like, like.device, (mask.function, *sizes), arrays)
    return blocks


def decode_mask(text: str, numbers: Any, tables: Any) -> Traced:
    """The numbers are not checked, as they may be symbols."""
    function = Function.decode(text, [0] * len(numbers), MASK_TABLES[: len(tables)])
    return Traced(Function(function.graph, tuple(numbers), function.tables, is_mask=True), tuple(tables))


@torch.library.custom_op(
    "oprkit::create_block_mask",
    mutates_args=(),
    schema="(Tensor like, str mask_mod, Scalar[] numbers, Tensor[] tables, SymInt[] sizes) -> Tensor",
)
def _create(like: Tensor, text: str, numbers: list[Any], tables: list[Tensor], sizes: Any) -> Tensor:
    return _build(like, Traced(Function.decode(text, numbers, MASK_TABLES[: len(tables)]), tuple(tables)), sizes)


@_create.register_fake
def _(like: Tensor, text: str, numbers: list[Any], tables: list[Tensor], sizes: Any) -> Tensor:
    require_one_device(like, *tables)
    return _empty_blocks(like, decode_mask(text, numbers, tables).function, sizes)


def build_blocks(mask: Traced, sizes: Sizes, device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # a mask that was made for evaluation may be saved for a backward pass later
        like = torch.empty(0, device=device)
        if is_eager(like, *mask.tables) and not has_dispatch_mode():
            return _build(like, mask, sizes)
        tables = [table.detach() for table in mask.readable_tables()]
        return _create(like, mask.function.encode(), list(mask.function.numbers), tables, sizes)


def serves(function: Function, built_for: Sizes, sizes: Sizes) -> bool:
    """Lists are shared by the sequences, or the heads, that the function does not tell apart."""
    return (built_for[0] == sizes[0] or not function.reads("batch")) and (
        built_for[1] == sizes[1] or not function.reads("head")
    )
