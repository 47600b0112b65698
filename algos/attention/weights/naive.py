from ....opr.attention.forward import FusedAttnParam
from ....opr.attention.weights import AttnWeights, as_attention
from ....opr.core.algorithm import Args, Tensors, register_algorithm
from ...toolkit.naive import NAIVE_PRIORITY, NaiveAlgorithm
from ..every_rule import EVERY_RULE
from ..forward.naive import each_sequence


@register_algorithm(AttnWeights, device="cpu", priority=NAIVE_PRIORITY)
class NaiveAttnWeights(NaiveAlgorithm[FusedAttnParam]):
    takes = EVERY_RULE

    def compute(self, args: Args[FusedAttnParam], tensors: Tensors) -> None:
        tensors, weights = as_attention(tensors), tensors["weights"].numpy()
        weights[...] = 0
        for item, (attention, _, _) in enumerate(each_sequence(args.param, args.problem, tensors)):
            for rows, weighting in attention.chunks():
                weights[item, :, rows, : attention.k.shape[1]] = weighting.weights
