"""A FusedAttnForward problem as a built cuDNN graph."""

from dataclasses import dataclass
from typing import Any

from ...handle.layout import Shape, TensorLayout
from ...opr.algorithm import Args, Unavailable
from ...opr.fused_attn import AttnShape, FusedAttnParam, attn_shape
from ...opr.sequences import Sequences, Storage
from ..common.cudnn_library import data_type, frontend, kept_graph, library_handle

LENGTHS = ("queries", "keys")
OFFSETS = ("q", "k", "v", "out", "lse")


@dataclass(frozen=True)
class AttnGraph:
    graph: Any
    uids: dict[str, int]
    """By argument name, and as "lengths:queries", "offsets:q" or "pages:k" for what cudnn.cuh prepares."""
    workspace_bytes: int


class _Builder:
    def __init__(self, args: Args[FusedAttnParam], shape: AttnShape) -> None:
        self._args, self._shape, self._types = args, shape, frontend().data_type
        self.uids: dict[str, int] = {}
        self.graph = frontend().pygraph(
            io_data_type=data_type(args.layouts["q"]),
            intermediate_data_type=self._types.FLOAT,
            compute_data_type=self._types.FLOAT,
            handle=library_handle(args.handle),
        )

    def add_attention(self) -> None:
        param, layouts, shape = self._args.param, self._args.layouts, self._shape
        options: dict[str, object] = {}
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
        q, k, v = (
            self._tokens(self._new(), name, layouts[name], side)
            for name, side in (("q", shape.queries), ("k", shape.keys), ("v", shape.keys))
        )
        out, lse = self.graph.sdpa(q, k, v, attn_scale=shape.scale, generate_stats="lse" in layouts, **options)
        self._tokens(out.set_output(True), "out", layouts["out"], shape.queries)
        if "lse" in layouts:
            stats = layouts["lse"]
            *batch, heads, tokens = range(stats.ndim)
            by_token = stats.permute(*batch, tokens, heads)
            self._tokens(lse.set_output(True), "lse", by_token.reshape(*by_token.shape, 1), shape.queries)

    def _tokens(self, tensor: Any, name: str, layout: TensorLayout, sequences: Sequences) -> Any:
        """cuDNN's axes are [batch, heads, tokens, channels]."""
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


def _build(args: Args[FusedAttnParam]) -> AttnGraph:
    builder, modes = _Builder(args, attn_shape(args.param, args.layouts)), frontend().heur_mode
    builder.add_attention()
    builder.graph.build([modes.A, modes.FALLBACK])
    return AttnGraph(builder.graph, builder.uids, builder.graph.get_workspace_size())


def attention_graph(args: Args[FusedAttnParam]) -> AttnGraph | Unavailable:
    return kept_graph(args, _build)
