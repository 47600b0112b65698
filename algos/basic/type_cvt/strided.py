from ....handle.attribute import Attribute
from ....opr.basic.elementwise import TypeCvt
from ....opr.core.algorithm import Args, Binder, register_algorithm
from ....opr.core.param import Param
from ...toolkit.elementwise import prepare_elementwise, run_length
from ...toolkit.kernel_algorithm import KernelAlgorithm
from ...toolkit.quantized import WITH_ZERO_POINTS


@register_algorithm(TypeCvt, device="cuda", priority=50)
class StridedTypeCvt(KernelAlgorithm[Param]):
    name = "strided"
    takes = WITH_ZERO_POINTS
    attribute = Attribute.REPRODUCIBLE | Attribute.EXACT

    def prepare(self, args: Args[Param], config: None) -> Binder:
        src, dst = args.layouts["src"].dtype, args.layouts["dst"].dtype
        kernel = self.load(args, "type_cvt_strided", SrcElem=src, DstElem=dst, RUN=run_length(args))
        return prepare_elementwise(args, kernel)
