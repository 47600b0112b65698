from dataclasses import replace

import numpy as np

from ....opr.basic.elementwise import TypeCvt
from ....opr.core.algorithm import Args, Tensors, register_algorithm
from ....opr.core.param import Param
from ...toolkit.naive import NAIVE_PRIORITY, NaiveAlgorithm, real_values
from ...toolkit.quantized import WITH_ZERO_POINTS
from ...toolkit.rounding import as_stored, in_float32


@register_algorithm(TypeCvt, device="cpu", priority=NAIVE_PRIORITY)
class NaiveTypeCvt(NaiveAlgorithm[Param]):
    takes = replace(WITH_ZERO_POINTS, inputs=("src",))

    def compute(self, args: Args[Param], tensors: Tensors) -> None:
        src, dst = tensors["src"], tensors["dst"]
        is_wide = "qint32" in (src.dtype.name, dst.dtype.name)  # float32 does not hold every int32
        dst.numpy()[...] = as_stored(np.asarray(real_values(src) if is_wide else in_float32(src)), dst.dtype)
