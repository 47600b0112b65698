"""The `layer` cases, forward: MultiHeadAttnForward against torch's module, and its parts called by hand."""

import copy
from collections.abc import Callable
from functools import partial

import torch
from ours import algorithms
from prefill import torch_attention
from timing import Call, Workload, input_sets, random, worst_row_error
from torch.nn.attention import SDPBackend

import oprkit as ok


# Not by freezing the weights: that sends torch's module down a slower path.
@torch.no_grad()
def workload(
    handle: ok.Handle, batch: int, len: int, heads: int, head_size: int, causal: bool, need_weights: bool
) -> Workload:
    width = heads * head_size
    module = torch.nn.MultiheadAttention(width, heads, batch_first=True, device="cuda", dtype=torch.bfloat16)
    for bias in (module.in_proj_bias, module.out_proj.bias):
        bias.normal_(0, 0.02)
    mask = torch.ones(len, len, dtype=torch.bool, device="cuda").triu(1) if causal else None
    sets = [random(batch, len, width) for _ in input_sets(10 * batch * len * width)]

    def through_module(x: torch.Tensor, layer: torch.nn.Module = module) -> torch.Tensor:
        return layer(x, x, x, attn_mask=mask, is_causal=causal, need_weights=need_weights)[0]

    def composed(x: torch.Tensor) -> torch.Tensor:
        qkv = torch.nn.functional.linear(x, module.in_proj_weight, module.in_proj_bias).unflatten(2, (3, heads, -1))
        return module.out_proj(torch_attention(SDPBackend.CUDNN_ATTENTION, *qkv.unbind(2), causal).flatten(2))

    def calls(forward: Callable[[torch.Tensor], torch.Tensor]) -> list[Call]:
        return [partial(torch.no_grad()(forward), x) for x in sets]

    operator = handle.create_operator(
        "MultiHeadAttnForward",
        num_heads=heads,
        **dict.fromkeys(("embedding_size", "k_size", "v_size", *(f"{part}proj_size" for part in "qkvo")), width),
        **{f"{part}bias": True for part in "qkvo"},
        sm_scaler=head_size**-0.5,
        attn_mask_type="DEFAULT_MASK" if causal else "NO_MASK",
        need_weights=need_weights,
        training=False,
    )
    matrices = [weight.T.flatten() for weight in (*module.in_proj_weight.chunk(3), module.out_proj.weight)]
    shared = {
        "qkvo_weight_bias": torch.cat([*matrices, module.in_proj_bias, module.out_proj.bias]),
        "attn_weight": random(batch * heads, len, len) if need_weights else None,
    }
    arguments = [{"queries": x, "keys": x, "values": x, "out": torch.empty_like(x), **shared} for x in sets]
    expected = through_module(sets[0][-1:].float(), copy.deepcopy(module).float())
    peers = {"module": through_module} | ({} if need_weights else {"composed": composed})
    return Workload(
        work=batch * len * width * (8 * width + 4 * len / (2 if causal else 1)),
        error=lambda out: worst_row_error(out[-1:], expected),
        ours=algorithms(operator, arguments),
        peers={name: partial(calls, forward) for name, forward in peers.items()},
    )
