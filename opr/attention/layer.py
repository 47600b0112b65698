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
"""Maps `"q"`, `"k"` and `"v"` to the inputs of `MultiHeadAttnForward` that they are projected from."""
T = TypeVar("T")


def with_keys_and_values(arguments: Mapping[str, T]) -> dict[str, T]:
    """The layer's arguments, with `queries` standing for absent `keys` and `values`, as in self-attention."""
    return {"keys": arguments["queries"], "values": arguments["queries"], **arguments}


class CudnnStyleMask(NamedTuple):
    key_windows: Tensor
    seqlens_q: Tensor
    seqlens_k: Tensor


def split_cudnn_mask(mask: Tensor, batch: int, length: int) -> CudnnStyleMask:
    """Views of the parts of a `CUDNN_STYLE_MASK` for `length` queries, named as `FusedAttnForward`'s inputs.

    They are `key_windows`, `[2, length]`, then `seqlens_q` and `seqlens_k`, each `[batch]`.
    """
    lengths = mask[2 * length :]
    return CudnnStyleMask(mask[: 2 * length].reshape(2, length), lengths[:batch], lengths[batch:])


def _time_major(layout: TensorLayout) -> TensorLayout:
    batch, _, width = layout.shape
    return TensorLayout(layout.shape, layout.dtype, (width, batch * width, 1), layout.alignment)


def in_input_order(param: MultiHeadAttnParam, tensor: Tensor) -> Tensor:
    """A view of one of the layer's `[batch, length, width]` tensors whose strides tell its true order in memory.

    It differs from `tensor` only if that is contiguous and `input_order` is time-major.
    """
    relabelled = param.is_time_major and tensor.layout.is_contiguous()
    return replace(tensor, layout=_time_major(tensor.layout)) if relabelled else tensor


def is_relabelled(param: MultiHeadAttnParam, queries: Tensor) -> bool:
    """Whether `queries`, and so `out` and its gradient, look contiguous but hold `[length, batch, width]`."""
    return param.is_time_major and queries.layout.is_contiguous()


def ordered_like(param: MultiHeadAttnParam, source: TensorLayout, width: int) -> TensorLayout:
    """A new (N, length, width) tensor whose strides tell its time-major order if those of `source` do."""
    layout = TensorLayout((*source.shape[:2], width), source.dtype)
    return _time_major(layout) if param.is_time_major and not source.is_contiguous() else layout


def saved_layouts(param: MultiHeadAttnParam, layouts: Layouts) -> dict[str, TensorLayout]:
    """The layouts of what the layer keeps for its backward pass, in their order in `othr_reservespace`.

    They are `"q"`, `"k"` and `"v"` where those differ from the inputs, the heads' output `"context"`, and `"lse"`.
    Three projections of one shape lie side by side as `"qkv"`.
    """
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
    """Views of the pieces of `othr_reservespace`, by the names of `saved_layouts` and `with_parts_of_qkv`."""
    saved = saved_layouts(param, layouts_of(tensors))
    offsets, _ = place_in_order(saved)
    reserve = tensors["othr_reservespace"]
    return with_parts_of_qkv({name: reserve.view(layout, offsets[name]) for name, layout in saved.items()})


def with_parts_of_qkv(pieces: Tensors) -> dict[str, Tensor]:
    """A copy of `pieces` that also has the views `"q"`, `"k"` and `"v"` of `"qkv"`, if that is among them."""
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
    """A whole multi-head attention layer, with MegDNN's arguments.

    It projects queries, keys and values, attends with each head, and projects the result. The data has one dtype:
    float32, float16 or bfloat16. `L` and `S` are the lengths of the queries and keys, and `S'` is `S` plus the appended
    keys: one for `bias_k`, then one for `add_zero_attn`.

    Inputs, in positional order; all after `queries` are optional:

    - `queries`: `[batch, L, embedding_size]`.
    - `keys`, `values`: `[batch, S, k_size]` and `[batch, S, v_size]`. Leave both out for self-attention.
    - `qkvo_weight_bias`: `param.weight_count()` elements: Wq, Wk, Wv, Wo, bq, bk, bv and bo in that order, less those
      that the Param turns off. A matrix is row-major `[input, output]`, the transpose of a `torch.nn.Linear` weight.
      `param.weight_shapes()` lists the pieces.
    - `attn_mask`: its shape and dtype depend on the `AttnMaskType`.
    - `bias_k`, `bias_v`: `[1, 1, width after projection]`, a key and a value that are appended to each sequence.
    - `rng_state` (by keyword only): int64 `[2]`, the seed and offset of dropout.

    Outputs:

    - `out`: `[batch, L, oproj_size]`, or the heads side by side if `oproj_size` is 0.
    - `attn_weight`: `[batch * num_heads, L, S']`, the weights after dropout. It is produced only with `need_weights`.
    - `mask_reservespace`: uint8 `[16]` with dropout, else empty.
    - `othr_reservespace`: a vector of what `MultiHeadAttnBackward` needs, which is empty without `training`.

    Parameters of `create_operator`:

    - `num_heads=1`.
    - `embedding_size`, `k_size`, `v_size`: the inputs' widths. All three must be set.
    - `qproj_size=0`, `kproj_size=0`, `vproj_size=0`, `oproj_size=0`: the projected widths, over all heads. With 0 there
      is no projection, and every head sees the whole input.
    - `qbias=False`, `kbias=False`, `vbias=False`, `obias=False`: whether that projection has a bias.
    - `sm_scaler=1.0`: multiplies the scores. There is no implicit `1 / sqrt(head_size)`.
    - `input_order=0`: 0 to 2 are batch-major. With 3 to 5, a contiguous input or output of the shape
      `[batch, length, width]` holds `[length, batch, width]` in memory.
    - `attn_mask_type="NO_MASK"`: an `AttnMaskType`.
    - `tensor_combination_type="NONE"`: a `TensorCombinationType`, which declares `attn_mask`, `bias_k` and `bias_v`.
    - `add_zero_attn=False`: appends a key and a value of zeros.
    - `need_weights=False`: produces `attn_weight`.
    - `reslink=False`: adds `queries` to the output, as a residual connection.
    - `training=True`: fills the reserve spaces, and turns dropout on.
    - `attn_prob=0.0`, `out_prob=0.0`, `seed=0`: dropout of the weights, and of the output before `reslink`.

    Raises:
        ArgumentError: The params contradict one another, or the inputs' shapes or presence do not match them.
        ArgumentTypeError: An argument is missing or unknown, or has the wrong dtype.
    """

    aliases = ("MultiHeadAttn",)
    Param = MultiHeadAttnParam
    inputs = ("queries", "keys", "values", "qkvo_weight_bias", "attn_mask", "bias_k", "bias_v")
    outputs = ("out", "attn_weight", "mask_reservespace", "othr_reservespace")
    keyword_inputs = ("rng_state",)
    optional = inputs[1:]
    reserves = outputs[2:]
    state_output = "mask_reservespace"

    def get_mask_reservespace_in_bytes(self, /, *positional: object, **keywords: object) -> int:
        """The size of `mask_reservespace` for a call with these arguments, which may be layouts or tensors."""
        return self.get_reservespace(*positional, **keywords)["mask_reservespace"]

    def get_othr_reservespace_in_bytes(self, /, *positional: object, **keywords: object) -> int:
        """The size of `othr_reservespace` for a call with these arguments, which may be layouts or tensors."""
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
