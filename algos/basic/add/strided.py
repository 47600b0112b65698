from ....handle.attribute import Attribute
from ....opr.basic.elementwise import Add
from ....opr.core.algorithm import Args, Binder, register_algorithm
from ....opr.core.param import Param
from ...toolkit.elementwise import elementwise_constants, prepare_elementwise
from ...toolkit.kernel_algorithm import KernelAlgorithm
from ...toolkit.quantized import WITH_ZERO_POINTS


@register_algorithm(Add, device="cuda", priority=50)
class StridedAdd(KernelAlgorithm[Param]):
    name = "strided"
    takes = WITH_ZERO_POINTS
    attribute = Attribute.REPRODUCIBLE | Attribute.EXACT

    def prepare(self, args: Args[Param], config: None) -> Binder:
        a, b = (args.layouts[name].dtype for name in "ab")
        kernel = self.load(args, "add_strided", AElem=a, BElem=b, **elementwise_constants(args))
        return prepare_elementwise(args, kernel)
