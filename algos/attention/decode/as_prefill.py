"""A decoding step as a problem of FusedAttnForward's Hopper kernels, after its new tokens have been appended."""

from typing import Any

from ....handle.attribute import Attribute
from ....handle.dtype import int32
from ....handle.layout import TensorLayout
from ....opr.attention.decode import DecodeAttnParam
from ....opr.attention.forward import FusedAttnForward, FusedAttnParam
from ....opr.core.algorithm import Algorithm, Args, Availability, Unavailable
from ....opr.core.selection import availability
from ....opr.core.takes import Takes
from ...toolkit.devices import is_hopper
from ..forward.step import StepFusedAttn
from ..forward.wgmma import WgmmaFusedAttn, has_segments
from ..shared.kv_cache_fields import NEW_TOKENS

_SAME_NAMES = ("page_table", "alibi_slopes", "sinks", "k_scale", "v_scale", "draft_mask")
TAKES = Takes(
    inputs=(*NEW_TOKENS, "positions", *_SAME_NAMES),
    params=("scale", "softcap", "causal", "window_left", "rotary_interleaved", "allow_idle"),
)
_FORWARD_NAMES = {
    **{name: name for name in ("q", *_SAME_NAMES, "out", "lse")},
    **{"k_cache": "k", "v_cache": "v", "cache_seqlens": "seqlens_k"},
}
_WGMMA, _STEP = WgmmaFusedAttn(), StepFusedAttn()


def appended(args: Args[DecodeAttnParam]) -> dict[str, TensorLayout]:
    """What KVCacheAppend leaves in place of these arguments, if it has anything to do."""
    if not args.layouts.keys() & NEW_TOKENS:
        return {}
    q = args.layouts["q"]
    return {"q": TensorLayout(q.shape, q.dtype), "cache_seqlens": TensorLayout(q.shape[:1], int32)}


def for_forward(arguments: Any) -> dict[str, Any]:
    return {theirs: arguments[ours] for ours, theirs in _FORWARD_NAMES.items() if ours in arguments}


def _attention(args: Args[DecodeAttnParam]) -> Args[FusedAttnParam]:
    param, layouts = args.param, {"lse": None} | for_forward({**args.layouts, **appended(args)})
    fields = FusedAttnParam(
        scale=param.scale, softcap=param.softcap, causal=param.causal, window_left=param.window_left
    )
    return FusedAttnForward.make_args(args.handle, fields, layouts)


def suits_prefill(args: Args[DecodeAttnParam]) -> Availability:
    """For a step that TAKES allows."""
    layouts = args.layouts
    if "page_table" not in layouts and (layouts["k_cache"].dtype.is_quantized or layouts["v_cache"].dtype.is_quantized):
        return Unavailable("it takes a quantised cache only in pages")
    if "page_table" not in layouts and args.param.window_left >= 0:
        return Unavailable("it takes a window only over pages")
    attention = _attention(args)
    # Where `step` can be used it must be available, as the same bits may need it.
    return availability(_STEP if "page_table" in layouts or has_segments(attention) else _WGMMA, attention)


def has_prefill_bits(args: Args[DecodeAttnParam]) -> bool:
    """Whether the step can be given the bits that its tokens have in prefill."""
    return bool(is_hopper(args.handle) and not TAKES.complaint(args) and suits_prefill(args))


def prefill_kernel(args: Args[DecodeAttnParam], is_invariant: bool) -> tuple[Algorithm[Any], Args[FusedAttnParam]]:
    """With its problem, in its first configuration that will do."""
    attention = _attention(args)
    unwanted = Attribute.ACCURACY_DEPEND_ON_BATCH if is_invariant else Attribute.DEFAULT
    return next(
        (kernel, configured)
        for kernel in ((_STEP, _WGMMA) if is_invariant else (_WGMMA, _STEP))
        if availability(kernel, attention)
        for configured in map(attention.configured, kernel.configs(attention))
        if not kernel.get_attribute(configured) & unwanted
    )
