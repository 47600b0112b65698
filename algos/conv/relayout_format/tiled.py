from ....handle.attribute import Attribute
from ....opr.conv.relayout_format import RelayoutFormat, RelayoutFormatParam
from ....opr.core.algorithm import Args, Binder, register_algorithm
from ...toolkit.kernel_algorithm import KernelAlgorithm
from ...toolkit.quantized import WITH_ZERO_POINTS
from .gather import prepare_gather
from .transpose import as_transposition, prepare_transpose


@register_algorithm(RelayoutFormat, device="cuda", priority=50)
class TiledRelayoutFormat(KernelAlgorithm[RelayoutFormatParam]):
    """Contiguous tensors go through tiles in shared memory, and the rest an element at a time."""

    name = "tiled"
    takes = WITH_ZERO_POINTS
    attribute = Attribute.REPRODUCIBLE | Attribute.EXACT

    def prepare(self, args: Args[RelayoutFormatParam], config: None) -> Binder:
        problem = as_transposition(args.param, args.layouts["src"], args.layouts["dst"])
        return prepare_transpose(args.cuda, problem) if problem else prepare_gather(args)
