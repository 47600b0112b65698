"""`oprkit::attention_with_functions` and its backward op, and the way round both where only autograd is watching."""

from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...functional.calls import Arrays
from ...handle.errors import ArgumentError, UnsupportedError
from ...opr.attention.forward import FusedAttnForward
from ...opr.attention.functions import MAX_TABLES, Function
from ...opr.attention.scores import TABLES
from ..common import (
    has_dispatch_mode,
    has_plain_memory,
    is_eager,
    lse_like,
    needs_gradient,
    out_like,
    require_one_device,
)
from ..declaration import Declaration
from ..options import Functions, Options, Turned, backward_directly, forward_directly
from .values import MASK_TABLES, SCORE_TABLES, Traced

_OP = Declaration(
    FusedAttnForward, (*FusedAttnForward.inputs, "block_mask", *TABLES), 3, Options._fields, deterministic="bool"
)
_ARGUMENTS = (
    f"{_OP.arguments}, str score_mod, Scalar[] score_numbers, int score_tables, str mask_mod, Scalar[] mask_numbers, "
    "str turned"
)
_DIFFERENTIABLE = ("q", "k", "v", "bias", "sinks")


class _Settings(NamedTuple):
    options: Options
    turned: Turned
    functions: Functions


def _encode(tensors: Arrays, settings: _Settings) -> tuple[Any, ...]:
    options, turned, (score_mod, mask_mod) = settings
    score = (score_mod.encode(), list(score_mod.numbers), len(score_mod.tables)) if score_mod else ("", [], 0)
    mask = (mask_mod.encode(), list(mask_mod.numbers)) if mask_mod else ("", [])
    return *map(tensors.get, _OP.tensors), *options, *score, *mask, " ".join(turned)


def _decode(arguments: tuple[Any, ...]) -> tuple[Arrays, _Settings]:
    score, score_numbers, score_tables, mask, mask_numbers, turned = arguments[-6:]
    tensors, options = _OP.split(arguments[:-6])
    mask_tables = sum(name in tensors for name in TABLES) - score_tables
    score_mod = Function.decode(score, score_numbers, SCORE_TABLES[:score_tables]) if score else None
    mask_mod = Function.decode(mask, mask_numbers, MASK_TABLES[:mask_tables]) if mask else None
    return tensors, _Settings(Options(**options), tuple(turned.split()), (score_mod, mask_mod))


def _follows_q(q: Tensor, turned: tuple[str, ...]) -> bool:
    """Whether `out` has its heads first in memory too. FlexAttention's has its axes in the order of q's."""
    return "out" in turned and q.is_contiguous()


def _forward(tensors: Arrays, settings: _Settings) -> tuple[Tensor, Any]:
    if _follows_q(tensors["q"], settings.turned):
        out = out_like(tensors["q"], tensors["v"])
        return out, forward_directly({**tensors, "out": out}, *settings).get("lse")
    results = forward_directly(tensors, *settings)
    return results["out"], results.get("lse")


def _backward(tensors: Arrays, settings: _Settings, wanted: tuple[str, ...]) -> list[Tensor]:
    """The gradients of the inputs that are `wanted`. `tensors` also has the results, and their gradients."""
    outputs: Arrays = {f"d{name}": None for name in _DIFFERENTIABLE if name not in wanted}
    outputs |= {f"d{name}": tensors[name].new_empty(tensors[name].shape) for name in wanted if name in TABLES}
    outputs |= backward_directly(tensors | outputs, *settings)
    return [outputs[f"d{name}"] for name in wanted]


@torch.library.custom_op(
    "oprkit::attention_with_functions", mutates_args=(), schema=f"({_ARGUMENTS}) -> (Tensor, Tensor)"
)
def _attention(*arguments: Any) -> tuple[Tensor, Tensor]:
    return _forward(*_decode(arguments))


@_attention.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    require_one_device(q, k, v, *rest)
    return empty_results(q, v, tuple(rest[-1].split()))


def empty_results(q: Tensor, v: Tensor, turned: tuple[str, ...]) -> tuple[Tensor, Tensor]:
    by_token = q.transpose(1, 2) if "q" in turned else q
    out = out_like(q if _follows_q(q, turned) else by_token, v)
    return out.transpose(1, 2) if "out" in turned and not _follows_q(q, turned) else out, lse_like(by_token)


@torch.library.custom_op(
    "oprkit::attention_with_functions_backward",
    mutates_args=(),
    schema=f"(Tensor diff, Tensor? dlse, Tensor out, Tensor lse, str wanted, {_ARGUMENTS}) -> Tensor[]",
)
def _attention_backward(
    diff: Tensor, dlse: Any, out: Tensor, lse: Tensor, wanted: str, *arguments: Any
) -> list[Tensor]:
    tensors, settings = _decode(arguments)
    return _backward(tensors | {"diff": diff, "dlse": dlse, "out": out, "lse": lse}, settings, tuple(wanted.split()))


@_attention_backward.register_fake
def _(diff: Tensor, dlse: Any, out: Tensor, lse: Tensor, wanted: str, *arguments: Any) -> list[Tensor]:
    tensors, turned = dict(zip(_OP.tensors, arguments, strict=False)), arguments[-1].split()

    def gradient(name: str) -> Tensor:
        if f"d{name}" in turned:
            return tensors[name].new_empty(tensors[name].transpose(1, 2).shape).transpose(1, 2)
        return tensors[name].new_empty(tensors[name].shape)

    return [gradient(name) for name in wanted.split()]


@cache
def _wanted(names: tuple[str, ...], needed: tuple[bool, ...], score_tables: int) -> tuple[str, ...]:
    """A mask is a step function of its tables, so they get no gradient."""
    asked = [name for name, is_needed in zip(names, needed, strict=False) if is_needed]
    if "alibi_slopes" in asked:
        raise UnsupportedError("alibi_slopes has no gradient; detach it, or read it in score_mod")
    return tuple(name for name in asked if name in (*_DIFFERENTIABLE, *TABLES[:score_tables]))


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*output, *inputs[: len(_OP.tensors)])
    ctx.settings = inputs[len(_OP.tensors) :]


def _differentiate(ctx: Any, diff: Tensor | None, dlse: Tensor | None) -> tuple[Any, ...]:
    (out, lse, *tensors), settings = ctx.saved_tensors, ctx.settings
    wanted = _wanted(_OP.tensors, tuple(ctx.needs_input_grad[: len(tensors)]), settings[-4])
    diff = torch.zeros_like(out) if diff is None else diff
    found = _attention_backward(diff, dlse, out, lse, " ".join(wanted), *tensors, *settings)
    return *map(dict(zip(wanted, found, strict=True)).get, _OP.tensors), *[None] * len(settings)


_attention.register_autograd(_differentiate, setup_context=_keep)


class _EagerAttention(torch.autograd.Function):
    """The op and its gradient, at a fraction of the dispatcher's cost. It serves under a dispatch mode too, because a
    checkpoint may meet one in only one of its passes, and both must save the same tensors."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Arrays, _Settings], *values: Tensor) -> Any:
        is_plain = not has_dispatch_mode() and has_plain_memory(*values)
        results = _forward(*call) if is_plain else _attention(*_encode(*call))
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*values, *results)
        ctx.names, ctx.settings = (*call[0], "out", "lse"), call[1]
        return results

    @staticmethod
    def backward(ctx: Any, diff: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
        names, settings, saved = ctx.names, ctx.settings, ctx.saved_tensors
        score_mod = settings.functions[0]
        wanted = _wanted(names, ctx.needs_input_grad[1:], len(score_mod.tables) if score_mod else 0)
        tensors = dict(zip(names, saved, strict=True))
        diff = torch.zeros_like(tensors["out"]) if diff is None else diff
        is_watched = torch.is_grad_enabled() or not is_eager(diff, dlse, tensors["out"]) or has_dispatch_mode()
        if not is_watched and has_plain_memory(diff, dlse, *saved):
            found = _backward(tensors | {"diff": diff, "dlse": dlse}, settings, wanted)
        else:
            found = _attention_backward(diff, dlse, *saved[-2:], " ".join(wanted), *_encode(tensors, settings))
        return None, *map(dict(zip(wanted, found, strict=True)).get, names[:-2])


_apply_eagerly = super(torch.autograd.Function, _EagerAttention).apply


def attend_traced(
    tensors: Arrays,
    options: Options,
    turned: tuple[str, ...],
    score: Traced | None,
    mask: Traced | None,
    wants_lse: bool,
) -> Any:
    """`out`, and `lse` or perhaps None."""
    tables = (*(score.readable_tables() if score else ()), *(mask.readable_tables() if mask else ()))
    if len(tables) > MAX_TABLES:
        raise ArgumentError(f"score_mod and mask_mod read {len(tables)} tensors; the limit is {MAX_TABLES} in all")
    tensors = tensors | dict(zip(TABLES, tables, strict=False))
    settings = _Settings(options, turned, (score and score.function, mask and mask.function))
    values = (*tensors.values(),)
    if is_eager(*values):
        if needs_gradient(*values):
            return _apply_eagerly((tensors, settings), *values)
        if not has_dispatch_mode():
            return _forward(tensors if wants_lse else {**tensors, "lse": None}, settings)
    return _attention(*_encode(tensors, settings))
