from dataclasses import replace
from typing import Any

from ....handle.attribute import Attribute
from ....handle.base import Handle, Launch
from ....handle.dtype import int32
from ....handle.layout import TensorLayout
from ....handle.symbols import maximum
from ....handle.workspace import WorkspaceBundle
from ....opr.attention.cache_window import CacheWindow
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
    Unavailable,
    in_sequence,
    register_algorithm,
)
from ....opr.core.takes import UNQUANTIZED, Takes
from ...toolkit.devices import is_hopper
from ..forward.wgmma import FEWEST_BOX_KEYS, WgmmaFusedAttn
from ..shared.key_splits import SMS_TO_FILL_DRAM
from ..shared.kv_cache_fields import NEW_TOKENS
from .split_kv import BALANCED, SplitKvDecodeAttn

_FEW_ROWS, _MANY_ROWS = 16, 64
_SCORES_OF_A_SHORT_STEP = 4 << 20
_FORWARD = WgmmaFusedAttn()
_FORWARD_NAMES = {
    **{name: name for name in ("q", "page_table", "alibi_slopes", "sinks", "out", "lse")},
    **{"k_cache": "k", "v_cache": "v", "cache_seqlens": "seqlens_k"},
}


def _suits_split_kv(args: Args[DecodeAttnParam]) -> bool:
    """Among the steps that both take. It starts sooner and splits at less cost, but its work grows with the rows."""
    window: CacheWindow = args.problem
    cache, rows = window.cache, window.rows_a_head
    if not _FEW_ROWS < rows <= _MANY_ROWS:
        return False
    tiles = cache.batch * cache.kv_heads
    if rows <= 2 * _FEW_ROWS and cache.value_size <= 128:
        return tiles < int(SMS_TO_FILL_DRAM * args.cuda.gpu.sm_count)
    return tiles * cache.capacity * rows <= _SCORES_OF_A_SHORT_STEP


def _appended(args: Args[DecodeAttnParam]) -> dict[str, TensorLayout]:
    """What KVCacheAppend leaves in place of these arguments, if it has anything to do."""
    if not args.layouts.keys() & NEW_TOKENS:
        return {}
    q = args.layouts["q"]
    return {"q": TensorLayout(q.shape, q.dtype), "cache_seqlens": TensorLayout(q.shape[:1], int32)}


def _for_forward(arguments: Any) -> dict[str, Any]:
    return {theirs: arguments[ours] for ours, theirs in _FORWARD_NAMES.items() if ours in arguments}


def _attention(args: Args[DecodeAttnParam]) -> Args[FusedAttnParam]:
    param, layouts = args.param, {"lse": None} | _for_forward({**args.layouts, **_appended(args)})
    fields = FusedAttnParam(scale=param.scale, softcap=param.softcap, causal=param.causal)
    return FusedAttnForward.make_args(args.handle, fields, layouts)


def _tiled_attention(args: Args[DecodeAttnParam]) -> Args[FusedAttnParam]:
    attention = _attention(args)
    return attention.configured(_FORWARD.configs(attention)[0])


@register_algorithm(DecodeAttn, device="cuda", priority=85)
class WgmmaDecodeAttn(Algorithm[DecodeAttnParam]):
    """Appends, then runs the Hopper prefill kernel on the cache. Many rows cost it no more than a few."""

    name = "wgmma"
    attribute = Attribute.REPRODUCIBLE | Attribute.ACCURACY_DEPEND_ON_BATCH
    takes = Takes(
        inputs=(*NEW_TOKENS, "page_table", "alibi_slopes", "sinks"),
        params=("scale", "softcap", "causal", "rotary_interleaved", "allow_idle"),
        dtypes=UNQUANTIZED,
    )
    traceable = steps_aside = True

    def is_supported(self, handle: Handle) -> Availability:
        return is_hopper(handle)

    def is_available(self, args: Args[DecodeAttnParam]) -> Availability:
        if (rows := args.problem.rows_a_head) <= _FEW_ROWS:
            return Unavailable(f"{rows} queries and heads share a KV head; it is for over {_FEW_ROWS}")
        if "page_table" in args.layouts and args.layouts["k_cache"].shape[1] % FEWEST_BOX_KEYS:
            return Unavailable(f"it is for pages of a multiple of {FEWEST_BOX_KEYS} tokens")
        return _FORWARD.is_available(_attention(args))

    def goes_after(self, args: Args[DecodeAttnParam]) -> str | None:
        return SplitKvDecodeAttn.name if _suits_split_kv(args) else None

    def get_subopr_list(self, args: Args[DecodeAttnParam]) -> list[SubOperator]:
        if not (left := _appended(args)):
            return []
        inputs = {name: layout for name, layout in args.layouts.items() if name in KVCacheAppend.inputs}
        layouts = inputs | {"out": left["q"], "seqlens_k": left["cache_seqlens"]}
        param = KVCacheParam(**args.param.fields_of(KVCacheParam))
        return [SubOperator("append", KVCacheAppend.make_args(args.handle, param, layouts), "rows")]

    def get_workspace_bundle(self, args: Args[DecodeAttnParam]) -> WorkspaceBundle:
        """A large batch needs no records. Its workspace still holds split_kv's, and so serves every smaller batch."""
        records = _FORWARD.get_workspace_bundle(_tiled_attention(args))
        sizes = [records.get_size(index) for index in range(records.nr_workspace())]
        needed = SplitKvDecodeAttn().get_workspace_bundle(args.configured(BALANCED)).total_size_in_bytes()
        spare = maximum(needed - sum(sizes), 0)
        return WorkspaceBundle(None, [*sizes, spare, *(layout.nbytes for layout in _appended(args).values())])

    def prepare(self, args: Args[DecodeAttnParam], config: None) -> Binder:
        attention, left = _tiled_attention(args), _appended(args)
        if args.problem.rows_a_head <= _MANY_ROWS:  # so that a smaller step compiles nothing
            SplitKvDecodeAttn().prepare(args.configured(BALANCED), BALANCED)
        appends = [part.bind for part in args.parts]
        # After an append, a negative length marks a bad sequence.
        keys = replace(attention.problem.keys, of_cache=True, allows_idle=args.param.allow_idle and not left)
        attend = _FORWARD.prepare(attention.knowing(replace(attention.problem, keys=keys)), attention.config)

        def bind(tensors: Tensors, bundle: WorkspaceBundle) -> Launch:
            own = {name: bundle.get_tensor(index, left[name]) for index, name in enumerate(left, -len(left))}
            inputs = {name: tensor for name, tensor in tensors.items() if name in KVCacheAppend.inputs}
            first = [each(inputs | {"out": own["q"], "seqlens_k": own["cache_seqlens"]}, None) for each in appends]
            return in_sequence(*first, attend(_for_forward({**tensors, **own}), bundle))

        return bind
