from collections.abc import Iterator

import numpy as np

from ....handle.tensor import Array
from ....opr.attention.forward import AttnShape, FusedAttnForward, FusedAttnParam, keys_in_use, windows_are_by_token
from ....opr.attention.sequences import Storage
from ....opr.basic.random_state import recorded_state
from ....opr.core.algorithm import Args, Tensors, register_algorithm
from ....opr.core.rules import layouts_of
from ...toolkit.naive import NAIVE_PRIORITY, NaiveAlgorithm
from ..every_rule import EVERY_RULE_AND_SLOTS
from ..reference import (
    SequenceAttention,
    SequenceRules,
    TokenIndex,
    attend_to_slots,
    find_tokens,
    read_scaled,
    read_tokens,
)


def _for_each_head(tokens: Array, shape: AttnShape) -> Array:
    """With heads first. A single KV head, such as a latent one, is not copied."""
    grouped = np.broadcast_to(tokens.swapaxes(0, 1)[:, None], (shape.kv_heads, shape.group_size, *tokens.shape[::2]))
    return grouped.reshape(shape.heads, *tokens.shape[::2])


def each_sequence(
    param: FusedAttnParam, shape: AttnShape, tensors: Tensors
) -> Iterator[tuple[SequenceAttention, TokenIndex, TokenIndex]]:
    """With the places of its queries and of the keys in use. Zeros stand for any keys before those."""
    spans = zip(shape.queries.read(tensors), shape.keys.read(tensors), strict=True)
    by_token = windows_are_by_token(param, shape, layouts_of(tensors))
    for index, (queries, keys) in enumerate(spans):
        rules = SequenceRules(
            param=param,
            tensors=tensors,
            scale=shape.scale,
            sequence=index,
            queries=len(queries),
            keys=len(keys),
            rng_state=recorded_state(tensors.get("reservespace")),
            first_token=queries.start if by_token else None,
        )
        at_queries = find_tokens(tensors, "q", shape.queries, index, queries)
        used = keys_in_use(param, len(queries), len(keys)) if shape.keys.storage is Storage.PAGED else keys
        at_keys = find_tokens(tensors, "k", shape.keys, index, used)
        q = read_tokens(tensors["q"], at_queries).swapaxes(0, 1)
        unused = ((len(keys) - len(used), 0), (0, 0), (0, 0))
        k, v = (_for_each_head(np.pad(read_scaled(tensors, name, at_keys), unused), shape) for name in "kv")
        yield SequenceAttention(rules, q, k, v), at_queries, at_keys


@register_algorithm(FusedAttnForward, device="cpu", priority=NAIVE_PRIORITY)
class NaiveFusedAttn(NaiveAlgorithm[FusedAttnParam]):
    takes = EVERY_RULE_AND_SLOTS

    def compute(self, args: Args[FusedAttnParam], tensors: Tensors) -> None:
        shape, out = args.problem, tensors["out"].numpy()
        lse = tensors["lse"].numpy().mT if "lse" in tensors else np.empty(out.shape[:-1])
        out[...], lse[...] = 0, -np.inf
        if "key_slots" in tensors:
            largest = tensors["max_logits"].numpy().mT if "max_logits" in tensors else np.empty(lse.shape)
            largest[...] = -np.inf
            for at in shape.queries.tokens(tensors):
                rest = read_tokens(tensors["q"], at), shape.scale, args.param.softcap
                out[at], lse[at], largest[at] = attend_to_slots(tensors, ("k", "v"), at, *rest)
            return
        for attention, at_queries, _ in each_sequence(args.param, shape, tensors):
            for rows, weighting in attention.chunks():
                out[at_queries][rows] = (weighting.weights @ attention.v).swapaxes(0, 1)
                lse[at_queries][rows] = weighting.lse.T
