from dataclasses import replace

from ....handle.base import Handle
from ....handle.dtype import int32
from ....opr.attention.decode import DecodeAttn, DecodeAttnParam
from ....opr.attention.forward import FusedAttnForward, FusedAttnParam
from ....opr.core.algorithm import Args, Availability, Unavailable, register_algorithm
from ....opr.core.composed import ComposedAlgorithm, Recipe
from ....opr.core.takes import UNQUANTIZED
from ...toolkit.cudnn_library import has_cudnn
from ..shared.kv_cache_fields import CACHE_TAKES, NEW_TOKENS
from .appending import record_append


@register_algorithm(DecodeAttn, device="cuda", priority=30)
class CudnnDecodeAttn(ComposedAlgorithm[DecodeAttnParam]):
    """Appends, then runs cuDNN's graph attention on the cache in place."""

    name = "cudnn"
    takes = replace(CACHE_TAKES, inputs=(*NEW_TOKENS, "page_table"), dtypes=UNQUANTIZED)

    def is_supported(self, handle: Handle) -> Availability:
        return has_cudnn(handle)

    def is_available(self, args: Args[DecodeAttnParam]) -> Availability:
        if args.param.cyclic or (args.param.sink_tokens and args.param.window_left >= 0):
            return Unavailable("it takes neither a cyclic cache nor sink tokens")
        return True

    def compose(self, args: Args[DecodeAttnParam], recipe: Recipe) -> None:
        param, tensors = args.param, recipe.arguments
        lengths = recipe.scratch(tensors["cache_seqlens"].shape, int32)
        q = record_append(recipe, param, lengths)
        causal = param.causal and q.shape[1] > 1
        recipe.call(
            "attention",
            FusedAttnForward,
            FusedAttnParam(scale=param.scale, causal=causal, window_left=param.window_left, softcap=param.softcap),
            "cudnn",
            q=q,
            k=tensors["k_cache"],
            v=tensors["v_cache"],
            seqlens_k=lengths,
            **{name: tensors.get(name) for name in ("page_table", *DecodeAttn.outputs)},
        )
