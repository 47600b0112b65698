"""Between the lists of torch's BlockMask and mask functions."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_mask, noop_mask
from torch.nn.functional import pad

from ...handle.layout import ceil_div

MaskMod = Callable[[Any, Any, Any, Any], Any]

_PARTIAL, _FULL = 1, 2


def lists_of(mask: BlockMask) -> tuple[Tensor, ...]:
    partial = mask.kv_num_blocks, mask.kv_indices
    return partial if mask.full_kv_num_blocks is None else (*partial, mask.full_kv_num_blocks, mask.full_kv_indices)


def block_states(mask: BlockMask) -> Tensor:
    """uint8 [batch, heads, blocks of queries, blocks of keys]: 0 for a hidden block, else _PARTIAL or _FULL."""
    lists, columns = lists_of(mask), ceil_div(mask.seq_lengths[1], mask.BLOCK_SIZE[1])
    states = lists[0].new_zeros((*lists[0].shape, columns + 1), dtype=torch.uint8)
    for counts, indices, state in zip(lists[::2], lists[1::2], (_PARTIAL, _FULL), strict=False):
        is_listed = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
        places = torch.where(is_listed & (indices >= 0) & (indices < columns), indices, columns)
        states = states.scatter(-1, places.long(), state)
    return states[(None,) * (4 - states.ndim)][..., : max(columns, 1)]


def obeying(mask: BlockMask, states: Tensor) -> MaskMod:
    """What FlexAttention's kernels show: all of a full block, and of a partial one what `mask_mod` keeps."""
    (rows, columns), mask_mod = mask.BLOCK_SIZE, mask.mask_mod
    by_batch, by_head = states.shape[0] > 1, states.shape[1] > 1

    def shows(b: Any, h: Any, i: Any, j: Any) -> Any:
        state = states[b if by_batch else 0, h if by_head else 0, i // rows, j // columns]
        return state != 0 if mask_mod is noop_mask else (state == _FULL) | ((state == _PARTIAL) & mask_mod(b, h, i, j))

    return shows


def list_blocks(mask_mod: MaskMod, sizes: tuple[int, ...], block: tuple[int, int], device: torch.device) -> BlockMask:
    """What torch's `create_block_mask` gives, from one row of blocks at a time."""
    batch, heads, queries, keys = sizes

    def count_kept(first: int) -> Tensor:
        rows = min(block[0], queries - first)
        kept = create_mask(lambda b, h, i, j: mask_mod(b, h, i + first, j), batch, heads, rows, keys, device)
        return pad(kept.sum(2), (0, -keys % block[1])).unflatten(2, (-1, block[1])).sum(3)

    shape, area = (batch, heads, ceil_div(queries, block[0]), ceil_div(keys, block[1])), block[0] * block[1]
    counts = torch.empty(shape, dtype=torch.int64, device=device)
    for row in range(shape[2]):
        counts[:, :, row] = count_kept(row * block[0])
    lists: list[Tensor] = []
    for chosen in ((counts > 0) & (counts < area), counts == area):
        lists += chosen.sum(3).int(), chosen.int().argsort(dim=3, descending=True, stable=True).int()
    return BlockMask.from_kv_blocks(*lists, BLOCK_SIZE=block, mask_mod=mask_mod, seq_lengths=(queries, keys))
