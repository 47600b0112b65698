"""`oprkit::attention` and its backward op."""

from typing import Any

import torch
from torch import Tensor

from ..functional.calls import caller
from ..handle.enums import as_enum
from ..handle.errors import UnsupportedError
from ..opr.decode_attn import DecodeAttn
from ..opr.fused_attn import FusedAttnForward
from ..opr.fused_attn_backward import FusedAttnBackward
from ..opr.scores import Alignment
from .common import as_reserve, attributes, autocast, draw_rng_state, is_unobserved

_TENSORS = FusedAttnForward.inputs
_FIELDS = (
    "scale",
    "causal",
    "alignment",
    "window_left",
    "window_right",
    "softcap",
    "dropout_prob",
    "max_seqlen_q",
    "max_seqlen_k",
)
_ARGUMENTS = (
    f"Tensor q, Tensor k, Tensor v, {', '.join(f'Tensor? {name}' for name in _TENSORS[3:])}, "
    "float? scale, bool causal, str alignment, int window_left, int window_right, float softcap, float dropout_prob, "
    "SymInt? max_seqlen_q, SymInt? max_seqlen_k, bool deterministic"
)
_GRADIENT_OF = {"dq": "q", "dk": "k", "dv": "v", "dbias": "bias", "dsinks": "sinks"}
_NO_LSE = (("lse", None),)


def _split(arguments: tuple[Any, ...]) -> tuple[dict[str, Any], dict[str, Any]]:
    tensors, fields = arguments[: len(_TENSORS)], arguments[len(_TENSORS) : -1]
    return dict(zip(_TENSORS, tensors, strict=True)), dict(zip(_FIELDS, fields, strict=True))


def _is_decoding(tensors: dict[str, Any], fields: dict[str, Any]) -> bool:
    """One query a sequence, level with its last key. DecodeAttn splits those keys over the whole GPU."""
    q, k, lengths = tensors["q"], tensors["k"], tensors["seqlens_k"]
    if not (q.ndim == k.ndim == 4 and q.shape[1] == 1 and q.is_cuda and k.numel() and q.shape[2]):
        return False
    has_diagonal = fields["causal"] or max(fields["window_left"], fields["window_right"]) >= 0
    if fields["dropout_prob"] or (
        fields["alignment"] == "TOP_LEFT" and (has_diagonal or tensors["alibi_slopes"] is not None)
    ):
        return False
    is_paged = tensors["page_table"] is not None
    if is_paged and (lengths is None or tensors["bias"] is not None):
        return False
    return tensors["seqlens_q"] is None and tensors["cu_seqlens_q"] is None and tensors["cu_seqlens_k"] is None


def _forward(arguments: tuple[Any, ...], wants_lse: bool) -> dict[str, Tensor]:
    (tensors, fields), unwanted = _split(arguments), () if wants_lse else _NO_LSE
    q, k, lengths = tensors["q"], tensors["k"], tensors["seqlens_k"]
    if not _is_decoding(tensors, fields):
        return caller(FusedAttnForward, unwanted, attributes(arguments[-1]), **fields)(q, **tensors)
    decode = caller(
        DecodeAttn,
        unwanted,
        attributes(arguments[-1]),
        scale=fields["scale"],
        window_left=fields["window_left"],
        softcap=fields["softcap"],
    )
    return decode(
        q,
        q=q,
        k_cache=k,
        v_cache=tensors["v"],
        cache_seqlens=q.new_full(k.shape[:1], k.shape[1], dtype=torch.int32) if lengths is None else lengths,
        page_table=tensors["page_table"],
        alibi_slopes=tensors["alibi_slopes"],
        bias=tensors["bias"],
        sinks=tensors["sinks"],
    )


@torch.library.custom_op("oprkit::attention", mutates_args=(), schema=f"({_ARGUMENTS}) -> (Tensor, Tensor)")
def _attention(*arguments: Any) -> tuple[Tensor, Tensor]:
    results = _forward(arguments, wants_lse=True)
    return results["out"], results["lse"]


@_attention.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    lse = q.new_empty((*q.shape[:-3], q.shape[-2], q.shape[-3]), dtype=torch.float32)
    return q.new_empty((*q.shape[:-1], v.shape[-1])), lse


@torch.library.custom_op(
    "oprkit::attention_backward",
    mutates_args=(),
    schema=f"(Tensor diff, Tensor? dlse, Tensor out, Tensor lse, bool[] wanted, {_ARGUMENTS}) -> Tensor[]",
)
def _attention_backward(
    diff: Tensor, dlse: Tensor | None, out: Tensor, lse: Tensor, wanted: list[bool], *arguments: Any
) -> list[Tensor]:
    """The gradients that are wanted, of q, k, v, bias and sinks."""
    tensors, fields = _split(arguments)
    names = [name for name, is_wanted in zip(_GRADIENT_OF, wanted, strict=True) if is_wanted]
    unwanted = tuple((name, None) for name in _GRADIENT_OF if name not in names)
    backward = caller(FusedAttnBackward, unwanted, attributes(arguments[-1]), **fields, need_dbias="dbias" in names)
    reserve = as_reserve(tensors.pop("rng_state") if fields["dropout_prob"] else None)
    results = backward(diff, diff=diff, **tensors, out=out, lse=lse, reservespace=reserve, dlse=dlse)
    return [results[name] for name in names]


@_attention_backward.register_fake
def _(diff: Tensor, dlse: Tensor | None, out: Tensor, lse: Tensor, wanted: list[bool], *arguments: Any) -> list[Tensor]:
    tensors, _ = _split(arguments)
    sources = (tensors[name] for name, is_wanted in zip(_GRADIENT_OF.values(), wanted, strict=True) if is_wanted)
    return [source.new_empty(source.shape) for source in sources]


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*output, *inputs[: len(_TENSORS)])
    ctx.fields = inputs[len(_TENSORS) :]


def _differentiate(ctx: Any, diff: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
    out, lse, *tensors = ctx.saved_tensors
    if ctx.needs_input_grad[_TENSORS.index("alibi_slopes")]:
        raise UnsupportedError("alibi_slopes has no gradient; detach it, or pass a bias")
    places = [_TENSORS.index(name) for name in _GRADIENT_OF.values()]
    wanted = [ctx.needs_input_grad[place] for place in places]
    found = _attention_backward(
        torch.zeros_like(out) if diff is None else diff, dlse, out, lse, wanted, *tensors, *ctx.fields
    )
    gradients = dict(zip((place for place in places if ctx.needs_input_grad[place]), found, strict=True))
    return tuple(gradients.get(place) for place in range(len(ctx.needs_input_grad)))


_attention.register_autograd(_differentiate, setup_context=_keep)


def alignment_name(alignment: Alignment | str) -> str:
    return (
        alignment if alignment in ("BOTTOM_RIGHT", "TOP_LEFT") else str(as_enum("alignment", alignment, Alignment).name)
    )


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
    deterministic: bool = False,
    return_lse: bool = False,
) -> Any:
    """FusedAttnForward's `out`, or `out, lse`, with gradients for q, k, v, `bias` and `sinks`."""
    q, k, v = autocast(q, k, v)
    if dropout_prob and rng_state is None:
        rng_state = draw_rng_state(q)
    arguments = (
        *(q, k, v, bias, seqlens_q, seqlens_k, cu_seqlens_q, cu_seqlens_k, page_table, alibi_slopes, sinks, rng_state),
        *(scale, causal, alignment_name(alignment), window_left, window_right, softcap, dropout_prob),
        *(max_seqlen_q, max_seqlen_k, deterministic),
    )
    if is_unobserved(q, k, v, bias, alibi_slopes, sinks):
        results = _forward(arguments, return_lse)
        return (results["out"], results["lse"]) if return_lse else results["out"]
    out, lse = _attention(*arguments)
    return (out, lse) if return_lse else out
