from ....opr.basic.elementwise import Add
from ....opr.core.algorithm import Args, Tensors, register_algorithm
from ....opr.core.param import Param
from ...toolkit.naive import NAIVE_PRIORITY, NaiveAlgorithm, real_values


@register_algorithm(Add, device="cpu", priority=NAIVE_PRIORITY)
class NaiveAdd(NaiveAlgorithm[Param]):
    def compute(self, args: Args[Param], tensors: Tensors) -> None:
        tensors["dst"].numpy()[...] = real_values(tensors["a"]) + real_values(tensors["b"])
