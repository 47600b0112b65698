"""The layer's backward pass around that of an attention core."""

from abc import abstractmethod

from ....handle.tensor import Tensor
from ....opr.attention.layer import INPUT_OF, in_input_order, is_relabelled, split_reserve
from ....opr.attention.layer_param import MultiHeadAttnParam
from ....opr.basic.dropout import DropoutBackward
from ....opr.basic.elementwise import Add, Fill, Relayout
from ....opr.basic.matrix_mul import MatrixMul, transposed
from ....opr.basic.reduce import ReduceSum
from ....opr.core.algorithm import Args, Tensors
from ....opr.core.composed import ComposedAlgorithm, Recipe
from ..layer import parts


class LayerBackwardAlgorithm(ComposedAlgorithm[MultiHeadAttnParam]):
    """A subclass supplies the gradients of the attention itself."""

    traceable = True

    @abstractmethod
    def attend(self, args: Args[MultiHeadAttnParam], recipe: Recipe, tensors: Tensors) -> None:
        """Record them on tensors named as FusedAttnBackward's."""

    def compose(self, args: Args[MultiHeadAttnParam], recipe: Recipe) -> None:
        if "othr_reservespace" not in args.layouts:  # there is no query, so nothing was kept
            for name in args.written:
                recipe.call("clear", Fill, dst=recipe.arguments[name])
            return
        layer = _LayerGradients(recipe, args.param)
        layer.record_output()
        self.attend(args, recipe, layer.core)
        layer.record_inputs()


class _LayerGradients:
    def __init__(self, recipe: Recipe, param: MultiHeadAttnParam) -> None:
        given = recipe.arguments
        self._recipe, self._param, self._given, self._dtype = recipe, param, given, given["queries"].dtype
        self._kept, self._inputs = split_reserve(param, given), parts.layer_inputs(param, given)
        self._weights = parts.layer_weights(param, given.get("qkvo_weight_bias"))
        self._dweights = parts.layer_weights(param, given.get("dqkvo_weight_bias"))
        self.core = parts.core_arguments(param, given, self._kept)
        self._diff = self._as_rows(self._in_order_of_queries(given["diff"]), self.core.get("seqlens_q"))
        # With lengths, a row of the one input may be padding as a key and not as a query.
        self._is_joint = parts.projects_jointly(param, given, self._kept) and "seqlens_q" not in self.core
        if self._is_joint:
            self._dqkv = self._like(self._kept["qkv"])
            by_part = self._dqkv.reshape(*self._dqkv.shape[:2], 3, *self.core["q"].shape[2:])
            self.core |= {f"d{part}": by_part[:, :, index] for index, part in enumerate("qkv")}
        else:
            self.core |= {f"d{part}": self._like(self.core[part]) for part in "qkv"}

    def record_output(self) -> None:
        """From `diff` back to the context."""
        gradient, context = self._diff, self._kept["context"]
        dropout = parts.output_dropout(self._param, context.shape[0])
        if dropout.has_dropout:
            gradient, reserve = self._like(gradient), self._given["mask_reservespace"]
            self._recipe.call("dropout", DropoutBackward, dropout, diff=self._diff, reservespace=reserve, grad=gradient)
        dcontext = gradient
        if "Wo" in self._weights:
            dcontext = self._like(context)
            self._recipe.call("dcontext", MatrixMul, a=gradient, b=transposed(self._weights["Wo"]), c=dcontext)
        if "Wo" in self._dweights:
            self._record_weights("o", context, gradient)
        self.core["diff"] = dcontext.reshape(*self.core["out"].shape)

    def record_inputs(self) -> None:
        """From the heads' gradients back to the inputs and the weights."""
        wanted = {part: self._given.get(f"d{name}") for part, name in INPUT_OF.items()}
        targets = {part: in_input_order(self._param, tensor) for part, tensor in wanted.items() if tensor}
        addends = [self._diff] if self._param.reslink else []
        if self._is_joint:
            self._record_joint(targets.get("q"))
        else:
            if "keys" not in self._given and "q" in targets:
                targets |= {part: self._like(self._inputs[part]) for part in "kv"}
                addends += [targets["k"], targets["v"]]
            for part in "qkv":
                self._record_part(part, targets.get(part))
        for addend in addends if "q" in targets else ():
            self._recipe.call("add", Add, a=targets["q"], b=addend, dst=targets["q"])

    def _record_joint(self, target: Tensor | None) -> None:
        recipe, param, gradient = self._recipe, self._param, _flat(self._dqkv)
        if target:
            matrices, _ = parts.joint_weights(param, self._given["qkvo_weight_bias"])
            recipe.call(
                "dinput_qkv", MatrixMul, a=self._dqkv, b=transposed(parts.side_by_side(recipe, matrices)), c=target
            )
        if self._dweights:
            dmatrices, dbias = parts.joint_weights(param, self._given["dqkvo_weight_bias"])
            source = _flat(self._as_rows(self._inputs["q"], None))
            recipe.call("dweight_qkv", MatrixMul, a=transposed(source), b=parts.by_part(self._dqkv), c=dmatrices)
            if dbias:
                recipe.call("reduce", ReduceSum, src=gradient, dst=dbias)

    def _record_part(self, part: str, target: Tensor | None) -> None:
        recipe, by_head, source = self._recipe, self.core[f"d{part}"], self._inputs[part]
        batch, length, heads, size = by_head.shape
        if not self._param.projection_size(part) and heads > 1:  # every head read the whole input
            by_head, each = recipe.scratch((batch, length, 1, size), self._dtype), by_head
            recipe.call("reduce", ReduceSum, src=each, dst=by_head)
        whole = by_head.reshape(batch, length, self._param.width(part))
        gradient, appended = whole[:, : source.shape[1]], whole[:, source.shape[1] :]
        if dbias := self._given.get(f"dbias_{part}"):
            recipe.call("reduce", ReduceSum, src=appended[:, :1], dst=dbias)
        if f"W{part}" in self._dweights:
            lengths = self.core.get("seqlens_q" if part == "q" else "seqlens_k")
            self._record_weights(part, self._as_rows(source, lengths), self._as_rows(gradient, None))
        if target and f"W{part}" in self._weights:
            recipe.call(f"dinput_{part}", MatrixMul, a=gradient, b=transposed(self._weights[f"W{part}"]), c=target)
        elif target:
            recipe.call("copy", Relayout, src=gradient, dst=target)

    def _record_weights(self, part: str, source: Tensor, gradient: Tensor) -> None:
        dmatrix, dbias = self._dweights[f"W{part}"], self._dweights.get(f"b{part}")
        self._recipe.call(f"dweight_{part}", MatrixMul, a=transposed(_flat(source)), b=_flat(gradient), c=dmatrix)
        if dbias:
            self._recipe.call("reduce", ReduceSum, src=gradient, dst=dbias)

    def _in_order_of_queries(self, diff: Tensor) -> Tensor:
        if not is_relabelled(self._param, self._given["queries"]):
            return diff
        if not diff.layout.is_contiguous():
            diff, strided = self._like(diff), diff
            self._recipe.call("copy", Relayout, src=strided, dst=diff)
        return in_input_order(self._param, diff)

    def _as_rows(self, tensor: Tensor, lengths: Tensor | None) -> Tensor:
        """(N, length, width) as one matrix with dense rows, and with zeros for padding, which may hold NaN."""
        batch, length, width = tensor.shape
        matrix = tensor.layout.try_reshape(batch * length, width)
        if lengths is None and matrix and matrix.strides[1] == 1 and matrix.strides[0] >= width:
            return tensor
        copy = self._like(tensor)
        if lengths is None:
            self._recipe.call("copy", Relayout, src=tensor, dst=copy)
        else:
            parts.clear_padding(self._recipe, tensor, lengths, copy)
        return copy

    def _like(self, tensor: Tensor) -> Tensor:
        return self._recipe.scratch(tensor.shape, self._dtype)


def _flat(tensor: Tensor) -> Tensor:
    batch, length, width = tensor.shape
    return tensor.reshape(batch * length, width)
