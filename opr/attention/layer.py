"""MultiHeadAttnForward: the whole attention layer, projections included."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ...handle.dtype import FLOATS, DType, float32, int32
from ...handle.errors import ArgumentError
from ...handle.layout import MAX_ALIGNMENT, TensorLayout, place_in_order, round_up
from ...handle.tensor import Tensor
from ..basic.random_state import RandomOperator, check_rng_state
from ..core.algorithm import Tensors
from ..core.operator import Deduced, register_operator
from ..core.rules import Layouts, layouts_of, require, require_dtype, require_shape
from .layer_param import AttnMaskType, MultiHeadAttnParam
from .sequences import MAX_TOKENS

INPUT_OF = {"q": "queries", "k": "keys", "v": "values"}
T = TypeVar("T")


def with_keys_and_values(arguments: Mapping[str, T]) -> dict[str, T]:
    """Without `keys` and `values` the layer is self-attention: `queries` stands for all three."""
    return {"keys": arguments["queries"], "values": arguments["queries"], **arguments}


class CudnnStyleMask(NamedTuple):
    key_windows: Tensor
    seqlens_q: Tensor
    seqlens_k: Tensor


def split_cudnn_mask(mask: Tensor, batch: int, length: int) -> CudnnStyleMask:
    lengths = mask[2 * length :]
    return CudnnStyleMask(mask[: 2 * length].reshape(2, length), lengths[:batch], lengths[batch:])


def _time_major(layout: TensorLayout) -> TensorLayout:
    batch, _, width = layout.shape
    return TensorLayout(layout.shape, layout.dtype, (width, batch * width, 1), layout.alignment)


def in_input_order(param: MultiHeadAttnParam, tensor: Tensor) -> Tensor:
    """With a time-major `input_order`, a contiguous tensor labelled (N, L, width) holds [L, N, width] in memory."""
    relabelled = param.is_time_major and tensor.layout.is_contiguous()
    return replace(tensor, layout=_time_major(tensor.layout)) if relabelled else tensor


def is_relabelled(param: MultiHeadAttnParam, queries: Tensor) -> bool:
    """Whether `queries`, and so `out` and its gradient, are labelled (N, L, width) and hold [L, N, width]."""
    return param.is_time_major and queries.layout.is_contiguous()


def ordered_like(param: MultiHeadAttnParam, source: TensorLayout, width: int) -> TensorLayout:
    """A new (N, length, width) tensor whose strides tell its time-major order if those of `source` do."""
    layout = TensorLayout((*source.shape[:2], width), source.dtype)
    return _time_major(layout) if param.is_time_major and not source.is_contiguous() else layout


def saved_layouts(param: MultiHeadAttnParam, layouts: Layouts) -> dict[str, TensorLayout]:
    """What training keeps, in the order of `othr_reservespace`: "q", "k" and "v" where they differ from the
    inputs, the heads' "context", and "lse". Three projections of one shape lie side by side as "qkv"."""
    layouts = with_keys_and_values(layouts)
    (batch, length, _), dtype = layouts["queries"].shape, layouts["queries"].dtype
    saved = {}
    for part, name in INPUT_OF.items():
        appended = 0 if part == "q" else param.appended_keys
        if param.projection_size(part) or appended:
            saved[part] = TensorLayout((batch, layouts[name].shape[1] + appended, param.width(part)), dtype)
    if len(saved) == 3 and len(set(saved.values())) == 1:
        saved = {"qkv": TensorLayout((batch, length, 3 * param.width("q")), dtype)}
    saved["context"] = TensorLayout((batch, length, param.input_width("o")), dtype)
    saved["lse"] = TensorLayout((batch, param.num_heads, length), float32)
    return saved


def split_reserve(param: MultiHeadAttnParam, tensors: Tensors) -> dict[str, Tensor]:
    """Views of the pieces of `othr_reservespace`."""
    saved = saved_layouts(param, layouts_of(tensors))
    offsets, _ = place_in_order(saved)
    reserve = tensors["othr_reservespace"]
    return with_parts_of_qkv({name: reserve.view(layout, offsets[name]) for name, layout in saved.items()})


def with_parts_of_qkv(pieces: Tensors) -> dict[str, Tensor]:
    if "qkv" not in pieces:
        return dict(pieces)
    width = pieces["qkv"].shape[2] // 3
    return {**pieces, **{part: pieces["qkv"][..., i * width : (i + 1) * width] for i, part in enumerate("qkv")}}


def deduce_results(param: MultiHeadAttnParam, layouts: Layouts) -> Deduced:
    """Check the inputs that both passes take, and give the forward pass's outputs."""
    param.check_consistent()
    for name, other in (("keys", "values"), ("values", "keys")):
        require(name in layouts or other not in layouts, layouts, name, f"give it with {other}, or leave out both")
    layouts, queries = with_keys_and_values(layouts), layouts["queries"]
    _check_data(param, layouts)
    _check_weights(param, layouts)
    batch, length, _ = queries.shape
    weights = TensorLayout(
        (batch * param.num_heads, length, layouts["keys"].shape[1] + param.appended_keys), queries.dtype
    )
    _check_mask(param, layouts, weights)
    _, saved_end = place_in_order(saved_layouts(param, layouts) if param.training else {})
    saved_bytes = round_up(saved_end, MAX_ALIGNMENT)
    return {
        "out": ordered_like(param, queries, param.width("o")),
        "attn_weight": weights,
        "mask_reservespace": param.state_reserve,
        "othr_reservespace": TensorLayout((saved_bytes // queries.dtype.itemsize,), queries.dtype),
    }


@register_operator
class MultiHeadAttnForward(RandomOperator[MultiHeadAttnParam]):
    """Projects queries, keys and values, attends with each head, and projects the result."""

    aliases = ("MultiHeadAttn",)
    Param = MultiHeadAttnParam
    inputs = ("queries", "keys", "values", "qkvo_weight_bias", "attn_mask", "bias_k", "bias_v")
    outputs = ("out", "attn_weight", "mask_reservespace", "othr_reservespace")
    keyword_inputs = ("rng_state",)
    optional = inputs[1:]
    reserves = outputs[2:]
    state_output = "mask_reservespace"

    def get_mask_reservespace_in_bytes(self, /, *positional: object, **keywords: object) -> int:
        return self.get_reservespace(*positional, **keywords)["mask_reservespace"]

    def get_othr_reservespace_in_bytes(self, /, *positional: object, **keywords: object) -> int:
        return self.get_reservespace(*positional, **keywords)["othr_reservespace"]

    @classmethod
    def deduce(cls, param: MultiHeadAttnParam, layouts: Layouts, output_dtypes: Mapping[str, DType]) -> Deduced:
        produced = deduce_results(param, layouts)
        _check_appended(param, layouts)
        check_rng_state(layouts)
        return produced | ({} if param.need_weights else {"attn_weight": None})

    @classmethod
    def sample_values(cls, param: MultiHeadAttnParam, layouts: Layouts) -> Mapping[str, Any]:
        (batch, length, _), keys = layouts["queries"].shape, with_keys_and_values(layouts)["keys"].shape[1]
        # Larger weights would make a softmax so sharp that rounding decides it.
        scale = max(param.embedding_size, param.k_size) ** -0.5
        values: dict[str, Any] = {"qkvo_weight_bias": lambda normal: scale * normal}
        values["queries"] = lambda normal: normal / max(abs(param.sm_scaler) * param.head_size("q") ** 0.5, 1)
        if param.attn_mask_type is AttnMaskType.CUDNN_STYLE_MASK:
            values["attn_mask"] = np.repeat([0, keys, length, keys], [length, length, batch, batch])
        return values

    @classmethod
    def check_values(cls, param: MultiHeadAttnParam, tensors: Tensors) -> None:
        if param.attn_mask_type is not AttnMaskType.CUDNN_STYLE_MASK:
            return
        tensors = with_keys_and_values(tensors)
        mask = split_cudnn_mask(tensors["attn_mask"], *tensors["queries"].shape[:2])
        for label, lengths, name in (("q_len", mask.seqlens_q, "queries"), ("k_len", mask.seqlens_k, "keys")):
            for item, length in enumerate(lengths.numpy()):
                if not 0 <= length <= tensors[name].shape[1]:
                    bound = tensors[name].shape[1]
                    raise ArgumentError(f"attn_mask has {label}[{item}] = {length}; it must be from 0 to {bound}")


def _check_data(param: MultiHeadAttnParam, layouts: Layouts) -> None:
    queries = layouts["queries"]
    require_dtype(layouts, "queries", *FLOATS)
    require_dtype(layouts, "keys values qkvo_weight_bias bias_k bias_v", queries.dtype)
    for name in INPUT_OF.values():
        require(layouts[name].ndim == 3, layouts, name, "it must be (batch, length, width)")
        require(layouts[name].shape[1] < MAX_TOKENS - 2, layouts, name, f"its length must be under {MAX_TOKENS - 2}")
    (batch, length, _), key_length = queries.shape, layouts["keys"].shape[1]
    require_shape(layouts, "queries", "batch, length, embedding_size", (batch, length, param.embedding_size))
    require_shape(layouts, "keys", "the queries' batch, length, k_size", (batch, key_length, param.k_size))
    require_shape(layouts, "values", "the keys' batch and length, v_size", (batch, key_length, param.v_size))
    for name in (*INPUT_OF.values(), "out", "dqueries", "dkeys", "dvalues") if param.is_time_major else ():
        if (layout := layouts.get(name)) and layout.ndim == 3:
            rule = f"with input_order {param.input_order} it must be contiguous, or a view of [length, batch, width]"
            require(layout.is_contiguous() or layout == _time_major(layout), layouts, name, rule)
    # Else the backward pass could not tell what the axes of `diff` mean.
    if param.is_time_major and (out := layouts.get("out")) and out.size and out.shape[:2] == queries.shape[:2]:
        rule = "it must show its time-major order as queries does: both contiguous, or both views"
        require(out.is_contiguous() == queries.is_contiguous(), layouts, "out", rule)


def _check_weights(param: MultiHeadAttnParam, layouts: Layouts) -> None:
    packed, count = layouts.get("qkvo_weight_bias", TensorLayout((0,), float32)), param.weight_count()
    pieces = ", ".join(f"{name}{list(shape)}" for name, shape in param.weight_shapes().items())
    require(packed.size == count, layouts, "qkvo_weight_bias", f"it must have {count} elements ({pieces})")
    require(packed.try_reshape(count), layouts, "qkvo_weight_bias", "its elements must be evenly spaced")


def _check_appended(param: MultiHeadAttnParam, layouts: Layouts) -> None:
    for part in "kv":
        name, combination = f"bias_{part}", param.tensor_combination_type.name
        rule = f"it goes with tensor_combination_type ONLY_BIASKV or ALL, and that is {combination}"
        require((name in layouts) == param.has_bias_kv, layouts, name, rule)
        require_shape(layouts, name, "one position, after projection", (1, 1, param.width(part)))


def _check_mask(param: MultiHeadAttnParam, layouts: Layouts, weights: TensorLayout) -> None:
    kind, (batch, length, _) = param.attn_mask_type, layouts["queries"].shape
    if kind is AttnMaskType.NO_MASK:
        return
    if kind is not AttnMaskType.DEFAULT_MASK:
        require("attn_mask" in layouts, layouts, "attn_mask", f"{kind.name} needs it")
    if kind is AttnMaskType.CUDNN_STYLE_MASK:
        require_dtype(layouts, "attn_mask", int32)
        require_shape(layouts, "attn_mask", "lo[L], hi[L], q_len[N], k_len[N]", (2 * length + 2 * batch,))
    else:
        require_dtype(layouts, "attn_mask", weights.dtype, float32)
        require_shape(layouts, "attn_mask", "appended keys count too", weights.shape[1:], weights.shape)
