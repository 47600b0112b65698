import numpy as np

from ...opr.algorithm import Args, Availability, Tensors, register_algorithm
from ...opr.fused_attn import FusedAttnForward, FusedAttnParam, attn_shape
from ...opr.rules import layouts_of
from ...opr.sequences import Storage
from ..common.dropout import NO_DROPOUT
from ..common.naive import NAIVE_PRIORITY, NaiveAlgorithm
from ..common.naive_attention import attention_weights, query_chunks, read_tokens


@register_algorithm(FusedAttnForward, device="cpu", priority=NAIVE_PRIORITY)
class NaiveFusedAttn(NaiveAlgorithm[FusedAttnParam]):
    def is_available(self, args: Args[FusedAttnParam]) -> Availability:
        return NO_DROPOUT if args.param.dropout_prob else True

    def compute(self, param: FusedAttnParam, tensors: Tensors) -> None:
        shape, out = attn_shape(param, layouts_of(tensors)), tensors["out"].numpy()
        lse = tensors["lse"].numpy() if "lse" in tensors else np.empty((*out.shape[:-3], shape.heads, out.shape[-3]))
        out[...], lse[...] = 0, -np.inf
        spans = zip(shape.queries.read(tensors), shape.keys.read(tensors), strict=True)
        for index, (query_rows, key_rows) in enumerate(spans):
            q = read_tokens(tensors, "q", shape.queries, index, query_rows).swapaxes(0, 1)
            k, v = (
                read_tokens(tensors, name, shape.keys, index, key_rows).swapaxes(0, 1).repeat(shape.group_size, 0)
                for name in "kv"
            )
            own_out, own_lse = (out, lse) if shape.queries.storage is Storage.PACKED else (out[index], lse[index])
            for chunk in query_chunks(len(query_rows), shape.heads * len(key_rows)):
                rows = slice(query_rows.start + chunk.start, query_rows.start + chunk.stop)
                weights, own_lse[:, rows] = attention_weights(
                    q[:, chunk.start : chunk.stop] @ k.swapaxes(1, 2),
                    param,
                    tensors,
                    scale=shape.scale,
                    sequence=index,
                    chunk=chunk,
                    lengths=(len(query_rows), len(key_rows)),
                    first_row=chunk.start,
                )
                own_out[rows] = (weights @ v).swapaxes(0, 1)
