"""Runs a step through a model: one `append_kv` and one `attention` a layer, and on a GPU one CUDA graph in all."""

from collections.abc import Callable
from itertools import accumulate
from typing import NamedTuple

import torch

import oprkit.torch

from .models import Model, attention_layers, can_be_captured
from .pages import PAGE_TOKENS, pages_for
from .scheduler import Chunk, Limits, shared_prefix


class Inputs(NamedTuple):
    """All that changes from step to step. The shapes never do."""

    tokens: torch.Tensor
    positions: torch.Tensor
    slots: torch.Tensor
    cu_seqlens_q: torch.Tensor
    seqlens_k: torch.Tensor
    page_table: torch.Tensor
    shared_prefix: torch.Tensor


def padded(values: list[int], length: int, padding: int) -> list[int]:
    return values + [padding] * (length - len(values))


def inputs_of(step: list[Chunk], limits: Limits) -> Inputs:
    """On the host. A padding token has no slot and belongs to no request, and a padding request has no tokens."""
    tokens = [token for request, start, end in step for token in request.tokens[start:end]]
    places = [(request.pages, position) for request, start, end in step for position in range(start, end)]
    slots = [pages[position // PAGE_TOKENS] * PAGE_TOKENS + position % PAGE_TOKENS for pages, position in places]
    table = [chunk.request.pages for chunk in step] + [[]] * (limits.requests - len(step))
    lists = (
        padded(tokens, limits.step_tokens, 0),
        padded([position for _, position in places], limits.step_tokens, 0),
        padded(slots, limits.step_tokens, -1),
        padded([0, *accumulate(end - start for _, start, end in step)], limits.requests + 1, len(tokens)),
        padded([chunk.end for chunk in step], limits.requests, 0),
        [padded(pages, pages_for(limits.request_tokens), -1) for pages in table],
        [shared_prefix(step)],
    )
    return Inputs(*(torch.tensor(each, dtype=torch.int32) for each in lists))


class Runner:
    def __init__(self, model: Model, limits: Limits) -> None:
        self.model, self.limits = model, limits
        self.attention_layers = attention_layers(model, limits.pages)
        self.inputs = Inputs(*(each.to(model.device) for each in inputs_of([], limits)))
        # Padding costs attention almost nothing, but the linear layers compute it. So decoding has a graph of its own.
        sizes = (limits.step_tokens, limits.requests) if model.device.type == "cuda" and can_be_captured(model) else ()
        self.graphs = {rows: self._capture(rows) for rows in sizes}

    def _forward(self, rows: int) -> torch.Tensor:
        """The logits after each request's last token, from the first `rows` tokens of the inputs."""
        decoder, inputs = self.model.model, self.inputs
        hidden = decoder.embed_tokens(inputs.tokens[:rows])
        cos, sin = (table[0] for table in decoder.rotary_emb(hidden, inputs.positions[None, :rows]))
        for layer, attention in zip(decoder.layers, self.attention_layers, strict=True):
            q, k, v = attention.project_in(layer.input_layernorm(hidden), cos, sin)
            oprkit.torch.append_kv(k, v, attention.k_pages, attention.v_pages, inputs.slots[:rows])
            out = oprkit.torch.attention(
                q,
                attention.k_pages,
                attention.v_pages,
                causal=True,
                scale=attention.scale,
                cu_seqlens_q=inputs.cu_seqlens_q,
                seqlens_k=inputs.seqlens_k,
                page_table=inputs.page_table,
                shared_prefix=inputs.shared_prefix,
                max_seqlen_q=rows,
            )
            hidden = hidden + attention.project_out(out)
            hidden = hidden + layer.mlp(layer.post_attention_layernorm(hidden))
        last = (inputs.cu_seqlens_q[1:] - 1).clamp(min=0)
        return self.model.lm_head(decoder.norm(hidden[last]))

    def _capture(self, rows: int) -> Callable[[], torch.Tensor]:
        # The first call compiles, which a capture may not. The inputs are all padding, so it writes nothing.
        self._forward(rows)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            logits = self._forward(rows)

        def replay() -> torch.Tensor:
            graph.replay()
            return logits.clone()

        return replay

    def run(self, step: list[Chunk]) -> torch.Tensor:
        """The logits after each chunk."""
        for static, new in zip(self.inputs, inputs_of(step, self.limits), strict=True):
            static.copy_(new)
        count = sum(end - start for _, start, end in step)
        if not self.graphs:
            return self._forward(count)[: len(step)]
        return self.graphs[min(rows for rows in self.graphs if rows >= count)]()[: len(step)]
