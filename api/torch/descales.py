"""FlashAttention-3's descales: a float32 factor for each sequence and KV head of an fp8 q, k or v."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..functional.calls import Arrays
from ..handle.errors import ArgumentError, ArgumentTypeError
from .common import sequence_of_tokens
from .inference_op import infer
from .options import Options
from .plain_values import require_tensors
from .scales import Scale

Descales = tuple[Tensor | None, Tensor | None, Tensor | None]


def _batch_of(tensors: Arrays) -> Any:
    return tensors["cu_seqlens_q"].numel() - 1 if "cu_seqlens_q" in tensors else tensors["q"].shape[0]


def _in_force(tensors: Arrays, descales: Descales) -> list[Tensor | None]:
    """Those of the quantised tensors. vLLM passes all three whatever the dtypes, and FlashAttention-3 ignores them."""
    for name in "qkv":
        if tensors[name].ndim not in (3, 4):
            raise ArgumentError(f"{name} is {list(tensors[name].shape)}; it must be [..., tokens, heads, head_size]")
    shape, heads = (_batch_of(tensors), tensors["k"].shape[-2]), tensors["q"].shape[-2]
    if not shape[1] or heads % shape[1]:
        raise ArgumentError(f"k has {shape[1]} heads; they must divide q's {heads}")
    found: list[Tensor | None] = []
    for name, descale in zip("qkv", descales, strict=True):
        if descale is None or tensors[name].itemsize > 1:
            found.append(None)
            continue
        if not isinstance(descale, Tensor) or descale.dtype != torch.float32:
            require_tensors(1, **{f"{name}_descale": descale})
            raise ArgumentTypeError(f"{name}_descale is {descale.dtype}; it must be torch.float32")
        if descale.shape != shape:
            raise ArgumentError(f"{name}_descale is {list(descale.shape)}; it must be {list(shape)}, [batch, KV heads]")
        found.append(descale if shape[0] else None)
    return found


def _by_token(descale: Tensor, x: Tensor, cu_seqlens: Tensor | None) -> Tensor:
    """To multiply a dense or packed `x` by."""
    factors = descale.repeat_interleave(x.shape[-2] // descale.shape[1], 1)[..., None]
    if x.ndim == 4 and x.shape[0] == descale.shape[0]:
        return factors[:, None]
    if x.ndim == 4 or cu_seqlens is None or cu_seqlens.shape != (descale.shape[0] + 1,):
        raise ArgumentError(
            f"a tensor is {list(x.shape)}; it must be {len(descale)} sequences, dense or with cu_seqlens"
        )
    return factors[sequence_of_tokens(cu_seqlens, x.shape[0])]


def stored_values(x: Tensor) -> Tensor:
    """uint8 holds float8's bytes, as it does for the kernels."""
    return x.view(torch.float8_e4m3fn) if x.dtype == torch.uint8 else x


def _widen(x: Tensor, descale: Tensor | None, cu_seqlens: Tensor | None, dtype: torch.dtype) -> Tensor:
    x = stored_values(x)
    return (x if descale is None else x.float() * _by_token(descale, x, cu_seqlens)).to(dtype)


def wide_dtype(tensors: Arrays) -> torch.dtype:
    for name in ("q", "k", "v", "out"):
        if name in tensors and tensors[name].itemsize > 1:
            return tensors[name].dtype
    return torch.bfloat16


def is_quantised(tensors: Arrays) -> bool:
    return 1 in (tensors["q"].itemsize, tensors["k"].itemsize, tensors["v"].itemsize)


def widened(tensors: Arrays, descales: Descales) -> Arrays:
    """The arguments of a call without pages, with real values in place of fp8 ones."""
    if not is_quantised(tensors):
        return tensors
    dtype, tensors = wide_dtype(tensors), {**tensors}
    for name, side, descale in zip("qkv", "qkk", _in_force(tensors, descales), strict=True):
        if tensors[name].itemsize == 1:
            tensors[name] = _widen(tensors[name], descale, tensors.get(f"cu_seqlens_{side}"), dtype)
    return tensors


def _is_shared(descale: Tensor | None) -> bool:
    """Whether its layout shows that all sequences have the same. Its values cannot be read without waiting."""
    return descale is None or descale.stride()[0] == 0 or descale.shape[0] == 1


def _first_row(descale: Tensor | None) -> Tensor | None:
    """One element if the heads share it too. Indexing would cost twice as much."""
    if descale is None:
        return None
    step = descale.stride()[1]
    return descale.as_strided(descale.shape[1:], (step,)) if step else descale.as_strided((), ())


def _product(a: Tensor | None, b: Tensor | None) -> Tensor | None:
    return b if a is None else a if b is None else a * b


class PageScales(NamedTuple):
    """Descales as attention over pages takes them. What differs by sequence goes into `q` or comes out of `out`."""

    q: Tensor
    k_scale: Scale
    v_scale: Scale
    out_descale: Tensor | None

    def finish(self, out: Tensor, cu_seqlens_q: Tensor | None) -> Tensor:
        return out if self.out_descale is None else out.mul_(_by_token(self.out_descale, out, cu_seqlens_q))


def page_scales(tensors: Arrays, descales: Descales) -> PageScales:
    q, (of_q, of_k, of_v) = tensors["q"], _in_force(tensors, descales)
    k_unit, v_unit = 1.0 if tensors["k"].itemsize == 1 else None, 1.0 if tensors["v"].itemsize == 1 else None
    if k_unit and _is_shared(of_q) and _is_shared(of_k):
        k_scale = _product(_first_row(of_q), _first_row(of_k))
    else:
        q, k_scale = _widen(q, _product(of_q, of_k), tensors.get("cu_seqlens_q"), wide_dtype(tensors)), None
    v_scale, of_out = (_first_row(of_v), None) if _is_shared(of_v) else (None, of_v)
    return PageScales(q, k_unit if k_scale is None else k_scale, v_unit if v_scale is None else v_scale, of_out)


def infer_with_descales(
    tensors: Arrays, options: Options, descales: Descales, wants_lse: bool, batch_invariant: bool
) -> Any:
    """`infer`, with pages or without."""
    if "page_table" not in tensors or not is_quantised(tensors):
        return infer(widened(tensors, descales), options, None, None, wants_lse, batch_invariant)
    scales = page_scales(tensors, descales)
    results = infer(tensors | {"q": scales.q}, options, scales.k_scale, scales.v_scale, wants_lse, batch_invariant)
    scales.finish(results[0] if wants_lse else results, tensors.get("cu_seqlens_q"))
    return results
