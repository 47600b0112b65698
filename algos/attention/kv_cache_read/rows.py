from dataclasses import replace

from ....opr.attention.kv_cache_read import KVCacheRead, KVCacheReadParam
from ....opr.core.algorithm import Args, Binder, register_algorithm
from ...toolkit.kernel_algorithm import KernelAlgorithm
from ...toolkit.strided import THREADS, grid_for
from ..shared.fields import scale_fields, score_constants
from ..shared.kv_cache_fields import CACHE_TAKES, cache_constants, draft_fields, window_fields


@register_algorithm(KVCacheRead, device="cuda", priority=50)
class RowsKVCacheRead(KernelAlgorithm[KVCacheReadParam]):
    name = "rows"
    takes = replace(CACHE_TAKES, params=(*CACHE_TAKES.params, "widen"))

    def prepare(self, args: Args[KVCacheReadParam], config: None) -> Binder:
        window = args.problem
        constants = cache_constants(args.layouts, window.cache) | score_constants(args.layouts)
        kernel = self.load(args, "kv_cache_read_rows", **constants | {"Elem": args.layouts["k"].dtype})
        return lambda tensors, _: kernel.bind(
            grid_for(32 * window.cache.batch * window.cache.capacity, args.cuda.gpu),
            THREADS,
            state=args.cuda.fault_state,
            window=window_fields(window, tensors),
            k=tensors["k"],
            v=tensors["v"],
            mask=tensors["mask"],
            scales=scale_fields(tensors),
            draft=draft_fields(tensors),
        )
