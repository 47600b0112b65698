import numpy as np

from ....opr.basic.softmax import SoftmaxBackward, SoftmaxForward, SoftmaxParam
from ....opr.core.algorithm import Args, Tensors, register_algorithm
from ...attention.reference import softmax
from ...toolkit.naive import NAIVE_PRIORITY, NaiveAlgorithm, real_values


@register_algorithm(SoftmaxForward, device="cpu", priority=NAIVE_PRIORITY)
class NaiveSoftmax(NaiveAlgorithm[SoftmaxParam]):
    def compute(self, args: Args[SoftmaxParam], tensors: Tensors) -> None:
        weights, _ = softmax(np.moveaxis(real_values(tensors["src"]), args.param.axis, -1))
        np.moveaxis(tensors["dst"].numpy(), args.param.axis, -1)[...] = weights


@register_algorithm(SoftmaxBackward, device="cpu", priority=NAIVE_PRIORITY)
class NaiveSoftmaxBackward(NaiveAlgorithm[SoftmaxParam]):
    def compute(self, args: Args[SoftmaxParam], tensors: Tensors) -> None:
        weights, diff = real_values(tensors["dst"]), real_values(tensors["diff"])
        tensors["grad"].numpy()[...] = weights * (diff - (weights * diff).sum(args.param.axis, keepdims=True))
