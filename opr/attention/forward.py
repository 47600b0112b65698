"""FusedAttnForward: attention over projected queries, keys and values."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ...handle.dtype import FLOATS, HALF_FLOATS, DType, bfloat16, float32
from ...handle.errors import ArgumentTypeError
from ...handle.layout import Shape, TensorLayout
from ..basic.random_state import RandomOperator, SeededParam, check_rng_state
from ..core.algorithm import Args, Tensors
from ..core.memos import memos_of
from ..core.operator import Deduction, register_operator
from ..core.rules import Layouts, layouts_of, require, require_dtype
from ..core.selection import BindAll
from .block_mask import check_block_mask
from .cache_scales import QUANTIZED_CACHES, SCALES, check_scale_values, check_scales, sample_scales
from .key_slots import check_key_slots, check_slot_values, sample_key_slots
from .key_windows import has_windows_by_token, spans_all_tokens, window_forms
from .latent import latent_views
from .operator import AttentionOperator
from .scores import Alignment, ScoreParam, check_draft_alignment, check_score_inputs
from .sequences import Sequences, Storage, find_sequences, locate_tokens
from .shared_prefix import check_prefix_holds, check_shared_prefix
from .tables import FUNCTION_INPUTS, TableOperator, check_tables

SERVING_INPUTS = (*SCALES, "draft_mask", "shared_prefix")
"""The names of the inputs of `FusedAttnForward` for serving, which `FusedAttnBackward` refuses."""


@dataclass(frozen=True, kw_only=True)
class FusedAttnParam(ScoreParam, SeededParam):
    """Of both passes. A `scale` of None is 1/sqrt(head_size)."""

    lengths = ("max_seqlen_q", "max_seqlen_k")

    dropout_prob: float = 0.0
    seed: int = 0
    max_seqlen_q: int | None = None
    """A promise that no query sequence is longer. Some algorithms do less work with it."""
    max_seqlen_k: int | None = None
    need_dbias: bool = False
    """Whether the backward pass gives the gradient of `bias`."""

    def check(self) -> None:
        super().check()
        self.require_probability("dropout_prob")
        self.check_seed()
        self.require_range("max_seqlen_q max_seqlen_k", 0)

    @property
    def has_dropout(self) -> bool:
        return self.dropout_prob > 0


@dataclass(frozen=True)
class AttnShape:
    """The sizes of a checked attention problem: `args.problem` of `FusedAttnForward` and its backward pass.

    Attributes:
        queries: Where the query sequences lie in `q`.
        keys: Where the key sequences lie in `k` and `v`. With `key_slots`, it describes the keys of one query.
        heads: The number of query heads.
        kv_heads: The number of key and value heads, which divides `heads`.
        head_size: The channels of a query or key head.
        value_size: The channels of a value head.
        scale: The factor of the scores, with its default filled in.
    """

    queries: Sequences
    keys: Sequences
    heads: int
    kv_heads: int
    head_size: int
    value_size: int
    scale: float

    @property
    def batch(self) -> int:
        """The number of sequences."""
        return self.queries.batch

    @property
    def group_size(self) -> int:
        """The number of query heads that share a KV head."""
        return self.heads // self.kv_heads

    @property
    def scores(self) -> Shape:
        """`[batch, heads, queries, keys]`, the shape that the weights would have if they were stored densely."""
        return self.batch, self.heads, self.queries.padded_length, self.keys.padded_length


def keys_in_use(param: ScoreParam, queries: int, keys: int) -> range:
    """The positions of the keys that attention may read in a paged sequence with these lengths.

    It leaves out those behind the sliding window. Pages that hold none of the rest may have been freed.
    """
    return range(param.window_start(queries, keys) if queries else keys, keys)


def windows_are_by_token(param: FusedAttnParam, shape: AttnShape, layouts: Layouts) -> bool:
    """Whether `key_windows` is given and is indexed by the rows of a packed `q`, not by position in a sequence."""
    return has_windows_by_token(layouts, shape.queries, param.max_seqlen_q)


def _covered(layouts: Layouts, windows_by_token: bool) -> tuple[int | None, int | None]:
    """The query and key positions that `bias` and `key_windows` cover; None where they cover any number."""
    rows, columns = (None if n == 1 else n for n in (1, 1, *(layouts["bias"].shape if "bias" in layouts else ()))[-2:])
    if "key_windows" in layouts and layouts["key_windows"].ndim >= 2 and not windows_by_token:
        rows = layouts["key_windows"].shape[-1]
    return rows, columns


def _result_dtype(layouts: Layouts, output_dtypes: Mapping[str, DType]) -> DType:
    """Check the dtypes of q, k and v, and give that of `out`."""
    dtype, is_paged, has_slots = layouts["q"].dtype, "page_table" in layouts, "key_slots" in layouts
    if dtype.name == "qfloat8" and is_paged and not has_slots:
        dtype = output_dtypes["out"] if output_dtypes.get("out") in HALF_FLOATS else bfloat16
    else:
        require_dtype(layouts, "q", *FLOATS)
    for name in ("k", "v"):
        if layouts[name].dtype.name not in QUANTIZED_CACHES:
            require_dtype(layouts, name, dtype)
        elif not (is_paged or has_slots):
            raise ArgumentTypeError(f"{name} is {layouts[name]}; without page_table, its dtype must be {dtype}")
    return dtype


def _measure(param: FusedAttnParam, layouts: Layouts) -> AttnShape:
    """Check q, k, v and their lengths, and measure them."""
    q, k, v = layouts["q"], layouts["k"], layouts["v"]
    queries = find_sequences(layouts, "q", "_q", param.max_seqlen_q, may_be_paged=False)
    check_key_slots(param, layouts, "k")
    if slots := layouts.get("key_slots"):
        keys = Sequences(Storage.DENSE, queries.batch, slots.shape[-1], slots.shape[-1])
    else:
        keys = find_sequences(layouts, "k", "_k", param.max_seqlen_k, may_be_paged=True)
    (heads, head_size), kv_heads = q.shape[-2:], k.shape[-2]
    require(head_size > 0, layouts, "q", "its head size must be at least 1")
    require(k.shape[-1] == head_size, layouts, "k", f"its head size must be q's, {head_size}")
    require(kv_heads and heads % kv_heads == 0, layouts, "k", f"its {kv_heads} heads must divide q's {heads}")
    require(v.shape[:-1] == k.shape[:-1], layouts, "v", f"all but its head size must match k, {k}")
    require(keys.batch == queries.batch, layouts, "k", f"its batch is {keys.batch}, and q's is {queries.batch}")

    # Where no tensor fixes the longest length, a bias or key_windows does, by how much it covers.
    rows, columns = _covered(layouts, has_windows_by_token(layouts, queries, param.max_seqlen_q))
    if queries.storage is not Storage.DENSE:
        queries = queries.bounded_by(rows)
    if keys.storage is not Storage.DENSE:
        keys = keys.bounded_by(columns)
    scale = head_size**-0.5 if param.scale is None else param.scale
    return AttnShape(queries, keys, heads, kv_heads, head_size, v.shape[-1], scale)


def _seems_indexed_by_token(shape: AttnShape, param: FusedAttnParam, extents: Shape) -> bool:
    """Whether [batch, queries, keys] positions span the whole of a packed tensor, which no hint says are needed."""
    batch, *positions = extents
    sides = zip(positions, (shape.queries, shape.keys), (param.max_seqlen_q, param.max_seqlen_k), strict=True)
    packed = [(count, side.rows, hint) for count, side, hint in sides if side.storage is Storage.PACKED and count > 1]
    return (
        batch == 1 < shape.batch
        and all(count == tokens for count, tokens, _ in packed)
        and any(hint is None or hint < count for count, _, hint in packed)
    )


def _warn_if_indexed_by_token(args: Args[FusedAttnParam]) -> None:
    shape, param, layouts = args.problem, args.param, args.layouts

    def warn(name: str, advice: str) -> None:
        sizes = layouts[name].shape
        message = (
            f"{name} is {list(sizes)}, as long as all {shape.batch} packed sequences together, but "
            f"it is indexed by position within a sequence{advice}"
        )
        memos_of(args.handle).warn_once((name, sizes, param, shape.batch), message)

    if "bias" in layouts:
        batch, _, rows, columns = (1, 1, 1, 1, *layouts["bias"].shape)[-4:]
        if _seems_indexed_by_token(shape, param, (batch, rows, columns)):
            warn(
                "bias",
                ": each one reads its top-left corner. If that is meant, cut it to the longest sequence. "
                "A bias that differs by sequence needs a batch axis",
            )
    is_ambiguous = spans_all_tokens(layouts, shape.queries) and shape.queries.rows > 1
    if is_ambiguous and not windows_are_by_token(param, shape, layouts):
        warn(
            "key_windows",
            ", because max_seqlen_q is as large. If that is meant, broadcast it to [2, batch, positions]. "
            "To have it indexed by token, give a smaller max_seqlen_q, or none",
        )


class ScoringOperator(AttentionOperator[FusedAttnParam], TableOperator[FusedAttnParam]):
    """One that has FusedAttnForward's Param, its rules for scores and its AttnShape."""

    Param = FusedAttnParam
    fixed_axes = dict.fromkeys("qkv", (-2, -1))
    hints = ("block_mask",)

    @classmethod
    def simplify(cls, param: FusedAttnParam, layouts: Layouts) -> FusedAttnParam:
        """A built-in window has finer tiles than a mask function, no lists, and a backward pass of fewer products."""
        has_own_band = param.window_left >= 0 or param.keys_after >= 0
        is_aligned = "alibi_slopes" in layouts and param.alignment is not Alignment.TOP_LEFT
        if not param.mask_mod or has_own_band or is_aligned or layouts.keys() & {"draft_mask", "shared_prefix"}:
            return param
        if (band := param.mask_mod.band) is None:
            return param
        after: dict[str, Any] = {"causal": True} if band[1] == 0 else {"window_right": band[1]}
        return replace(param, mask_mod=None, alignment=Alignment.TOP_LEFT, window_left=band[0], **after)

    @classmethod
    def later_forms(cls, args: Args[FusedAttnParam]) -> tuple[str, ...]:
        return window_forms(args.layouts, windows_are_by_token(args.param, args.problem, args.layouts))


@register_operator
class FusedAttnForward(ScoringOperator, RandomOperator[FusedAttnParam]):
    """Scaled dot-product attention that does not store its weights.

    It computes `out = softmax(scale * q @ k.T + bias) @ v` for each head. `kv_heads` must divide `heads`, which gives
    grouped-query attention (GQA). Queries and keys each have their own layout, with any strides:

    - dense, `[batch, length, heads, head_size]`, padded if lengths are given;
    - packed, `[tokens, heads, head_size]`, with `cu_seqlens_q` or `cu_seqlens_k`;
    - for keys and values, a paged KV cache, `[pages, page_size, kv_heads, head_size]`, with `page_table` and
      `seqlens_k`.

    A score passes through a pre-scale bias, the scale, the softcap, ALiBi, a post-scale bias, `score_mod` and the
    masks, in that order. A query that sees no key, or is padding, gets zeros and an `lse` of -inf.

    Inputs, in positional order; all after `v` are optional:

    - `q`: dense or packed; float32, float16 or bfloat16. Over pages it may be `QuantizedF8`.
    - `k`, `v`: dense, packed or paged, with `kv_heads` heads, in the dtype of `out`. The last axis of `v`,
      `value_size`, may differ from `head_size`. Pages may be `QuantizedS8` or `QuantizedF8`.
    - `bias`: broadcasts to `[batch, heads, queries, keys]`, by position within a sequence. A float one, of any float
      dtype, is added to the scores; a boolean one keeps the keys where it is true.
    - `seqlens_q`, `seqlens_k`: int32 `[batch]`, the sequences' lengths.
    - `cu_seqlens_q`, `cu_seqlens_k`: int32 `[batch + 1]`, cumulative lengths, in place of the above.
    - `page_table`: int32 `[batch, max_pages]`. Key `j` of sequence `b` is in page `page_table[b, j // page_size]`.
    - `alibi_slopes`: float32 `[heads]` or `[batch, heads]`. Adds `-slope * abs(distance from the diagonal)`.
    - `sinks`: float32 `[heads]`. Attention sinks: one more logit in each softmax, which has no value.
    - `rng_state`: int64 `[2]`, the seed and offset of dropout. Without it they are the param `seed` and a count of this
      operator's calls.

    Optional inputs, by keyword only:

    - `key_windows`: int32 `[2, queries]`, `[2, batch, queries]` or, for a packed `q`, `[2, tokens]`. The first key that
      each query sees, and the one past its last.
    - `k_scale`, `v_scale`: float32 `[]`, `[kv_heads]` or `[pages, page_size, kv_heads]`. They multiply the scale of
      quantised pages' dtype.
    - `draft_mask`: bool `[batch, T, T]`, T at most 64, for speculative decoding. It replaces `causal`: in a sequence of
      n <= T queries, query `i` sees key `j` of the last n if `draft_mask[b, i, j]`, and all the earlier keys. A
      sequence with more queries is causal.
    - `shared_prefix`: int32 `[1]`. A promise that all sequences have so many leading tokens in the same pages, and that
      every query sees them. It changes only the speed.
    - `tables`: a mapping from names to the arrays that `score_mod` and `mask_mod` read, at most 8.
    - `block_mask`: the output of `CreateBlockMask` for the same `mask_mod`, tables and sizes. It only saves time, and
      is refused with lengths.
    - `key_slots`: int32 `[batch, queries, n]` or `[tokens, n]`, for top-k sparse attention. The only keys that each
      query sees, as `page * page_size + offset` into `k` and `v`, or -1 for none. `causal` then hides nothing, and
      biases, windows, functions and dropout are refused.

    Outputs:

    - `out`: the shape of `q` with `value_size` channels, in its dtype. For a `QuantizedF8` `q` it is bfloat16, unless
      it is given as float16.
    - `lse` (optional): float32 `[batch, heads, queries]` or `[heads, tokens]`. The natural log-sum-exp of each row's
      logits, sinks included.
    - `reservespace`: uint8 `[16]` with dropout, else empty. It carries the random state to `FusedAttnBackward`.
    - `max_logits` (only if named by keyword): like `lse`, each row's largest logit. It needs `key_slots` and a dense
      `q`.

    Parameters of `create_operator`:

    - `scale=None`: multiplies the scores. None is `1 / sqrt(head_size)`.
    - `causal=False`: hides the keys after the diagonal.
    - `alignment="BOTTOM_RIGHT"`: an `Alignment`, which places the diagonal. PyTorch's is `"TOP_LEFT"`.
    - `window_left=-1`, `window_right=-1`: a sliding window of so many keys before and after the diagonal; -1 is
      unbounded.
    - `softcap=0.0`: if positive, a scaled score x becomes `softcap * tanh(x / softcap)`.
    - `bias_type="POST_SCALE_BIAS"`: a `BiasType`, which says when a float `bias` is added.
    - `score_mod=None`: a function `(score, b, h, i, j, ...)` that gives the logit of query `i` and key `j`, in sequence
      `b` and head `h`. It is written with NumPy's operations, and traced when the Param is made. Its further arguments
      name entries of `tables`.
    - `mask_mod=None`: likewise `(b, h, i, j, ...)`, true where the query sees the key.
    - `dropout_prob=0.0`, `seed=0`: dropout of the weights. The probability must be below 1.
    - `max_seqlen_q=None`, `max_seqlen_k=None`: promises that no sequence is longer, which save some algorithms work.
    - `need_dbias=False`: whether `FusedAttnBackward`, which shares this Param, gives the gradient of `bias`.

    Values in arrays, such as lengths and page numbers, are checked before the call on the CPU. On a GPU a bad one makes
    the results that depend on it NaN, and the handle's next `poll()` or `synchronize()` raises.

    Raises:
        ArgumentError: Shapes disagree, inputs do not combine, a function cannot be traced, or a param, length, page
            number or scale is out of range.
        ArgumentTypeError: An argument is missing or unknown, or has the wrong dtype.
    """

    aliases = ("FusedAttn",)
    inputs = (
        *("q", "k", "v", "bias", "seqlens_q", "seqlens_k", "cu_seqlens_q", "cu_seqlens_k"),
        *("page_table", "alibi_slopes", "sinks", "rng_state"),
    )
    keyword_inputs = ("key_windows", *SERVING_INPUTS, *FUNCTION_INPUTS, "key_slots")
    outputs = ("out", "lse", "reservespace")
    keyword_outputs = ("max_logits",)
    optional = (*inputs[3:], "lse")
    reserves = ("reservespace",)
    state_output = "reservespace"
    later_dtypes = (("q", "qfloat8"),)

    @classmethod
    def deduce(cls, param: FusedAttnParam, layouts: Layouts, output_dtypes: Mapping[str, DType]) -> Deduction:
        dtype, shape, q = _result_dtype(layouts, output_dtypes), _measure(param, layouts), layouts["q"]
        # Packed or paged, a bias or key_windows may cover more positions than any sequence has.
        batch, heads, queries, keys = shape.scores
        rows, columns = _covered(layouts, windows_by_token := windows_are_by_token(param, shape, layouts))
        if shape.queries.storage is not Storage.DENSE:
            queries = rows or queries
        if shape.keys.storage is not Storage.DENSE:
            keys = columns or keys
        check_score_inputs(layouts, (batch, heads, queries, keys), windows_by_token)
        check_tables(param, layouts)
        check_block_mask(param, shape, layouts)
        check_draft_alignment(param, layouts)
        check_scales(layouts, "k", "v")
        check_shared_prefix(layouts)
        check_rng_state(layouts)
        out = TensorLayout((*q.shape[:-1], shape.value_size), dtype)
        lse = TensorLayout((*q.shape[:-3], shape.heads, q.shape[-3]), float32)
        largest = lse if "key_slots" in layouts and q.ndim == 4 else None
        return Deduction(shape, out=out, lse=lse, reservespace=param.state_reserve, max_logits=largest)

    @classmethod
    def views(cls, layouts: Layouts) -> Mapping[str, str]:
        return latent_views(layouts, "k", "v")

    @classmethod
    def check_values(cls, param: FusedAttnParam, tensors: Tensors) -> None:
        shape = _measure(param, layouts_of(tensors))
        if "key_slots" in tensors:
            return check_slot_values(tensors, "k", "kv", shape.queries.tokens(tensors))
        spans = zip(shape.queries.read(tensors), shape.keys.read(tensors), strict=True)
        lengths = [(len(queries), len(keys)) for queries, keys in spans]
        if shape.keys.storage is Storage.PAGED:
            for sequence, (queries, keys) in enumerate(lengths):
                places = locate_tokens(tensors, "k", sequence, keys_in_use(param, queries, keys))
                for name in "kv":
                    check_scale_values(tensors, name, places)
            check_prefix_holds(param, tensors, lengths)

    @classmethod
    def with_prologue(cls, args: Args[FusedAttnParam], bind: BindAll) -> BindAll:
        _warn_if_indexed_by_token(args)
        return super().with_prologue(args, bind)

    @classmethod
    def sample_values(cls, param: FusedAttnParam, layouts: Layouts) -> Mapping[str, Any]:
        shape = _measure(param, layouts)
        values = shape.queries.full_lengths() | shape.keys.full_lengths() | sample_scales()
        if table := layouts.get("page_table"):
            values["page_table"] = np.arange(table.size).reshape(table.shape) % max(layouts["k"].shape[0], 1)
        if windows := layouts.get("key_windows"):
            values["key_windows"] = np.array([0, shape.keys.bound]).reshape(2, *[1] * (windows.ndim - 1))
        return values | {"alibi_slopes": np.array(2**-8)} | sample_key_slots(layouts, "k")
