from dataclasses import replace

from ....handle.attribute import Attribute
from ....opr.basic.elementwise import TypeCvt
from ....opr.core.algorithm import Args, Binder, register_algorithm
from ....opr.core.param import Param
from ...toolkit.elementwise import elementwise_constants, prepare_elementwise
from ...toolkit.kernel_algorithm import KernelAlgorithm
from ...toolkit.quantized import WITH_ZERO_POINTS


@register_algorithm(TypeCvt, device="cuda", priority=50)
class StridedTypeCvt(KernelAlgorithm[Param]):
    name = "strided"
    takes = replace(WITH_ZERO_POINTS, inputs=("src",))
    attribute = Attribute.REPRODUCIBLE | Attribute.EXACT

    def prepare(self, args: Args[Param], config: None) -> Binder:
        kernel = self.load(args, "type_cvt_strided", SrcElem=args.layouts["src"].dtype, **elementwise_constants(args))
        return prepare_elementwise(args, kernel)
