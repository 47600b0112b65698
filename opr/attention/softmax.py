"""AttnSoftmax and its backward pass: the step between attention's matrix products, when they are not fused."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from ...handle.dtype import FLOATS, DType, float32
from ...handle.layout import TensorLayout
from ..basic.random_state import check_rng_state
from ..core.algorithm import Args, Tensors
from ..core.operator import Deduced, register_operator
from ..core.rules import Layouts, layouts_of, require, require_dtype, require_like
from .key_windows import window_forms
from .scores import TABLES, ScoreParam, check_draft_alignment, check_score_inputs, has_float_bias
from .sequences import MAX_TOKENS, Sequences, Storage, find_lengths
from .tables import DTABLES, TableOperator, check_tables, table_gradients


@dataclass(frozen=True, kw_only=True)
class AttnSoftmaxParam(ScoreParam):
    queries_before: int = 0
    """The scores are a chunk of rows, with this many queries before it."""
    queries_after: int = 0
    appended_keys: int = 0
    """The last keys stand outside the sequences: lengths, `causal` and windows never hide them."""
    dropout_prob: float = 0.0
    sequences_before: int = 0
    """The batch is a chunk too. Only dropout and the functions depend on this."""
    windows_by_token: bool = False
    """`key_windows` is [2, tokens], in which `cu_seqlens_q` says where each sequence's first query is."""

    def check(self) -> None:
        super().check()
        self.require_range("queries_before queries_after appended_keys", 0, MAX_TOKENS)
        self.require_range("sequences_before", 0)
        self.require_probability("dropout_prob")


class _SoftmaxOperator(TableOperator[AttnSoftmaxParam]):
    Param = AttnSoftmaxParam

    @classmethod
    def later_forms(cls, args: Args[AttnSoftmaxParam]) -> tuple[str, ...]:
        return window_forms(args.layouts, args.param.windows_by_token)


@register_operator
class AttnSoftmax(_SoftmaxOperator):
    """Turns attention's raw scores into weights: the step between its two matrix products.

    It scales, caps, biases, masks, normalises and drops by the rules of `FusedAttnForward`, which describes the
    arguments that the two share. It is a building block for attention that is not fused, and can work in chunks.

    Inputs, in positional order; all after `scores` are optional:

    - `scores`: float32 `[batch, heads, queries, keys]`, the products `q @ k.T`.
    - `bias`, `seqlens_q`, `seqlens_k`, `cu_seqlens_q`, `cu_seqlens_k`, `alibi_slopes`, `sinks`, and by keyword
      `key_windows`, `rng_state`, `draft_mask`, `tables`: as for `FusedAttnForward`. Dropout needs `rng_state`.

    Outputs:

    - `weights`: the shape of `scores`, in float32 unless it is given another float dtype.
    - `lse` (optional): float32 `[batch, heads, queries]`, the log-sum-exp of each row.

    Parameters of `create_operator`:

    - `scale=None`: multiplies the scores. Here None is 1.
    - `causal`, `alignment`, `window_left`, `window_right`, `softcap`, `bias_type`, `score_mod`, `mask_mod`,
      `dropout_prob`: as for `FusedAttnForward`, with its defaults.
    - `queries_before=0`, `queries_after=0`: the rows of each sequence that lie before and after this chunk.
    - `sequences_before=0`: the sequences before this chunk. Only dropout and the functions depend on it.
    - `appended_keys=0`: so many last keys are never hidden by lengths, `causal` or windows.
    - `windows_by_token=False`: `key_windows` is `[2, tokens]`, and `cu_seqlens_q` says where each sequence starts in
      it.

    Raises:
        ArgumentError: Shapes disagree, dropout has no `rng_state`, or a param or length is out of range.
        ArgumentTypeError: An argument is missing or unknown, or has the wrong dtype.
    """

    inputs = ("scores", "bias", "seqlens_q", "seqlens_k", "cu_seqlens_q", "cu_seqlens_k", "alibi_slopes", "sinks")
    keyword_inputs = ("key_windows", "rng_state", "draft_mask", *TABLES)
    outputs = ("weights", "lse")
    optional = (*inputs[1:], "lse")
    incidental_outputs = ("lse",)

    @staticmethod
    def sequences(param: AttnSoftmaxParam, layouts: Layouts) -> tuple[Sequences, Sequences]:
        """The sequences of the queries and of the keys, of which `scores` may be a chunk."""
        batch, _, rows, columns = layouts["scores"].shape
        queries, keys = param.queries_before + rows + param.queries_after, columns - param.appended_keys
        storage, tokens = Storage.DENSE, queries
        if param.windows_by_token and "key_windows" in layouts:
            storage, tokens = Storage.PACKED, layouts["key_windows"].size // 2
        return (
            Sequences(storage, batch, tokens, queries, *find_lengths(layouts, "_q", batch)),
            Sequences(Storage.DENSE, batch, keys, keys, *find_lengths(layouts, "_k", batch)),
        )

    @classmethod
    def deduce(cls, param: AttnSoftmaxParam, layouts: Layouts, output_dtypes: Mapping[str, DType]) -> Deduced:
        scores = layouts["scores"]
        require_dtype(layouts, "scores", float32)
        require(scores.ndim == 4, layouts, "scores", "it must be [batch, heads, queries, keys]")
        require(scores.shape[3] >= param.appended_keys, layouts, "scores", f"appended_keys is {param.appended_keys}")
        longest = max(max(side.rows, side.bound) for side in cls.sequences(param, layouts))
        require(longest <= MAX_TOKENS, layouts, "scores", f"{longest} tokens are over the limit of {MAX_TOKENS}")
        check_score_inputs(layouts, scores.shape, param.windows_by_token)
        if param.windows_by_token:
            windows = layouts.get("key_windows")
            is_paired = windows and windows.ndim == 2 and windows.shape[0] == 2
            require(is_paired, layouts, "key_windows", "windows_by_token needs it as [2, tokens]")
            require("cu_seqlens_q" in layouts, layouts, "cu_seqlens_q", "windows_by_token needs it")
        check_tables(param, layouts)
        check_draft_alignment(param, layouts)
        check_rng_state(layouts)
        require("rng_state" in layouts or not param.dropout_prob, layouts, "rng_state", "dropout_prob needs it")
        dtype = output_dtypes["weights"] if output_dtypes.get("weights") in FLOATS else float32
        return {"weights": TensorLayout(scores.shape, dtype), "lse": TensorLayout(scores.shape[:3], float32)}

    @classmethod
    def check_values(cls, param: AttnSoftmaxParam, tensors: Tensors) -> None:
        for side in cls.sequences(param, layouts_of(tensors)):
            side.read(tensors)


@register_operator
class AttnSoftmaxBackward(_SoftmaxOperator):
    """The gradients of `AttnSoftmax`, whose params it shares. It computes the weights again from the scores.

    Inputs, in positional order:

    - `diff`: the gradient of `weights`, float32 `[batch, heads, queries, keys]`.
    - `scores` and the optional inputs of `AttnSoftmax`, except `draft_mask`: as in the forward call.
    - `dlse` (optional, by keyword): the gradient of `lse`, float32 `[batch, heads, queries]`.

    Outputs; all after `dscores` are optional:

    - `dscores`: the shape of `scores`, in float32 unless it is given another float dtype.
    - `weights`: the forward pass's, in the dtype of `dscores`.
    - `dbias`: with a float `bias`, each score's share of its gradient, float32 `[batch, heads, queries, keys]`.
    - `dsinks`: with `sinks`, each row's share of their gradient, float32 `[batch, heads, queries]`.
    - `dtables` (only if named by keyword): a mapping from the names of float tables that `score_mod` reads to their
      gradients, in float32.

    Raises:
        ArgumentError: Shapes disagree, dropout has no `rng_state`, or a param or length is out of range.
        ArgumentTypeError: An argument is missing or unknown, or has the wrong dtype.
    """

    forward = AttnSoftmax
    inputs = ("diff", *AttnSoftmax.inputs)
    keyword_inputs = ("key_windows", "rng_state", "dlse", *TABLES)
    outputs = ("dscores", "weights", "dbias", "dsinks")
    keyword_outputs = DTABLES
    groups: ClassVar[Mapping[str, tuple[str, ...]]] = {"tables": TABLES, "dtables": DTABLES}
    optional = (*inputs[2:], *outputs[1:])

    @classmethod
    def deduce(cls, param: AttnSoftmaxParam, layouts: Layouts, output_dtypes: Mapping[str, DType]) -> Deduced:
        weights = AttnSoftmax.deduce(param, layouts, {"weights": output_dtypes.get("dscores", float32)})["weights"]
        each_score, each_row = (TensorLayout(layouts["scores"].shape[:ndim], float32) for ndim in (4, 3))
        require_like(layouts, "diff", each_score, "that of scores")
        require_like(layouts, "dlse", each_row, "batch, heads, queries")
        dtables = table_gradients(param, layouts, output_dtypes)
        return {
            **{name: TensorLayout(layout.shape, float32) for name, layout in dtables.items()},
            "dscores": weights,
            "weights": weights,
            "dbias": each_score if has_float_bias(layouts) else None,
            "dsinks": each_row if "sinks" in layouts else None,
        }

    @classmethod
    def check_values(cls, param: AttnSoftmaxParam, tensors: Tensors) -> None:
        AttnSoftmax.check_values(param, tensors)
