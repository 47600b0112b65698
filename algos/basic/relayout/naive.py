from ....opr.basic.elementwise import Relayout
from ....opr.core.algorithm import Args, Tensors, register_algorithm
from ....opr.core.param import Param
from ...toolkit.naive import NAIVE_PRIORITY, NaiveAlgorithm
from ...toolkit.quantized import WITH_ZERO_POINTS


@register_algorithm(Relayout, device="cpu", priority=NAIVE_PRIORITY)
class NaiveRelayout(NaiveAlgorithm[Param]):
    takes = WITH_ZERO_POINTS

    def compute(self, args: Args[Param], tensors: Tensors) -> None:
        tensors["dst"].numpy()[...] = tensors["src"].numpy()
