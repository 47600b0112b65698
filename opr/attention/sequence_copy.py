"""SequenceGather, SequenceScatter and PageScatter: between ragged batches and dense, zero-padded ones."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...handle.dtype import FLOATS, DType, float32, int32
from ...handle.errors import ArgumentTypeError
from ...handle.layout import TensorLayout
from ..core.algorithm import Tensors
from ..core.operator import Deduced, Operator, register_operator
from ..core.param import Param
from ..core.rules import Layouts, layouts_of, require, require_dtype, require_shape
from .cache_scales import QUANTIZED_CACHES, check_scale_values, check_scales
from .sequences import Sequences, Storage, find_sequences, locate_tokens


def tokens_in_use(sequences: Sequences, tensors: Tensors) -> list[range]:
    """On the CPU, each sequence's rows from its entry in `starts` on."""
    spans = sequences.read(tensors)
    if "starts" not in tensors:
        return spans
    return [rows[max(start, 0) :] for rows, start in zip(spans, tensors["starts"].numpy().tolist(), strict=True)]


def _check_starts(layouts: Layouts, sequences: Sequences) -> None:
    require_dtype(layouts, "starts", int32)
    require_shape(layouts, "starts", "a token a sequence", (sequences.batch,))
    require("page_table" in layouts or "starts" not in layouts, layouts, "starts", "it needs page_table")


@dataclass(frozen=True)
class SequenceGatherParam(Param):
    max_seqlen: int | None = None
    """No sequence is longer. For packed or paged input it is the length of `dst`."""
    repeat_heads: int = 1
    """Each head is written this many times in a row."""
    widen: bool = False
    """`dst` is float32, whatever `src` is."""

    def check(self) -> None:
        self.require_range("max_seqlen", 0)
        self.require_range("repeat_heads", 1)


@register_operator
class SequenceGather(Operator[SequenceGatherParam]):
    """Copies dense, packed or paged sequences to `dst`, [batch, length, heads, head_size], with zeros past each
    length. Quantised input becomes real values, in float32 unless `dst` has another float dtype.

    Pages may have a `src_scale`, like FusedAttnForward's `k_scale`, and `starts`: a sequence's earlier tokens become
    zeros, and neither they nor their entries in the table are read."""

    Param = SequenceGatherParam
    inputs = ("src", "seqlens", "cu_seqlens", "page_table")
    keyword_inputs = ("src_scale", "starts")
    outputs = ("dst",)
    optional = inputs[1:]

    @staticmethod
    def sequences(param: SequenceGatherParam, layouts: Layouts) -> Sequences:
        return find_sequences(layouts, "src", "", param.max_seqlen, may_be_paged=True)

    @classmethod
    def deduce(cls, param: SequenceGatherParam, layouts: Layouts, output_dtypes: Mapping[str, DType]) -> Deduced:
        src, sequences = layouts["src"], cls.sequences(param, layouts)
        require("page_table" in layouts or "src_scale" not in layouts, layouts, "src_scale", "it needs page_table")
        check_scales(layouts, "src")
        _check_starts(layouts, sequences)
        if src.dtype.name in QUANTIZED_CACHES:
            dtype = output_dtypes["dst"] if output_dtypes.get("dst") in FLOATS else float32
        else:
            require_dtype(layouts, "src", *FLOATS)
            dtype = src.dtype
        dtype = float32 if param.widen else dtype
        shape = (sequences.batch, sequences.padded_length, src.shape[-2] * param.repeat_heads, src.shape[-1])
        return {"dst": TensorLayout(shape, dtype)}

    @classmethod
    def check_values(cls, param: SequenceGatherParam, tensors: Tensors) -> None:
        sequences = cls.sequences(param, layouts_of(tensors))
        for index, tokens in enumerate(tokens_in_use(sequences, tensors)):
            if sequences.storage is Storage.PAGED:
                check_scale_values(tensors, "src", locate_tokens(tensors, "src", index, tokens))

    @classmethod
    def sample_values(cls, param: SequenceGatherParam, layouts: Layouts) -> Mapping[str, Any]:
        return {"src_scale": np.array(1.0)}


@register_operator
class SequenceScatter(Operator[Param]):
    """Copies dense `src` to the packed `dst`. Rows of `dst` that belong to no sequence keep their contents."""

    inputs = ("src", "cu_seqlens")
    outputs = ("dst",)

    @staticmethod
    def sequences(layouts: Layouts) -> Sequences:
        return find_sequences(layouts, "dst", "", layouts["src"].shape[1], may_be_paged=False)

    @classmethod
    def deduce(cls, param: Param, layouts: Layouts, output_dtypes: Mapping[str, DType]) -> Deduced:
        src = layouts["src"]
        require_dtype(layouts, "src", *FLOATS)
        require(src.ndim == 4, layouts, "src", f"it must be {Storage.DENSE.value}")
        if "dst" not in layouts:
            raise ArgumentTypeError("dst is missing; its number of tokens cannot be deduced from layouts")
        require(layouts["dst"].ndim == 3, layouts, "dst", f"it must be {Storage.PACKED.value}")
        sequences = cls.sequences(layouts)
        require(sequences.batch == src.shape[0], layouts, "cu_seqlens", f"src has {src.shape[0]} sequences")
        return {"dst": TensorLayout((sequences.rows, *src.shape[2:]), src.dtype)}

    @classmethod
    def check_values(cls, param: Param, tensors: Tensors) -> None:
        cls.sequences(layouts_of(tensors)).read(tensors)


@register_operator
class PageScatter(Operator[Param]):
    """The gradient of gathering pages: each slot of the pool `dst` gets the sum of the tokens of dense `src` that the
    table puts there, which is zero for an unused one. The two may have different float dtypes. A sequence's
    tokens before its entry in `starts` are left out."""

    inputs = ("src", "seqlens", "page_table")
    keyword_inputs = ("starts",)
    outputs = ("dst",)

    @staticmethod
    def sequences(layouts: Layouts) -> Sequences:
        return find_sequences(layouts, "dst", "", layouts["src"].shape[1], may_be_paged=True)

    @classmethod
    def deduce(cls, param: Param, layouts: Layouts, output_dtypes: Mapping[str, DType]) -> Deduced:
        src = layouts["src"]
        require_dtype(layouts, "src dst", *FLOATS)
        require(src.ndim == 4, layouts, "src", f"it must be {Storage.DENSE.value}")
        if "dst" not in layouts:
            raise ArgumentTypeError("dst is missing; its number of pages cannot be deduced from layouts")
        require(
            cls.sequences(layouts).batch == src.shape[0], layouts, "page_table", f"src has {src.shape[0]} sequences"
        )
        _check_starts(layouts, cls.sequences(layouts))
        return {"dst": TensorLayout((*layouts["dst"].shape[:2], *src.shape[2:]), layouts["dst"].dtype)}

    @classmethod
    def check_values(cls, param: Param, tensors: Tensors) -> None:
        for index, tokens in enumerate(tokens_in_use(cls.sequences(layouts_of(tensors)), tensors)):
            locate_tokens(tensors, "dst", index, tokens)
