"""The layer around an attention core: projections, appended keys, masks, the residual and the reserve space."""

from abc import abstractmethod

from ...handle.tensor import Tensor
from ...opr.algorithm import Args, Availability, Tensors
from ...opr.composed import ComposedAlgorithm, Recipe
from ...opr.elementwise import Add, Fill, Relayout
from ...opr.fused_attn import FusedAttnParam
from ...opr.matrix_mul import MatrixMul
from ...opr.multi_head_attn import INPUT_OF, in_input_order, saved_layouts, split_cudnn_mask, split_reserve
from ...opr.multi_head_attn_param import AttnMaskType, MultiHeadAttnParam
from ...opr.scores import Alignment
from ...opr.sequence_copy import SequenceGather
from ..common.dropout import NO_DROPOUT


def core_param(param: MultiHeadAttnParam) -> FusedAttnParam:
    causal = param.attn_mask_type is AttnMaskType.DEFAULT_MASK
    return FusedAttnParam(scale=param.sm_scaler, causal=causal, alignment=Alignment.TOP_LEFT)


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


class LayerAlgorithm(ComposedAlgorithm[MultiHeadAttnParam]):
    """A subclass supplies the attention itself."""

    def is_available(self, args: Args[MultiHeadAttnParam]) -> Availability:
        return NO_DROPOUT if args.param.has_dropout else True

    @abstractmethod
    def attend(self, args: Args[MultiHeadAttnParam], recipe: Recipe, tensors: Tensors) -> None:
        """Record attention on tensors named as FusedAttnForward's, and "weights" if those are wanted."""

    def compose(self, args: Args[MultiHeadAttnParam], recipe: Recipe) -> None:
        param, given = args.param, recipe.arguments
        weights = param.split_weights(given["qkvo_weight_bias"]) if param.weight_count() else {}
        if "othr_reservespace" in given:
            kept = split_reserve(param, given)
        else:
            needed = {name: layout for name, layout in saved_layouts(param, args.layouts).items() if name != "lse"}
            kept = {name: recipe.scratch(layout.shape, layout.dtype) for name, layout in needed.items()}

        core = mask_arguments(param, given)
        for part, name in INPUT_OF.items():
            source = in_input_order(param, given[name])
            if part in kept:
                _project(recipe, param, part, source, weights, kept[part])
            core[part] = split_heads(param, part, kept.get(part, source))
        batch, length, _ = given["queries"].shape
        core["out"] = kept["context"].reshape(batch, length, param.num_heads, param.head_size("v"))
        if "lse" in kept:
            core["lse"] = kept["lse"]
        if "attn_weight" in given:
            core["weights"] = given["attn_weight"].reshape(batch, param.num_heads, *given["attn_weight"].shape[1:])
        self.attend(args, recipe, core)
        _write_output(recipe, param, kept["context"], weights, core.get("seqlens_q"))


def _project(
    recipe: Recipe, param: MultiHeadAttnParam, part: str, source: Tensor, weights: Tensors, target: Tensor
) -> None:
    """Fill `target` with the projected input, followed by the appended positions."""
    own, appended = target[:, : source.shape[1]], target[:, source.shape[1] :]
    if f"W{part}" in weights:
        recipe.call(f"project_{part}", MatrixMul, a=source, b=weights[f"W{part}"], bias=weights.get(f"b{part}"), c=own)
    else:
        recipe.call("copy", Relayout, src=source, dst=own)
    if bias := recipe.arguments.get(f"bias_{part}"):
        recipe.call("copy", Relayout, src=bias.broadcast_to(appended[:, :1].shape), dst=appended[:, :1])
    if param.add_zero_attn and part != "q":
        recipe.call("zero_key", Fill, dst=appended[:, -1])


def _write_output(
    recipe: Recipe, param: MultiHeadAttnParam, context: Tensor, weights: Tensors, lengths: Tensor | None
) -> None:
    """Each step reads the one before, and the last writes `out`."""

    def project(source: Tensor, target: Tensor) -> None:
        recipe.call("project_o", MatrixMul, a=source, b=weights["Wo"], bias=weights.get("bo"), c=target)

    def add_queries(source: Tensor, target: Tensor) -> None:
        recipe.call("residual", Add, a=source, b=in_input_order(param, recipe.arguments["queries"]), dst=target)

    def clear_padding(source: Tensor, target: Tensor) -> None:
        src, dst = (tensor.reshape(*tensor.shape, 1) for tensor in (source, target))
        recipe.call("clear_padding", SequenceGather, src=src, seqlens=lengths, dst=dst)

    def copy(source: Tensor, target: Tensor) -> None:
        recipe.call("copy", Relayout, src=source, dst=target)

    wanted = ((project, "Wo" in weights), (add_queries, param.reslink), (clear_padding, lengths is not None))
    steps = [step for step, is_wanted in wanted if is_wanted] or [copy]
    out, source = in_input_order(param, recipe.arguments["out"]), context
    for step in steps:
        target = out if step is steps[-1] else recipe.scratch(out.shape, out.dtype)
        step(source, target)
        source = target
