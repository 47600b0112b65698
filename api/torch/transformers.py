"""oprkit as an `attn_implementation` of Transformers: a mask function, and an attention function."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, masking_utils

from ..handle.errors import UnsupportedError
from .attention_op import attend
from .common import draw_rng_state, is_unobserved, refuse_forward_mode
from .compact_mask import UNBOUNDED, Band, CompactMask
from .eager_attention import LayerRepeat, Options
from .module import combine_biases
from .weights_op import attention_weights

_NOT_SUPPORTED = ("sinks", "block_indices")
"""Keywords of some models that would change the result."""


def _closed_over(function: Any, maker: Callable[..., Any], *example: object) -> Any:
    """What `maker` was given, if it made this function."""
    is_its = getattr(function, "__code__", None) is maker(*example).__code__
    return function.__closure__[0].cell_contents if is_its else None


def _band_of(mask_function: Callable[..., Any]) -> Band | None:
    """None for a pattern that is no band, such as chunks, packed sequences or image blocks."""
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


def _can_read(tensor: Tensor) -> bool:
    is_traced = torch.compiler.is_compiling() or type(tensor) is not Tensor or tensor.is_meta or torch.jit.is_tracing()
    return not is_traced and not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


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
    **others: Any,
) -> CompactMask | Tensor | None:
    if isinstance(attention_mask, CompactMask):
        return attention_mask
    band, shift = _band_of(mask_function), q_offset - kv_offset
    is_top_left = band == UNBOUNDED or (not isinstance(shift, Tensor) and shift == 0)
    if band is None or not (is_top_left or band[0]):
        others |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False, "device": device}
        sizes = (batch_size, q_length, kv_length, q_offset, kv_offset)
        return masking_utils.sdpa_mask(*sizes, mask_function, attention_mask, **others)

    # Bottom-right, a length also places the diagonal, and hides the rest of a static cache.
    lengths, kept = None, None
    if not is_top_left:
        if isinstance(shift, Tensor):
            lengths = (shift + q_length).to(torch.int32).reshape(-1).expand(batch_size)
        else:
            lengths = torch.full((batch_size,), shift + q_length, dtype=torch.int32, device=device)
    if attention_mask is not None and kv_length:
        padded = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
        kept = padded[:, kv_offset : kv_offset + kv_length].bool().expand(batch_size, -1)
        # A wait for the device, as "sdpa" has, lets every layer run without a mask. Decoding reads one for free.
        may_wait = q_length > 1 and _can_read(kept)
        if may_wait and bool(kept.all()):
            kept = None
        elif lengths is None:
            counts = torch.arange(1, kv_length + 1, dtype=torch.int32, device=device)
            lengths = (kept * counts).amax(1)
            kept = None if may_wait and torch.equal(kept, counts <= lengths[:, None]) else kept
    if band == UNBOUNDED and lengths is None:
        return None
    shape, alignment = (batch_size, 1, q_length, kv_length), "TOP_LEFT" if is_top_left else "BOTTOM_RIGHT"
    return CompactMask(shape, dtype, device, band, alignment, lengths, None if kept is None else kept[:, None, None])


def _is_plain_inference(query: Tensor, key: Tensor, value: Tensor) -> bool:
    refuse_forward_mode()
    return is_unobserved(query, key, value) and not torch._C._is_any_autocast_enabled()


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
    **others: Any,
) -> tuple[Tensor, Tensor | None]:
    """On [batch, heads, tokens, head_size]. A window arrives in the mask, so `sliding_window` is not read."""
    for name in _NOT_SUPPORTED:
        if others.get(name) is not None:
            raise UnsupportedError(f"this model's attention takes {name}, which oprkit does not support")
    is_plain = not (dropout or output_attentions) and s_aux is None and position_bias is None
    repeats = is_plain and type(attention_mask) is CompactMask and _is_plain_inference(query, key, value)
    if (
        repeats
        and (latest := attention_mask.repeat)
        and latest[0] == (scaling, softcap)
        and (out := latest[1](query, key, value)) is not None
    ):
        return out, None
    tensors, band, alignment = {"q": query, "k": key, "v": value}, UNBOUNDED, "TOP_LEFT"
    if isinstance(attention_mask, CompactMask):
        bias, band, alignment = attention_mask.kept_keys, attention_mask.band, attention_mask.alignment
        if attention_mask.lengths is not None:
            tensors["seqlens_k"] = attention_mask.lengths
    elif attention_mask is None:
        is_causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
        bias, band = None, (bool(is_causal and query.shape[2] > 1), -1, -1)
    else:
        bias = attention_mask[..., : key.shape[2]]
    if (bias := combine_biases(bias, position_bias)) is not None:
        tensors["bias"] = bias
    if s_aux is not None:
        tensors["sinks"] = s_aux.float()
    if dropout:
        tensors["rng_state"] = draw_rng_state(query)
    options = Options(scaling, band[0], alignment, band[1], band[2], softcap or 0.0, dropout)
    if repeats:
        out, repeat = LayerRepeat.start(tensors, options)
        attention_mask.repeat = ((scaling, softcap), repeat)
        return out, None
    out, _ = attend(tensors, options, heads_first=True)
    if not output_attentions:
        return out, None
    scoring = {name: tensor for name, tensor in tensors.items() if name not in ("q", "k", "v")}
    fields = {name: value for name, value in options.fields().items() if not name.startswith("max_")}
    return out, attention_weights(query.transpose(1, 2), key.transpose(1, 2), **scoring, **fields)


def register(name: str) -> None:
    AttentionInterface.register(name, attend_in_model)
    AttentionMaskInterface.register(name, make_mask)
