from ....opr.attention.sequence_copy import SequenceGather, SequenceGatherParam, tokens_in_use
from ....opr.core.algorithm import Args, Tensors, register_algorithm
from ....opr.core.takes import Takes
from ...toolkit.naive import NAIVE_PRIORITY, NaiveAlgorithm
from ..reference import find_tokens, read_scaled


@register_algorithm(SequenceGather, device="cpu", priority=NAIVE_PRIORITY)
class NaiveSequenceGather(NaiveAlgorithm[SequenceGatherParam]):
    takes = Takes(inputs=(..., *SequenceGather.keyword_inputs), params=(..., "widen"))

    def compute(self, args: Args[SequenceGatherParam], tensors: Tensors) -> None:
        sequences, dst = SequenceGather.sequences(args.param, args.layouts), tensors["dst"].numpy()
        dst[...] = 0
        for index, (rows, used) in enumerate(
            zip(sequences.read(tensors), tokens_in_use(sequences, tensors), strict=True)
        ):
            tokens = read_scaled(tensors, "src", find_tokens(tensors, "src", sequences, index, used))
            dst[index, len(rows) - len(used) : len(rows)] = tokens.astype(dst.dtype).repeat(args.param.repeat_heads, 1)
