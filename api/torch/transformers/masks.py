"""The mask function: what Transformers asks for, as a band, lengths and documents wherever those can express it, and
otherwise as the function that it is."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from ...handle.errors import CompileError, DeviceError
from ..common import is_eager
from ..compact_mask import UNBOUNDED, Band, CompactMask, Documents, MaskFunction, Pattern, TensorMask, TraceableMask
from ..flex import create_block_mask
from .calls import running
from .documents import can_read, refusal

WATCHED: set[str] = set()
"""The model types whose calls are looked at."""
CHECK_THEIR_MASK: set[str] = set()
"""The model types whose code asks whether a mask is a tensor."""
NEGATE_THEIR_MASK: set[str] = set()
"""Those that read the mask of a pattern of their own as a boolean one, whatever it is."""
SKIP_THEIR_MASK: set[str] = set()
"""Those that make a causal mask only if they are given padding, and otherwise count on `is_causal`."""


def _closed_over(function: Any, maker: Callable[..., Any], *example: object) -> Any:
    """What `maker` was given, if it made this function."""
    is_its = getattr(function, "__code__", None) is maker(*example).__code__
    return function.__closure__[0].cell_contents if is_its else None


def _band_of(mask_function: Callable[..., Any]) -> Band | None:
    """None for a pattern that is no band, such as chunks or image blocks."""
    if mask_function is masking_utils.causal_mask_function:
        return True, -1, -1
    if mask_function is masking_utils.bidirectional_mask_function:
        return UNBOUNDED
    parts = None if torch.compiler.is_compiling() else _closed_over(mask_function, masking_utils.and_masks)
    if not parts or len(parts) != 2:
        return None
    overlay, base = parts[0], _band_of(parts[1])
    if base == (True, -1, -1) and (size := _closed_over(overlay, masking_utils.sliding_window_overlay, 1)):
        return True, size - 1, -1
    if base == UNBOUNDED and (size := _closed_over(overlay, masking_utils.sliding_window_bidirectional_overlay, 1)):
        return False, size, size
    return None


def _lengths_and_holes(kept: Tensor, pattern: Pattern) -> tuple[Tensor | None, Tensor | None]:
    """Right padding becomes lengths, unless those would move the diagonal. The rest stays a mask of keys."""
    # A wait for the device, as "sdpa" has, lets every layer run without a mask. Decoding reads one for free.
    lengths, may_wait = pattern.lengths, pattern.shape[2] > 1 and can_read(kept)
    if may_wait and bool(kept.all()):
        return lengths, None
    if pattern.alignment == "TOP_LEFT":
        counts = torch.arange(1, kept.shape[1] + 1, dtype=torch.int32, device=kept.device)
        lengths = (kept * counts).amax(1)
        if may_wait and torch.equal(kept, counts <= lengths[:, None]):
            return lengths, None
    return lengths, kept[:, None, None]


def _in_each_document(chunks: Callable[..., Any], documents: Documents, kept: Tensor) -> Callable[..., Any]:
    """Chunks count from a document's start. Their function takes the left padding off again."""
    padding = (kept.cumsum(1) == 0).sum(1, keepdim=True)
    places = documents.positions() + padding * (documents.numbers > 0)
    places = torch.nn.functional.pad(places, (0, kept.shape[1] - places.shape[1]))
    return lambda row, head, query, key: chunks(row, head, places[row, query], places[row, key])


def _documents_for(batch: int, queries: int, keys: int) -> Documents | None:
    if running.call is None or (packing := running.call.packing) is None:
        return None
    if (shape := packing.documents.numbers.shape) != (batch, queries) or keys < queries:
        raise refusal(f"they are {list(shape)} tokens, and the model attends from {queries} to {keys} in {batch} rows")
    packing.is_applied = True
    return packing.documents


def _as_function(
    mask_function: Callable[..., Any], q_offset: Any, kv_offset: int, write_out: Callable[[Any], Tensor]
) -> MaskFunction:
    # A static cache advances its offset in place, before the first layer attends.
    first = q_offset.clone() if isinstance(q_offset, Tensor) else q_offset
    return MaskFunction(
        lambda b, h, i, j: mask_function(b, h.new_zeros(()), i + first, j + kv_offset), lambda: write_out(first)
    )


def _if_traceable(pattern: Pattern, is_transformers_own: bool) -> Pattern | None:
    """With its blocks. A compiler cannot try a function and go back, so it takes only those that are known to trace."""
    if not is_eager(torch.empty(0, device=pattern.device)):
        return pattern if is_transformers_own and torch.compiler.is_dynamo_compiling() else None
    try:
        return replace(pattern, built=create_block_mask(pattern.mask_mod(), *pattern.shape, pattern.device).built)
    except (CompileError, DeviceError):
        raise
    except Exception:  # given stand-ins for tensors, a model's own function may raise anything
        return None


def _as_mask(pattern: Pattern, config: Any) -> CompactMask | Tensor:
    """A mask made outside a model's call, as `generate` makes them, may be on its way into a compiled one."""
    is_in_call = running.call is not None
    if is_in_call and not torch.compiler.is_compiling():
        return TensorMask.of(pattern, knows_documents=True)
    if config is not None and config.model_type in CHECK_THEIR_MASK:
        return pattern.additive()
    return TraceableMask.of(pattern, knows_documents=is_in_call)


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: Any = None,
    device: Any = "cpu",
    dtype: torch.dtype = torch.float32,
    allow_is_bidirectional_skip: bool = False,
    config: Any = None,
    **others: Any,
) -> CompactMask | Tensor | None:
    if isinstance(attention_mask, CompactMask):
        return attention_mask
    is_unseen = running.call is None and config is not None and not torch.compiler.is_compiling()
    if is_unseen and config.model_type not in WATCHED:
        warnings.warn(
            f"oprkit does not see the calls of this {config.model_type} model, and so may miss packed documents. If it "
            "was unpickled, or its config was edited, call its set_attn_implementation",
            stacklevel=2,
        )
    documents, kept = _documents_for(batch_size, q_length, kv_length), None
    pattern = Pattern((batch_size, 1, q_length, kv_length), dtype, device, documents=documents)
    if attention_mask is not None and kv_length:
        padded = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
        is_whole = not torch.compiler.is_compiling() and padded.shape == (batch_size, kv_length) and not kv_offset
        kept = (padded if is_whole else padded[:, kv_offset : kv_offset + kv_length].expand(batch_size, -1)).bool()
    band, shift = _band_of(mask_function), q_offset - kv_offset if documents is None else 0
    is_top_left = band == UNBOUNDED or (not isinstance(shift, Tensor) and shift == 0)

    if band is None or not (is_top_left or band[0]):
        if documents is not None:
            pattern.documents = Documents(documents.numbers, None, documents.longest)
            if kept is not None and others.get("local_size", 0) == getattr(config, "attention_chunk_size", None):
                mask_function = _in_each_document(mask_function, documents, kept)
        options = others | {"allow_is_causal_skip": False, "device": device}

        def write_out(first: Any) -> Tensor:
            sizes = batch_size, q_length, kv_length, first, kv_offset
            return masking_utils.sdpa_mask(*sizes, mask_function, attention_mask, **options)

        is_negated = config is not None and config.model_type in NEGATE_THEIR_MASK
        if q_length > 1 and kv_length and not is_negated:  # one query's dense mask is small, and decoding reads it free
            function = _as_function(mask_function, q_offset, kv_offset, write_out)
            lean = replace(pattern, function=function, kept_keys=None if kept is None else kept[:, None, None])
            is_own = getattr(mask_function, "__module__", None) == masking_utils.__name__ and not others.get("use_vmap")
            if (traceable := _if_traceable(lean, is_own)) is not None:
                return _as_mask(traceable, config)
        pattern.kept_keys = write_out(q_offset)
        return pattern.bias() if is_negated else _as_mask(pattern, config)

    pattern.band = band
    if not is_top_left:
        # Bottom-right, a length also places the diagonal, and hides the rest of a static cache.
        pattern.alignment = "BOTTOM_RIGHT"
        if isinstance(shift, Tensor):
            pattern.lengths = (shift + q_length).to(torch.int32).reshape(-1).expand(batch_size)
        elif q_length > 1 or shift + 1 != kv_length:
            pattern.lengths = torch.full((batch_size,), shift + q_length, dtype=torch.int32, device=device)
    if kept is not None and documents is not None:
        pattern.kept_keys = kept[:, None, None]
    elif kept is not None:
        pattern.lengths, pattern.kept_keys = _lengths_and_holes(kept, pattern)
    if band == UNBOUNDED and pattern.lengths is None and documents is None and allow_is_bidirectional_skip:
        return None
    return _as_mask(pattern, config)
