import numpy as np

from ....opr.attention.softmax import AttnSoftmax, AttnSoftmaxBackward, AttnSoftmaxParam
from ....opr.attention.tables import DTABLES
from ....opr.core.algorithm import Args, Tensors, register_algorithm
from ...toolkit.naive import NAIVE_PRIORITY, NaiveAlgorithm, real_values
from ..every_rule import EVERY_SOFTMAX_RULE
from ..reference import SequenceRules


@register_algorithm(AttnSoftmax, device="cpu", priority=NAIVE_PRIORITY)
@register_algorithm(AttnSoftmaxBackward, device="cpu", priority=NAIVE_PRIORITY)
class NaiveAttnSoftmax(NaiveAlgorithm[AttnSoftmaxParam]):
    takes = EVERY_SOFTMAX_RULE

    def compute(self, args: Args[AttnSoftmaxParam], tensors: Tensors) -> None:
        param = args.param
        queries, keys = (side.read(tensors) for side in AttnSoftmax.sequences(param, args.layouts))
        dtables = {name: np.zeros(tensors[name].shape) for name in DTABLES if name in tensors}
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
                first_token=queries[index].start if param.windows_by_token else None,
            )
            weighting = rules.weigh(products, range(param.queries_before, param.queries_before + products.shape[1]), 0)
            results = {"weights": weighting.weights, "lse": weighting.lse}
            if "diff" in tensors:
                dlse = tensors["dlse"].numpy()[index] if "dlse" in tensors else None
                found = weighting.gradients(tensors["diff"].numpy()[index], dlse)
                results |= {"dscores": found.products, "dbias": found.bias, "dsinks": found.sinks}
                if weighting.logits.add_table_gradients:
                    weighting.logits.add_table_gradients(found.logits, dtables)
            for name in results.keys() & tensors.keys():
                tensors[name].numpy()[index] = results[name]
        for name, total in dtables.items():
            tensors[name].numpy()[...] = total
