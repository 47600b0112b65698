import numpy as np

from ....opr.attention.sequence_copy import PageScatter, tokens_in_use
from ....opr.core.algorithm import Args, Tensors, register_algorithm
from ....opr.core.param import Param
from ....opr.core.takes import Takes
from ...toolkit.naive import NAIVE_PRIORITY, NaiveAlgorithm
from ..reference import find_tokens, read_tokens


@register_algorithm(PageScatter, device="cpu", priority=NAIVE_PRIORITY)
class NaivePageScatter(NaiveAlgorithm[Param]):
    takes = Takes(inputs=("starts",))

    def compute(self, args: Args[Param], tensors: Tensors) -> None:
        sequences, sums = PageScatter.sequences(args.layouts), np.zeros(tensors["dst"].shape)
        for index, rows in enumerate(tokens_in_use(sequences, tensors)):
            tokens = read_tokens(tensors["src"], (index, slice(rows.start, rows.stop)))
            np.add.at(sums, find_tokens(tensors, "dst", sequences, index, rows), tokens)
        tensors["dst"].numpy()[...] = sums
