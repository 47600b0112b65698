"""The attention function of continuous batching. A step is one row of packed tokens, and comes with no mask."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ...handle.errors import UnsupportedError
from ..attention_op import Options, attend
from ..plain_values import as_optional_float
from .keywords import refuse_unknown_tensors
from .paged_cache import SLIDING, Pages, layer_type, longest_in, of_type, pages_of

_STEP_KEYWORDS = frozenset(
    ("read_index", "write_index", "block_table", "k_cache", "v_cache", "logits_indices", "logits_processor_args")
)
_COUNT_BY_ROW = ("bart", "blenderbot", "blenderbot-small", "git", "marian", "mbart", "pegasus", "plbart")
WRONG_IN_A_BATCH = dict.fromkeys(_COUNT_BY_ROW, "takes a token's position from its place in the row") | {
    "diffllama": "attends twice in a layer, to values that are not those in the cache",
    "moshi": "has a window in its config that its mask does not apply",
}
"""Model types that would run, and give other tokens than `generate`."""


def refusal(reason: str) -> UnsupportedError:
    return UnsupportedError(f"oprkit cannot run this in continuous batching: {reason}")


def _check(module: Any, mask: Any, dropout: float, step: Mapping[str, Any]) -> None:
    name = type(module).__name__
    if reason := WRONG_IN_A_BATCH.get(module.config.model_type):
        raise refusal(f"{module.config.model_type} {reason}")
    if mask is not None:
        raise refusal(f"{name} has a mask of its own")
    if not getattr(module, "is_causal", True) or not getattr(module.config, "is_causal", True):
        raise refusal(f"{name} is not causal")
    if dropout:
        raise refusal(f"{name} has a dropout of {dropout}; call the model's eval()")
    if step.get("output_attentions"):
        raise refusal("output_attentions is set")
    refuse_unknown_tensors(module, {key: value for key, value in step.items() if key not in _STEP_KEYWORDS})


def _window(module: Any, kind: str, asked: int | None) -> int | None:
    """The keys that a query sees, its own included. Some models state it only in their config."""
    kept: int | None = module.config.sliding_window if kind == SLIDING else None
    if asked and kept and asked > kept:
        raise refusal(f"layer {module.layer_idx} has a window of {asked} tokens, and the cache keeps {kept}")
    return asked or kept


def _packed(x: Tensor) -> Tensor:
    return x[0].transpose(0, 1) if x.ndim == 4 else x


def _check_fit(module: Any, key: Tensor, value: Tensor, pool: Tensor) -> None:
    for new in map(_packed, (key, value)):
        if new.shape[1:] != pool.shape[-2:]:
            shapes = f"{list(new.shape[1:])}, and the cache holds {list(pool.shape[-2:])}"
            raise refusal(f"{type(module).__name__} attends to tokens of {shapes}")


def _append(key: Tensor, value: Tensor, pages: Pages) -> None:
    """Not by `append_kv`, whose caches must lie apart: here K's and V's pages may alternate in one pool."""
    for new, pool in ((key, pages.k), (value, pages.v)):
        pool.flatten(0, 1).index_copy_(0, pages.slots, _packed(new))


def _keys(module: Any, key: Tensor, value: Tensor, kind: str, step: dict[str, Any]) -> dict[str, Tensor]:
    """Every key and value that the step sees, once its own are in the cache. The newest models call its `update`
    themselves, and do not hand it on."""
    if hasattr(step.get("cache"), "cache_allocators"):
        key, value = step.pop("cache").update(key, value, module.layer_idx, kwargs=step)
    offsets = of_type(step["cu_seq_lens_k"], kind)
    if (pages := pages_of(module.layer_idx, kind, step)) is not None:
        _check_fit(module, key, value, pages.k)
        _append(key, value, pages)
        return {"k": pages.k, "v": pages.v, "page_table": pages.table, "seqlens_k": offsets.diff()}
    if step.get("cache") is not None:
        _check_fit(module, key, value, step["cache"].key_cache[0])
        indices = {name: step[name] for name in ("read_index", "write_index")}
        key, value = step["cache"].update(key_states=key, value_states=value, layer_idx=module.layer_idx, **indices)
    elif isinstance(step["cu_seq_lens_k"], Mapping):
        raise refusal(f"layer {module.layer_idx} does not use the cache")
    return {"k": _packed(key), "v": _packed(value), "cu_seqlens_k": offsets}


@torch.compiler.disable  # as are the cache's own functions
def attend_in_batch(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    sliding_window: int | None = None,
    *,
    is_probe: bool = False,
    **step: Any,
) -> tuple[Tensor, None]:
    """A probe is the plain call by which Transformers learns the shapes that its cache is to hold."""
    _check(module, attention_mask, dropout, step)
    if not query.is_cuda and torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        # Transformers turns graphs on wherever there is a GPU, and would replay one that holds nothing.
        raise refusal(f"the model is on {query.device}, which a CUDA graph cannot capture; set use_cuda_graph=False")
    kind = layer_type(module.config, module.layer_idx)
    window = _window(module, kind, sliding_window)
    scale, cap = as_optional_float("scaling", scaling), as_optional_float("softcap", softcap)
    options = Options(scale, causal=True, window_left=window - 1 if window else -1, softcap=cap or 0.0)
    tensors = {} if s_aux is None else {"sinks": s_aux.float()}
    if is_probe and query.shape[2] == key.shape[2]:
        tensors |= {"q": query.transpose(1, 2), "k": key.transpose(1, 2), "v": value.transpose(1, 2)}
        return attend(tensors, options), None
    if "write_index" not in step:
        raise refusal(f"{type(module).__name__} was given no paged cache. Outside generate_batch, use plain oprkit")

    tensors |= {"q": _packed(query), "cu_seqlens_q": step["cu_seq_lens_q"]} | _keys(module, key, value, kind, step)
    longest_q, longest_k = longest_in(step, "q"), of_type(longest_in(step, "k"), kind)
    if kind == SLIDING:
        # Transformers caps its bound at the cache's size, which a window and a long chunk can pass.
        longest_k = longest_q + module.config.sliding_window - 1
    bounds = options._replace(max_seqlen_q=longest_q, max_seqlen_k=None if "page_table" in tensors else longest_k)
    return attend(tensors, bounds)[None], None
