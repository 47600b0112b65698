"""`oprkit::attention` and its backward op, and the way round both where only autograd is watching."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ..functional.calls import Arrays
from ..handle.errors import ArgumentTypeError, UnsupportedError
from ..opr.attention.forward import FusedAttnForward
from ..opr.attention.scores import Alignment
from .common import (
    autocast,
    draw_rng_state,
    has_dispatch_mode,
    has_plain_memory,
    is_eager,
    is_plain_gradient,
    lse_like,
    needs_gradient,
    out_like,
    plain_call_records,
    refuse_forward_mode,
    require_one_device,
)
from .declaration import Declaration
from .flex.functions import attend_with_functions
from .flex.values import require_functions
from .inference_op import infer
from .options import Options as Options
from .options import Turned, backward_by_position, backward_directly, forward_directly
from .plain_values import as_optional_int, present_tensors

_OP = Declaration(FusedAttnForward, FusedAttnForward.inputs, 3, Options._fields, deterministic="bool")
_GRADIENT_OF = {"dq": "q", "dk": "k", "dv": "v", "dbias": "bias", "dsinks": "sinks"}
_FOR_INFERENCE = ("draft_mask", "shared_prefix", "key_slots", "out")
_is_grad_enabled = torch.is_grad_enabled
_GRADIENT_NAMES = {name: gradient for gradient, name in _GRADIENT_OF.items()}


@torch.library.custom_op("oprkit::attention", mutates_args=(), schema=f"({_OP.arguments}) -> (Tensor, Tensor)")
def _attention(*arguments: Any) -> tuple[Tensor, Tensor]:
    tensors, settings = _OP.split(arguments)
    results = forward_directly(tensors, Options(**settings), ())
    return results["out"], results["lse"]


@_attention.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    require_one_device(q, k, v, *rest)
    return out_like(q, v), lse_like(q)


@torch.library.custom_op(
    "oprkit::attention_backward",
    mutates_args=(),
    schema=f"(Tensor diff, Tensor? dlse, Tensor out, Tensor lse, bool[] wanted, {_OP.arguments}) -> Tensor[]",
)
def _attention_backward(
    diff: Tensor, dlse: Tensor | None, out: Tensor, lse: Tensor, wanted: list[bool], *arguments: Any
) -> list[Tensor]:
    """The gradients that are wanted, of q, k, v, bias and sinks."""
    tensors, settings = _OP.split(arguments)
    tensors |= {name: None for name, is_wanted in zip(_GRADIENT_OF, wanted, strict=True) if not is_wanted}
    found = backward_directly(tensors | {"diff": diff, "dlse": dlse, "out": out, "lse": lse}, Options(**settings), ())
    return [found[name] for name in _GRADIENT_OF if name in found]


@_attention_backward.register_fake
def _(diff: Tensor, dlse: Tensor | None, out: Tensor, lse: Tensor, wanted: list[bool], *arguments: Any) -> list[Tensor]:
    tensors, _ = _OP.split(arguments)
    sources = (tensors[name] for name, is_wanted in zip(_GRADIENT_OF.values(), wanted, strict=True) if is_wanted)
    return [source.new_empty(source.shape) for source in sources]


def _turn(tensors: Arrays, turned: tuple[str, ...]) -> Arrays:
    return {name: each.transpose(1, 2) if name in turned else each for name, each in tensors.items()}


def _through_op(tensors: Arrays, options: Options, turned: tuple[str, ...]) -> tuple[Tensor, Tensor]:
    given = _turn(tensors, turned)
    out, lse = _attention(*[given.get(name) for name in _OP.tensors], *options)
    return out.transpose(1, 2) if "out" in turned else out, lse


@cache
def _unwanted(names: tuple[str, ...], needed: tuple[bool, ...]) -> dict[str, None]:
    """The gradients that autograd does not ask for, by their own names. `needed` goes with the inputs' `names`."""
    wanted = {name for name, is_needed in zip(names, needed, strict=False) if is_needed}
    if "alibi_slopes" in wanted:
        raise UnsupportedError("alibi_slopes has no gradient; detach it, or pass a bias")
    return {gradient: None for gradient, name in _GRADIENT_OF.items() if name not in wanted}


def _gradients(ctx: Any, unwanted: dict[str, None], diff: Tensor | None, dlse: Tensor | None) -> Arrays:
    """By their own names, as "dq"."""
    names, options, turned, _ = ctx.call
    tensors = dict(zip((*names, "out", "lse"), ctx.saved_tensors, strict=True))
    tensors["diff"] = diff = torch.zeros_like(tensors["out"]) if diff is None else diff
    tensors["dlse"] = dlse
    is_watched = torch.is_grad_enabled() or not is_eager(diff, dlse, tensors["out"]) or has_dispatch_mode()
    if not is_watched and has_plain_memory(*tensors.values()):
        return backward_directly(tensors | unwanted, options, turned)
    given, wanted = _turn(tensors, turned), [gradient for gradient in _GRADIENT_OF if gradient not in unwanted]
    results, flags = (given[name] for name in ("diff", "dlse", "out", "lse")), [x in wanted for x in _GRADIENT_OF]
    found = _attention_backward(*results, flags, *map(given.get, _OP.tensors), *options)
    return _turn(dict(zip(wanted, found, strict=True)), turned)


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    tensors, settings = _OP.split(inputs)
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*tensors.values(), *output)
    ctx.call = (*tensors,), Options(**settings), (), True


def _differentiate(ctx: Any, diff: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
    found = _gradients(ctx, _unwanted(_OP.tensors, tuple(ctx.needs_input_grad)), diff, dlse)
    return tuple(found.get(f"d{name}") for name in (*_OP.tensors, *_OP.settings))


_attention.register_autograd(_differentiate, setup_context=_keep)


@cache
def _backward_form(names: tuple[str, ...], needed: tuple[bool, ...]) -> tuple[Any, ...]:
    """The backward call's keywords, its values for the unwanted gradients, whether it needs dbias, and the name of
    each input's gradient."""
    unwanted = [name for name in _unwanted(names, needed[1:]) if _GRADIENT_OF[name] in names and name != "dbias"]
    needs_dbias = "bias" in names and needed[1 + names.index("bias")]
    keywords = (*names, "out", "lse", "diff", *unwanted)
    return keywords, (None,) * len(unwanted), needs_dbias, (None, *map(_GRADIENT_NAMES.get, names))


class _EagerAttention(torch.autograd.Function):
    """The op and its gradient, at a fraction of the dispatcher's cost. It serves under a dispatch mode too, because a
    checkpoint may meet one in only one of its passes, and both must save the same views."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Arrays, Options, Turned, bool], *values: Tensor) -> Any:
        tensors, options, turned, wants_lse = call
        try:
            results = None if has_dispatch_mode() else forward_directly(tensors, options, turned)
        except ArgumentTypeError:
            if has_plain_memory(*values):
                raise
            results = None
        if results:
            out, lse = results["out"], results["lse"]
        else:
            out, lse = _through_op(tensors, options, turned)
            out = out.detach()  # as a view, it could not be changed in place
        ctx.save_for_backward(*values, out, lse)
        ctx.call = (*tensors,), options, turned, not results or options.dropout_prob
        if not wants_lse:
            return out
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    def backward(ctx: Any, diff: Tensor | None, dlse: Tensor | None = None) -> tuple[Tensor | None, ...]:
        names, options, turned, is_involved = ctx.call
        keywords, absent, needs_dbias, gradients = _backward_form(names, ctx.needs_input_grad)
        # The usual case builds no dicts. Autograd's thread finds the caches cold, so each step costs threefold.
        if is_involved or dlse is not None or _is_grad_enabled() or not is_plain_gradient(diff):
            found: Any = _gradients(ctx, _unwanted(names, ctx.needs_input_grad[1:]), diff, dlse)
        else:
            found = backward_by_position(keywords, (*ctx.saved_tensors, diff, *absent), options, turned, needs_dbias)
        return (*map(found.get, gradients),)


# What `apply` adds to this is for functorch's transforms, under which a call is not eager.
_apply_eagerly = super(torch.autograd.Function, _EagerAttention).apply
# The node's own `apply` only looks for `backward`, in two more frames on autograd's thread.
_EagerAttention._backward_cls.apply = _EagerAttention.backward


def attend(tensors: Arrays, options: Options, turned: Turned = (), wants_lse: bool = False) -> Any:
    """`out`, or `out, lse`."""
    values = (*tensors.values(),)
    if (records := plain_call_records(values)) is None or (options.dropout_prob and "rng_state" not in tensors):
        refuse_forward_mode()
        if torch._C._is_any_autocast_enabled():
            tensors = tensors | dict(zip("qkv", autocast(tensors["q"], tensors["k"], tensors["v"]), strict=True))
        if options.dropout_prob and "rng_state" not in tensors:
            tensors = tensors | {"rng_state": draw_rng_state(tensors["q"])}
        values = (*tensors.values(),)
        if not is_eager(*values) or (not (records := needs_gradient(*values)) and has_dispatch_mode()):
            out, lse = _through_op(tensors, options, turned)
            return (out, lse) if wants_lse else out
    if records:
        return _apply_eagerly((tensors, options, turned, wants_lse), *values)
    results = forward_directly(tensors if wants_lse else {**tensors, "lse": None}, options, turned)
    return (results["out"], results["lse"]) if wants_lse else results["out"]


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None = None,
    *,
    scale: float | None = None,
    causal: bool = False,
    alignment: Alignment | str = "BOTTOM_RIGHT",
    window_left: int = -1,
    window_right: int = -1,
    softcap: float = 0.0,
    dropout_prob: float = 0.0,
    rng_state: Tensor | None = None,
    seqlens_q: Tensor | None = None,
    seqlens_k: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    page_table: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
    draft_mask: Tensor | None = None,
    shared_prefix: Tensor | None = None,
    key_slots: Tensor | None = None,
    score_mod: Callable[..., Any] | None = None,
    mask_mod: Callable[..., Any] | None = None,
    out: Tensor | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
) -> Any:
    """Scaled dot-product attention with autograd, on tensors that have their tokens before their heads.

    It runs `FusedAttnForward`, which has the rules in full. Gradients flow from `out` and `lse` to `q`, `k`, `v`,
    `bias`, `sinks` and the tensors that `score_mod` reads. A call with quantised pages, `draft_mask`, `shared_prefix`,
    `key_slots` or `out` is for inference: it has no gradient, and takes no `score_mod` or `mask_mod`.

    Args:
        q: Dense, `[batch, queries, heads, head_size]`, or packed, `[tokens, heads, head_size]`; float32, float16 or
            bfloat16. Over pages it may be float8 (e4m3), with the scale 1.
        k: Dense, packed, or a paged KV cache, `[pages, page_size, kv_heads, head_size]`, in the dtype of the result.
            `kv_heads` must divide `heads` (GQA). Pages may be int8 or float8.
        v: Like `k`, but its last axis, `value_size`, may differ.
        bias: Broadcasts to `[batch, heads, queries, keys]`. A float one is added to the scores; a boolean one keeps the
            keys where it is true.
        scale: Multiplies the scores. None is `1 / sqrt(head_size)`.
        causal: Hide the keys after the diagonal.
        alignment: Where the diagonal lies: `"BOTTOM_RIGHT"` lines up the last query and key, and `"TOP_LEFT"`, as in
            PyTorch, the first.
        window_left: The keys that a query sees before the diagonal; -1 is unbounded.
        window_right: Likewise after it.
        softcap: If positive, a scaled score x becomes `softcap * tanh(x / softcap)`.
        dropout_prob: The probability of dropping a weight, below 1.
        rng_state: int64 `[2]`, a seed and an offset that fix the dropout mask. By default they come from torch's
            generator.
        seqlens_q: int32 `[batch]`, the lengths of padded queries.
        seqlens_k: int32 `[batch]`, the lengths of padded or paged keys.
        cu_seqlens_q: int32 `[batch + 1]`, cumulative lengths, which packed queries need.
        cu_seqlens_k: The same for the keys.
        max_seqlen_q: A promise that no query sequence is longer, which saves some algorithms work.
        max_seqlen_k: The same for the keys.
        page_table: int32 `[batch, max_pages]`, each sequence's pages. It needs `seqlens_k`.
        alibi_slopes: float32 `[heads]` or `[batch, heads]`.
        sinks: float32 `[heads]`, one more logit in each softmax, which has no value.
        k_scale: The scale that int8 or float8 keys need: a number, or float32 `[]`, `[kv_heads]` or
            `[pages, page_size, kv_heads]`.
        v_scale: The same for the values.
        draft_mask: bool `[batch, T, T]`, T at most 64. In a sequence of n <= T queries, which of the last n keys each
            sees, in place of `causal`.
        shared_prefix: int32 `[1]`, a promise that all sequences have so many leading tokens in the same pages, and that
            every query sees them.
        key_slots: int32 `[batch, queries, n]` or `[tokens, n]`, the only keys that each query sees, as
            `page * page_size + offset`, or -1 for none.
        score_mod: A function `(score, b, h, i, j)` that gives the logit, as for `flex_attention`. It applies after the
            scale, the softcap, ALiBi and the bias.
        mask_mod: A function `(b, h, i, j)`, true where query `i` sees key `j`, if no other mask hides that.
        out: Where to write the result. By default it is allocated.
        deterministic: Require an algorithm whose bits repeat, as `torch.use_deterministic_algorithms` does.
        return_lse: Also return the log-sum-exp of each row's logits.

    Returns:
        `out`, with the shape of `q` but `value_size` channels, in its dtype; a float8 `q` gives bfloat16 by default.
            With `return_lse`, the pair `(out, lse)`, where `lse` is float32 `[batch, heads, queries]` or
            `[heads, tokens]`. A query that sees no key gets zeros and -inf.

    Raises:
        ArgumentError: Shapes disagree, arguments do not combine, a function cannot be traced, or a value is out of
            range. On a GPU, a bad length, page number or scale gives NaN, and a later call raises.
        ArgumentTypeError: A dtype is wrong, or quantised pages have no scale.
        UnsupportedError: An inference call has a function or is asked for a gradient, or a gradient of `alibi_slopes`
            or `scale` is needed.
    """
    lengths = seqlens_q, seqlens_k, cu_seqlens_q, cu_seqlens_k
    given = present_tensors(3, _OP.tensors, (q, k, v, bias, *lengths, page_table, alibi_slopes, sinks, rng_state))
    scores = _OP.check_settings(scale, causal, alignment, window_left, window_right, softcap, dropout_prob)
    longest = as_optional_int("max_seqlen_q", max_seqlen_q), as_optional_int("max_seqlen_k", max_seqlen_k)
    options = Options._make((*scores, *longest, bool(deterministic)))
    if score_mod is not None or mask_mod is not None:
        if not (k_scale is v_scale is draft_mask is shared_prefix is key_slots is out is None):
            raise UnsupportedError(
                "score_mod and mask_mod do not combine with k_scale, v_scale, draft_mask, shared_prefix, key_slots or "
                "out here; use oprkit.functional.attention"
            )
        require_functions(score_mod, mask_mod)
        results = attend_with_functions(given, options, (), score_mod, mask_mod, None, bool(return_lse))
        return results if return_lse else results[0]
    if draft_mask is not None or shared_prefix is not None or key_slots is not None or out is not None:
        given |= present_tensors(0, _FOR_INFERENCE, (draft_mask, shared_prefix, key_slots, out))
    elif k_scale is None and v_scale is None and (page_table is None or 1 not in (q.itemsize, k.itemsize, v.itemsize)):
        return attend(given, options, wants_lse=bool(return_lse))
    return infer(given, options, k_scale, v_scale, bool(return_lse))
