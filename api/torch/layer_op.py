"""`oprkit::multi_head_attention` and its backward op: the layer with MegDNN's packed weights."""

import dataclasses
import json
from typing import Any

import torch
from torch import Tensor

from ..handle.errors import ArgumentTypeError, UnsupportedError
from ..opr.attention.layer import MultiHeadAttnForward
from ..opr.attention.layer_backward import MultiHeadAttnBackward
from ..opr.attention.layer_param import MultiHeadAttnParam
from ..opr.core.operator import Operator
from .common import (
    autocast,
    draw_rng_state,
    empty_of,
    layouts_of_fakes,
    refuse_forward_mode,
    require_one_device,
    run_operator,
)
from .plain_values import require_tensors

_FIELDS = tuple(field.name for field in dataclasses.fields(MultiHeadAttnParam))
_ENUMS = ("attn_mask_type", "tensor_combination_type")
_FORWARD_INPUTS = (*MultiHeadAttnForward.inputs, "rng_state")
_BACKWARD_INPUTS = tuple(name for name in MultiHeadAttnBackward.inputs if name != "attn_weight")


def _define(name: str, operator: type[Operator[Any]], inputs: tuple[str, ...]) -> Any:
    """Its last argument is the Param as JSON."""

    def run(*arguments: Any) -> tuple[Tensor, ...]:
        tensors, like = dict(zip(inputs, arguments[:-1], strict=True)), arguments[0]
        results = run_operator(operator, tensors, json.loads(arguments[-1]))
        return tuple(results[each] if each in results else like.new_empty(0) for each in operator.outputs)

    def fake(*arguments: Any) -> tuple[Tensor, ...]:
        require_one_device(*arguments)
        layouts = layouts_of_fakes(dict(zip(inputs, arguments[:-1], strict=True)))
        present = {each: layout for each, layout in layouts.items() if layout.size or each not in operator.reserves}
        deduced = operator._complete(operator.Param(**json.loads(arguments[-1])), present)
        absent = [each for each in operator.reserves if (layout := deduced.get(each)) and not layout.size]
        return tuple(empty_of(None if each in absent else deduced[each], arguments[0]) for each in operator.outputs)

    tensors = ", ".join(f"Tensor{'?' * (index > 0)} {each}" for index, each in enumerate(inputs))
    schema = f"({tensors}, str param) -> ({', '.join(['Tensor'] * len(operator.outputs))})"
    op = torch.library.custom_op(f"oprkit::{name}", run, mutates_args=(), schema=schema)
    op.register_fake(fake)
    return op


_forward = _define("multi_head_attention", MultiHeadAttnForward, _FORWARD_INPUTS)
_backward = _define("multi_head_attention_backward", MultiHeadAttnBackward, _BACKWARD_INPUTS)


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs[:5], *output[2:])
    ctx.param = inputs[-1]


def _differentiate(ctx: Any, diff: Tensor, *unused: Any) -> tuple[Tensor | None, ...]:
    if ctx.needs_input_grad[4]:
        raise UnsupportedError("attn_mask has no gradient here; oprkit.torch.MultiheadAttention gives it one")
    found = _backward(diff, *ctx.saved_tensors, ctx.param)
    gradients = (*found[:4], None, *found[4:], None, None)
    return tuple(each if is_wanted else None for each, is_wanted in zip(gradients, ctx.needs_input_grad, strict=True))


_forward.register_autograd(_differentiate, setup_context=_keep)


@torch.compiler.assume_constant_result
def _as_text(records: bool, *values: object) -> str:
    """To give gradients the layer must run as in training, so it then turns dropout off by itself."""
    fields = dict(zip(_FIELDS, values, strict=True))
    without_dropout = (
        {"training": True, "attn_prob": 0.0, "out_prob": 0.0} if records and not fields["training"] else {}
    )
    return json.dumps(fields | without_dropout)


def multi_head_attention(
    queries: Tensor,
    keys: Tensor | None = None,
    values: Tensor | None = None,
    qkvo_weight_bias: Tensor | None = None,
    attn_mask: Tensor | None = None,
    bias_k: Tensor | None = None,
    bias_v: Tensor | None = None,
    *,
    param: MultiHeadAttnParam,
) -> Any:
    """A whole multi-head attention layer with MegDNN's packed weights, and autograd.

    It runs `MultiHeadAttnForward`, which describes the Param's fields. Gradients flow from `out` to every tensor but
    `attn_mask`, and none from `attn_weight`. Dropout applies if `param.training` is set, and draws from torch's
    generator.

    Args:
        queries: `[batch, L, embedding_size]`; float32, float16 or bfloat16, which the other data shares.
        keys: `[batch, S, k_size]`. Leave out `keys` and `values` for self-attention.
        values: `[batch, S, v_size]`.
        qkvo_weight_bias: `param.weight_count()` elements: Wq, Wk, Wv, Wo, each `[input, output]`, then bq, bk, bv, bo,
            less those that the Param turns off.
        attn_mask: Its shape and dtype depend on the Param's `AttnMaskType`.
        bias_k: `[1, 1, width after projection]`, a key that is appended to each sequence.
        bias_v: The same for the values.
        param: A `MultiHeadAttnForward.Param`.

    Returns:
        `out`, `[batch, L, oproj_size]`, or the heads side by side if `oproj_size` is 0. With `need_weights`, the pair
            `(out, attn_weight)`, where the weights are `[batch * num_heads, L, S + appended keys]`.

    Raises:
        ArgumentError: The Param's fields contradict one another, or the arguments do not match them.
        ArgumentTypeError: A dtype is wrong, or `param` is no such Param.
        UnsupportedError: The backward pass needs the gradient of `attn_mask`.
    """
    refuse_forward_mode()
    given = (queries, keys, values, qkvo_weight_bias, attn_mask, bias_k, bias_v)
    require_tensors(1, **dict(zip(MultiHeadAttnForward.inputs, given, strict=True)))
    if not isinstance(param, MultiHeadAttnParam):
        raise ArgumentTypeError(f"param is {param!r}; it must be a MultiHeadAttnForward.Param")
    data = autocast(queries, keys, values, qkvo_weight_bias, bias_k, bias_v)
    records = torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in data)
    rng_state = draw_rng_state(queries) if param.has_dropout else None
    values_of_param = [getattr(param, name).name if name in _ENUMS else getattr(param, name) for name in _FIELDS]
    out, weights, *_ = _forward(*data[:4], attn_mask, *data[4:], rng_state, _as_text(records, *values_of_param))
    return (out, weights) if param.need_weights else out
