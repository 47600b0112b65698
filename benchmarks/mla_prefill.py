"""The `mla-prefill` cases: causal FusedAttnForward on values narrower than keys, against cuDNN and FlashAttention-3."""

from collections.abc import Callable
from functools import partial
from typing import Any

from drop_in import checker
from ours import algorithms
from prefill import fa3_attention, torch_attention
from timing import Algorithms, AttentionCase, Call, Workload, input_sets, random
from torch import Tensor
from torch.nn.attention import SDPBackend

import oprkit as ok


def workload(value_size: int, **sizes: Any) -> Workload:
    case = AttentionCase(**sizes, kv_heads=sizes["heads"])
    tokens, channels = case.batch * case.len, case.heads * (case.head_size + value_size)
    sets = [
        [random(case.batch, case.len, case.heads, size) for size in (case.head_size, case.head_size, value_size)]
        for _ in input_sets(4 * tokens * channels)
    ]
    error = checker(True, [each.transpose(1, 2) for each in sets[0]])

    def ours(handle: ok.Handle) -> Algorithms:
        arguments = [{"q": q, "k": k, "v": v, "out": v.new_empty(v.shape), "lse": None} for q, k, v in sets]
        return algorithms(handle.create_operator("FusedAttn", causal=True), arguments)

    def calls(attention: Callable[..., Tensor]) -> list[Call]:
        return [partial(attention, *qkv, causal=True) for qkv in sets]

    peers = {"cudnn": partial(torch_attention, SDPBackend.CUDNN_ATTENTION), "fa3": fa3_attention}
    return Workload(
        work=tokens * case.len * channels,
        error=lambda out: error([out.transpose(1, 2)]),
        ours=ours,
        peers={name: partial(calls, attention) for name, attention in peers.items()},
    )
