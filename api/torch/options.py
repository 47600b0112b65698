"""The settings of attention's ops, and the sites from which they call the dispatcher."""

from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

import torch

from ..functional.arrays import allocate_torch, allocate_torch_workspace
from ..functional.calls import Arrays, dispatcher_at, shared_state
from ..functional.scales import apply_scales
from ..handle.attribute import Attribute
from ..opr.attention.backward import FusedAttnBackward
from ..opr.attention.forward import FusedAttnForward
from ..opr.attention.functions import Function
from ..opr.attention.scores import FUNCTION_PARAMS
from ..opr.core.call import Site
from ..opr.core.selection import UNPINNED
from .common import as_reserve

Turned = tuple[str, ...]
"""The arguments that have their heads before their tokens."""
Functions = tuple[Function | None, ...]
"""`score_mod` and `mask_mod`, or nothing."""
HEADS_FIRST = ("q", "k", "v", "dq", "dk", "dv")
"""What is turned for a caller that has q, k and v as [batch, heads, tokens, head_size]."""
_is_deterministic = torch._C._get_deterministic_algorithms


class Options(NamedTuple):
    """The op's settings. All but the last are fields of the Param."""

    scale: float | None = None
    causal: bool = False
    alignment: str = "BOTTOM_RIGHT"
    window_left: int = -1
    window_right: int = -1
    softcap: float = 0.0
    dropout_prob: float = 0.0
    max_seqlen_q: int | None = None
    max_seqlen_k: int | None = None
    deterministic: bool = False


def _label_pages(given: Mapping[str, Any]) -> Arrays:
    """Beside arrays of scales, quantised pages may come as bare torch tensors."""
    labelled = {**given}
    if "k_scale" in given and "v_scale" in given:
        apply_scales(labelled, "k", "v", given["k_scale"], given["v_scale"])
    return labelled


@cache
def _site(is_backward: bool, is_deterministic: bool, turned: Turned, has_functions: bool, is_invariant: bool) -> Site:
    operator: Any = FusedAttnBackward if is_backward else FusedAttnForward
    fields = (*Options._fields[:-1], *["need_dbias"] * is_backward, *FUNCTION_PARAMS * has_functions)
    needs = Attribute.REPRODUCIBLE if is_deterministic else Attribute.DEFAULT
    axes = tuple((name, (0, 2, 1, 3)) for name in turned)
    excludes = Attribute.ACCURACY_DEPEND_ON_BATCH if is_invariant else Attribute.DEFAULT
    steering = UNPINNED, excludes, allocate_torch_workspace, _label_pages
    return Site(operator, fields, allocate_torch, needs, axes, shared_state, *steering)


def forward_directly(
    tensors: Arrays,
    options: Options,
    turned: Turned = (),
    functions: Functions = (),
    is_batch_invariant: bool = False,
    like: Any = None,
) -> Arrays:
    """On real tensors, past torch's dispatcher. `like` is a torch tensor on their device, if `q` is not one."""
    like, is_deterministic = tensors["q"] if like is None else like, options[-1] or _is_deterministic()
    site = _site(False, is_deterministic, turned, functions != (), is_batch_invariant)
    dispatcher = dispatcher_at(like, like.get_device() if like.is_cuda else like.device)
    return dispatcher.call(site, options[:-1] + functions, (*tensors,), (*tensors.values(),), None)


def backward_directly(tensors: Arrays, options: Options, turned: Turned, functions: Functions = ()) -> Arrays:
    """Likewise. `tensors` also has the forward pass's results, their gradients, and None for each unwanted gradient."""
    if options.dropout_prob:
        tensors["reservespace"] = as_reserve(tensors.pop("rng_state"))
    return backward_by_position((*tensors,), (*tensors.values(),), options, turned, "dbias" not in tensors, functions)


def backward_by_position(
    names: tuple[str, ...],
    values: tuple[Any, ...],
    options: Options,
    turned: Turned,
    needs_dbias: bool,
    functions: Functions = (),
) -> Arrays:
    """On the operator's own arguments, of which the first is a tensor."""
    site, first = _site(True, options[-1] or _is_deterministic(), turned, functions != (), False), values[0]
    dispatcher = dispatcher_at(first, first.get_device() if first.is_cuda else first.device)
    return dispatcher.call(site, (*options[:-1], needs_dbias, *functions), names, values, None)
