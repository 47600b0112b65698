from typing import Any

from ....handle.attribute import Attribute
from ....handle.base import Handle, Launch
from ....handle.dtype import int32
from ....handle.layout import TensorLayout
from ....handle.workspace import WorkspaceBundle
from ....opr.attention.decode import DecodeAttn, DecodeAttnParam
from ....opr.attention.forward import FusedAttnForward, FusedAttnParam
from ....opr.attention.kv_cache import KVCacheParam
from ....opr.attention.kv_cache_append import KVCacheAppend
from ....opr.core.algorithm import (
    Algorithm,
    Args,
    Availability,
    Binder,
    SubOperator,
    Tensors,
    in_sequence,
    register_algorithm,
)
from ....opr.core.takes import UNQUANTIZED, Takes
from ...toolkit.devices import is_hopper
from ..forward.problem import problem_fields
from ..forward.wgmma import WgmmaFusedAttn
from ..forward.wgmma_tiling import Tiling

_FORWARD = WgmmaFusedAttn()
_NEW_TOKENS = ("k", "v", "q_bias", "k_bias", "v_bias", "rotary_cos", "rotary_sin")
_FORWARD_NAMES = {
    **{name: name for name in ("q", "page_table", "alibi_slopes", "sinks", "out", "lse")},
    **{"k_cache": "k", "v_cache": "v", "cache_seqlens": "seqlens_k"},
}


def _appended(args: Args[DecodeAttnParam]) -> dict[str, TensorLayout]:
    """What KVCacheAppend leaves in place of these arguments, if it has anything to do."""
    if not args.layouts.keys() & _NEW_TOKENS:
        return {}
    q = args.layouts["q"]
    return {"q": TensorLayout(q.shape, q.dtype), "cache_seqlens": TensorLayout(q.shape[:1], int32)}


def _for_forward(arguments: Any) -> dict[str, Any]:
    return {theirs: arguments[ours] for ours, theirs in _FORWARD_NAMES.items() if ours in arguments}


def _attention(args: Args[DecodeAttnParam]) -> Args[FusedAttnParam]:
    param, layouts = args.param, {"lse": None} | _for_forward({**args.layouts, **_appended(args)})
    fields = FusedAttnParam(scale=param.scale, softcap=param.softcap, causal=param.causal)
    return FusedAttnForward.make_args(args.handle, fields, layouts)


@register_algorithm(DecodeAttn, device="cuda", priority=85)
class WgmmaDecodeAttn(Algorithm[DecodeAttnParam]):
    """Appends, then runs the Hopper prefill kernel on the cache. Many rows cost it no more than a few."""

    name = "wgmma"
    attribute = Attribute.REPRODUCIBLE | Attribute.ACCURACY_DEPEND_ON_BATCH
    takes = Takes(
        inputs=(*_NEW_TOKENS, "page_table", "alibi_slopes", "sinks"),
        params=("scale", "softcap", "causal", "rotary_interleaved", "allow_idle"),
        dtypes=UNQUANTIZED,
    )
    traceable = steps_aside = True

    def is_supported(self, handle: Handle) -> Availability:
        return is_hopper(handle)

    def is_available(self, args: Args[DecodeAttnParam]) -> Availability:
        return _FORWARD.suits_decoding(_attention(args))

    def configs(self, args: Args[DecodeAttnParam]) -> list[Tiling]:
        return _FORWARD.configs(_attention(args))

    def get_subopr_list(self, args: Args[DecodeAttnParam]) -> list[SubOperator]:
        if not (left := _appended(args)):
            return []
        inputs = {name: layout for name, layout in args.layouts.items() if name in KVCacheAppend.inputs}
        layouts = inputs | {"out": left["q"], "seqlens_k": left["cache_seqlens"]}
        param = KVCacheParam(**args.param.fields_of(KVCacheParam))
        return [SubOperator("append", KVCacheAppend.make_args(args.handle, param, layouts), "rows")]

    def get_workspace_bundle(self, args: Args[DecodeAttnParam]) -> WorkspaceBundle:
        records = _FORWARD.get_workspace_bundle(_attention(args).configured(args.config))
        sizes = [records.get_size(index) for index in range(records.nr_workspace())]
        return WorkspaceBundle(None, [*sizes, *(layout.nbytes for layout in _appended(args).values())])

    def prepare(self, args: Args[DecodeAttnParam], config: Tiling) -> Binder:
        attention, left = _attention(args).configured(config), _appended(args)
        appends = [part.bind for part in args.parts]

        def describe(tensors: Tensors) -> dict[str, object]:
            fields: dict[str, Any] = problem_fields(attention.param, attention.problem, tensors)
            # After an append, a negative length marks a bad sequence.
            fields["keys"] |= {"of_cache": True, "allows_idle": args.param.allow_idle and not left}
            return fields

        attend = _FORWARD.prepare_with(attention, describe)

        def bind(tensors: Tensors, bundle: WorkspaceBundle) -> Launch:
            own = {name: bundle.get_tensor(index, left[name]) for index, name in enumerate(left, -len(left))}
            inputs = {name: tensor for name, tensor in tensors.items() if name in KVCacheAppend.inputs}
            first = [each(inputs | {"out": own["q"], "seqlens_k": own["cache_seqlens"]}, None) for each in appends]
            return in_sequence(*first, attend(_for_forward({**tensors, **own}), bundle))

        return bind
