from functools import partial
from typing import Any

from ....handle.base import Launch
from ....handle.workspace import WorkspaceBundle
from ....opr.attention.softmax import AttnSoftmax, AttnSoftmaxBackward, AttnSoftmaxParam
from ....opr.attention.tables import DTABLES
from ....opr.core.algorithm import Args, Binder, Tensors, register_algorithm
from ...toolkit.dropout import dropout_fields
from ...toolkit.kernel_algorithm import KernelAlgorithm
from ...toolkit.strided import THREADS, grid_for
from ..every_rule import EVERY_SOFTMAX_RULE
from ..shared.fields import score_constants, score_fields, sequences_fields
from ..shared.table_sums import TableSums


def _tensor_fields(tensors: Tensors) -> dict[str, Any]:
    names = ("scores", "weights", "lse", "diff", "dlse", "dscores", "dbias", "dsinks")
    return {name: tensors.get(name) for name in names}


def _rule_fields(param: AttnSoftmaxParam, tensors: Tensors) -> dict[str, object]:
    starts = None
    if param.windows_by_token:
        # The kernel adds a query's row in the chunk to its sequence's start.
        starts = tensors["cu_seqlens_q"]
        tensors = {**tensors, "key_windows": tensors["key_windows"][:, param.queries_before :]}
    return score_fields(param, tensors, 1.0 if param.scale is None else param.scale) | {"window_starts": starts}


def _sums_tables(args: Args[AttnSoftmaxParam]) -> bool:
    return not args.layouts.keys().isdisjoint(DTABLES)


@register_algorithm(AttnSoftmax, device="cuda", priority=50)
@register_algorithm(AttnSoftmaxBackward, device="cuda", priority=50)
class WarpAttnSoftmax(KernelAlgorithm[AttnSoftmaxParam]):
    name = "warp_rows"
    takes = EVERY_SOFTMAX_RULE

    def get_workspace_bundle(self, args: Args[AttnSoftmaxParam]) -> WorkspaceBundle:
        return WorkspaceBundle(None, [TableSums(args).layout.nbytes] if _sums_tables(args) else [])

    def prepare(self, args: Args[AttnSoftmaxParam], config: None) -> Binder:
        param, layouts = args.param, args.layouts
        kernel = self.load(
            args,
            "attn_softmax_backward_warp" if args.operator.forward else "attn_softmax_warp",
            Elem=layouts[args.operator.outputs[0]].dtype,
            SUMS_TABLES=_sums_tables(args),
            **score_constants(layouts, param if param.has_functions else None),
        )
        queries, keys = AttnSoftmax.sequences(param, layouts)
        batch, heads, rows, columns = layouts["scores"].shape
        blocks = grid_for(32 * batch * heads * rows, args.cuda.gpu)

        def bind_rows(tensors: Tensors, table_sums: dict[str, object] | None) -> Launch:
            return kernel.bind(
                blocks,
                THREADS,
                state=args.cuda.fault_state,
                **_tensor_fields(tensors),
                queries=sequences_fields(queries, tensors),
                keys=sequences_fields(keys, tensors),
                rules=_rule_fields(param, tensors),
                dropout=dropout_fields(param.dropout_prob, tensors["rng_state"] if param.dropout_prob else None),
                table_sums=table_sums,
                heads=heads,
                rows=rows,
                columns=columns,
                queries_before=param.queries_before,
                sequences_before=param.sequences_before,
            )

        if not _sums_tables(args):
            return lambda tensors, _: bind_rows(tensors, None)
        sums = TableSums(args)
        bind_sums = sums.prepare()
        return lambda tensors, bundle: bind_sums(
            tensors, bundle.get_tensor(0, sums.layout), blocks * THREADS, partial(bind_rows, tensors)
        )
