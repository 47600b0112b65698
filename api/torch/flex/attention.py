"""A drop-in for torch.nn.attention.flex_attention.flex_attention."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxOutput, AuxRequest, BlockMask

from ...handle.errors import ArgumentError, ArgumentTypeError
from ..options import HEADS_FIRST, Options
from ..plain_values import as_optional_float, require_tensors
from .block_mask import prepare
from .block_op import Sizes
from .functions import Mod, attend_with_functions
from .values import require_functions

_TURNED = (*HEADS_FIRST, "out", "diff")
_SHARPNESS = 2.0**30
"""The log of the sum of exp(score * this), over this, is the largest score to float32's precision."""


def _check_tensors(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> None:
    if not (type(query) is type(key) is type(value) is Tensor):
        require_tensors(3, query=query, key=key, value=value)
    if query.is_nested or key.is_nested or value.is_nested:
        raise ArgumentTypeError("nested tensors are not taken; pass packed ones to oprkit.torch.attention")
    if not query.ndim == key.ndim == value.ndim == 4:
        shapes = [list(each.shape) for each in (query, key, value)]
        raise ArgumentError(f"query, key and value are {shapes}; each must be [batch, heads, tokens, channels]")
    if not enable_gqa and query.shape[1] != key.shape[1]:
        raise ArgumentError(f"query has {query.shape[1]} heads and key {key.shape[1]}; that needs enable_gqa=True")


def _check_mask(mask: BlockMask, sizes: Sizes) -> None:
    if not isinstance(mask, BlockMask):
        raise ArgumentTypeError(f"block_mask is a {type(mask).__name__}; it must be from create_block_mask")
    batch, heads, queries, keys = (1, 1, *mask.shape)[-4:]
    if not ((batch == 1 or batch >= sizes[0]) and (heads == 1 or heads >= sizes[1]) and (queries, keys) == sizes[2:]):
        raise ArgumentError(
            f"block_mask was made for {[batch, heads, queries, keys]}, but the scores are {list(sizes)}; make a new one"
        )


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Mod | None = None,
    block_mask: BlockMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Mapping[str, Any] | None = None,
    *,
    return_aux: AuxRequest | None = None,
) -> Any:
    """A drop-in for `torch.nn.attention.flex_attention.flex_attention` that needs no `torch.compile`.

    The functions are traced and compiled into the attention kernels. Gradients flow to `query`, `key`, `value` and the
    tensors that `score_mod` reads, on the CPU too.

    Args:
        query: `[batch, heads, queries, head_size]`; float32, float16 or bfloat16.
        key: `[batch, kv_heads, keys, head_size]`, in the same dtype. A batch of 1 broadcasts.
        value: `[batch, kv_heads, keys, value_size]`, likewise.
        score_mod: A function `(score, b, h, i, j)` that gives the logit of query `i` and key `j` from their scaled
            score. It may use torch's elementwise operations and index captured tensors, but not branch on a value. With
            the mask's function, it may capture 8 tensors.
        block_mask: From `create_block_mask`, oprkit's or torch's, for these lengths.
        scale: Multiplies the scores. None is `1 / sqrt(head_size)`.
        enable_gqa: Allow any `kv_heads` that divides `heads`.
        return_lse: Also return the natural log-sum-exp of each row's logits.
        kernel_options: Ignored.
        return_aux: An `AuxRequest` for `lse` or `max_scores`, in place of `return_lse`. `max_scores` costs a second
            forward pass.

    Returns:
        `out`, `[batch, heads, queries, value_size]`; or `(out, lse)` with `return_lse`; or `(out, AuxOutput)` with
            `return_aux`. `lse` and `max_scores` are float32 `[batch, heads, queries]`. A query that sees no key gets
            zeros and an `lse` of -inf.

    Raises:
        ArgumentError: Shapes disagree, `block_mask` was made for other sizes, `score_mod` cannot be traced, or both
            `return_lse` and `return_aux` are given.
        ArgumentTypeError: A tensor is nested, or has another dtype, such as float64 or float8.
    """
    _check_tensors(query, key, value, enable_gqa)
    if not (return_aux is None or isinstance(return_aux, AuxRequest)):
        raise ArgumentTypeError(f"return_aux is {return_aux!r}; it must be an AuxRequest")
    if return_lse and return_aux is not None:
        raise ArgumentError("return_lse and return_aux are both given; use return_aux=AuxRequest(lse=True) alone")
    require_functions(score_mod)
    (batch, heads, queries, _), (key_batch, _, keys, _) = query.shape, key.shape
    if key_batch == 1 != batch:
        key, value = key.expand(batch, -1, -1, -1), value.expand(batch, -1, -1, -1)
    mask_mod = built = None
    if block_mask is not None:
        _check_mask(block_mask, (batch, heads, queries, keys))
        mask_mod, built = prepare(block_mask, (batch, heads, queries, keys), query)
    tensors, options = {"q": query, "k": key, "v": value}, Options(as_optional_float("scale", scale))
    wants_lse = bool(return_lse or (return_aux is not None and return_aux.lse))
    out, lse = attend_with_functions(tensors, options, _TURNED, score_mod, mask_mod, built, wants_lse)
    if return_aux is None:
        return (out, lse) if return_lse else out
    largest = None
    if return_aux.max_scores:

        def sharpened(score: Any, *place: Any) -> Any:
            return (score if score_mod is None else score_mod(score, *place)) * _SHARPNESS

        with torch.no_grad():
            largest = attend_with_functions(tensors, options, _TURNED, sharpened, mask_mod, built, True)[1] / _SHARPNESS
    return out, AuxOutput(lse=lse if wants_lse else None, max_scores=largest)
