import numpy as np

from ....opr.attention.merge import MergeAttn
from ....opr.core.algorithm import Args, Tensors, register_algorithm
from ....opr.core.param import Param
from ....opr.core.takes import Takes
from ...toolkit.naive import NAIVE_PRIORITY, NaiveAlgorithm, real_values
from ..reference import softmax


@register_algorithm(MergeAttn, device="cpu", priority=NAIVE_PRIORITY)
class NaiveMergeAttn(NaiveAlgorithm[Param]):
    takes = Takes(inputs=MergeAttn.inputs)

    def compute(self, args: Args[Param], tensors: Tensors) -> None:
        outs = np.stack([real_values(tensors[f"out_{side}"]) for side in "ab"], -1)
        lses = np.stack([real_values(tensors[f"lse_{side}"]).mT for side in "ab"], -1)
        weights, lse = softmax(lses)
        is_empty = lses[..., None, :] == -np.inf
        tensors["out"].numpy()[...] = np.where(is_empty, 0, outs * weights[..., None, :]).sum(-1)
        if "lse" in tensors:
            tensors["lse"].numpy()[...] = lse.mT
