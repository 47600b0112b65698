import math

from ....handle.attribute import Attribute
from ....opr.attention.kv_cache import KVCacheParam
from ....opr.attention.kv_cache_append import KVCacheAppend
from ....opr.core.algorithm import Args, Binder, register_algorithm
from ...toolkit.kernel_algorithm import KernelAlgorithm
from ...toolkit.strided import THREADS, grid_for
from ..shared.fields import scale_fields, sequences_fields, with_axes
from ..shared.kv_cache_fields import (
    LATENT_CACHE_TAKES,
    cache_constants,
    cache_fields,
    new_token_fields,
    position_fields,
)


@register_algorithm(KVCacheAppend, device="cuda", priority=50)
class RowsKVCacheAppend(KernelAlgorithm[KVCacheParam]):
    name = "rows"
    takes = LATENT_CACHE_TAKES
    attribute = Attribute.REPRODUCIBLE | Attribute.EXACT

    def prepare(self, args: Args[KVCacheParam], config: None) -> Binder:
        layouts, (cache, sequences) = args.layouts, args.problem
        kernel = self.load(args, "kv_cache_append_rows", **cache_constants(layouts, cache), SIDES=1 + ("v" in layouts))
        tokens = math.prod(layouts["q" if "q" in layouts else "k"].shape[:-2])
        return lambda tensors, _: kernel.bind(
            grid_for(max(tokens * THREADS, cache.batch), args.cuda.gpu),
            THREADS,
            state=args.cuda.fault_state,
            cache=cache_fields(cache, tensors),
            fresh=new_token_fields(args.param, tensors),
            sequences=sequences_fields(sequences, tensors),
            out=with_axes(tensors.get("out"), 4),
            seqlens_k=tensors.get("seqlens_k"),
            heads=layouts["out"].shape[-2] if "out" in layouts else 0,
            appends="k" in layouts,
            scales=scale_fields(tensors),
            positions=position_fields(tensors),
        )
