from ...opr.algorithm import Tensors, register_algorithm
from ...opr.param import Param
from ...opr.reduce import ReduceSum
from ..common.naive import NAIVE_PRIORITY, NaiveAlgorithm, real_values, sum_to


@register_algorithm(ReduceSum, device="cpu", priority=NAIVE_PRIORITY)
class NaiveReduceSum(NaiveAlgorithm[Param]):
    def compute(self, param: Param, tensors: Tensors) -> None:
        tensors["dst"].numpy()[...] = sum_to(real_values(tensors["src"]), tensors["dst"].shape)
