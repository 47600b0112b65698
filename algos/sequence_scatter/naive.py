from ...opr.algorithm import Tensors, register_algorithm
from ...opr.param import Param
from ...opr.rules import layouts_of
from ...opr.sequence_copy import SequenceScatter
from ..common.naive import NAIVE_PRIORITY, NaiveAlgorithm


@register_algorithm(SequenceScatter, device="cpu", priority=NAIVE_PRIORITY)
class NaiveSequenceScatter(NaiveAlgorithm[Param]):
    def compute(self, param: Param, tensors: Tensors) -> None:
        src, dst = tensors["src"].numpy(), tensors["dst"].numpy()
        for index, rows in enumerate(SequenceScatter.sequences(layouts_of(tensors)).read(tensors)):
            dst[rows.start : rows.stop] = src[index, : len(rows)]
