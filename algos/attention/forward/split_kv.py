from ....handle.attribute import Attribute
from ....handle.base import Launch
from ....handle.dtype import int32
from ....handle.layout import TensorLayout
from ....handle.tensor import Tensor
from ....handle.workspace import WorkspaceBundle
from ....opr.attention.cache_scales import SCALES
from ....opr.attention.decode import DecodeAttn, DecodeAttnParam
from ....opr.attention.forward import AttnShape, FusedAttnForward, FusedAttnParam
from ....opr.attention.scores import Alignment
from ....opr.attention.sequences import Storage
from ....opr.core.algorithm import (
    Algorithm,
    Args,
    Availability,
    Binder,
    SubOperator,
    Tensors,
    Unavailable,
    register_algorithm,
)
from ....opr.core.selection import availability
from ....opr.core.takes import Takes
from ..decode.split_kv import BALANCED
from ..decode.wgmma import WgmmaDecodeAttn

_AS_DECODE = {"k": "k_cache", "v": "v_cache", "seqlens_k": "cache_seqlens"}


def _as_decode(args: Args[FusedAttnParam]) -> Args[DecodeAttnParam]:
    param, lengths = args.param, TensorLayout((args.problem.batch,), int32)
    decoding = DecodeAttnParam(
        scale=param.scale, window_left=param.window_left, softcap=param.softcap, allow_idle=False
    )
    layouts = {"cache_seqlens": lengths, "lse": None} | {_AS_DECODE.get(n, n): x for n, x in args.layouts.items()}
    return DecodeAttn.make_args(args.handle, decoding, layouts)


@register_algorithm(FusedAttnForward, device="cuda", priority=90)
class SplitKvFusedAttn(Algorithm[FusedAttnParam]):
    """One query a sequence, on DecodeAttn's kernels, which split the keys over the whole GPU."""

    name = "split_kv"
    # In any configuration, it rounds a query otherwise than the algorithms that take it along with others.
    attribute = Attribute.REPRODUCIBLE | Attribute.ACCURACY_DEPEND_ON_BATCH
    takes = Takes(
        inputs=("bias", "seqlens_k", "page_table", "alibi_slopes", "sinks", *SCALES),
        params=(
            *("scale", "causal", "alignment=TOP_LEFT", "window_left", "window_right", "softcap"),
            *("seed", "max_seqlen_q", "max_seqlen_k", "need_dbias"),
        ),
    )
    traceable = steps_aside = True

    def is_available(self, args: Args[FusedAttnParam]) -> Availability:
        shape: AttnShape = args.problem
        param, layouts = args.param, args.layouts
        if shape.queries.rows != 1:
            return Unavailable(f"q has {shape.queries.rows} tokens a sequence; it takes one")
        if not (layouts["k"].size and shape.value_size):
            return Unavailable("k or v is empty")
        if shape.keys.storage is Storage.PAGED and "bias" in layouts:
            return Unavailable("it takes no bias over pages")
        has_diagonal = param.window_left >= 0 or param.keys_after >= 0 or "alibi_slopes" in layouts
        if has_diagonal and param.alignment is Alignment.TOP_LEFT:
            return Unavailable("the query must be level with the last key, not the first")
        return True

    def configs(self, args: Args[FusedAttnParam]) -> list[str | None]:
        """By their matrix instruction, where DecodeAttn has two algorithms that split keys."""
        wgmma, step = WgmmaDecodeAttn(), _as_decode(args)
        if not availability(wgmma, step) or BALANCED not in wgmma.configs(step):
            return [None]
        return ["mma", "wgmma"] if wgmma.goes_after(step) else ["wgmma", "mma"]

    def get_subopr_list(self, args: Args[FusedAttnParam]) -> list[SubOperator]:
        return [SubOperator("decode", _as_decode(args), "wgmma" if args.config == "wgmma" else "split_kv")]

    def get_workspace_bundle(self, args: Args[FusedAttnParam]) -> WorkspaceBundle:
        return WorkspaceBundle(None, [args.parts[0].workspace_in_bytes])

    def prepare(self, args: Args[FusedAttnParam], config: str | None) -> Binder:
        decode = args.parts[0].bind
        # To the kernel, lengths at a null address say that every sequence fills its cache.
        full = Tensor(0, args.parts[0].args.layouts["cache_seqlens"], args.handle.device)

        def bind(tensors: Tensors, bundle: WorkspaceBundle) -> Launch:
            renamed = {_AS_DECODE.get(name, name): tensor for name, tensor in tensors.items()}
            return decode({"cache_seqlens": full} | renamed, bundle.get_workspace(0))

        return bind
