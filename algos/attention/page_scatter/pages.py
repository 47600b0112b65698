from ....handle.layout import ceil_div
from ....opr.attention.sequence_copy import PageScatter
from ....opr.core.algorithm import Args, Binder, register_algorithm
from ....opr.core.param import Param
from ....opr.core.takes import Takes
from ...toolkit.kernel_algorithm import KernelAlgorithm
from ..shared.fields import page_table_fields, sequences_fields

_WARP_ELEMENTS = 8192


@register_algorithm(PageScatter, device="cuda", priority=50)
class PagesPageScatter(KernelAlgorithm[Param]):
    name = "pages"
    takes = Takes(inputs=("starts",))

    def prepare(self, args: Args[Param], config: None) -> Binder:
        src, dst = args.layouts["src"], args.layouts["dst"]
        kernel = self.load(
            args, "page_scatter_pages", SourceElem=src.dtype, Elem=dst.dtype, WARP_ELEMENTS=_WARP_ELEMENTS
        )
        sequences = PageScatter.sequences(args.layouts)
        pages, page_size, heads, head_size = dst.shape
        parts = ceil_div(page_size * heads * head_size, _WARP_ELEMENTS)
        return lambda tensors, _: kernel.bind(
            pages * parts,
            32,
            state=args.cuda.fault_state,
            src=tensors["src"],
            dst=tensors["dst"],
            sequences=sequences_fields(sequences, tensors),
            page_table=page_table_fields(tensors, "dst"),
            heads=heads,
            head_size=head_size,
            parts=parts,
            starts=tensors.get("starts"),
        )
