from ....opr.attention.sequence_copy import SequenceGather, SequenceGatherParam
from ....opr.core.algorithm import Args, Binder, register_algorithm
from ....opr.core.takes import Takes
from ...toolkit.kernel_algorithm import KernelAlgorithm
from ...toolkit.strided import THREADS, grid_for
from ..shared.fields import page_table_fields, sequences_fields, with_axes


@register_algorithm(SequenceGather, device="cuda", priority=50)
class RowsSequenceGather(KernelAlgorithm[SequenceGatherParam]):
    name = "rows"
    takes = Takes(inputs=(..., *SequenceGather.keyword_inputs), params=(..., "widen"))

    def prepare(self, args: Args[SequenceGatherParam], config: None) -> Binder:
        src, dst = args.layouts["src"], args.layouts["dst"]
        kernel = self.load(args, "sequence_gather_rows", SourceElem=src.dtype, Elem=dst.dtype)
        sequences = SequenceGather.sequences(args.param, args.layouts)
        batch, length, heads, head_size = dst.shape
        return lambda tensors, _: kernel.bind(
            grid_for(32 * batch * length, args.cuda.gpu),
            THREADS,
            state=args.cuda.fault_state,
            src=with_axes(tensors["src"], 4),
            dst=tensors["dst"],
            sequences=sequences_fields(sequences, tensors),
            page_table=page_table_fields(tensors, "src"),
            length=length,
            heads=heads,
            head_size=head_size,
            repeat_heads=args.param.repeat_heads,
            scale=src.dtype.unit,
            scales=with_axes(tensors.get("src_scale"), 3),
            starts=tensors.get("starts"),
        )
