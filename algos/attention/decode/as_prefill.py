"""A decoding step as a problem of FusedAttnForward's kernels, after its new tokens have been appended."""

from dataclasses import replace
from typing import Any

from ....handle.attribute import Attribute
from ....handle.base import Launch
from ....handle.dtype import int32
from ....handle.layout import TensorLayout
from ....handle.workspace import WorkspaceBundle
from ....opr.attention.cache_scales import SCALES
from ....opr.attention.decode import DecodeAttnParam
from ....opr.attention.forward import FusedAttnForward, FusedAttnParam
from ....opr.attention.kv_cache import KVCacheParam
from ....opr.attention.kv_cache_append import KVCacheAppend
from ....opr.attention.latent import K_ALONE
from ....opr.core.algorithm import Algorithm, Args, Availability, Binder, SubOperator, Tensors, Unavailable, in_sequence
from ....opr.core.selection import availability
from ....opr.core.takes import Takes
from ...toolkit.devices import is_hopper
from ..forward.step import StepFusedAttn
from ..forward.wgmma import WgmmaFusedAttn, has_segments
from ..shared.kv_cache_fields import NEW_TOKENS

_SAME_NAMES = ("page_table", "alibi_slopes", "sinks", "k_scale", "v_scale", "draft_mask")
TAKES = Takes(
    inputs=(*NEW_TOKENS, K_ALONE, "positions", *_SAME_NAMES),
    params=("scale", "softcap", "causal", "window_left", "rotary_interleaved", "allow_idle"),
)
_FORWARD_NAMES = {
    **{name: name for name in ("q", *_SAME_NAMES, "bias", "key_slots", "out", "lse")},
    **{"k_cache": "k", "v_cache": "v", "cache_seqlens": "seqlens_k"},
}
_OF_APPEND = (*KVCacheAppend.inputs[1:], *KVCacheAppend.keyword_inputs)
_WGMMA, _STEP = WgmmaFusedAttn(), StepFusedAttn()


def appended(args: Args[DecodeAttnParam]) -> dict[str, TensorLayout]:
    """What KVCacheAppend leaves in place of these arguments, if it has anything to do."""
    if not args.layouts.keys() & NEW_TOKENS:
        return {}
    q = args.layouts["q"]
    keeps_q = (
        args.layouts.keys().isdisjoint(("q_bias", "rotary_cos"))
        and "k" in args.layouts
        and q.is_contiguous()
        and q.alignment >= 16
    )
    lengths = {"cache_seqlens": TensorLayout(q.shape[:1], int32)}
    return lengths if keeps_q else {"q": TensorLayout(q.shape, q.dtype), **lengths}


def for_forward(arguments: Any) -> dict[str, Any]:
    return {theirs: arguments[ours] for ours, theirs in _FORWARD_NAMES.items() if ours in arguments}


def as_attention(args: Args[DecodeAttnParam]) -> Args[FusedAttnParam]:
    param = args.param
    layouts: dict[str, Any] = {"lse": None} | for_forward({**args.layouts, **appended(args)})
    fields = FusedAttnParam(
        scale=param.scale, softcap=param.softcap, causal=param.causal, window_left=param.window_left
    )
    if layouts.keys() & {"page_table", "key_slots"} or not any(layouts[name].dtype.is_quantized for name in "kv"):
        return FusedAttnForward.make_args(args.handle, fields, layouts)
    # The operator takes quantised keys only in pages, but the latent kernels take them anywhere.
    stored = {name: layouts.pop(name) for name in ("k", "v", *SCALES) if name in layouts}
    layouts |= {name: TensorLayout(stored[name].shape, layouts["q"].dtype) for name in "kv"}
    plain = FusedAttnForward.make_args(args.handle, fields, layouts)
    return replace(plain, layouts={**plain.layouts, **stored}).knowing(plain.problem)


def _for_append(arguments: Any, left: Any) -> dict[str, Any]:
    inputs = {name: each for name, each in arguments.items() if name in _OF_APPEND}
    return (
        inputs | {"seqlens_k": left["cache_seqlens"]} | ({"q": arguments["q"], "out": left["q"]} if "q" in left else {})
    )


class AppendingFirst(Algorithm[DecodeAttnParam]):
    """Its workspace starts with the forward kernel's, and ends with what is `appended`."""

    attribute = Attribute.REPRODUCIBLE
    traceable = steps_aside = True

    def get_subopr_list(self, args: Args[DecodeAttnParam]) -> list[SubOperator]:
        if not (left := appended(args)):
            return []
        param = KVCacheParam(**args.param.fields_of(KVCacheParam))
        return [
            SubOperator("append", KVCacheAppend.make_args(args.handle, param, _for_append(args.layouts, left)), "rows")
        ]

    def prepare_around(
        self, args: Args[DecodeAttnParam], kernel: Algorithm[Any], attention: Args[FusedAttnParam]
    ) -> Binder:
        appends, left = [part.bind for part in args.parts], appended(args)
        # After an append, a negative length marks a bad sequence.
        keys = replace(attention.problem.keys, of_cache=True, allows_idle=args.param.allow_idle and not left)
        attend = kernel.prepare(attention.knowing(replace(attention.problem, keys=keys)), attention.config)

        def bind(tensors: Tensors, bundle: WorkspaceBundle) -> Launch:
            own = {name: bundle.get_tensor(index, left[name]) for index, name in enumerate(left, -len(left))}
            first = [each(_for_append(tensors, own), None) for each in appends]
            before = {"cache_seqlens": tensors["cache_seqlens"]} if "key_slots" in tensors else {}
            return in_sequence(*first, attend(for_forward({**tensors, **own}) | before, bundle))

        return bind


def suits_prefill(args: Args[DecodeAttnParam]) -> Availability:
    """For a step that TAKES allows."""
    layouts = args.layouts
    if "page_table" not in layouts and (layouts["k_cache"].dtype.is_quantized or layouts["v_cache"].dtype.is_quantized):
        return Unavailable("it takes a quantised cache only in pages")
    if "page_table" not in layouts and args.param.window_left >= 0:
        return Unavailable("it takes a window only over pages")
    attention = as_attention(args)
    # Where `step` can be used it must be available, as the same bits may need it.
    return availability(_STEP if "page_table" in layouts or has_segments(attention) else _WGMMA, attention)


def has_prefill_bits(args: Args[DecodeAttnParam]) -> bool:
    """Whether the step can be given the bits that its tokens have in prefill."""
    return bool(is_hopper(args.handle) and not TAKES.complaint(args) and suits_prefill(args))


def prefill_kernel(args: Args[DecodeAttnParam], is_invariant: bool) -> tuple[Algorithm[Any], Args[FusedAttnParam]]:
    """With its problem, in its first configuration that will do."""
    attention = as_attention(args)
    unwanted = Attribute.ACCURACY_DEPEND_ON_BATCH if is_invariant else Attribute.DEFAULT
    return next(
        (kernel, configured)
        for kernel in ((_STEP, _WGMMA) if is_invariant else (_WGMMA, _STEP))
        if availability(kernel, attention)
        for configured in map(attention.configured, kernel.configs(attention))
        if not kernel.get_attribute(configured) & unwanted
    )
