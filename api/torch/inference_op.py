"""`oprkit::attention_into`: attention with what only inference has, such as quantised pages or a given `out`."""

from typing import Any

import torch
from torch import Tensor

from ..functional.calls import Arrays
from ..functional.scales import apply_scales, as_queries
from ..opr.attention.forward import FusedAttnForward
from .common import (
    autocast,
    draw_rng_state,
    is_unwatched,
    lse_like,
    mark_written,
    refuse_forward_mode,
    require_one_device,
)
from .declaration import Declaration
from .no_gradient import call_without_gradient, refuse_gradient_now
from .options import Options, forward_directly
from .scales import Scale, as_scale, number_of, take_scales, tensor_of
from .written_views import call_into

_OP = Declaration(
    FusedAttnForward,
    ("out", *FusedAttnForward.inputs, "k_scale", "v_scale", "draft_mask", "shared_prefix", "key_slots", "max_logits"),
    4,
    (*Options._fields, "k_unit", "v_unit", "batch_invariant"),
    written=("out", "max_logits"),
    deterministic="bool",
    k_unit="float?",
    v_unit="float?",
    batch_invariant="bool",
)


def run_forward(tensors: Arrays, options: Options, k_scale: Scale, v_scale: Scale, batch_invariant: bool) -> Arrays:
    """On real tensors, past torch's dispatcher. It changes the dict."""
    q = tensors["q"]
    if type(k_scale) is type(v_scale) is Tensor:
        tensors["k_scale"], tensors["v_scale"] = k_scale, v_scale
    else:
        apply_scales(tensors, "k", "v", k_scale, v_scale)
    if q.itemsize == 1:
        tensors["q"] = as_queries(q)
    return forward_directly(tensors, options, (), (), batch_invariant, q)


@torch.library.custom_op("oprkit::attention_into", mutates_args=_OP.written, schema=f"({_OP.arguments}) -> Tensor")
def _attention_into(*arguments: Any) -> Tensor:
    """Returns `lse`."""
    tensors, settings = _OP.split(arguments)
    (k_scale, v_scale), batch_invariant = take_scales(tensors, settings), settings.pop("batch_invariant")
    return run_forward(tensors, Options(**settings), k_scale, v_scale, batch_invariant)["lse"]


@_attention_into.register_fake
def _(out: Tensor, q: Tensor, *rest: Any) -> Tensor:
    require_one_device(out, q, *rest)
    return lse_like(q)


def infer(
    tensors: Arrays,
    options: Options,
    k_scale: Any = None,
    v_scale: Any = None,
    wants_lse: bool = False,
    batch_invariant: bool = False,
) -> Any:
    """`out`, or `out, lse`, with no gradient. `tensors` has those that are present, and may have `out`."""
    refuse_forward_mode()
    out = tensors.get("out")
    if torch._C._is_any_autocast_enabled() and (out is None or out.dtype != torch.float32):
        floats = {name: tensors[name] for name in "qkv" if tensors[name].itemsize > 1}
        tensors = tensors | dict(zip(floats, autocast(*floats.values()) if floats else (), strict=True))
    if options.dropout_prob and "rng_state" not in tensors:
        tensors = tensors | {"rng_state": draw_rng_state(tensors["q"])}
    k_scale, v_scale = as_scale("k_scale", k_scale, tensors["k"]), as_scale("v_scale", v_scale, tensors["v"])
    k_scales, v_scales = tensor_of(k_scale), tensor_of(v_scale)
    if is_unwatched(*tensors.values(), k_scales, v_scales):
        given = {**tensors} if wants_lse else {**tensors, "lse": None}
        results = run_forward(given, options, k_scale, v_scale, batch_invariant)
        if out is None:
            out = results["out"]
        else:
            mark_written((out,))
        return (out, results["lse"]) if wants_lse else out
    tensors = tensors | {"k_scale": k_scales, "v_scale": v_scales}
    if out is not None:
        refuse_gradient_now("out=", tensors)
    settings = (*options, number_of(k_scale), number_of(v_scale), batch_invariant)
    out, lse = call_without_gradient(
        call_into, _attention_into, *[tensors.get(name) for name in _OP.tensors], *settings
    )
    return (out, lse) if wants_lse else out
