from dataclasses import replace

import numpy as np

from ....opr.attention.kv_cache import CACHE_OF
from ....opr.attention.kv_cache_read import KVCacheRead, KVCacheReadParam
from ....opr.core.algorithm import Args, Tensors, register_algorithm
from ...toolkit.naive import NAIVE_PRIORITY, NaiveAlgorithm
from ..reference import read_scaled
from ..reference_kv_cache import rules_of
from ..shared.kv_cache_fields import CACHE_TAKES


@register_algorithm(KVCacheRead, device="cpu", priority=NAIVE_PRIORITY)
class NaiveKVCacheRead(NaiveAlgorithm[KVCacheReadParam]):
    takes = replace(CACHE_TAKES, params=(*CACHE_TAKES.params, "widen"))

    def compute(self, args: Args[KVCacheReadParam], tensors: Tensors) -> None:
        window, outputs = args.problem, KVCacheRead.outputs
        k, v, mask = (tensors[name].numpy() for name in outputs)
        k[...], v[...], mask[...] = 0, 0, -np.inf
        for seen in window.read(tensors):
            for dense, cache in zip((k, v), CACHE_OF.values(), strict=True):
                dense[seen.sequence, seen.slots] = read_scaled(tensors, cache, seen.places[cache])
            zeros, rules = (
                np.zeros((window.heads, window.queries, len(seen.slots))),
                rules_of(window, tensors, seen, 1, 0),
            )
            mask[seen.sequence][..., seen.slots] = rules.logits(zeros, range(window.queries), 0).values
