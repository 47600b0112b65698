import numpy as np

from ...opr.algorithm import Tensors, register_algorithm
from ...opr.softmax import SoftmaxBackward, SoftmaxForward, SoftmaxParam
from ..common.naive import NAIVE_PRIORITY, NaiveAlgorithm, real_values
from ..common.naive_attention import softmax


@register_algorithm(SoftmaxForward, device="cpu", priority=NAIVE_PRIORITY)
class NaiveSoftmax(NaiveAlgorithm[SoftmaxParam]):
    def compute(self, param: SoftmaxParam, tensors: Tensors) -> None:
        weights, _ = softmax(np.moveaxis(real_values(tensors["src"]), param.axis, -1))
        np.moveaxis(tensors["dst"].numpy(), param.axis, -1)[...] = weights


@register_algorithm(SoftmaxBackward, device="cpu", priority=NAIVE_PRIORITY)
class NaiveSoftmaxBackward(NaiveAlgorithm[SoftmaxParam]):
    def compute(self, param: SoftmaxParam, tensors: Tensors) -> None:
        weights, diff = real_values(tensors["dst"]), real_values(tensors["diff"])
        tensors["grad"].numpy()[...] = weights * (diff - (weights * diff).sum(param.axis, keepdims=True))
