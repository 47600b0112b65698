from ....opr.attention.sequence_copy import SequenceScatter
from ....opr.core.algorithm import Args, Tensors, register_algorithm
from ....opr.core.param import Param
from ...toolkit.naive import NAIVE_PRIORITY, NaiveAlgorithm


@register_algorithm(SequenceScatter, device="cpu", priority=NAIVE_PRIORITY)
class NaiveSequenceScatter(NaiveAlgorithm[Param]):
    def compute(self, args: Args[Param], tensors: Tensors) -> None:
        src, dst = tensors["src"].numpy(), tensors["dst"].numpy()
        for index, rows in enumerate(SequenceScatter.sequences(args.layouts).read(tensors)):
            dst[rows.start : rows.stop] = src[index, : len(rows)]
