"""An attention problem as a built cuDNN graph."""

from typing import Any

from ....handle.base import Handle
from ....handle.layout import Shape
from ....opr.attention.forward import AttnShape, FusedAttnParam
from ....opr.attention.sequences import Sequences, Storage
from ....opr.core.algorithm import Args, Availability, Unavailable
from ....opr.core.takes import UNQUANTIZED, Takes
from ...toolkit.cudnn_library import BuiltGraph, build_plan, data_type, frontend, has_cudnn, kept_graph, library_handle
from ...toolkit.plan_cost import has_unreached_tensor_cores
from .problem import adjusts_scores

LENGTHS = ("queries", "keys")
OFFSETS = ("q", "k", "v", "out", "lse")
OWN_DROPOUT = Unavailable("cuDNN draws its own dropout masks, which no other algorithm can reproduce")
GRAPH_TAKES = Takes(
    inputs=("seqlens_q", "seqlens_k", "cu_seqlens_q", "cu_seqlens_k", "page_table", "rng_state", "lse", "reservespace"),
    dtypes=UNQUANTIZED,
)
_OLDEST_DETERMINISTIC_BACKEND = 91800  # on sm_100 and sm_103


def has_deterministic_backward(handle: Handle) -> bool:
    """It is asked for where the heuristic may prefer cuDNN, as a default must repeat its bits."""
    is_wanted = has_unreached_tensor_cores(handle) and has_cudnn(handle)
    return bool(is_wanted and frontend().backend_version() >= _OLDEST_DETERMINISTIC_BACKEND)


def fits_graph(args: Args[FusedAttnParam]) -> Availability:
    """The limits that both passes have."""
    layouts, shape = args.layouts, args.problem
    if args.param.has_dropout:
        return OWN_DROPOUT
    if adjusts_scores(args, shape):
        return Unavailable("it takes neither a softcap nor a scale that is not positive")
    if 0 in shape.scores or not layouts["k"].size:
        return Unavailable("there are no queries or no keys")
    for name in (*OFFSETS, "dq", "dk", "dv"):
        if name in layouts and min(layouts[name].strides) <= 0:
            return Unavailable(f"{name} is {layouts[name]}; its strides must be positive")
    if "lse" in layouts and not (layouts["lse"].is_contiguous() and layouts["lse"].alignment >= 16):
        return Unavailable(f"lse is {layouts['lse']}; it must be contiguous and aligned to 16 bytes")
    return True


class _Builder:
    def __init__(self, args: Args[FusedAttnParam], shape: AttnShape) -> None:
        self._args, self._shape, self._types = args, shape, frontend().data_type
        self.uids: dict[str, int] = {}
        """By argument name, and as "lengths:queries", "offsets:q" or "pages:k" for what cudnn.cuh prepares."""
        self.graph = frontend().pygraph(
            io_data_type=data_type(args.layouts["q"]),
            intermediate_data_type=self._types.FLOAT,
            compute_data_type=self._types.FLOAT,
            handle=library_handle(args.handle),
        )

    def add_forward(self) -> None:
        shape, has_lse = self._shape, "lse" in self._args.layouts
        options = self._options()
        out, lse = self.graph.sdpa(*self._qkv(), generate_stats=has_lse, **options)
        self._tokens(out.set_output(True), "out", shape.queries)
        if has_lse:
            self._tokens(lse.set_output(True), "lse", shape.queries)

    def add_backward(self) -> None:
        queries, keys = self._shape.queries, self._shape.keys
        options = self._options()
        if has_deterministic_backward(self._args.handle):
            options["use_deterministic_algorithm"] = True
        by_query = (self._tokens(self._new(), name, queries) for name in ("out", "diff", "lse"))
        gradients = self.graph.sdpa_backward(*self._qkv(), *by_query, **options)
        for gradient, name, side in zip(gradients, ("dq", "dk", "dv"), (queries, keys, keys), strict=True):
            self._tokens(gradient.set_output(True), name, side)

    def _qkv(self) -> list[Any]:
        return [
            self._tokens(self._new(), name, self._shape.queries if name == "q" else self._shape.keys) for name in "qkv"
        ]

    def _options(self) -> dict[str, object]:
        param, layouts, shape = self._args.param, self._args.layouts, self._shape
        options: dict[str, object] = {"attn_scale": shape.scale}
        if shape.queries.is_ragged or shape.keys.is_ragged:
            queries, keys = (self._vector(f"lengths:{side}", shape.batch, self._types.INT32) for side in LENGTHS)
            options |= {"use_padding_mask": True, "seq_len_q": queries, "seq_len_kv": keys}
        if shape.keys.storage is Storage.PAGED:
            pages = layouts["page_table"].shape[1]
            for name in "kv":
                table = self._new().set_data_type(self._types.INT32)
                options[f"paged_attention_{name}_table"] = self._describe(
                    table, f"pages:{name}", (shape.batch, 1, pages, 1), (pages, pages, 1, 1)
                )
            options["paged_attention_max_seq_len_kv"] = shape.keys.rows
        # A window wider than any sequence hides nothing, and would overflow cuDNN's arithmetic.
        has_left, has_right = (0 <= reach < max(shape.scores[2:]) for reach in (param.window_left, param.keys_after))
        if has_left:
            options["diagonal_band_left_bound"] = param.window_left + 1
        if has_right:
            options["diagonal_band_right_bound"] = param.keys_after
        is_square = shape.scores[2] == shape.scores[3] and "use_padding_mask" not in options
        if (has_left or has_right) and not is_square:
            options["diagonal_alignment"] = getattr(frontend().diagonal_alignment, param.alignment.name)
        return options

    def _tokens(self, tensor: Any, name: str, sequences: Sequences) -> Any:
        """cuDNN's axes are [batch, heads, tokens, channels]."""
        layout = self._args.layouts[name]
        if name == "lse":
            *batch, heads, tokens = range(layout.ndim)
            by_token = layout.permute(*batch, tokens, heads)
            layout = by_token.reshape(*by_token.shape, 1)
        *_, heads, width = layout.shape
        *batch_step, token_step, head_step, _ = layout.strides
        if sequences.storage is Storage.PACKED:
            batch_step = [max(sequences.bound * token_step, heads * head_step)]
            tensor.set_ragged_offset(self._vector(f"offsets:{name}", sequences.batch + 1, self._types.INT64))
        tensor.set_data_type(data_type(layout))
        outer, tokens = (sequences.batch, sequences.bound) if sequences.storage is Storage.PACKED else layout.shape[:2]
        dims = (outer, heads, tokens, width)
        return self._describe(tensor, name, dims, (*batch_step, head_step, token_step, 1))

    def _vector(self, name: str, count: int, kind: Any) -> Any:
        return self._describe(self._new().set_data_type(kind), name, (count, 1, 1, 1), (1, 1, 1, 1))

    def _new(self) -> Any:
        return self.graph.tensor(dim=(1,) * 4, stride=(1,) * 4)

    def _describe(self, tensor: Any, name: str, dims: Shape, strides: Shape) -> Any:
        self.uids[name] = len(self.uids) + 1
        return tensor.set_dim(dims).set_stride(strides).set_uid(self.uids[name])


def _build(args: Args[FusedAttnParam]) -> BuiltGraph:
    builder = _Builder(args, args.problem)
    if args.operator.forward:
        builder.add_backward()
    else:
        builder.add_forward()
    build_plan(builder.graph)
    return BuiltGraph(args.handle, builder.graph, builder.uids)


def attention_graph(args: Args[FusedAttnParam]) -> BuiltGraph | Unavailable:
    return kept_graph(args, _build)
