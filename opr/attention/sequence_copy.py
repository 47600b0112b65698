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
    """From CPU tensors, each sequence's rows along the token axis, less those before its entry in any `starts`."""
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
    """Copies dense, packed or paged sequences to a dense batch, padded with zeros.

    Inputs, in positional order; all after `src` are optional:

    - `src`: dense, `[batch, length, heads, head_size]`; packed, `[tokens, heads, head_size]`; or paged,
      `[pages, page_size, heads, head_size]`. It is float, `QuantizedS8` or `QuantizedF8`.
    - `seqlens`: int32 `[batch]`, the lengths, which pages need.
    - `cu_seqlens`: int32 `[batch + 1]`, cumulative lengths, which packed sequences need.
    - `page_table`: int32 `[batch, max_pages]`.
    - `src_scale` (by keyword, for quantised pages): float32 `[]`, `[heads]` or `[pages, page_size, heads]`.
    - `starts` (by keyword, for pages): int32 `[batch]`. A sequence's earlier tokens become zeros, and neither they nor
      their entries in the table are read.

    Outputs:

    - `dst`: `[batch, length, heads * repeat_heads, head_size]`, in the dtype of a float `src`. A quantised one is
      dequantised, to float32 unless `dst` is given another float dtype.

    Parameters of `create_operator`:

    - `max_seqlen=None`: a promise that no sequence is longer. For packed or paged input, the length of `dst` is the
      lesser of this and what `src`, or a row of the table, holds.
    - `repeat_heads=1`: each head is written so many times in a row, as when GQA's KV heads are expanded.
    - `widen=False`: `dst` is float32, whatever `src` is.

    Raises:
        ArgumentError: Shapes disagree, or a length, page number or scale is out of range.
        ArgumentTypeError: An argument is missing or unknown, or has the wrong dtype.
    """

    Param = SequenceGatherParam
    inputs = ("src", "seqlens", "cu_seqlens", "page_table")
    keyword_inputs = ("src_scale", "starts")
    outputs = ("dst",)
    optional = inputs[1:]

    @staticmethod
    def sequences(param: SequenceGatherParam, layouts: Layouts) -> Sequences:
        """Where the sequences lie in `src`."""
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
    """Packs a dense, padded batch of sequences. It has no params.

    Inputs:

    - `src`: `[batch, length, heads, head_size]`; float32, float16 or bfloat16.
    - `cu_seqlens`: int32 `[batch + 1]`, where each sequence starts and ends in `dst`.

    Outputs:

    - `dst` (must be given): `[tokens, heads, head_size]`, in the dtype of `src`. Rows that belong to no sequence keep
      their contents.

    Raises:
        ArgumentError: Shapes disagree, or a sequence does not fit in `src` or `dst`.
        ArgumentTypeError: An argument, `dst` included, is missing or has the wrong dtype.
    """

    inputs = ("src", "cu_seqlens")
    outputs = ("dst",)

    @staticmethod
    def sequences(layouts: Layouts) -> Sequences:
        """Where the sequences lie in `dst`."""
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
    """Sums a dense batch into a pool of pages: the gradient of gathering them. It has no params.

    Inputs:

    - `src`: `[batch, length, heads, head_size]`; float32, float16 or bfloat16.
    - `seqlens`: int32 `[batch]`, the lengths.
    - `page_table`: int32 `[batch, max_pages]`.
    - `starts` (optional, by keyword): int32 `[batch]`. A sequence's earlier tokens are left out.

    Outputs:

    - `dst` (must be given): `[pages, page_size, heads, head_size]`, in any float dtype. Each slot gets the sum of the
      tokens that the table puts there, which is zero for an unused one.

    Raises:
        ArgumentError: Shapes disagree, or a length or page number is out of range.
        ArgumentTypeError: An argument, `dst` included, is missing or has the wrong dtype.
    """

    inputs = ("src", "seqlens", "page_table")
    keyword_inputs = ("starts",)
    outputs = ("dst",)

    @staticmethod
    def sequences(layouts: Layouts) -> Sequences:
        """Where the sequences lie in `dst`."""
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
