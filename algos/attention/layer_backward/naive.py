import numpy as np

from ....handle.tensor import Array
from ....opr.attention.layer import INPUT_OF, in_input_order, is_relabelled, split_reserve
from ....opr.attention.layer_backward import MultiHeadAttnBackward
from ....opr.attention.layer_param import MultiHeadAttnParam
from ....opr.core.algorithm import Args, Tensors, register_algorithm
from ...toolkit.naive import NAIVE_PRIORITY, real_values
from ..layer.naive import LayerInFloat64
from ..layer.parts import layer_weights
from ..reference import AS_GIVEN, NaiveAttentionBackward


@register_algorithm(MultiHeadAttnBackward, device="cpu", priority=NAIVE_PRIORITY)
class NaiveLayerBackward(NaiveAttentionBackward[MultiHeadAttnParam]):
    """It projects the inputs again, so the rounding of Q, K and V does not reach the reference."""

    def compute(self, args: Args[MultiHeadAttnParam], tensors: Tensors) -> None:
        param = args.param
        if "othr_reservespace" not in tensors:  # there is no query, so nothing was kept
            for name in tensors.keys() & MultiHeadAttnBackward.outputs:
                tensors[name].numpy()[...] = 0
            return
        layer = LayerInFloat64(param, tensors)
        length, found = layer.inputs["k"].shape[1], dict[str, Array]()
        reserve = split_reserve(param, tensors)
        biases = {part: real_values(reserve[part][:, length : length + 1]) for part in "kv" if param.has_bias_kv}
        projected = layer.project_inputs(biases)

        def unproject(part: str, gradient: Array) -> Array:
            return gradient @ layer.weights[f"W{part}"].T if f"W{part}" in layer.weights else gradient

        diff = real_values(tensors["diff"])
        if is_relabelled(param, tensors["queries"]):
            diff = diff.reshape(diff.shape[1], diff.shape[0], diff.shape[2]).swapaxes(0, 1)
        diff = layer.without_padding("q", diff)
        gradients = {"o": layer.drop_output(diff), **{part: np.zeros(x.shape) for part, x in projected.items()}}
        dcontext = unproject("o", gradients["o"])
        context = np.empty(dcontext.shape)
        for item, attention in enumerate(layer.each_sequence(projected)):
            for rows, weighting in attention.chunks():
                context[item, rows] = np.concatenate(weighting.weights @ attention.v, axis=1)
            out = layer.split_heads("v", real_values(reserve["context"][item])) if args.config == AS_GIVEN else None
            found_by_head = attention.gradients(layer.split_heads("v", dcontext[item]), out)
            for part, by_head in zip("qkv", found_by_head, strict=True):
                gradients[part][item] = (
                    np.concatenate(by_head, axis=1) if param.projection_size(part) else by_head.sum(0)
                )
        for part in "kv":
            gradients[part], appended = np.split(gradients[part], [length], axis=1)
            found[f"dbias_{part}"] = appended[:, :1].sum(0, keepdims=True)
        for name in found.keys() & tensors.keys():
            tensors[name].numpy()[...] = found[name]

        for name, piece in layer_weights(param, tensors.get("dqkvo_weight_bias")).items():
            kind, part = name[0], name[1]
            source = layer.inputs.get(part, context)
            piece.numpy()[...] = (
                np.tensordot(source, gradients[part], ((0, 1), (0, 1))) if kind == "W" else gradients[part].sum((0, 1))
            )

        dinputs = {name: unproject(part, gradients[part]) for part, name in INPUT_OF.items()}
        if "keys" not in tensors:
            dinputs["queries"] = dinputs["queries"] + dinputs["keys"] + dinputs["values"]
        if param.reslink:
            dinputs["queries"] = dinputs["queries"] + diff
        for name, gradient in dinputs.items():
            if f"d{name}" in tensors:
                in_input_order(param, tensors[f"d{name}"]).numpy()[...] = gradient
