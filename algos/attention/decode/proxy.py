from dataclasses import replace

from ....handle.dtype import float32
from ....handle.layout import TensorLayout
from ....handle.tensor import Tensor
from ....opr.attention.cache_scales import SCALES, is_by_token
from ....opr.attention.cache_window import CacheWindowParam
from ....opr.attention.decode import DecodeAttn, DecodeAttnParam
from ....opr.attention.forward import FusedAttnForward, FusedAttnParam
from ....opr.attention.kv_cache_read import KVCacheRead, KVCacheReadParam
from ....opr.attention.sequence_copy import SequenceGather, SequenceGatherParam
from ....opr.basic.reduce import ReduceSum
from ....opr.core.algorithm import Args, Tensors, register_algorithm
from ....opr.core.composed import ComposedAlgorithm, Recipe
from ..shared.fields import slice_if_present
from ..shared.kv_cache_fields import LATENT_CACHE_TAKES
from .appending import record_append

_BUDGETS = {"256 MiB a chunk": 256 << 20, "one sequence a chunk": 0}


@register_algorithm(DecodeAttn, device=("cpu", "cuda"), priority=10)
class ProxyDecodeAttn(ComposedAlgorithm[DecodeAttnParam]):
    """Appends, copies a chunk of sequences out of the cache, and runs FusedAttnForward on them. It takes everything."""

    name = "proxy"
    is_last_resort = True
    takes = LATENT_CACHE_TAKES
    traceable = True

    def configs(self, args: Args[DecodeAttnParam]) -> list[str]:
        return list(_BUDGETS)

    def compose(self, args: Args[DecodeAttnParam], recipe: Recipe) -> None:
        param, tensors, window = args.param, dict(recipe.arguments), args.problem
        cache, q = window.cache, record_append(recipe, param)
        # Stored keys are exact in q's dtype, and scaled ones are not. So their scale moves to the scores.
        key_scale, tensors["k_cache"] = tensors["k_cache"].dtype.unit, _unscaled(tensors["k_cache"])
        # An array of scales cannot move there, so with one the attention runs in float32.
        widens = "k_scale" in tensors and q.dtype != float32
        wide_q = recipe.scratch(q.shape, float32) if widens else q
        if widens:
            recipe.call("widen", SequenceGather, SequenceGatherParam(widen=True), src=q, dst=wide_q)
            tensors["out"] = recipe.scratch(tensors["out"].shape, float32)
        attention = FusedAttnParam(scale=param.scale_for(cache.head_size) * key_scale, softcap=param.softcap)
        reading = KVCacheReadParam(**param.fields_of(CacheWindowParam), appended="k" in tensors, widen=widens)

        width = tensors["cache_indirection"].shape[1] if "cache_indirection" in tensors else 1
        pieces = {
            "k": TensorLayout((cache.capacity, cache.kv_heads, cache.head_size), wide_q.dtype),
            "v": TensorLayout((cache.capacity, cache.kv_heads, cache.value_size), wide_q.dtype),
            "mask": TensorLayout(window.scores[1:], float32),
        }
        groups = _BUDGETS[args.config] // max(width * sum(piece.nbytes for piece in pieces.values()), 1)
        step = min(max(groups, 1) * width, cache.batch)
        scratch = {name: recipe.scratch((step, *piece.shape), piece.dtype) for name, piece in pieces.items()}
        for items in recipe.sequences(cache.batch, step):
            dense = {name: tensor[: items.stop - items.start] for name, tensor in scratch.items()}
            recipe.call("read", KVCacheRead, reading, q=q[items], **_chunk_of_cache(tensors, items, width), **dense)
            recipe.call(
                "attention",
                FusedAttnForward,
                attention,
                q=wide_q[items],
                k=dense["k"],
                v=dense["v"],
                bias=dense["mask"],
                sinks=tensors.get("sinks"),
                **{name: tensors[name][items] for name in DecodeAttn.outputs if name in tensors},
            )
        if widens:
            recipe.call("round", ReduceSum, src=tensors["out"], dst=recipe.arguments["out"])


def _unscaled(cache: Tensor) -> Tensor:
    dtype = replace(cache.dtype, scale=1.0) if cache.dtype.is_quantized else cache.dtype
    return cache.view(TensorLayout(cache.shape, dtype, cache.strides))


def _chunk_of_cache(tensors: Tensors, items: slice, beam_width: int) -> dict[str, Tensor | None]:
    """KVCacheRead's inputs, but for q, for some whole groups of beams."""
    by_sequence: tuple[str, ...] = ("page_table", "v_page_table")
    if "page_table" not in tensors:
        by_sequence = ("k_cache", "v_cache", *(name for name in SCALES if is_by_token(tensors, name)))
    slopes = tensors.get("alibi_slopes")
    groups = slice(items.start // beam_width, items.stop // beam_width)
    return {
        **{name: tensors.get(name) for name in ("k_cache", "v_cache", *SCALES)},
        **{name: tensors[name][items] for name in ("cache_seqlens", "draft_mask", *by_sequence) if name in tensors},
        "alibi_slopes": slopes[items] if slopes and slopes.ndim == 2 else slopes,
        "bias": slice_if_present(tensors.get("bias"), 4, 0, items),
        "cache_indirection": slice_if_present(tensors.get("cache_indirection"), 3, 0, groups),
    }
