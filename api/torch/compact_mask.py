"""CompactMask: an attention mask in memory that is linear in length."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

Band = tuple[bool, int, int]
"""causal, window_left and window_right."""

UNBOUNDED: Band = (False, -1, -1)


@dataclass
class CompactMask:
    """Transformers passes it on like a prepared 4-D mask. A model that computes with it gets the dense one."""

    shape: tuple[int, int, int, int]
    dtype: torch.dtype
    device: Any
    band: Band
    alignment: str
    lengths: Tensor | None
    """Of the keys, [batch]."""
    kept_keys: Tensor | None
    """Boolean, [batch, 1, 1, keys], for the padding that lengths cannot express."""
    ndim: int = 4
    repeat = None
    """The scale and softcap of the latest layer that used it, and that layer's LayerRepeat."""

    def dense(self) -> Tensor:
        """Additive, as eager attention takes it."""
        (causal, left, right), (*_, queries, keys) = self.band, self.shape
        key, lengths = (
            torch.arange(keys, device=self.device),
            keys if self.lengths is None else self.lengths.view(-1, 1, 1, 1),
        )
        level = torch.arange(queries, device=self.device)[:, None] + (
            0 if self.alignment == "TOP_LEFT" else lengths - queries
        )
        kept = key < lengths if self.kept_keys is None else (key < lengths) & self.kept_keys
        if left >= 0:
            kept = kept & (key >= level - left)
        if causal or right >= 0:
            kept = kept & (key <= level + (0 if causal else right))
        return torch.zeros(self.shape, dtype=self.dtype, device=self.device).masked_fill_(
            ~kept, torch.finfo(self.dtype).min
        )

    def dim(self) -> int:
        return self.ndim

    def contiguous(self) -> "CompactMask":
        return self

    def to(self, *positional: Any, **keywords: Any) -> Any:
        like = torch.empty(0, dtype=self.dtype, device=self.device).to(*positional, **keywords)
        if like.dtype != self.dtype:
            return self.dense().to(like)
        lengths, kept_keys = (None if each is None else each.to(like.device) for each in (self.lengths, self.kept_keys))
        return replace(self, device=like.device, lengths=lengths, kept_keys=kept_keys)

    def __getitem__(self, index: Any) -> Tensor:
        return self.dense()[index]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.dense(), name)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(cls, cls.dense, (args, kwargs or {}))
        return function(*args, **kwargs)
