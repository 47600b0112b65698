import numpy as np

from ....opr.basic.elementwise import Add
from ....opr.core.algorithm import Args, Tensors, register_algorithm
from ....opr.core.param import Param
from ...toolkit.naive import NAIVE_PRIORITY, NaiveAlgorithm
from ...toolkit.quantized import WITH_ZERO_POINTS
from ...toolkit.rounding import as_stored, in_float32


@register_algorithm(Add, device="cpu", priority=NAIVE_PRIORITY)
class NaiveAdd(NaiveAlgorithm[Param]):
    takes = WITH_ZERO_POINTS

    def compute(self, args: Args[Param], tensors: Tensors) -> None:
        dst = tensors["dst"]
        dst.numpy()[...] = as_stored(np.asarray(in_float32(tensors["a"]) + in_float32(tensors["b"])), dst.dtype)
