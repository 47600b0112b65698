from collections.abc import Iterator, Mapping

import numpy as np

from ....handle.tensor import Array
from ....opr.attention.layer import MultiHeadAttnForward, in_input_order, split_reserve
from ....opr.attention.layer_param import MultiHeadAttnParam
from ....opr.basic.random_state import recorded_state
from ....opr.core.algorithm import Args, Tensors, register_algorithm
from ...toolkit.dropout import apply_dropout
from ...toolkit.naive import NAIVE_PRIORITY, NaiveAlgorithm, real_values
from ..reference import SequenceAttention, SequenceRules
from .parts import core_param, layer_inputs, layer_weights, mask_arguments, output_dropout


class LayerInFloat64:
    """What both passes compute. Padding, which may hold NaN, is zero in `inputs`."""

    def __init__(self, param: MultiHeadAttnParam, tensors: Tensors) -> None:
        self._param, self._masks = param, mask_arguments(param, tensors)
        self._rng_state = recorded_state(tensors.get("mask_reservespace"))
        pieces = layer_weights(param, tensors.get("qkvo_weight_bias"))
        self.weights = {name: real_values(piece) for name, piece in pieces.items()}
        self.inputs = {
            part: self.without_padding(part, real_values(x)) for part, x in layer_inputs(param, tensors).items()
        }

    def lengths(self, part: str, x: Array) -> Array:
        given = self._masks.get("seqlens_q" if part == "q" else "seqlens_k")
        return given.numpy() if given else np.full(len(x), x.shape[1])

    def without_padding(self, part: str, x: Array) -> Array:
        return np.where(np.arange(x.shape[1])[:, None] < self.lengths(part, x)[:, None, None], x, 0)

    def project(self, part: str, x: Array) -> Array:
        return x @ self.weights[f"W{part}"] + self.weights.get(f"b{part}", 0) if f"W{part}" in self.weights else x

    def drop_output(self, x: Array) -> Array:
        return apply_dropout(output_dropout(self._param, len(x)), self._rng_state, x)

    def project_inputs(self, biases: Mapping[str, Array]) -> dict[str, Array]:
        """Q, K and V. `biases` has the appended position of "k" and of "v", if there is one."""
        projected = {part: self.project(part, x) for part, x in self.inputs.items()}
        for part in "kv":
            zeros = np.zeros((len(projected[part]), 1, self._param.width(part)))
            appended = ([zeros + biases[part]] if biases else []) + [zeros] * self._param.add_zero_attn
            projected[part] = np.concatenate([projected[part], *appended], axis=1)
        return projected

    def each_sequence(self, projected: Mapping[str, Array]) -> Iterator[SequenceAttention]:
        param = self._param
        queries, keys = (self.lengths(part, self.inputs[part]) for part in "qk")
        for item in range(len(queries)):
            rules = SequenceRules(
                param=core_param(param),
                tensors=self._masks,
                scale=param.sm_scaler,
                sequence=item,
                queries=int(queries[item]),
                keys=int(keys[item]),
                rng_state=self._rng_state,
                appended_keys=param.appended_keys,
            )
            yield SequenceAttention(rules, *(self.split_heads(part, projected[part][item]) for part in "qkv"))

    def split_heads(self, part: str, x: Array) -> Array:
        """[length, width] as [heads, length, head_size]."""
        (length, width), size = x.shape, self._param.head_size(part)
        heads = x.reshape(length, width // size, size).swapaxes(0, 1)
        return np.broadcast_to(heads, (self._param.num_heads, length, size))


@register_algorithm(MultiHeadAttnForward, device="cpu", priority=NAIVE_PRIORITY)
class NaiveLayer(NaiveAlgorithm[MultiHeadAttnParam]):
    def compute(self, args: Args[MultiHeadAttnParam], tensors: Tensors) -> None:
        param = args.param
        layer, heads, (batch, length, _) = LayerInFloat64(param, tensors), param.num_heads, tensors["queries"].shape
        saved = layer.project_inputs({part: real_values(tensors[f"bias_{part}"]) for part in "kv" if param.has_bias_kv})
        context, lse = np.empty((batch, length, heads, param.head_size("v"))), np.empty((batch, heads, length))
        for item, attention in enumerate(layer.each_sequence(saved)):
            for rows, weighting in attention.chunks():
                context[item, rows], lse[item, :, rows] = (
                    (weighting.weights @ attention.v).swapaxes(0, 1),
                    weighting.lse,
                )
                if "attn_weight" in tensors:
                    tensors["attn_weight"].numpy()[item * heads : (item + 1) * heads, rows] = weighting.weights
        saved |= {"context": context.reshape(batch, length, param.input_width("o")), "lse": lse}

        out = layer.drop_output(layer.project("o", saved["context"])) + (layer.inputs["q"] if param.reslink else 0)
        in_input_order(param, tensors["out"]).numpy()[...] = layer.without_padding("q", out)
        reserve = split_reserve(param, tensors) if "othr_reservespace" in tensors else {}
        for name in reserve.keys() & saved.keys():
            reserve[name].numpy()[...] = saved[name]
