from ...opr.algorithm import Tensors, register_algorithm
from ...opr.elementwise import Relayout
from ...opr.param import Param
from ..common.naive import NAIVE_PRIORITY, NaiveAlgorithm


@register_algorithm(Relayout, device="cpu", priority=NAIVE_PRIORITY)
class NaiveRelayout(NaiveAlgorithm[Param]):
    def compute(self, param: Param, tensors: Tensors) -> None:
        tensors["dst"].numpy()[...] = tensors["src"].numpy()
