"""The layer around an attention core: projections, appended keys, masks, the residual and the reserve space."""

from abc import abstractmethod
from typing import cast

from ....handle.tensor import Tensor
from ....opr.attention.layer import in_input_order, saved_layouts, split_reserve, with_parts_of_qkv
from ....opr.attention.layer_param import MultiHeadAttnParam
from ....opr.basic.dropout import DropoutForward
from ....opr.basic.elementwise import Add, Fill, Relayout
from ....opr.basic.matrix_mul import MatrixMul
from ....opr.core.algorithm import Args, Tensors
from ....opr.core.composed import ComposedAlgorithm, Recipe
from . import parts


class LayerAlgorithm(ComposedAlgorithm[MultiHeadAttnParam]):
    """A subclass supplies the attention itself."""

    traceable = True

    @abstractmethod
    def attend(self, args: Args[MultiHeadAttnParam], recipe: Recipe, tensors: Tensors) -> None:
        """Record attention on tensors named as FusedAttnForward's, and "weights" if those are wanted."""

    def compose(self, args: Args[MultiHeadAttnParam], recipe: Recipe) -> None:
        param, given = args.param, recipe.arguments
        weights, inputs = parts.layer_weights(param, given.get("qkvo_weight_bias")), parts.layer_inputs(param, given)
        if "othr_reservespace" in given:
            kept = split_reserve(param, given)
        else:
            needed = {name: layout for name, layout in saved_layouts(param, args.layouts).items() if name != "lse"}
            kept = with_parts_of_qkv({name: recipe.scratch(each.shape, each.dtype) for name, each in needed.items()})

        batch, length, width = inputs["q"].shape
        if parts.projects_jointly(param, given, kept) and inputs["q"].layout.try_reshape(batch * length, width):
            matrices, bias = parts.joint_weights(param, given["qkvo_weight_bias"])
            source, target = inputs["q"].reshape(batch * length, width), parts.by_part(kept["qkv"])
            biases = bias and bias.reshape(3, 1, param.qproj_size)
            recipe.call("project_qkv", MatrixMul, a=source, b=matrices, bias=biases, c=target)
        else:
            for part in (part for part in inputs if part in kept):
                _project(recipe, param, part, inputs[part], weights, kept[part])
        core = parts.core_arguments(param, given, kept)
        if returned := given.get("attn_weight"):
            core["weights"] = returned.reshape(inputs["q"].shape[0], param.num_heads, *returned.shape[1:])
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
    dropout = parts.output_dropout(param, context.shape[0])

    def project(source: Tensor, target: Tensor) -> None:
        recipe.call("project_o", MatrixMul, a=source, b=weights["Wo"], bias=weights.get("bo"), c=target)

    def drop(source: Tensor, target: Tensor) -> None:
        recipe.call(
            "dropout", DropoutForward, dropout, src=source, **parts.random_arguments(recipe.arguments), dst=target
        )

    def add_queries(source: Tensor, target: Tensor) -> None:
        recipe.call("residual", Add, a=source, b=in_input_order(param, recipe.arguments["queries"]), dst=target)

    def clear_padding(source: Tensor, target: Tensor) -> None:
        parts.clear_padding(recipe, source, cast(Tensor, lengths), target)

    def copy(source: Tensor, target: Tensor) -> None:
        recipe.call("copy", Relayout, src=source, dst=target)

    wanted = (
        (project, "Wo" in weights),
        (drop, dropout.has_dropout),
        (add_queries, param.reslink),
        (clear_padding, lengths is not None),
    )
    steps = [step for step, is_wanted in wanted if is_wanted] or [copy]
    out, source = in_input_order(param, recipe.arguments["out"]), context
    for step in steps:
        target = out if step is steps[-1] else recipe.scratch(out.shape, out.dtype)
        step(source, target)
        source = target
