from ....opr.basic.reduce import ReduceSum
from ....opr.core.algorithm import Args, Tensors, register_algorithm
from ....opr.core.param import Param
from ...toolkit.naive import NAIVE_PRIORITY, NaiveAlgorithm, real_values, sum_to


@register_algorithm(ReduceSum, device="cpu", priority=NAIVE_PRIORITY)
class NaiveReduceSum(NaiveAlgorithm[Param]):
    def compute(self, args: Args[Param], tensors: Tensors) -> None:
        tensors["dst"].numpy()[...] = sum_to(real_values(tensors["src"]), tensors["dst"].shape)
