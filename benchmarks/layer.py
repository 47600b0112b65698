"""The `layer` cases, forward: MultiHeadAttnForward against torch's module, and its parts called by hand."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from ours import algorithms
from prefill import torch_attention
from timing import Algorithms, Call, Workload, input_sets, random, worst_row_error
from torch.nn.attention import SDPBackend

import oprkit as ok

Forward = Callable[[torch.Tensor], torch.Tensor]


def pack(parameters: Sequence[torch.Tensor]) -> torch.Tensor:
    """The module's parameters, or their gradients, as `qkvo_weight_bias`."""
    in_weight, in_bias, out_weight, out_bias = (each.detach() for each in parameters)
    return torch.cat([*(weight.T.flatten() for weight in (*in_weight.chunk(3), out_weight)), in_bias, out_bias])


class Layer:
    """One case, for both libraries."""

    def __init__(self, batch: int, len: int, heads: int, head_size: int, causal: bool, need_weights: bool) -> None:
        width = heads * head_size
        self.module = torch.nn.MultiheadAttention(width, heads, batch_first=True, device="cuda", dtype=torch.bfloat16)
        for bias in (self.module.in_proj_bias, self.module.out_proj.bias):
            bias.data.normal_(0, 0.02)
        # The module would convert a boolean mask in every call, and in evaluation apply it instead of `is_causal`.
        self._mask = random(len, len).fill_(-torch.inf).triu(1) if causal else None
        self._causal, self._need_weights = causal, need_weights
        self.inputs = [random(batch, len, width) for _ in input_sets(10 * batch * len * width)]
        self.projection_work = 8 * batch * len * width**2
        self.attention_work = 4 * batch * len**2 * width / (2 if causal else 1)
        self.param = dict(
            num_heads=heads,
            **dict.fromkeys(("embedding_size", "k_size", "v_size", *(f"{part}proj_size" for part in "qkvo")), width),
            **{f"{part}bias": True for part in "qkvo"},
            sm_scaler=head_size**-0.5,
            attn_mask_type="DEFAULT_MASK" if causal else "NO_MASK",
            need_weights=need_weights,
        )
        self.shared_arguments = {
            "qkvo_weight_bias": pack(list(self.module.parameters())),
            "attn_weight": random(batch * heads, len, len) if need_weights else None,
        }

    def through(self, module: torch.nn.Module, x: torch.Tensor) -> torch.Tensor:
        """Like oprkit, it returns each head's weights, and is spared their mean."""
        masking = {"attn_mask": self._mask.to(x.dtype), "is_causal": True} if self._causal else {}
        return module(x, x, x, need_weights=self._need_weights, average_attn_weights=False, **masking)[0]

    def composed(self, x: torch.Tensor) -> torch.Tensor:
        module = self.module
        qkv = torch.nn.functional.linear(x, module.in_proj_weight, module.in_proj_bias)
        q, k, v = qkv.unflatten(2, (3, module.num_heads, -1)).unbind(2)
        return module.out_proj(torch_attention(SDPBackend.CUDNN_ATTENTION, q, k, v, self._causal).flatten(2))

    def in_float32(self) -> torch.nn.Module:
        return copy.deepcopy(self.module).float()

    def peers(self) -> dict[str, Forward]:
        return {"module": partial(self.through, self.module)} | (
            {} if self._need_weights else {"composed": self.composed}
        )


# Not by freezing the weights: that sends torch's module down a slower path.
@torch.no_grad()
def workload(**sizes: Any) -> Workload:
    layer = Layer(**sizes)
    layer.module.eval()  # its fused path needs that

    def calls(forward: Forward) -> list[Call]:
        return [partial(torch.no_grad()(forward), x) for x in layer.inputs]

    arguments = [{"queries": x, "out": torch.empty_like(x), **layer.shared_arguments} for x in layer.inputs]

    def ours(handle: ok.Handle) -> Algorithms:
        return algorithms(handle.create_operator("MultiHeadAttnForward", **layer.param, training=False), arguments)

    expected = layer.through(layer.in_float32(), layer.inputs[0][-1:].float())
    return Workload(
        work=layer.projection_work + layer.attention_work,
        error=lambda out: worst_row_error(out[-1:], expected),
        ours=ours,
        peers={name: partial(calls, forward) for name, forward in layer.peers().items()},
    )
