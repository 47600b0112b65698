"""The layer's Param and tensors as those of the operators that it is made of, for both passes."""

from ....handle.tensor import Tensor
from ....opr.attention.forward import FusedAttnParam
from ....opr.attention.layer import INPUT_OF, in_input_order, split_cudnn_mask, with_keys_and_values
from ....opr.attention.layer_param import AttnMaskType, MultiHeadAttnParam
from ....opr.attention.scores import Alignment
from ....opr.attention.sequence_copy import SequenceGather
from ....opr.basic.dropout import DropoutParam
from ....opr.basic.elementwise import Relayout
from ....opr.basic.random_state import RNG_STATE
from ....opr.core.algorithm import Availability, Tensors, Unavailable
from ....opr.core.composed import Recipe
from ..forward.cudnn_graph import OWN_DROPOUT
from ..unfused import with_channel


def core_param(param: MultiHeadAttnParam) -> FusedAttnParam:
    return FusedAttnParam(
        scale=param.sm_scaler,
        causal=param.attn_mask_type is AttnMaskType.DEFAULT_MASK,
        alignment=Alignment.TOP_LEFT,
        dropout_prob=param.attn_prob if param.training else 0,
    )


def output_dropout(param: MultiHeadAttnParam, batch: int) -> DropoutParam:
    """Its planes follow those of the attention weights, so that the two masks are independent."""
    return DropoutParam(param.out_prob if param.training else 0, first_plane=batch * param.num_heads)


def fits_fused_attention(param: MultiHeadAttnParam) -> Availability:
    if param.appended_keys and param.attn_mask_type in (AttnMaskType.DEFAULT_MASK, AttnMaskType.CUDNN_STYLE_MASK):
        return Unavailable(f"it cannot exempt bias_k or add_zero_attn from {param.attn_mask_type.name}")
    return True


def fits_cudnn(param: MultiHeadAttnParam) -> Availability:
    if core_param(param).has_dropout:
        return OWN_DROPOUT
    if param.attn_mask_type in (AttnMaskType.USER_DEFINED_MASK, AttnMaskType.CUDNN_STYLE_MASK):
        return Unavailable(f"attn_mask_type is {param.attn_mask_type.name}; it takes NO_MASK and DEFAULT_MASK")
    return True


def layer_inputs(param: MultiHeadAttnParam, tensors: Tensors) -> dict[str, Tensor]:
    """The data as "q", "k" and "v", with the strides that it has in memory."""
    complete = with_keys_and_values(tensors)
    return {part: in_input_order(param, complete[name]) for part, name in INPUT_OF.items()}


def layer_weights(param: MultiHeadAttnParam, packed: Tensor | None) -> dict[str, Tensor]:
    return param.split_weights(packed) if packed else {}


def mask_arguments(param: MultiHeadAttnParam, tensors: Tensors) -> dict[str, Tensor]:
    """`attn_mask` as inputs of FusedAttnForward."""
    batch, length, _ = tensors["queries"].shape
    if param.attn_mask_type is AttnMaskType.CUDNN_STYLE_MASK:
        return split_cudnn_mask(tensors["attn_mask"], batch, length)._asdict()
    if param.attn_mask_type is not AttnMaskType.USER_DEFINED_MASK:
        return {}
    mask = tensors["attn_mask"]
    return {"bias": mask if mask.ndim == 2 else mask.reshape(batch, param.num_heads, *mask.shape[1:])}


def split_heads(param: MultiHeadAttnParam, part: str, tensor: Tensor) -> Tensor:
    """(N, length, width) as [N, length, heads, head_size]."""
    batch, length, width = tensor.shape
    size = param.head_size(part)
    return tensor.reshape(batch, length, width // size, size).broadcast_to((batch, length, param.num_heads, size))


def random_arguments(tensors: Tensors) -> dict[str, Tensor]:
    """For a part with dropout, which shares the layer's record of the seed and offset."""
    reserve = tensors["mask_reservespace"]
    return {"rng_state": reserve.view(RNG_STATE), "reservespace": reserve}


def core_arguments(param: MultiHeadAttnParam, given: Tensors, kept: Tensors) -> dict[str, Tensor]:
    """The arguments of FusedAttnForward. `kept` has the pieces of the reserve space."""
    core = mask_arguments(param, given)
    core |= {part: split_heads(param, part, kept.get(part, x)) for part, x in layer_inputs(param, given).items()}
    core["out"] = kept["context"].reshape(*core["q"].shape[:3], param.head_size("v"))
    if "lse" in kept:
        core["lse"] = kept["lse"]
    return core | (random_arguments(given) if core_param(param).has_dropout else {})


def projects_jointly(param: MultiHeadAttnParam, given: Tensors, kept: Tensors) -> bool:
    """Whether one product can make Q, K and V."""
    biases = {param.qbias, param.kbias, param.vbias}
    is_whole = all(map(param.projection_size, "qkv")) and len(biases) == 1 and not param.appended_keys
    return "keys" not in given and "qkv" in kept and is_whole


def joint_weights(param: MultiHeadAttnParam, packed: Tensor) -> tuple[Tensor, Tensor | None]:
    """Views of Wq, Wk and Wv as [3, input, output], and of their biases end to end."""
    flat, width = packed.reshape(packed.layout.size), param.qproj_size
    matrices = flat[: 3 * param.embedding_size * width].reshape(3, param.embedding_size, width)
    first_bias = flat.shape[0] - 3 * width - param.obias * param.oproj_size
    return matrices, flat[first_bias : first_bias + 3 * width] if param.qbias else None


def by_part(qkv: Tensor) -> Tensor:
    """(N, length, 3 * width) as [3, N * length, width]."""
    batch, length, columns = qkv.shape
    return qkv.reshape(batch * length, 3, columns // 3).permute(1, 0, 2)


def side_by_side(recipe: Recipe, matrices: Tensor) -> Tensor:
    """A copy of [3, input, output] as [input, 3 * output]."""
    count, rows, columns = matrices.shape
    joined = recipe.scratch((rows, count, columns), matrices.dtype)
    recipe.call("copy", Relayout, src=matrices.permute(1, 0, 2), dst=joined)
    return joined.reshape(rows, count * columns)


def clear_padding(recipe: Recipe, source: Tensor, lengths: Tensor, target: Tensor) -> None:
    recipe.call("clear_padding", SequenceGather, src=with_channel(source), seqlens=lengths, dst=with_channel(target))
