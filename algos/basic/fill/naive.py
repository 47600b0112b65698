from ....opr.basic.elementwise import Fill, FillParam
from ....opr.core.algorithm import Args, Tensors, register_algorithm
from ...toolkit.naive import NAIVE_PRIORITY, NaiveAlgorithm


@register_algorithm(Fill, device="cpu", priority=NAIVE_PRIORITY)
class NaiveFill(NaiveAlgorithm[FillParam]):
    def compute(self, args: Args[FillParam], tensors: Tensors) -> None:
        tensors["dst"].numpy()[...] = args.param.value
