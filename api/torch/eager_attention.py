"""Attention on real tensors: which operator runs it, at as little cost to the host as can be."""

from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..functional.calls import Arrays, Caller
from ..handle.layout import MAX_ALIGNMENT
from ..opr.attention.decode import DecodeAttn
from ..opr.attention.forward import FusedAttnForward
from .common import attributes

_AS_CACHE = {"k": "k_cache", "v": "v_cache", "seqlens_k": "cache_seqlens"}
_DECODE_TAKES = frozenset(("q", *_AS_CACHE, "bias", "page_table", "alibi_slopes", "sinks"))


class Options(NamedTuple):
    """In the order of the op's arguments."""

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

    def fields(self) -> dict[str, Any]:
        """Those of FusedAttnForward's Param."""
        return dict(zip(self._fields[:-1], self, strict=False))


def _is_decoding(tensors: Arrays, options: Options) -> bool:
    """Given one query a sequence: whether it is level with its last key, and asks nothing that DecodeAttn lacks."""
    q, k = tensors["q"], tensors["k"]
    if not (q.is_cuda and k.ndim == 4 and q.numel() and k.numel() and _DECODE_TAKES.issuperset(tensors)):
        return False
    has_diagonal = options.causal or options.window_left >= 0 or options.window_right >= 0 or "alibi_slopes" in tensors
    if has_diagonal and options.alignment == "TOP_LEFT":
        return False
    return "page_table" not in tensors or ("seqlens_k" in tensors and "bias" not in tensors)


@lru_cache(maxsize=1024)
def _caller(options: Options, heads_first: bool, wants_lse: bool, decodes: bool, is_strict: bool) -> Caller:
    def view(tensors: Arrays) -> Arrays:
        turned = {
            name: x.transpose(1, 2) if heads_first and name in ("q", "k", "v") else x for name, x in tensors.items()
        }
        return {_AS_CACHE.get(name, name): x for name, x in turned.items()} if decodes else turned

    param, outputs = FusedAttnForward.Param(**options.fields()), {} if wants_lse else {"lse": None}
    needs = attributes(options.deterministic or is_strict)
    if not decodes:
        return Caller(FusedAttnForward, param, outputs, needs, view)
    decoding = DecodeAttn.Param(
        scale=param.scale, window_left=param.window_left, softcap=param.softcap, allow_idle=False
    )
    return Caller(DecodeAttn, decoding, outputs, needs, view)


def _route(tensors: Arrays, options: Options, heads_first: bool, wants_lse: bool) -> tuple[Caller, Arrays]:
    """One query a sequence goes to DecodeAttn, which splits its keys over the whole GPU."""
    q, token_axis = tensors["q"], 1 + heads_first
    decodes = q.ndim == 4 and q.shape[token_axis] == 1 and _is_decoding(tensors, options)
    if decodes and "seqlens_k" not in tensors:
        shape = tensors["k"].shape
        tensors = tensors | {"seqlens_k": q.new_full(shape[:1], shape[token_axis], dtype=torch.int32)}
    return _caller(options, heads_first, wants_lse, decodes, torch._C._get_deterministic_algorithms()), tensors


def attend_eagerly(tensors: Arrays, options: Options, heads_first: bool, wants_lse: bool) -> Arrays:
    chosen, inputs = _route(tensors, options, heads_first, wants_lse)
    return chosen.run(inputs["q"], inputs["q"].get_device(), inputs)


def _form(q: Tensor, k: Tensor, v: Tensor) -> tuple[object, ...]:
    devices, negated = (q.get_device(), k.get_device(), v.get_device()), q.is_neg() or k.is_neg() or v.is_neg()
    return q.shape, k.shape, v.shape, q.stride(), k.stride(), v.stride(), q.dtype, k.dtype, v.dtype, devices, negated


class LayerRepeat:
    """A call on [batch, heads, tokens, head_size] that a model's next layers make again with their own q, k and v.
    Decoding is bound by the host, so they skip all else. `tensors` starts with those three."""

    @classmethod
    def start(cls, tensors: Arrays, options: Options) -> tuple[Tensor, "LayerRepeat"]:
        """The first call's `out`, and its repeat."""
        chosen, inputs = _route(tensors, options, heads_first=True, wants_lse=False)
        return chosen.run(inputs["q"], inputs["q"].get_device(), inputs)["out"], cls(chosen, inputs)

    def __init__(self, chosen: Caller, inputs: Arrays) -> None:
        q, k, v, *self._others = inputs.values()
        self._run_at, self._form = chosen.rerun(q.get_device(), q, inputs), _form(q, k, v)
        self._low_bits = q.data_ptr() % MAX_ALIGNMENT, k.data_ptr() % MAX_ALIGNMENT, v.data_ptr() % MAX_ALIGNMENT
        self._addresses = tuple(each.data_ptr() for each in self._others)

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor | None:
        """None if this call differs."""
        at_q, at_k, at_v = q.data_ptr(), k.data_ptr(), v.data_ptr()
        low_bits = at_q % MAX_ALIGNMENT, at_k % MAX_ALIGNMENT, at_v % MAX_ALIGNMENT
        if self._run_at is None or low_bits != self._low_bits or _form(q, k, v) != self._form:
            return None
        results = self._run_at((at_q, at_k, at_v, *self._addresses))
        return None if results is None else results["out"]
