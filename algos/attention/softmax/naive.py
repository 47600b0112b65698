from ....opr.attention.softmax import AttnSoftmax, AttnSoftmaxBackward, AttnSoftmaxParam
from ....opr.core.algorithm import Args, Tensors, register_algorithm
from ....opr.core.takes import Takes
from ...toolkit.naive import NAIVE_PRIORITY, NaiveAlgorithm, real_values
from ..reference import SequenceRules


@register_algorithm(AttnSoftmax, device="cpu", priority=NAIVE_PRIORITY)
@register_algorithm(AttnSoftmaxBackward, device="cpu", priority=NAIVE_PRIORITY)
class NaiveAttnSoftmax(NaiveAlgorithm[AttnSoftmaxParam]):
    takes = Takes(inputs=(..., "draft_mask"))

    def compute(self, args: Args[AttnSoftmaxParam], tensors: Tensors) -> None:
        param = args.param
        queries, keys = (side.read(tensors) for side in AttnSoftmax.sequences(param, args.layouts))
        for index, products in enumerate(real_values(tensors["scores"])):
            rules = SequenceRules(
                param=param,
                tensors=tensors,
                scale=1.0 if param.scale is None else param.scale,
                sequence=index,
                queries=len(queries[index]),
                keys=len(keys[index]),
                rng_state=tensors.get("rng_state"),
                appended_keys=param.appended_keys,
                sequences_before=param.sequences_before,
            )
            weighting = rules.weigh(products, range(param.queries_before, param.queries_before + products.shape[1]), 0)
            results = {"weights": weighting.weights, "lse": weighting.lse}
            if "diff" in tensors:
                dlse = tensors["dlse"].numpy()[index] if "dlse" in tensors else None
                found = weighting.gradients(tensors["diff"].numpy()[index], dlse)
                results |= {"dscores": found.products, "dbias": found.bias, "dsinks": found.sinks}
            for name in results.keys() & tensors.keys():
                tensors[name].numpy()[index] = results[name]
