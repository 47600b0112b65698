"""The attention function, on [batch, heads, tokens, head_size]."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from ...handle.errors import ArgumentError
from ..attention_op import attend
from ..common import draw_rng_state, plain_call_records
from ..compact_mask import CompactMask, Documents, Pattern
from ..flex.functions import attend_with_functions
from ..module import combine_biases
from ..options import HEADS_FIRST, Options, forward_directly
from ..plain_values import as_number, as_optional_float
from ..weights_op import attention_weights
from . import sparse
from .calls import running
from .documents import can_read, find_documents, marker_of, offsets_in, refusal, trust_offsets
from .keywords import KNOWN_KEYWORDS, refuse_unknown_tensors
from .masks import SKIP_THEIR_MASK
from .traits import has_stateful_layers


def _real_queries(pattern: Pattern) -> Tensor | None:
    """[batch, queries], False at padding."""
    if pattern.lengths is None:
        return None
    batch, _, queries, _ = pattern.shape
    lengths, places = pattern.lengths[:, None], torch.arange(queries, device=pattern.device).expand(batch, -1)
    places = places if pattern.alignment == "TOP_LEFT" else places + lengths - queries
    real = places < lengths
    return real if pattern.kept_keys is None else real & pattern.kept_keys[:, 0, 0].gather(1, places)


def _learn_documents(module: Any, mask: CompactMask, keywords: Mapping[str, Any]) -> Pattern:
    """For a mask that was made outside a model's call. Its first layer looks, and the others share what that finds."""
    pattern = mask.pattern
    batch, _, queries, keys = pattern.shape
    marker = marker_of(keywords, (batch, queries))
    if marker is None or keys < queries or (marker != "cu_seq_lens_q" and not can_read(keywords[marker])):
        return pattern
    is_dense = pattern.kept_keys is not None and pattern.kept_keys.shape[2] > 1
    is_dense = is_dense or pattern.function is not None
    kept = pattern.kept_keys if is_dense else None
    real = _real_queries(pattern) if kept is None else kept[:, 0, :, :queries].any(1)
    if (documents := find_documents(marker, keywords, (batch, queries), real, pattern.device)) is not None:
        if pattern.alignment != "TOP_LEFT" or (is_dense and keys > queries):
            raise refusal("they continue a cache")
        if running.call is None and has_stateful_layers(getattr(module, "config", None)):
            raise refusal("the model also mixes tokens outside attention")
        if running.call is None and marker != "position_ids" and keywords.get("position_ids") is None:
            raise refusal("the model's call was not seen, so position_ids could not be filled in")
        pattern = replace(pattern, documents=documents._replace(offsets=None) if is_dense else documents, built=None)
    if not torch.compiler.is_compiling():
        mask.pattern, mask.knows_documents = pattern, True
    return pattern


_NEVER_MASKED: WeakSet[torch.nn.Module] = WeakSet()


def _is_causal_unmasked(module: Any, is_causal: bool | None) -> bool:
    """Without a mask, `is_causal` decides, as in "sdpa". But Transformers' own models nearly all make a causal mask
    where they mean one, and some of their encoders have the flag by mistake, which eager never reads."""
    if not (getattr(module, "is_causal", False) if is_causal is None else is_causal):
        return False
    is_theirs = running.call is not None and type(module).__module__.startswith("transformers.")
    is_mistake = is_theirs and getattr(getattr(module, "config", None), "model_type", None) not in SKIP_THEIR_MASK
    if torch.compiler.is_compiling():
        return not is_mistake
    if is_mistake:
        _NEVER_MASKED.add(module)  # a gradient checkpoint runs it again after the model's call has ended
    return module not in _NEVER_MASKED


def _pattern_of_keywords(query: Tensor, keys: int, has_mask: bool, keywords: Mapping[str, Any]) -> Pattern:
    """What applies besides a mask that the model or the caller made, or in place of none."""
    batch, _, queries, _ = query.shape
    pattern = Pattern((batch, 1, queries, keys), query.dtype, query.device)
    if queries > 1 and keywords.get("cu_seq_lens_q") is not None:
        of_q, of_k = offsets_in(keywords)
        if keys == queries and len(of_q) == len(of_k):
            pattern.documents = trust_offsets(of_q.to(query.device), (batch, queries), is_whole_mask=not has_mask)
        elif max(len(of_q), len(of_k)) > batch + 1:
            raise refusal(f"the model attends from {queries} tokens to {keys}")
    return pattern


def _fitted(mask: Tensor, keys: int) -> Tensor:
    if 1 < mask.shape[-1] < keys:
        raise ArgumentError(f"attention_mask is {list(mask.shape)}; its last axis must cover the {keys} keys")
    return mask[..., :keys]


def _attend_packed(tensors: dict[str, Tensor], options: Options, documents: Documents) -> Tensor:
    batch, tokens = documents.numbers.shape
    flat = {name: tensors[name][:, :, :tokens].transpose(1, 2).flatten(0, 1) for name in "qkv"}
    offsets = {"cu_seqlens_q": documents.offsets, "cu_seqlens_k": documents.offsets}
    bounded = options._replace(max_seqlen_q=documents.longest, max_seqlen_k=documents.longest)
    return attend(tensors | flat | offsets, bounded).unflatten(0, (batch, tokens))


def attend_in_model(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    output_attentions: bool | None = False,
    *,
    indices: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, Tensor | None]:
    """A window arrives in the mask, so `sliding_window` is not read."""
    # Decoding is bound by the host, so a plain call skips the functions that have nothing to do.
    if not KNOWN_KEYWORDS.issuperset(others):
        refuse_unknown_tensors(module, others)
    if not (type(scaling) is type(dropout) is float and softcap is None):
        scaling, softcap = as_optional_float("scaling", scaling), as_optional_float("softcap", softcap)
        dropout = as_number("dropout", dropout or 0.0, float)
    mask = attention_mask
    is_compact = isinstance(mask, CompactMask) and (mask.written_out is None or not mask.is_edited())

    (batch, _, queries, _), (key_batch, _, keys, _), bias = query.shape, key.shape, position_bias
    if batch != key_batch and 1 in (batch, key_batch):
        # Eager's products broadcast, which Granite Speech's learned queries count on.
        batch *= key_batch
        query, key, value = (x.expand(batch, -1, -1, -1) for x in (query, key, value))
    if is_compact and mask.pattern.shape == (batch, 1, queries, keys):
        pattern = mask.pattern if mask.knows_documents else _learn_documents(module, mask, others)
    else:
        pattern = _pattern_of_keywords(query, keys, mask is not None, others)
        if mask is not None:
            bias = combine_biases(_fitted(mask, keys), bias)
        elif queries > 1 and _is_causal_unmasked(module, is_causal):
            pattern.band = (True, -1, -1)
    if indices is not None:
        sparse.check_indices(indices, batch, queries)
        is_bare = bias is None and s_aux is None and not (dropout or output_attentions)
        if is_bare and plain_call_records((query, key, value)) is False and sparse.is_worth_slots(indices, keys):
            chosen = {"q": query, "k": key, "v": value, "key_slots": sparse.as_slots(indices, pattern), "lse": None}
            return forward_directly(chosen, Options(scaling, softcap=softcap or 0.0), HEADS_FIRST)["out"], None
        bias = combine_biases(bias, sparse.as_mask(indices, keys))

    tensors: dict[str, Any] = {"q": query, "k": key, "v": value}
    causal, left, right = pattern.band
    options = Options(scaling, causal, pattern.alignment, left, right, softcap or 0.0, dropout)
    if s_aux is not None:
        tensors["sinks"] = s_aux.float()
    if dropout:
        tensors["rng_state"] = draw_rng_state(query)
    documents = pattern.documents
    if documents is not None and documents.offsets is not None and bias is None and not output_attentions:
        return _attend_packed(tensors, options, documents), None
    if pattern.lengths is not None:
        tensors["seqlens_k"] = pattern.lengths
    if (documents is not None or pattern.function is not None) and not output_attentions:
        if bias is not None:
            tensors["bias"] = bias
        built = pattern.built if bias is None else None
        return attend_with_functions(tensors, options, HEADS_FIRST, None, pattern.mask_mod(), built)[0], None
    is_plain = bias is None and documents is None and pattern.function is None
    if (bias := pattern.kept_keys if is_plain else combine_biases(pattern.bias(), bias)) is not None:
        tensors["bias"] = bias
    if not output_attentions and plain_call_records((*tensors.values(),)) is False:
        tensors["lse"] = None
        return forward_directly(tensors, options, HEADS_FIRST)["out"], None
    out = attend(tensors, options, HEADS_FIRST)
    if not output_attentions:
        return out, None
    scoring = {name: tensor for name, tensor in tensors.items() if name not in ("q", "k", "v")}
    fields: dict[str, Any] = dict(zip(Options._fields[: Options._fields.index("max_seqlen_q")], options, strict=False))
    return out, attention_weights(query.transpose(1, 2), key.transpose(1, 2), **scoring, **fields)
