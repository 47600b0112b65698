import numpy as np

from ....opr.attention.backward import FusedAttnBackward
from ....opr.attention.forward import FusedAttnParam
from ....opr.attention.sequences import Storage
from ....opr.core.algorithm import Args, Tensors, register_algorithm
from ...toolkit.naive import NAIVE_PRIORITY
from ..every_rule import EVERY_RULE
from ..forward.naive import each_sequence
from ..reference import AS_GIVEN, NaiveAttentionBackward, read_tokens


@register_algorithm(FusedAttnBackward, device="cpu", priority=NAIVE_PRIORITY)
class NaiveFusedAttnBackward(NaiveAttentionBackward[FusedAttnParam]):
    takes = EVERY_RULE

    def compute(self, args: Args[FusedAttnParam], tensors: Tensors) -> None:
        shape = args.problem
        sums = {name: np.zeros(tensors[name].shape) for name in args.written}
        for attention, at_queries, at_keys in each_sequence(args.param, shape, tensors):
            diff = read_tokens(tensors["diff"], at_queries).swapaxes(0, 1)
            out = read_tokens(tensors["out"], at_queries).swapaxes(0, 1) if args.config == AS_GIVEN else None
            dlse = tensors["dlse"].numpy().mT[at_queries].T if "dlse" in tensors else None
            dq, dk, dv = attention.gradients(diff, out, dlse, sums.get("dbias"), sums.get("dsinks"), sums)
            dk, dv = (x.reshape(shape.kv_heads, shape.group_size, *x.shape[1:]).sum(1) for x in (dk, dv))
            if shape.keys.storage is Storage.PAGED:
                dk, dv = (x[:, x.shape[1] - len(at_keys[0]) :] for x in (dk, dv))
            for name, at, gradient in (("dq", at_queries, dq), ("dk", at_keys, dk), ("dv", at_keys, dv)):
                if name in sums:
                    np.add.at(sums[name], at, gradient.swapaxes(0, 1))  # sequences may share pages
        for name, total in sums.items():
            tensors[name].numpy()[...] = total
