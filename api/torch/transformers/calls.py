"""A look at each call to a model. Transformers tells neither the mask function nor every attention function that a
batch is packed, so the documents are found here, once, and reach the layers in their masks."""

import functools
import inspect
import threading
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ..compact_mask import Documents
from .documents import (
    OFFSET_KEYWORDS,
    can_read,
    find_documents,
    is_capturing,
    marker_of,
    refusal,
    restarts_in,
    unless_packed,
)
from .traits import compresses_keys, traits_of

NAMES: set[str] = set()
"""Those that oprkit is registered under."""


@dataclass
class Packing:
    """The documents of one call, shared by the models nested in it."""

    documents: Documents
    is_certain: bool
    """False where values cannot be read, so that each row may be one document."""
    is_applied: bool = False


@dataclass
class ModelCall:
    marks: Tensor | None = None
    """The argument that was searched for documents."""
    packing: Packing | None = None
    is_wrong: Tensor | None = None
    """On the device, in a CUDA graph: whether it has documents that it cannot keep apart."""


class _Running(threading.local):
    def __init__(self) -> None:
        self.call: ModelCall | None = None


running = _Running()
"""The innermost model's call, on this thread."""


def _is_padded(mask: Any) -> bool:
    return isinstance(mask, Tensor) and mask.ndim == 2 and can_read(mask) and not mask.all()


def _cache_in(arguments: Any) -> Any:
    return arguments.get("past_key_values") if arguments.get("cache") is None else arguments["cache"]


def _note_documents_in(cache: Any) -> None:
    if hasattr(cache, "get_seq_length"):
        cache._oprkit_holds_documents = True


def _refuse_to_continue_documents(arguments: dict[str, Any]) -> None:
    """A cache does not say where its documents start, so new tokens would see them all. A 4-D mask may say it."""
    cache, mask = _cache_in(arguments), arguments.get("attention_mask")
    if torch.compiler.is_compiling() or not getattr(cache, "_oprkit_holds_documents", False):
        return
    if cache.get_seq_length() == 0:
        cache._oprkit_holds_documents = False
    elif mask is None or type(mask) is not Tensor or mask.ndim != 4:
        raise refusal("an earlier call left them in this cache")


def _why_not(model: Any, arguments: dict[str, Any], marker: str | None, tokens: Tensor) -> str | None:
    """What would keep this call from separating documents, if it has any."""
    traits, name = traits_of(model), type(model).__name__
    if traits.why_not_packed:
        return traits.why_not_packed
    if traits.reads_offsets and marker != "cu_seq_lens_q":
        return f"{name} chooses its keys by cu_seq_lens_q and cu_seq_lens_k, which are missing"
    if traits.reads_offsets and (len(tokens) > 1 or _is_padded(arguments.get("attention_mask"))):
        return f"{name} reads cu_seq_lens_q only for a single row with no padding"
    if traits.longest_row is not None and tokens.shape[1] > traits.longest_row:
        return f"in a row of over {traits.longest_row} tokens, {name} scales each by its place in the row"
    if not traits.counts_from_zero and arguments.get("position_ids") is None:
        return f"{name} does not count positions from 0, and position_ids is missing"
    if arguments.get("encoder_hidden_states") is not None:
        return "they would share encoder_hidden_states"
    cache = _cache_in(arguments)
    cached = 0 if cache is None else cache.get_seq_length()
    if isinstance(cached, Tensor) and not can_read(tokens):
        return None if marker == "cu_seq_lens_q" else "a traced call cannot tell whether its cache is empty"
    return "they continue a cache" if cached > 0 else None


def _examine(model: Any, arguments: dict[str, Any], outer: ModelCall) -> tuple[ModelCall, dict[str, Any]]:
    """The call, and the arguments to replace."""
    tokens = arguments.get("inputs_embeds") if arguments.get("input_ids") is None else arguments["input_ids"]
    if not isinstance(tokens, Tensor) or tokens.ndim < 2:
        # An image or audio tower may be handed the keywords that describe the text.
        return ModelCall(), {name: None for name in OFFSET_KEYWORDS if name in arguments and outer.marks is not None}
    shape, mask = (tokens.shape[0], tokens.shape[1]), arguments.get("attention_mask")
    marker, packing = marker_of(arguments, shape), outer.packing
    marks: Any = None if marker is None else arguments.get(marker)
    is_prepared = mask is not None and not (isinstance(mask, Tensor) and mask.ndim == 2)
    if packing is not None and packing.documents.numbers.shape != shape:
        packing = None
    if packing is None and (marker is None or is_prepared or (marks is not None and marks is outer.marks)):
        return ModelCall(marks), {}
    is_made_up = packing is None and running.call is not None and outer.marks is None
    if marker == "position_ids" and mask is not None and is_made_up:
        return ModelCall(), {}  # by the outer model, as Decision Transformer makes its zeros
    if marker == "position_ids" and mask is None and arguments.get("use_cache") is False and compresses_keys(model):
        # Transformers packs this call by itself, and the model extends that mask.
        if can_read(marks) and restarts_in(marker, marks, shape, None).any():
            warnings.warn(f"as in eager, packed documents share {type(model).__name__}'s compressed keys", stacklevel=3)
        return ModelCall(marks), {}

    real = None if mask is None or is_prepared else mask[:, -shape[1] :].to(tokens.device, torch.bool)
    real = real if real is None or real.shape == shape else None
    is_certain = packing.is_certain if packing else marker == "cu_seq_lens_q" or can_read(marks)
    if marker is not None and not is_certain:
        reason = _why_not(model, arguments, marker, tokens)
        if packing is None and real is not None and not is_capturing(marks):
            reason = reason or "a compiled call with an attention_mask needs cu_seq_lens_q and cu_seq_lens_k"
        if reason is not None:
            return _check_when_run(marker, marks, restarts_in(marker, marks, shape, real), reason, packing)
    if packing is None:
        if (documents := find_documents(marker or "", arguments, shape, real, tokens.device)) is None:
            return ModelCall(marks), {}
        packing = Packing(documents, is_certain)
    if (is_certain or marker is None) and (reason := _why_not(model, arguments, marker, tokens)):
        raise refusal(reason)
    return ModelCall(marks, packing), _completed(model, arguments, packing, real)


def _check_when_run(
    marker: str, marks: Tensor, restarts: Tensor, reason: str, outer: Packing | None
) -> tuple[ModelCall, dict[str, Any]]:
    """A traced call that could not be packed goes on as an ordinary one, and raises if it turns out to be. A CUDA
    graph cannot raise, so it gives NaN."""
    if outer is not None:
        outer.is_applied = True
    if is_capturing(marks):
        return ModelCall(marks, is_wrong=restarts.any()), {}
    marks = unless_packed(marks, restarts, reason)
    return ModelCall(marks), {marker: marks}


def _completed(model: Any, arguments: dict[str, Any], packing: Packing, real: Tensor | None) -> dict[str, Any]:
    traits, added = traits_of(model), {}
    if traits.reads_offsets:
        packing.is_applied = True
    if arguments.get("attention_mask") is None:
        # Without one, Transformers would wrap the documents in a mask function that can only be run densely.
        added["attention_mask"] = torch.ones_like(packing.documents.numbers)
    if traits.embeds_tokens and arguments.get("position_ids") is None:
        added["position_ids"] = packing.documents.positions(real)
    return added


def _spoil(outputs: Any, is_wrong: Tensor) -> None:
    for each in tree_leaves(outputs):
        if isinstance(each, Tensor) and each.is_floating_point():
            each.data.masked_fill_(is_wrong, torch.nan)  # through `data`, as autograd may have saved it


def watched(forward: Callable[..., Any]) -> Callable[..., Any]:
    """A model class's `forward`. For instances with another attention it does nothing more."""
    parameters = list(inspect.signature(forward).parameters.values())[1:]
    names = tuple(each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD)

    @functools.wraps(forward)
    def watched_forward(model: Any, *positional: Any, **keywords: Any) -> Any:
        if model.config._attn_implementation not in NAMES:
            return forward(model, *positional, **keywords)
        outer, leading = running.call, names[: len(positional)]
        arguments = dict(zip(leading, positional, strict=False)) | keywords
        if outer is None:
            _refuse_to_continue_documents(arguments)
        call, replaced = _examine(model, arguments, outer or ModelCall())
        if replaced:
            first = [replaced.pop(name, x) for name, x in zip(leading, positional, strict=False)]
            positional, keywords = (*first, *positional[len(first) :]), keywords | replaced
        running.call = call
        try:
            outputs = forward(model, *positional, **keywords)
        finally:
            running.call = outer
        if call.packing is not None and not call.packing.is_applied:
            raise refusal(f"{type(model).__name__} makes a mask of its own")
        if call.packing is not None and can_read(call.packing.documents.numbers):
            _note_documents_in(getattr(outputs, "past_key_values", _cache_in(arguments)))
        if call.is_wrong is not None:
            _spoil(outputs, call.is_wrong)
        return outputs

    watched_forward.is_watched = True  # type: ignore[attr-defined]
    return watched_forward
