from ....handle.base import Handle
from ....handle.dtype import int32
from ....opr.attention.decode import DecodeAttn, DecodeAttnParam
from ....opr.attention.forward import FusedAttnForward, FusedAttnParam
from ....opr.core.algorithm import Args, Availability, Unavailable, register_algorithm
from ....opr.core.composed import ComposedAlgorithm, Recipe
from ...toolkit.cudnn_library import has_cudnn
from .appending import record_append

_INPUTS_NOT_TAKEN = ("v_page_table", "alibi_slopes", "bias", "sinks", "cache_indirection")


@register_algorithm(DecodeAttn, device="cuda", priority=30)
class CudnnDecodeAttn(ComposedAlgorithm[DecodeAttnParam]):
    """Appends, then runs cuDNN's graph attention on the cache in place."""

    name = "cudnn"

    def is_supported(self, handle: Handle) -> Availability:
        return has_cudnn(handle)

    def is_available(self, args: Args[DecodeAttnParam]) -> Availability:
        for name in _INPUTS_NOT_TAKEN:
            if name in args.layouts:
                return Unavailable(f"it does not take {name}")
        if args.param.cyclic or (args.param.sink_tokens and args.param.window_left >= 0):
            return Unavailable("it takes neither a cyclic cache nor sink tokens")
        if args.layouts["k_cache"].dtype.scale or args.layouts["v_cache"].dtype.scale:
            return Unavailable("it does not read quantised caches")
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
