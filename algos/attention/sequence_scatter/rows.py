from ....opr.attention.sequence_copy import SequenceScatter
from ....opr.core.algorithm import Args, Binder, register_algorithm
from ....opr.core.param import Param
from ...toolkit.kernel_algorithm import KernelAlgorithm
from ...toolkit.strided import THREADS, grid_for
from ..shared.fields import sequences_fields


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
