"""Attention as two matrix products and a softmax, in chunks, for the `proxy` algorithms."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from ...handle.dtype import HALF_FLOATS, DType, float32
from ...handle.layout import Shape
from ...handle.tensor import Tensor
from ...opr.attention.forward import AttnShape, FusedAttnForward, FusedAttnParam, windows_are_by_token
from ...opr.attention.scores import TABLES, ScoreParam
from ...opr.attention.sequence_copy import SequenceGather, SequenceGatherParam, SequenceScatter
from ...opr.attention.sequences import Sequences, Storage
from ...opr.attention.softmax import AttnSoftmax, AttnSoftmaxParam
from ...opr.basic.elementwise import Fill, FillParam, Relayout
from ...opr.basic.matrix_mul import MatrixMul, transposed
from ...opr.basic.random_state import recorded_state
from ...opr.core.algorithm import Tensors
from ...opr.core.composed import Recipe
from ...opr.core.operator import Operator
from ...opr.core.rules import layouts_of
from .shared.fields import slice_if_present
from .shared.page_starts import record_starts

SWAP_TOKENS_AND_HEADS = (0, 2, 1, 3)
Pieces = dict[str, tuple[Shape, DType]]
"""Scratch tensors, each as it is for one head of one sequence."""


def with_channel(tensor: Tensor) -> Tensor:
    return tensor.reshape(*tensor.shape, 1)


@dataclass(frozen=True)
class Chunking:
    """A chunk takes as many sequences as fit in `budget` bytes, at least one, and at most `queries` of each."""

    budget: int
    queries: int

    def __str__(self) -> str:
        return f"{self.queries} queries, {self.budget >> 20} MiB"


CHUNKINGS = (Chunking(256 << 20, 256), Chunking(16 << 20, 64), Chunking(0, 16))


class ChunkedAttention:
    """What both passes share. `tensors` have the operator's argument names. The last `appended_keys` positions of a
    dense k and v are visible to all."""

    def __init__(
        self, recipe: Recipe, param: FusedAttnParam, tensors: Tensors, chunking: Chunking, appended_keys: int = 0
    ) -> None:
        self._recipe, self._param, self._tensors, self._appended = recipe, param, tensors, appended_keys
        self._dtype = dtype = tensors["out" if tensors["q"].dtype.is_quantized else "q"].dtype
        # In 16 bits, scaled queries and keys would be rounded, and that shows in lse.
        for_scores = float32 if tensors["q"].dtype.is_quantized or "k_scale" in tensors else dtype
        shape: AttnShape = FusedAttnForward.deduce(param, layouts_of(tensors), {"out": dtype}).problem
        self._shape, self._starts = shape, record_starts(recipe, param, shape, tensors)
        batch, heads, queries, keys = shape.scores
        self._rows = max(min(chunking.queries, queries), 1)
        # Heads are outermost in the copies, so that each product is one evenly strided batch of matrices.
        pieces: Pieces = {
            "q": ((queries, shape.head_size), for_scores),
            "k": ((keys, shape.head_size), for_scores),
            "v": ((keys, shape.value_size), dtype),
            "scores": ((self._rows, keys), float32),
            **self._own_pieces(),
        }
        bytes_a_sequence = heads * sum(math.prod(sizes) * kind.itemsize for sizes, kind in pieces.values())
        fitting = batch if self._needs_whole_batch() else chunking.budget // max(bytes_a_sequence, 1)
        self._items = max(min(fitting, batch), 1)
        self._scratch = {name: recipe.scratch((self._items, heads, *s), kind) for name, (s, kind) in pieces.items()}

    def _own_pieces(self) -> Pieces:
        raise NotImplementedError

    def _needs_whole_batch(self) -> bool:
        return False

    def _gather_sequences(self) -> Iterator[tuple[slice, Tensors]]:
        """Each chunk of the batch, and its scratch tensors, with q, k and v filled in."""
        shape = self._shape
        for items in self._recipe.sequences(shape.batch, self._items):
            scratch = {name: tensor[: items.stop - items.start] for name, tensor in self._scratch.items()}
            self._gather(self._tensors["q"], shape.queries, items, scratch["q"])
            for name in "kv":
                self._gather(
                    self._tensors[name],
                    shape.keys,
                    items,
                    scratch[name],
                    self._appended,
                    self._tensors.get(f"{name}_scale"),
                )
            yield items, scratch

    def _row_chunks(self) -> Iterator[slice]:
        return self._recipe.slices(self._shape.queries.padded_length, self._rows)

    def _record_softmax(
        self, operator: type[Operator[Any]], items: slice, rows: slice, scratch: Tensors, **own: Tensor | None
    ) -> None:
        """The scores of a chunk, then `operator`, which is AttnSoftmax or its backward pass, on them and on `own`."""
        shape, tensors = self._shape, self._tensors
        scores, slopes = scratch["scores"][:, :, : rows.stop - rows.start], tensors.get("alibi_slopes")
        by_token = windows_are_by_token(self._param, shape, layouts_of(tensors))
        self._recipe.call("scores", MatrixMul, a=scratch["q"][:, :, rows], b=transposed(scratch["k"]), c=scores)
        self._recipe.call(
            "softmax",
            operator,
            AttnSoftmaxParam(
                **replace(self._param, scale=shape.scale).fields_of(ScoreParam),
                queries_before=rows.start,
                queries_after=shape.queries.padded_length - rows.stop,
                appended_keys=self._appended,
                dropout_prob=self._param.dropout_prob,
                sequences_before=items.start if self._param.has_dropout or self._param.has_functions else 0,
                windows_by_token=by_token,
            ),
            scores=scores,
            bias=self._covering(tensors.get("bias"), items, rows),
            **{f"{name}_q": tensor for name, tensor in self._lengths(shape.queries, items).items()},
            **{f"{name}_k": tensor for name, tensor in self._lengths(shape.keys, items).items()},
            alibi_slopes=slopes[items] if slopes and slopes.ndim == 2 else slopes,
            sinks=tensors.get("sinks"),
            key_windows=tensors["key_windows"] if by_token else self._windows_by_position(items, rows),
            rng_state=recorded_state(tensors.get("reservespace")),
            draft_mask=tensors["draft_mask"][items] if "draft_mask" in tensors else None,
            **{name: tensors.get(name) for name in TABLES},
            **own,
        )

    def _windows_by_position(self, items: slice, rows: slice) -> Tensor | None:
        windows = self._tensors.get("key_windows")
        return windows and (windows[:, items, rows] if windows.ndim == 3 else windows[:, rows])

    def _covering(self, bias: Tensor | None, items: slice, rows: slice) -> Tensor | None:
        """The part of a bias, or of its gradient, that broadcasts to a chunk's scores."""
        for axis, span in ((0, items), (2, rows), (3, slice(self._shape.scores[3]))):
            bias = slice_if_present(bias, 4, axis, span)
        return bias

    def _scatter(self, head_major: Tensor, sequences: Sequences, items: slice, target: Tensor) -> None:
        """To dense or packed sequences."""
        source = head_major.permute(*SWAP_TOKENS_AND_HEADS)
        if sequences.storage is Storage.DENSE:
            self._recipe.call("merge", Relayout, src=source, dst=target[items])
        else:
            self._recipe.call("scatter", SequenceScatter, src=source, **self._lengths(sequences, items), dst=target)

    def _gather(
        self,
        source: Tensor,
        sequences: Sequences,
        items: slice,
        head_major: Tensor,
        appended: int = 0,
        scales: Tensor | None = None,
    ) -> None:
        target = head_major.permute(*SWAP_TOKENS_AND_HEADS)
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
            SequenceGatherParam(sequences.bound, repeat, widen=target.dtype == float32 and source.dtype in HALF_FLOATS),
            src=source,
            **self._lengths(sequences, items),
            **(self._pages(items) if sequences.storage is Storage.PAGED else {}),
            src_scale=scales,
            dst=target,
        )

    def _pages(self, items: slice) -> dict[str, Tensor | None]:
        return {"page_table": self._tensors["page_table"][items], "starts": self._starts and self._starts[items]}

    def _lengths(self, sequences: Sequences, items: slice) -> dict[str, Any]:
        if sequences.cu_seqlens:
            return {"cu_seqlens": self._tensors[sequences.cu_seqlens][items.start : items.stop + 1]}
        return {"seqlens": self._tensors[sequences.seqlens][items]} if sequences.seqlens else {}


class UnfusedAttention(ChunkedAttention):
    """Records FusedAttnForward. With a tensor "weights", [batch, heads, queries, keys], "out" is optional."""

    def _own_pieces(self) -> Pieces:
        (*_, queries, keys), dtype = self._shape.scores, self._dtype
        pieces: Pieces = {"context": ((queries, self._shape.value_size), dtype)}
        if "weights" not in self._tensors:
            pieces["weights"] = ((self._rows, keys), dtype)
        if self._shape.queries.storage is Storage.PACKED:
            # Also when it is unwanted, so that dropping an output never changes the chunks or the workspace.
            pieces["lse"] = ((queries,), float32)
        return pieces

    def record(self) -> None:
        queries, tensors = self._shape.queries, self._tensors
        if queries.storage is Storage.PACKED:
            # No sequence writes the tokens before the first and after the last.
            self._recipe.call("clear", Fill, dst=tensors["out"])
            if "lse" in tensors:
                self._recipe.call("clear", Fill, FillParam(-math.inf), dst=tensors["lse"])
        for items, scratch in self._gather_sequences():
            lse = scratch.get("lse") or tensors["lse"][items] if "lse" in tensors else None
            for rows in self._row_chunks():
                count = rows.stop - rows.start
                weights = (
                    tensors["weights"][items, :, rows] if "weights" in tensors else scratch["weights"][:, :, :count]
                )
                self._record_softmax(AttnSoftmax, items, rows, scratch, weights=weights, lse=lse and lse[:, :, rows])
                if "out" in tensors:
                    self._recipe.call("context", MatrixMul, a=weights, b=scratch["v"], c=scratch["context"][:, :, rows])
            if "out" in tensors:
                self._scatter(scratch["context"], queries, items, tensors["out"])
            if lse and queries.storage is Storage.PACKED:
                self._scatter(with_channel(lse), queries, items, with_channel(transposed(tensors["lse"])))
