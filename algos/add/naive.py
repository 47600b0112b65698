from ...opr.algorithm import Tensors, register_algorithm
from ...opr.elementwise import Add
from ...opr.param import Param
from ..common.naive import NAIVE_PRIORITY, NaiveAlgorithm, real_values


@register_algorithm(Add, device="cpu", priority=NAIVE_PRIORITY)
class NaiveAdd(NaiveAlgorithm[Param]):
    def compute(self, param: Param, tensors: Tensors) -> None:
        tensors["dst"].numpy()[...] = real_values(tensors["a"]) + real_values(tensors["b"])
