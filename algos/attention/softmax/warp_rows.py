from typing import Any

from ....opr.attention.softmax import AttnSoftmax, AttnSoftmaxBackward, AttnSoftmaxParam
from ....opr.core.algorithm import Args, Binder, Tensors, register_algorithm
from ....opr.core.takes import Takes
from ...toolkit.dropout import dropout_fields
from ...toolkit.kernel_algorithm import KernelAlgorithm
from ...toolkit.strided import THREADS, grid_for
from ..shared.fields import score_constants, score_fields, sequences_fields


def _tensor_fields(tensors: Tensors) -> dict[str, Any]:
    names = ("scores", "weights", "lse", "diff", "dlse", "dscores", "dbias", "dsinks")
    return {name: tensors.get(name) for name in names}


@register_algorithm(AttnSoftmax, device="cuda", priority=50)
@register_algorithm(AttnSoftmaxBackward, device="cuda", priority=50)
class WarpAttnSoftmax(KernelAlgorithm[AttnSoftmaxParam]):
    name = "warp_rows"
    takes = Takes(inputs=(..., "draft_mask"))

    def prepare(self, args: Args[AttnSoftmaxParam], config: None) -> Binder:
        param, layouts = args.param, args.layouts
        entry = "attn_softmax_backward_warp" if args.operator.forward else "attn_softmax_warp"
        kernel = self.load(args, entry, Elem=layouts[args.operator.outputs[0]].dtype, **score_constants(layouts))
        queries, keys = AttnSoftmax.sequences(param, layouts)
        batch, heads, rows, columns = layouts["scores"].shape
        return lambda tensors, _: kernel.bind(
            grid_for(32 * batch * heads * rows, args.cuda.gpu),
            THREADS,
            state=args.cuda.fault_state,
            **_tensor_fields(tensors),
            queries=sequences_fields(queries, tensors),
            keys=sequences_fields(keys, tensors),
            rules=score_fields(param, tensors, 1.0 if param.scale is None else param.scale),
            dropout=dropout_fields(param.dropout_prob, tensors["rng_state"] if param.dropout_prob else None),
            heads=heads,
            rows=rows,
            columns=columns,
            queries_before=param.queries_before,
            sequences_before=param.sequences_before,
        )
