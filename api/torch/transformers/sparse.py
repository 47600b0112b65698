"""The keys that a sparse attention's indexer chose for each query, as `indices`. One out of range stands for none."""

import torch
from torch import Tensor

from ...handle.errors import ArgumentError
from ..compact_mask import Pattern


def check_indices(indices: Tensor, batch: int, queries: int) -> None:
    if indices.ndim != 3 or indices.shape[:2] != (batch, queries) or indices.is_floating_point():
        raise ArgumentError(
            f"indices is {indices.dtype} {list(indices.shape)}; it must be integer [{batch}, {queries}, top-k]"
        )


def as_mask(indices: Tensor, keys: int) -> Tensor:
    places = torch.where((indices >= 0) & (indices < keys), indices, keys).long()
    return places.new_zeros(*indices.shape[:2], keys + 1, dtype=torch.bool).scatter(2, places, True)[:, None, :, :keys]


def is_worth_slots(indices: Tensor, keys: int) -> bool:
    """Each query reads its own slots, where under a mask all share one reading of every key."""
    return bool(2 * indices.shape[1] * indices.shape[2] <= keys)


def as_slots(indices: Tensor, pattern: Pattern) -> Tensor:
    """`key_slots`, without the keys that the pattern hides, and with each key once."""
    batch, _, _, keys = pattern.shape
    chosen = indices.long().sort().values
    is_kept = (chosen >= 0) & (chosen < keys) & (chosen.diff(prepend=chosen[..., :1] - 1) > 0)
    is_kept &= pattern.additive()[:, 0].gather(2, chosen.clamp(0, keys - 1)) == 0
    firsts = torch.arange(0, batch * keys, keys, device=indices.device)[:, None, None]
    return torch.where(is_kept, firsts + chosen, -1).int()
