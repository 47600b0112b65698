"""Attention as two matrix products and a softmax, in chunks, for the `proxy` algorithms."""

import math
from dataclasses import dataclass, replace
from typing import Any

from ...handle.dtype import DType, float32
from ...handle.layout import Shape
from ...handle.tensor import Tensor
from ...opr.algorithm import Tensors
from ...opr.attn_softmax import AttnSoftmax, AttnSoftmaxParam
from ...opr.composed import Recipe
from ...opr.elementwise import Fill, FillParam, Relayout
from ...opr.fused_attn import AttnShape, FusedAttnParam, attn_shape
from ...opr.matrix_mul import MatrixMul
from ...opr.rules import layouts_of
from ...opr.scores import ScoreParam
from ...opr.sequence_copy import SequenceGather, SequenceGatherParam, SequenceScatter
from ...opr.sequences import Sequences, Storage
from .attention_fields import slice_if_present

_SWAP_TOKENS_AND_HEADS = (0, 2, 1, 3)


@dataclass(frozen=True)
class Chunking:
    """A chunk takes as many sequences as fit in `budget` bytes, at least one, and at most `queries` of each."""

    budget: int
    queries: int

    def __str__(self) -> str:
        return f"{self.queries} queries, {self.budget >> 20} MiB"


CHUNKINGS = (Chunking(256 << 20, 256), Chunking(16 << 20, 64), Chunking(0, 16))


class UnfusedAttention:
    """Records FusedAttnForward on `tensors`, which have its argument names, and may also have "weights",
    [batch, heads, queries, keys]. The last `appended_keys` positions of a dense k and v are visible to all."""

    def __init__(
        self, recipe: Recipe, param: FusedAttnParam, tensors: Tensors, chunking: Chunking, appended_keys: int = 0
    ) -> None:
        self._recipe, self._param, self._tensors, self._appended = recipe, param, tensors, appended_keys
        self._shape: AttnShape = attn_shape(param, layouts_of(tensors))
        shape, dtype = self._shape, tensors["q"].dtype
        batch, heads, queries, keys = shape.scores
        self._rows = max(min(chunking.queries, queries), 1)
        # Heads are outermost in the copies, so that each product is one evenly strided batch of matrices.
        pieces: dict[str, tuple[Shape, DType]] = {
            "q": ((queries, shape.head_size), dtype),
            "k": ((keys, shape.head_size), dtype),
            "v": ((keys, shape.value_size), dtype),
            "scores": ((self._rows, keys), float32),
            "context": ((queries, shape.value_size), dtype),
        }
        if "weights" not in tensors:
            pieces["weights"] = ((self._rows, keys), dtype)
        if shape.queries.storage is Storage.PACKED:
            # Also when it is unwanted, so that dropping an output never changes the chunks or the workspace.
            pieces["lse"] = ((queries,), float32)
        bytes_a_sequence = heads * sum(math.prod(sizes) * kind.itemsize for sizes, kind in pieces.values())
        self._items = max(min(chunking.budget // max(bytes_a_sequence, 1), batch), 1)
        self._scratch = {name: recipe.scratch((self._items, heads, *s), kind) for name, (s, kind) in pieces.items()}

    def record(self) -> None:
        if self._shape.queries.storage is Storage.PACKED:
            # No sequence writes the tokens before the first and after the last.
            self._recipe.call("clear", Fill, dst=self._tensors["out"])
            if "lse" in self._tensors:
                self._recipe.call("clear", Fill, FillParam(-math.inf), dst=self._tensors["lse"])
        for first in range(0, self._shape.batch, self._items):
            self._record_sequences(slice(first, min(first + self._items, self._shape.batch)))

    def _record_sequences(self, items: slice) -> None:
        shape, tensors = self._shape, self._tensors
        scratch = {name: tensor[: items.stop - items.start] for name, tensor in self._scratch.items()}
        self._gather("q", shape.queries, items, scratch["q"], appended=0)
        for name in "kv":
            self._gather(name, shape.keys, items, scratch[name], self._appended)
        lse = scratch.get("lse") or tensors["lse"][items] if "lse" in tensors else None
        queries = shape.queries.padded_length
        for first in range(0, queries, self._rows):
            self._record_chunk(items, slice(first, min(first + self._rows, queries)), scratch, lse)

        context = scratch["context"].permute(*_SWAP_TOKENS_AND_HEADS)
        if shape.queries.storage is Storage.DENSE:
            self._recipe.call("merge", Relayout, src=context, dst=tensors["out"][items])
            return
        offsets = self._lengths(shape.queries, items)["cu_seqlens"]
        self._recipe.call("scatter", SequenceScatter, src=context, cu_seqlens=offsets, dst=tensors["out"])
        if lse is not None:
            source, target = (x.reshape(*x.shape, 1) for x in (lse.permute(0, 2, 1), tensors["lse"].permute(1, 0)))
            self._recipe.call("scatter", SequenceScatter, src=source, cu_seqlens=offsets, dst=target)

    def _record_chunk(self, items: slice, rows: slice, scratch: Tensors, lse: Tensor | None) -> None:
        shape, tensors, count = self._shape, self._tensors, rows.stop - rows.start
        scores = scratch["scores"][:, :, :count]
        weights = tensors["weights"][items, :, rows] if "weights" in tensors else scratch["weights"][:, :, :count]
        self._recipe.call("scores", MatrixMul, a=scratch["q"][:, :, rows], b=scratch["k"].permute(0, 1, 3, 2), c=scores)
        bias = slice_if_present(slice_if_present(tensors.get("bias"), 4, 0, items), 4, 2, rows)
        slopes = tensors.get("alibi_slopes")
        self._recipe.call(
            "softmax",
            AttnSoftmax,
            AttnSoftmaxParam(
                **replace(self._param, scale=shape.scale).fields_of(ScoreParam),
                queries_before=rows.start,
                queries_after=shape.queries.padded_length - rows.stop,
                appended_keys=self._appended,
            ),
            scores=scores,
            bias=slice_if_present(bias, 4, 3, slice(scores.shape[3])),
            **{f"{name}_q": tensor for name, tensor in self._lengths(shape.queries, items).items()},
            **{f"{name}_k": tensor for name, tensor in self._lengths(shape.keys, items).items()},
            alibi_slopes=slopes[items] if slopes and slopes.ndim == 2 else slopes,
            sinks=tensors.get("sinks"),
            key_windows=slice_if_present(tensors.get("key_windows"), 2, 1, rows),
            weights=weights,
            lse=lse and lse[:, :, rows],
        )
        self._recipe.call("context", MatrixMul, a=weights, b=scratch["v"], c=scratch["context"][:, :, rows])

    def _gather(self, name: str, sequences: Sequences, items: slice, head_major: Tensor, appended: int) -> None:
        source, target = self._tensors[name], head_major.permute(*_SWAP_TOKENS_AND_HEADS)
        repeat = self._shape.heads // source.shape[-2]
        if sequences.storage is Storage.DENSE:
            source = source[items]
        if appended:
            param = SequenceGatherParam(repeat_heads=repeat)
            self._recipe.call("gather", SequenceGather, param, src=source[:, -appended:], dst=target[:, -appended:])
            source, target = source[:, :-appended], target[:, :-appended]
        self._recipe.call(
            "gather",
            SequenceGather,
            SequenceGatherParam(sequences.bound, repeat),
            src=source,
            **self._lengths(sequences, items),
            page_table=self._tensors["page_table"][items] if sequences.storage is Storage.PAGED else None,
            dst=target,
        )

    def _lengths(self, sequences: Sequences, items: slice) -> dict[str, Any]:
        if sequences.cu_seqlens:
            return {"cu_seqlens": self._tensors[sequences.cu_seqlens][items.start : items.stop + 1]}
        return {"seqlens": self._tensors[sequences.seqlens][items]} if sequences.seqlens else {}
