from dataclasses import replace

import numpy as np

from ....opr.attention.kv_cache import CACHE_OF, KVCacheParam
from ....opr.attention.kv_cache_append import Append, KVCacheAppend, SlotAppend
from ....opr.attention.latent import K_ALONE
from ....opr.core.algorithm import Args, Tensors, register_algorithm
from ...toolkit.naive import NAIVE_PRIORITY, NaiveAlgorithm
from ..reference_kv_cache import append, bias_and_rotate, store
from ..shared.kv_cache_fields import CACHE_TAKES


def _append_to_sequences(param: KVCacheParam, problem: Append, tensors: Tensors) -> None:
    cache, spans = problem.cache, problem.tokens.read(tensors)
    lengths = cache.lengths(tensors, np.array([len(span) * ("k" in tensors) for span in spans], np.int64))
    if "seqlens_k" in tensors:
        tensors["seqlens_k"].numpy()[...] = [length or 0 for length in lengths]
    if "out" in tensors:
        tensors["out"].numpy()[...] = 0
    for sequence, (span, length) in enumerate(zip(spans, lengths, strict=True)):
        if length is None:
            continue
        rows = problem.rows_of(sequence, span)
        if "out" in tensors:
            tensors["out"].numpy()[rows] = bias_and_rotate(param, tensors, "q", rows, length)
        if "k" in tensors:
            append(param, cache, tensors, sequence, rows, length)


def _append_to_slots(param: KVCacheParam, problem: SlotAppend, tensors: Tensors) -> None:
    is_stored, places = problem.locate(tensors)
    if "out" in tensors:
        every = np.ones_like(is_stored)
        tensors["out"].numpy()[every] = bias_and_rotate(param, tensors, "q", every)
    for name in CACHE_OF.keys() & tensors:
        store(tensors, CACHE_OF[name], places, bias_and_rotate(param, tensors, name, is_stored))


@register_algorithm(KVCacheAppend, device="cpu", priority=NAIVE_PRIORITY)
class NaiveKVCacheAppend(NaiveAlgorithm[KVCacheParam]):
    takes = replace(CACHE_TAKES, inputs=(..., *KVCacheAppend.keyword_inputs, K_ALONE))

    def compute(self, args: Args[KVCacheParam], tensors: Tensors) -> None:
        (_append_to_slots if "slots" in tensors else _append_to_sequences)(args.param, args.problem, tensors)
