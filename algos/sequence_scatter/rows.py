from ...opr.algorithm import Args, Binder, register_algorithm
from ...opr.param import Param
from ...opr.sequence_copy import SequenceScatter
from ..common.attention_fields import sequences_fields
from ..common.kernel_algorithm import KernelAlgorithm
from ..common.strided import THREADS, grid_for


@register_algorithm(SequenceScatter, device="cuda", priority=50)
class RowsSequenceScatter(KernelAlgorithm[Param]):
    name = "rows"

    def prepare(self, args: Args[Param], config: None) -> Binder:
        kernel = self.load(args, "sequence_scatter_rows", Elem=args.layouts["src"].dtype)
        sequences = SequenceScatter.sequences(args.layouts)
        batch, length, heads, head_size = args.layouts["src"].shape
        return lambda tensors, _: kernel.bind(
            # With no room for a token, one block still checks the lengths.
            grid_for(32 * batch * length or 1, args.cuda.gpu),
            THREADS,
            state=args.cuda.fault_state,
            src=tensors["src"],
            dst=tensors["dst"],
            sequences=sequences_fields(sequences, tensors),
            heads=heads,
            head_size=head_size,
        )
