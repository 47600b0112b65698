import numpy as np

from ...handle.tensor import Array
from ...opr.algorithm import Args, Availability, Tensors, register_algorithm
from ...opr.multi_head_attn import INPUT_OF, MultiHeadAttnForward, in_input_order, split_reserve
from ...opr.multi_head_attn_param import MultiHeadAttnParam
from ..common.dropout import NO_DROPOUT
from ..common.naive import NAIVE_PRIORITY, NaiveAlgorithm, real_values
from ..common.naive_attention import attention_weights, query_chunks
from .layer import core_param, mask_arguments


@register_algorithm(MultiHeadAttnForward, device="cpu", priority=NAIVE_PRIORITY)
class NaiveLayer(NaiveAlgorithm[MultiHeadAttnParam]):
    def is_available(self, args: Args[MultiHeadAttnParam]) -> Availability:
        return NO_DROPOUT if args.param.has_dropout else True

    def compute(self, param: MultiHeadAttnParam, tensors: Tensors) -> None:
        pieces = param.split_weights(tensors["qkvo_weight_bias"]) if param.weight_count() else {}
        weights = {name: real_values(piece) for name, piece in pieces.items()}

        def project(part: str, x: Array) -> Array:
            return x @ weights[f"W{part}"] + weights.get(f"b{part}", 0) if f"W{part}" in weights else x

        inputs = {part: real_values(in_input_order(param, tensors[name])) for part, name in INPUT_OF.items()}
        saved = {part: project(part, x) for part, x in inputs.items()}
        for part in "kv":
            one_position = np.zeros((len(saved[part]), 1, param.width(part)))
            appended = [one_position + real_values(tensors[f"bias_{part}"])] if param.has_bias_kv else []
            saved[part] = np.concatenate([saved[part], *appended, *[one_position] * param.add_zero_attn], axis=1)
        masks = mask_arguments(param, tensors)
        saved["context"], saved["lse"] = _attend(param, tensors, masks, saved)

        out = project("o", saved["context"]) + (inputs["q"] if param.reslink else 0)
        for item, length in enumerate(masks["seqlens_q"].numpy() if "seqlens_q" in masks else ()):
            out[item, length:] = 0
        in_input_order(param, tensors["out"]).numpy()[...] = out
        if "othr_reservespace" in tensors:
            for name, piece in split_reserve(param, tensors).items():
                piece.numpy()[...] = saved[name]


def _attend(
    param: MultiHeadAttnParam, tensors: Tensors, masks: Tensors, saved: dict[str, Array]
) -> tuple[Array, Array]:
    """The heads' context side by side, and lse. Writes `attn_weight` if it is wanted."""
    (batch, length, _), heads, key_length = saved["q"].shape, param.num_heads, tensors["keys"].shape[1]
    context, lse = np.empty((batch, length, heads, param.head_size("v"))), np.empty((batch, heads, length))
    for item in range(batch):
        q, k, v = (
            saved[part][item].reshape(-1, param.width(part) // size, size).swapaxes(0, 1)
            for part, size in zip("qkv", map(param.head_size, "qkv"), strict=True)
        )
        queries = int(masks["seqlens_q"].numpy()[item]) if "seqlens_q" in masks else length
        keys = int(masks["seqlens_k"].numpy()[item]) if "seqlens_k" in masks else key_length
        v = v.copy()
        v[:, keys:key_length] = 0  # padding may hold NaN
        for chunk in query_chunks(length, heads * k.shape[1]):
            rows = slice(chunk.start, chunk.stop)
            weights, lse[item, :, rows] = attention_weights(
                np.broadcast_to(q[:, rows] @ k.swapaxes(1, 2), (heads, len(chunk), k.shape[1])),
                core_param(param),
                masks,
                scale=param.sm_scaler,
                sequence=item,
                chunk=chunk,
                lengths=(queries, keys),
                first_row=chunk.start,
                appended_keys=param.appended_keys,
            )
            context[item, rows] = (weights @ v).swapaxes(0, 1)
            if "attn_weight" in tensors:
                tensors["attn_weight"].numpy()[item * heads : (item + 1) * heads, rows] = weights
    return context.reshape(batch, length, param.input_width("o")), lse
