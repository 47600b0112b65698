"""CompactMask: an attention mask in memory that is linear in length, which stands in for eager's additive one."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils._pytree import tree_map_only

from .common import has_dispatch_mode

Band = tuple[bool, int, int]
"""causal, window_left and window_right."""

UNBOUNDED: Band = (False, -1, -1)


class Documents(NamedTuple):
    """The sequences of a packed batch."""

    numbers: Tensor
    """[batch, tokens], equal within a document."""
    offsets: Tensor | None
    """Into the flattened batch, where a run of padding counts as a document. None if only a mask can express them."""
    longest: int
    """A true bound on their lengths."""

    def positions(self, real: Tensor | None = None) -> Tensor:
        """From 0 in each document. Only the tokens that are `real` count."""
        counted = torch.ones_like(self.numbers) if real is None else real.long()
        before, numbers = counted.cumsum(1) - counted, self.numbers.contiguous()
        return before - before.gather(1, torch.searchsorted(numbers, numbers))

    def of_keys(self, keys: int) -> Tensor:
        """[batch, keys]. A static cache has more keys than there are tokens."""
        return pad(self.numbers, (0, keys - self.numbers.shape[1]), value=-1)

    def pairs(self, keys: int) -> Tensor:
        """Boolean, [batch, 1, tokens, keys]."""
        return self.numbers[:, None, :, None] == self.of_keys(keys)[:, None, None]


class MaskFunction(NamedTuple):
    """A pattern that is no band."""

    mask_mod: Callable[..., Any]
    write_out: Callable[[], Tensor]
    """Gives it as a boolean [batch, 1, queries, keys], with the padding."""


@dataclass
class Pattern:
    """Which keys each query sees."""

    shape: tuple[int, int, int, int]
    dtype: torch.dtype
    device: Any
    band: Band = UNBOUNDED
    alignment: str = "TOP_LEFT"
    lengths: Tensor | None = None
    """Of the keys, [batch]."""
    kept_keys: Tensor | None = None
    """Boolean, for what the rest cannot express: [batch, 1, 1, keys] for padding, or [batch, 1, queries, keys]."""
    documents: Documents | None = None
    function: MaskFunction | None = None
    built: Any = None
    """The blocks of `mask_mod()`, which the layers share."""

    def _kept(self) -> Tensor | None:
        return self.kept_keys if self.function is None else self.function.write_out()

    def bias(self) -> Tensor | None:
        """Boolean: all but the band and the lengths."""
        if self.documents is None:
            return self._kept()
        pairs, kept = self.documents.pairs(self.shape[3]), self._kept()
        return pairs if kept is None else pairs & kept

    def mask_mod(self) -> Callable[..., Any]:
        """The same as a function."""
        function, kept = self.function, self.kept_keys
        numbers = None if self.documents is None else self.documents.of_keys(self.shape[3])

        def shows(b: Any, h: Any, i: Any, j: Any) -> Any:
            seen = True if function is None else function.mask_mod(b, h, i, j)
            if kept is not None:
                seen = kept[b, 0, i if kept.shape[2] > 1 else 0, j] & seen
            return seen if numbers is None else (numbers[b, i] == numbers[b, j]) & seen

        return shows

    def additive(self) -> Tensor:
        (causal, left, right), (*_, queries, keys) = self.band, self.shape
        key = torch.arange(keys, device=self.device)
        lengths = keys if self.lengths is None else self.lengths.view(-1, 1, 1, 1)
        shift = 0 if self.alignment == "TOP_LEFT" else lengths - queries
        level, kept = torch.arange(queries, device=self.device)[:, None] + shift, key < lengths
        if (bias := self.bias()) is not None:
            kept = kept & bias
        if left >= 0:
            kept = kept & (key >= level - left)
        if causal or right >= 0:
            kept = kept & (key <= level + (0 if causal else right))
        zeros = torch.zeros(self.shape, dtype=self.dtype, device=self.device)
        return zeros.masked_fill(~kept, torch.finfo(self.dtype).min)

    def to(self, device: torch.device) -> "Pattern":
        def moved(tensor: Tensor | None) -> Any:
            return None if tensor is None else tensor.to(device)

        found = self.documents
        documents = found and Documents(moved(found.numbers), moved(found.offsets), found.longest)
        pattern = replace(self, device=device, lengths=moved(self.lengths), documents=documents, built=None)
        if self.function is not None and torch.empty(0, device=self.device).device != device:
            # What a function captured cannot be moved.
            return replace(pattern, kept_keys=moved(self._kept()), function=None)
        return replace(pattern, kept_keys=moved(self.kept_keys))


class CompactMask:
    """Transformers passes it on like a prepared 4-D mask. A model that computes with it gets the dense one."""

    pattern: Pattern
    knows_documents: bool
    """Whether the model's arguments have been searched for packed documents."""
    written_out: Tensor | None
    """The dense mask, once a model has asked for it."""

    @classmethod
    def of(cls, pattern: Pattern, knows_documents: bool) -> Any:
        mask = cls._blank(pattern)
        mask.pattern, mask.knows_documents, mask.written_out = pattern, knows_documents, None
        return mask

    @classmethod
    def _blank(cls, pattern: Pattern) -> Any:
        return cls()

    @property
    def kept_keys(self) -> Tensor | None:
        return self.pattern.kept_keys

    def dense(self, will_write: bool = False) -> Tensor:
        """Additive, as eager attention takes it. It is kept, because a model may edit it in place."""
        if self.written_out is not None:
            return self.written_out
        if not torch.compiler.is_compiling():
            with torch.inference_mode(False):  # so that it counts its edits
                self.written_out = self.pattern.additive()
        elif will_write or not torch.is_grad_enabled():
            self.written_out = self.pattern.additive()
        else:  # a compiled gradient checkpoint may change nothing outside itself
            return self.pattern.additive()
        return self.written_out

    def is_edited(self) -> bool:
        return self.written_out is not None and (torch.compiler.is_compiling() or self.written_out._version > 0)

    def contiguous(self) -> "CompactMask":
        return self

    def detach(self) -> "CompactMask":
        return self

    def to(self, *positional: Any, **keywords: Any) -> Any:
        here = torch.empty(0, dtype=self.pattern.dtype, device=self.pattern.device)
        like = here.to(*positional, **keywords)
        if not like.is_floating_point() or self.is_edited():
            return self.dense().to(like)
        if (like.dtype, like.device) == (here.dtype, here.device):
            return self
        return self.of(replace(self.pattern.to(like.device), dtype=like.dtype), self.knows_documents)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _DESCRIPTIONS:
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **(kwargs or {}))
        args, kwargs = tree_map_only(CompactMask, CompactMask.dense, (args, kwargs or {}))
        return function(*args, **kwargs)


_PROPERTIES = {name for name, member in vars(torch._C.TensorBase).items() if type(member) is type(Tensor.shape)}
_METHODS = (
    "dim size numel stride storage_offset element_size get_device untyped_storage __len__ "
    "is_floating_point is_complex is_contiguous is_conj is_neg is_inference _is_view"
)
_DESCRIPTIONS = {
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES - {"T", "mT", "H", "mH", "data", "real"}),
    *(getattr(Tensor, name) for name in _METHODS.split()),
    Tensor.requires_grad.__set__,
    torch.is_floating_point,
}
"""What says something of a tensor without reading its values."""


_NANS: dict[tuple[torch.dtype, Any], Tensor] = {}


def _nan(dtype: torch.dtype, device: Any) -> Tensor:
    """A real one is kept, which spares each decoding step a kernel."""
    is_real = not (has_dispatch_mode() or torch._C._are_functorch_transforms_active() or torch._C._is_tracing())
    if is_real and (dtype, device) in _NANS:
        return _NANS[dtype, device]
    with torch.inference_mode(False):
        nan = torch.full((), torch.nan, dtype=dtype, device=device)
    if is_real and nan.device == device and not (nan.is_cuda and torch.cuda.is_current_stream_capturing()):
        _NANS[dtype, device] = nan
    return nan


class TensorMask(CompactMask, Tensor):
    """The form that passes for a tensor everywhere. Its own storage is one NaN."""

    @classmethod
    def _blank(cls, pattern: Pattern) -> Any:
        return Tensor._make_subclass(cls, _nan(pattern.dtype, pattern.device).expand(pattern.shape))


class TraceableMask(CompactMask):
    """The form for torch.compile, which loses a tensor's attributes in a gradient checkpoint."""

    ndim = 4

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self.pattern.shape)

    @property
    def dtype(self) -> torch.dtype:
        return self.pattern.dtype

    @property
    def device(self) -> torch.device:
        return torch.device(self.pattern.device)

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def __setitem__(self, index: Any, value: Any) -> None:
        self.dense(will_write=True)[index] = value

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.dense(will_write=name.endswith("_")), name)


def _on_dense(operator: str) -> Any:
    return lambda mask, *others: getattr(mask.dense(), operator)(*others)


# Python looks operators up on the class, so `__getattr__` never sees them.
_OPERATORS = "getitem neg abs add radd sub rsub mul rmul truediv rtruediv eq ne lt le gt ge"
for _name in _OPERATORS.split():
    setattr(TraceableMask, f"__{_name}__", _on_dense(f"__{_name}__"))
