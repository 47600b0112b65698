from ....opr.attention.sequence_copy import SequenceGather, SequenceGatherParam
from ....opr.core.algorithm import Args, Tensors, register_algorithm
from ...toolkit.naive import NAIVE_PRIORITY, NaiveAlgorithm
from ..reference import find_tokens, read_tokens


@register_algorithm(SequenceGather, device="cpu", priority=NAIVE_PRIORITY)
class NaiveSequenceGather(NaiveAlgorithm[SequenceGatherParam]):
    def compute(self, args: Args[SequenceGatherParam], tensors: Tensors) -> None:
        sequences, dst = SequenceGather.sequences(args.param, args.layouts), tensors["dst"].numpy()
        dst[...] = 0
        for index, rows in enumerate(sequences.read(tensors)):
            tokens = read_tokens(tensors["src"], find_tokens(tensors, "src", sequences, index, rows))
            dst[index, : len(rows)] = tokens.repeat(args.param.repeat_heads, 1)
