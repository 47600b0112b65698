"""`oprkit::append_kv`, which writes tokens to the slots of a KV cache."""

from typing import Any

import torch
from torch import Tensor

from ..functional.arrays import allocate_torch
from ..functional.calls import Arrays, call_at
from ..functional.scales import apply_scales
from ..opr.attention.kv_cache_append import KVCacheAppend
from ..opr.core.call import Site
from .common import autocast, is_unwatched, mark_written, refuse_forward_mode, require_one_device
from .declaration import Declaration
from .no_gradient import refuse_gradient_now
from .plain_values import present_tensors
from .scales import APPEND_SCALES, Scale, as_scale, is_by_token, number_of, scales_for_append, take_scales, tensor_of
from .written_views import fix_pool_shapes, restore_latent_values, without_latent_values

_OP = Declaration(
    KVCacheAppend,
    ("k", "k_cache", "v_cache", "slots", "v", *APPEND_SCALES),
    4,
    ("k_unit", "v_unit"),
    written=("k_cache", "v_cache", *APPEND_SCALES[2:]),
    k_unit="float?",
    v_unit="float?",
)
_SITE = Site(KVCacheAppend, (), allocate_torch)


def _run(tensors: Arrays, k_scale: Scale, v_scale: Scale) -> None:
    apply_scales(tensors, "k_cache", "v_cache", k_scale, v_scale)
    call_at(_SITE, tensors["k"], tensors["k"].device, (), tensors)


@torch.library.custom_op("oprkit::append_kv", mutates_args=_OP.written, schema=f"({_OP.arguments}) -> ()")
def _append(*arguments: Any) -> None:
    tensors, settings = _OP.split(arguments)
    restore_latent_values(tensors)
    _run(tensors, *take_scales(tensors, settings))


_append.register_fake(require_one_device)


def append_kv(
    k: Tensor,
    v: Tensor | None,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    *,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
) -> None:
    """Write new keys and values to the given slots of a KV cache, in place.

    It is `oprkit.functional.append_kv` as a torch op, and has no gradient.

    Args:
        k: The new keys, `[tokens, kv_heads, head_size]` or `[batch, length, kv_heads, head_size]`; float32, float16 or
            bfloat16.
        v: The new values, like `k` but with the channels of `v_cache`. It is None if `v_cache` is a view of the first
            channels of `k_cache` (MLA).
        k_cache: `[pages, page_size, kv_heads, head_size]`, in the dtype of `k`, int8 or float8 (e4m3). A row of a
            linear cache counts as a page.
        v_cache: Like `k_cache`, but its last axis may differ.
        slots: int32 or int64, `[tokens]` or with the leading axes of `k`. Each is `page * page_size + offset`, or -1 to
            skip the token. No two tokens may have the same slot.
        k_scale: The scale that an int8 or float8 `k_cache` needs, by which the keys are divided: a number, or float32
            `[]` or `[kv_heads]`. If it is float32 `[pages, page_size, kv_heads]`, the call chooses a scale for each
            token and head, and writes it there.
        v_scale: The same for `v_cache`.

    Raises:
        ArgumentError: Shapes disagree, or a slot or scale is out of range. On a GPU, a later call reports such a value.
        ArgumentTypeError: A dtype is wrong, or a quantised cache has no scale.
        UnsupportedError: An argument requires grad, and grad mode is on.
    """
    refuse_forward_mode()
    tensors = present_tensors(4, _OP.tensors[:5], (k, k_cache, v_cache, slots, v))
    if torch._C._is_any_autocast_enabled() and k_cache.dtype != torch.float32:  # as in decode_attention
        tensors |= {name: each for name, each in zip("kv", autocast(k, v), strict=True) if each is not None}
    k_scale, v_scale = as_scale("k_scale", k_scale, k_cache), as_scale("v_scale", v_scale, v_cache)
    if is_unwatched(*tensors.values(), tensor_of(k_scale), tensor_of(v_scale)):
        _run(tensors, k_scale, v_scale)
        mark_written([k_cache, v_cache, *filter(is_by_token, (k_scale, v_scale))])
    else:
        refuse_gradient_now("append_kv", tensors | {"k_scale": tensor_of(k_scale), "v_scale": tensor_of(v_scale)})
        scales = scales_for_append(k_scale, v_scale)
        fix_pool_shapes(k_cache, v_cache, *scales[2:])
        given = without_latent_values(tensors | dict(zip(APPEND_SCALES, scales, strict=True)))
        _append(*[given.get(name) for name in _OP.tensors], number_of(k_scale), number_of(v_scale))
