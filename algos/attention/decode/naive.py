from dataclasses import replace

import numpy as np

from ....handle.tensor import Array
from ....opr.attention.decode import DecodeAttn, DecodeAttnParam
from ....opr.core.algorithm import Args, Tensors, register_algorithm
from ...toolkit.naive import NAIVE_PRIORITY, NaiveAlgorithm
from ..reference import attend_to_slots, read_scaled
from ..reference_kv_cache import append, bias_and_rotate, rules_of
from ..shared.kv_cache_fields import LATENT_CACHE_TAKES


def _attend_to_slots(args: Args[DecodeAttnParam], tensors: Tensors, lengths: dict[int, int], lse: Array) -> None:
    param, out, pools = args.param, tensors["out"].numpy(), ("k_cache", "v_cache")
    scale = param.scale_for(args.problem.cache.head_size)
    for sequence, length in lengths.items():
        for index, q in enumerate(bias_and_rotate(param, tensors, "q", sequence, length).astype(out.dtype)):
            found = attend_to_slots(tensors, pools, (sequence, index), q.astype(np.float64), scale, param.softcap)
            out[sequence, index], lse[sequence, :, index], _ = found


@register_algorithm(DecodeAttn, device="cpu", priority=NAIVE_PRIORITY)
class NaiveDecodeAttn(NaiveAlgorithm[DecodeAttnParam]):
    takes = replace(LATENT_CACHE_TAKES, inputs=(*LATENT_CACHE_TAKES.inputs, "key_slots"))

    def compute(self, args: Args[DecodeAttnParam], tensors: Tensors) -> None:
        param = args.param
        window, out = args.problem, tensors["out"].numpy()
        lse = tensors["lse"].numpy() if "lse" in tensors else np.empty(window.scores[:3])
        out[...], lse[...] = 0, -np.inf
        sequences = list(window.read(tensors))
        for seen in sequences if window.appended else ():
            append(param, window.cache, tensors, seen.sequence, seen.sequence, seen.length)
        if "key_slots" in tensors:
            return _attend_to_slots(args, tensors, {seen.sequence: seen.length for seen in sequences}, lse)
        for seen in sequences:
            # q is rounded to its dtype after the rotation, as KVCacheAppend returns it.
            q = bias_and_rotate(param, tensors, "q", seen.sequence, seen.length).astype(out.dtype)
            k, v = (
                read_scaled(tensors, name, seen.places[name]).swapaxes(0, 1)[:, None] for name in ("k_cache", "v_cache")
            )
            grouped = (window.cache.kv_heads, window.group_size, window.queries)
            products = q.astype(np.float64).swapaxes(0, 1).reshape(*grouped, -1) @ k.swapaxes(2, 3)
            rules = rules_of(window, tensors, seen, param.scale_for(window.cache.head_size), param.softcap)
            weighting = rules.weigh(np.concatenate(products), range(window.queries), 0)
            weights, lse[seen.sequence] = weighting.weights, weighting.lse
            out[seen.sequence] = np.concatenate(weights.reshape(products.shape) @ v).swapaxes(0, 1)
