from ...opr.algorithm import Args, Binder, register_algorithm
from ...opr.attn_softmax import AttnSoftmax, AttnSoftmaxParam
from ..common.attention_fields import score_constants, score_fields, sequences_fields
from ..common.kernel_algorithm import KernelAlgorithm
from ..common.strided import THREADS, grid_for


@register_algorithm(AttnSoftmax, device="cuda", priority=50)
class WarpAttnSoftmax(KernelAlgorithm[AttnSoftmaxParam]):
    name = "warp_rows"

    def prepare(self, args: Args[AttnSoftmaxParam], config: None) -> Binder:
        param, layouts = args.param, args.layouts
        kernel = self.load(args, "attn_softmax_warp", Elem=layouts["weights"].dtype, **score_constants(layouts))
        queries, keys = AttnSoftmax.sequences(param, layouts)
        batch, heads, rows, columns = layouts["scores"].shape
        return lambda tensors, _: kernel.bind(
            grid_for(32 * batch * heads * rows, args.cuda.gpu),
            THREADS,
            stream_state=args.cuda.stream_state,
            scores=tensors["scores"],
            weights=tensors["weights"],
            lse=tensors.get("lse"),
            queries=sequences_fields(queries, tensors),
            keys=sequences_fields(keys, tensors),
            rules=score_fields(param, tensors, 1.0 if param.scale is None else param.scale),
            heads=heads,
            rows=rows,
            columns=columns,
            queries_before=param.queries_before,
        )
