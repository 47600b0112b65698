"""The first step of the composed algorithms."""

from ....handle.tensor import Tensor
from ....opr.attention.decode import DecodeAttnParam
from ....opr.attention.kv_cache import KVCacheParam
from ....opr.attention.kv_cache_append import KVCacheAppend
from ....opr.core.composed import Recipe


def record_append(recipe: Recipe, param: DecodeAttnParam, seqlens_k: Tensor | None = None) -> Tensor:
    """Append any new tokens. Returns the biased and rotated q, dense."""
    names = (*KVCacheAppend.inputs, *KVCacheAppend.keyword_inputs)
    inputs = {name: tensor for name, tensor in recipe.arguments.items() if name in names}
    q = recipe.scratch(inputs["q"].shape, inputs["q"].dtype)
    recipe.call(
        "append", KVCacheAppend, KVCacheParam(**param.fields_of(KVCacheParam)), **inputs, out=q, seqlens_k=seqlens_k
    )
    return q
