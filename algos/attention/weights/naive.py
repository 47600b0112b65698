from ....opr.attention.forward import FusedAttnParam, attn_shape
from ....opr.attention.weights import AttnWeights, as_attention
from ....opr.core.algorithm import Tensors, register_algorithm
from ....opr.core.rules import layouts_of
from ...toolkit.naive import NAIVE_PRIORITY, NaiveAlgorithm
from ..forward.naive import each_sequence


@register_algorithm(AttnWeights, device="cpu", priority=NAIVE_PRIORITY)
class NaiveAttnWeights(NaiveAlgorithm[FusedAttnParam]):
    def compute(self, param: FusedAttnParam, tensors: Tensors) -> None:
        tensors, weights = as_attention(tensors), tensors["weights"].numpy()
        weights[...] = 0
        for item, (attention, _, _) in enumerate(each_sequence(param, attn_shape(param, layouts_of(tensors)), tensors)):
            for rows, weighting in attention.chunks():
                weights[item, :, rows, : attention.k.shape[1]] = weighting.weights
