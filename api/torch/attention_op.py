"""`oprkit::attention` and its backward op."""

from typing import Any

import torch
from torch import Tensor

from ..functional.calls import caller
from ..handle.enums import as_enum
from ..handle.errors import UnsupportedError
from ..opr.attention.backward import FusedAttnBackward
from ..opr.attention.forward import FusedAttnForward
from ..opr.attention.scores import Alignment
from .common import (
    as_reserve,
    attributes,
    autocast,
    draw_rng_state,
    is_unobserved,
    refuse_forward_mode,
    require_one_device,
)
from .eager_attention import Options, attend_eagerly
from .plain_values import as_flag, as_number, as_optional_float, as_optional_int, require_tensors

_TENSORS = FusedAttnForward.inputs
_ARGUMENTS = (
    f"Tensor q, Tensor k, Tensor v, {', '.join(f'Tensor? {name}' for name in _TENSORS[3:])}, "
    "float? scale, bool causal, str alignment, int window_left, int window_right, float softcap, float dropout_prob, "
    "SymInt? max_seqlen_q, SymInt? max_seqlen_k, bool deterministic"
)
_GRADIENT_OF = {"dq": "q", "dk": "k", "dv": "v", "dbias": "bias", "dsinks": "sinks"}


def _split(arguments: tuple[Any, ...]) -> tuple[dict[str, Tensor], Options]:
    tensors = {name: each for name, each in zip(_TENSORS, arguments, strict=False) if each is not None}
    return tensors, Options(*arguments[len(_TENSORS) :])


@torch.library.custom_op("oprkit::attention", mutates_args=(), schema=f"({_ARGUMENTS}) -> (Tensor, Tensor)")
def _attention(*arguments: Any) -> tuple[Tensor, Tensor]:
    results = attend_eagerly(*_split(arguments), heads_first=False, wants_lse=True)
    return results["out"], results["lse"]


@_attention.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    require_one_device(q, k, v, *rest)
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
    tensors, options = _split(arguments)
    names = [name for name, is_wanted in zip(_GRADIENT_OF, wanted, strict=True) if is_wanted]
    unwanted = tuple((name, None) for name in _GRADIENT_OF if name not in names)
    backward = caller(
        FusedAttnBackward, unwanted, attributes(options.deterministic), **options.fields(), need_dbias="dbias" in names
    )
    reserve = as_reserve(tensors.pop("rng_state") if options.dropout_prob else None)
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


def score_fields(
    scale: Any, causal: Any, alignment: Any, window_left: Any, window_right: Any, softcap: Any, dropout_prob: Any
) -> tuple[float | None, bool, str, int, int, float, float]:
    """The first fields of Options, as the ops' schemas take them."""
    is_named = type(alignment) is str and alignment in ("BOTTOM_RIGHT", "TOP_LEFT")
    return (
        as_optional_float("scale", scale),
        as_flag("causal", causal),
        alignment if is_named else str(as_enum("alignment", alignment, Alignment).name),
        as_number("window_left", window_left, int),
        as_number("window_right", window_right, int),
        as_number("softcap", softcap, float),
        as_number("dropout_prob", dropout_prob, float),
    )


def attend(tensors: dict[str, Tensor], options: Options, heads_first: bool = False, wants_lse: bool = False) -> Any:
    """`out`, and `lse` if it is wanted. With `heads_first`, q, k and v are [batch, heads, tokens, head_size]."""
    refuse_forward_mode()
    q = tensors["q"]
    if torch.is_autocast_enabled("cuda" if q.is_cuda else "cpu"):
        tensors = tensors | dict(zip("qkv", autocast(q, tensors["k"], tensors["v"]), strict=True))
    if options.dropout_prob and "rng_state" not in tensors:
        tensors = tensors | {"rng_state": draw_rng_state(q)}
    if is_unobserved(*tensors.values()):
        results = attend_eagerly(tensors, options, heads_first, wants_lse)
        return results["out"], results.get("lse")
    qkv = [tensors[name].transpose(1, 2) if heads_first else tensors[name] for name in "qkv"]
    return _attention(*qkv, *[tensors.get(name) for name in _TENSORS[3:]], *options)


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
    given = {"q": q, "k": k, "v": v, "bias": bias, "seqlens_q": seqlens_q, "seqlens_k": seqlens_k}
    given |= {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k, "page_table": page_table}
    given |= {"alibi_slopes": alibi_slopes, "sinks": sinks, "rng_state": rng_state}
    require_tensors(3, **given)
    options = Options(
        *score_fields(scale, causal, alignment, window_left, window_right, softcap, dropout_prob),
        as_optional_int("max_seqlen_q", max_seqlen_q),
        as_optional_int("max_seqlen_k", max_seqlen_k),
        bool(deterministic),
    )
    out, lse = attend({name: x for name, x in given.items() if x is not None}, options, wants_lse=bool(return_lse))
    return (out, lse) if return_lse else out
