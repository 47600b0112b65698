from ...opr.algorithm import Tensors, register_algorithm
from ...opr.attn_softmax import AttnSoftmax, AttnSoftmaxParam
from ...opr.rules import layouts_of
from ..common.naive import NAIVE_PRIORITY, NaiveAlgorithm, real_values
from ..common.naive_attention import attention_weights


@register_algorithm(AttnSoftmax, device="cpu", priority=NAIVE_PRIORITY)
class NaiveAttnSoftmax(NaiveAlgorithm[AttnSoftmaxParam]):
    def compute(self, param: AttnSoftmaxParam, tensors: Tensors) -> None:
        queries, keys = (side.read(tensors) for side in AttnSoftmax.sequences(param, layouts_of(tensors)))
        for index, products in enumerate(real_values(tensors["scores"])):
            tensors["weights"].numpy()[index], lse = attention_weights(
                products,
                param,
                tensors,
                scale=1.0 if param.scale is None else param.scale,
                sequence=index,
                chunk=range(param.queries_before, param.queries_before + products.shape[1]),
                lengths=(len(queries[index]), len(keys[index])),
                first_row=0,
                appended_keys=param.appended_keys,
            )
            if "lse" in tensors:
                tensors["lse"].numpy()[index] = lse
