import numpy as np

from ....opr.attention.kv_cache import KVCacheParam
from ....opr.attention.kv_cache_append import KVCacheAppend
from ....opr.attention.sequences import Storage
from ....opr.core.algorithm import Args, Tensors, register_algorithm
from ...toolkit.naive import NAIVE_PRIORITY, NaiveAlgorithm
from ..reference_kv_cache import append, bias_and_rotate
from ..shared.kv_cache_fields import CACHE_TAKES


@register_algorithm(KVCacheAppend, device="cpu", priority=NAIVE_PRIORITY)
class NaiveKVCacheAppend(NaiveAlgorithm[KVCacheParam]):
    takes = CACHE_TAKES

    def compute(self, args: Args[KVCacheParam], tensors: Tensors) -> None:
        param = args.param
        cache, tokens = args.problem
        spans = tokens.read(tensors)
        lengths = cache.lengths(tensors, np.array([len(span) * ("k" in tensors) for span in spans], np.int64))
        if "seqlens_k" in tensors:
            tensors["seqlens_k"].numpy()[...] = [length or 0 for length in lengths]
        if "out" in tensors:
            tensors["out"].numpy()[...] = 0
        for sequence, (span, length) in enumerate(zip(spans, lengths, strict=True)):
            if length is None:
                continue
            rows = slice(span.start, span.stop) if tokens.storage is Storage.PACKED else (sequence, slice(span.stop))
            if "out" in tensors:
                tensors["out"].numpy()[rows] = bias_and_rotate(param, tensors, "q", tensors["q"].numpy()[rows], length)
            if "k" in tensors:
                append(param, cache, tensors, sequence, rows, length)
