import numpy as np

from ....opr.basic.random_state import NextRngState, NextRngStateParam
from ....opr.core.algorithm import Args, Tensors, register_algorithm
from ...toolkit.naive import NAIVE_PRIORITY, NaiveAlgorithm


@register_algorithm(NextRngState, device="cpu", priority=NAIVE_PRIORITY)
class NaiveNextRngState(NaiveAlgorithm[NextRngStateParam]):
    def compute(self, args: Args[NextRngStateParam], tensors: Tensors) -> None:
        counter = tensors["counter"].numpy()
        tensors["rng_state"].numpy()[...] = np.uint64(args.param.seed).view(np.int64), counter
        counter += 1
