from ....opr.basic.matrix_mul import MatrixMul
from ....opr.core.algorithm import Args, Tensors, register_algorithm
from ....opr.core.param import Param
from ...toolkit.naive import NAIVE_PRIORITY, NaiveAlgorithm, real_values


@register_algorithm(MatrixMul, device="cpu", priority=NAIVE_PRIORITY)
class NaiveMatrixMul(NaiveAlgorithm[Param]):
    def compute(self, args: Args[Param], tensors: Tensors) -> None:
        product = real_values(tensors["a"]) @ real_values(tensors["b"])
        tensors["c"].numpy()[...] = product + real_values(tensors["bias"]) if "bias" in tensors else product
