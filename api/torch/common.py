"""What the ops share: autocast, random state, and the way round the dispatcher."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ..functional.calls import Arrays, call_operator
from ..handle.attribute import Attribute
from ..handle.dtype import dtype_of_storage
from ..handle.errors import DeviceMismatchError, UnsupportedError
from ..handle.layout import TensorLayout
from ..opr.core.operator import Operator

_PLAIN = (Tensor, torch.nn.Parameter)
_PRE_DISPATCH = torch._C.DispatchKey.PreDispatch
# Between a model's other calls the caches are cold, and each attribute that is looked up shows.
_is_compiling, _is_tracing = torch.compiler.is_compiling, torch._C._is_tracing
_is_autocasting, _is_grad_enabled = torch._C._is_any_autocast_enabled, torch.is_grad_enabled
_is_batched = torch._C._functorch.is_legacy_batchedtensor
_forward_ad = torch.autograd.forward_ad
_is_included, _has_transform = (
    torch._C._dispatch_tls_is_dispatch_key_included,
    torch._C._are_functorch_transforms_active,
)


def is_eager(*tensors: Tensor | None) -> bool:
    """Whether these are real tensors, which no compiler, tracer or transform is following."""
    if _is_compiling():
        return False
    for tensor in tensors:
        if tensor is not None and (type(tensor) not in _PLAIN or tensor.is_meta):
            return False
    return not (_is_tracing() or _is_included(_PRE_DISPATCH) or _has_transform())


has_dispatch_mode = torch._C._len_torch_dispatch_stack
"""Without one, an eager call may skip the dispatcher, which costs more than the call itself."""


def has_plain_memory(*tensors: Tensor | None) -> bool:
    """Autograd also makes lazy zeros and negations, and batched gradients, which only the dispatcher resolves."""
    for each in tensors:
        if each is not None and (each.is_neg() or each._is_zerotensor() or _is_batched(each)):
            return False
    return True


def is_plain_gradient(diff: Any) -> bool:
    """`is_eager` and `has_plain_memory` in one frame, and that there is no mode."""
    if _is_compiling() or type(diff) is not Tensor or has_dispatch_mode() or _has_transform() or _is_tracing():
        return False
    return not (_is_included(_PRE_DISPATCH) or diff.is_neg() or diff._is_zerotensor() or _is_batched(diff))


def needs_gradient(*tensors: Tensor | None) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def is_unwatched(*tensors: Tensor | None) -> bool:
    """Whether a call on these may go straight to its kernels, as neither autograd nor anything else is following."""
    return is_eager(*tensors) and not (has_dispatch_mode() or needs_gradient(*tensors))


mark_written = torch._C._increment_version
"""What the dispatcher does for the tensors that an op writes, so that autograd notices."""


def out_like(q: Tensor, v: Tensor) -> Tensor:
    """Room for attention's result. float8 queries give bfloat16."""
    return q.new_empty((*q.shape[:-1], *v.shape[-1:]), dtype=torch.bfloat16 if q.itemsize == 1 else q.dtype)


def lse_like(q: Tensor) -> Tensor:
    return q.new_empty((*q.shape[:-3], q.shape[-2], q.shape[-3]), dtype=torch.float32)


def sequence_of_tokens(cu_seqlens: Tensor, tokens: int) -> Tensor:
    """For each packed token, its sequence. One outside them all gets the nearest."""
    places = torch.arange(tokens, dtype=cu_seqlens.dtype, device=cu_seqlens.device)
    return torch.searchsorted(cu_seqlens[1:-1].contiguous(), places, right=True)


def plain_call_records(tensors: tuple[Tensor, ...]) -> bool | None:
    """Whether an eager call needs a gradient, or None if it has more to mind, such as autocast or a mode. It is the
    others' checks in one frame, as the host bounds small calls. The dispatcher refuses a tensor on another device."""
    if _is_compiling() or _is_autocasting() or has_dispatch_mode() or _forward_ad._current_level >= 0:
        return None
    is_learned = False
    for tensor in tensors:
        if type(tensor) not in _PLAIN or tensor.is_meta:
            return None
        is_learned = is_learned or tensor.requires_grad
    if _is_tracing() or _is_included(_PRE_DISPATCH) or _has_transform():
        return None
    return is_learned and _is_grad_enabled()


def refuse_forward_mode() -> None:
    """torch would give a custom op a tangent of zero."""
    if _forward_ad._current_level >= 0 and not torch.compiler.is_compiling():
        raise UnsupportedError("forward-mode differentiation is not supported")


def require_one_device(*arguments: object) -> None:
    """In an op's fake, which torch also runs on real tensors if one among them is on the meta device."""
    devices = {each.device for each in arguments if isinstance(each, Tensor)}
    if len(devices) > 1:
        raise DeviceMismatchError(f"the tensors are on {' and '.join(sorted(map(str, devices)))}; they must be on one")


def autocast(first: Tensor, *others: Any) -> tuple[Any, ...]:
    """Under autocast, the float tensors in its dtype."""
    kind = "cuda" if first.is_cuda else "cpu"
    if not torch.is_autocast_enabled(kind):
        return first, *others
    dtype = torch.get_autocast_dtype(kind)
    return tuple(x.to(dtype) if x is not None and x.is_floating_point() else x for x in (first, *others))


def _draw(like: Tensor) -> Tensor:
    return torch.randint(2**62, (2,), device=like.device)


@torch.library.custom_op("oprkit::draw_rng_state", mutates_args=(), tags=(torch.Tag.nondeterministic_seeded,))
def _draw_on_the_host(like: Tensor) -> Tensor:
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        raise UnsupportedError(
            "dropout that was compiled under an activation memory budget draws on the host, so every replay of this "
            'graph would repeat one mask; compile with mode="reduce-overhead", or pass rng_state'
        )
    return _draw(like)


_draw_on_the_host.register_fake(lambda like: like.new_empty(2, dtype=torch.int64))


@torch.compiler.assume_constant_result
def _may_draw_again() -> bool:
    """Whether the code being compiled has a memory budget, to meet which the backward pass may repeat any op."""
    annotations = torch.fx.traceback.get_current_meta().get("custom", {})
    budget = annotations.get("_region_activation_memory_budget", torch._functorch.config.activation_memory_budget)
    return bool(budget < 1)


def draw_rng_state(like: Tensor) -> Tensor:
    """From torch's generator, so that seeds, checkpoints and CUDA graphs treat it as they treat torch's dropout."""
    # Not `is_exporting()`, which torch 2.11 and earlier trace as true under any compiler.
    is_compiled = torch.compiler.is_compiling() and not torch.compiler._is_exporting_flag
    if not (is_compiled and torch.is_grad_enabled() and _may_draw_again()):
        return _draw(like)
    # The compiler restores the generator before it draws again only inside a checkpoint, and only for an op that
    # Inductor leaves whole. It never merges calls on two `empty` tensors. The generator is the host's, because on a
    # busy GPU the first replay of a graph can find a checkpoint's generator at the wrong offset.
    drawn = checkpoint(_draw_on_the_host, torch.empty(0, device="cpu"), use_reentrant=False)
    return drawn.to(like.device, non_blocking=True)


def as_reserve(rng_state: Tensor | None) -> Tensor | None:
    """The reserve space that a forward pass with this state wrote."""
    return None if rng_state is None else rng_state.clone(memory_format=torch.contiguous_format).view(torch.uint8)


def run_operator(
    operator: type[Operator[Any]],
    inputs: Arrays,
    fields: Mapping[str, Any],
    outputs: Mapping[str, object] | None = None,
) -> Arrays:
    """On the device of the first input, under torch's setting for determinism."""
    like = next(each for each in inputs.values() if each is not None)
    needs = Attribute.REPRODUCIBLE if torch.are_deterministic_algorithms_enabled() else Attribute.DEFAULT
    return call_operator(operator, getattr(like, "owner", like), inputs, fields, outputs, needs)


def layouts_of_fakes(tensors: Mapping[str, Tensor | None]) -> dict[str, TensorLayout]:
    """It makes symbolic lengths concrete, so torch.compile traces each shape."""
    return {
        name: TensorLayout(
            map(int, x.shape), dtype_of_storage(str(x.dtype).removeprefix("torch."), None), map(int, x.stride())
        )
        for name, x in tensors.items()
        if x is not None
    }


def empty_of(layout: TensorLayout | None, like: Tensor) -> Tensor:
    """An op cannot return None, so an absent output has no elements."""
    if layout is None:
        return like.new_empty(0)
    return like.new_empty_strided(layout.shape, layout.strides, dtype=getattr(torch, layout.dtype.storage.name))
