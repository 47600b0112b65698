"""Gets a model past the names that continuous batching accepts.

Newer releases take only "sdpa", "paged|eager" and names with "flash" in them, and `set_attn_implementation` takes one
of the last only if it can load it as a FlashAttention package. But the scheduler reads the name from the outermost
config, and the layers read it from theirs. So the layers get a registered name, and the outermost model a config of
its own with a name that says what the scheduler is to do: build no masks, and use CUDA graphs."""

import copy
import inspect
from itertools import chain
from typing import Any

import torch
from transformers import AttentionInterface

from .paged_attention import WRONG_IN_A_BATCH, attend_in_batch, refusal
from .paged_cache import block_table_for
from .traits import has_stateful_layers

_FOR_THE_LAYERS = "oprkit_paged"
_FOR_THE_SCHEDULER = "paged|oprkit_flash"


@torch.compiler.disable
def _before_a_step(model: Any, positional: tuple[Any, ...], step: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    if "write_index" in step:
        return positional, step | {"block_table": block_table_for(step)}
    if step.get("cache") is None or step.get("attention_mask") is not None:
        raise refusal("the call has no paged cache. Outside generate_batch, use the model that this one was made from")
    return positional, step | {"is_probe": True}


def for_continuous_batching(model: Any) -> Any:
    """A twin of `model` whose `generate_batch` and `init_continuous_batching` run on oprkit. It shares the weights,
    and leaves `model` as it is, whatever its attention."""
    name, config = type(model).__name__, model.config
    if not hasattr(model, "generate_batch") or config.is_encoder_decoder:
        raise refusal(f"{name} is not a decoder that generates")
    if has_stateful_layers(config.get_text_config()):
        raise refusal(f"{name} also mixes tokens outside attention")
    if reason := WRONG_IN_A_BATCH.get(config.model_type):
        raise refusal(f"{name} {reason}")
    if "position_ids" not in inspect.signature(model.forward).parameters:
        raise refusal(f"{name} takes no position_ids")
    AttentionInterface.register(_FOR_THE_LAYERS, attend_in_batch)
    shared = {id(tensor): tensor for tensor in chain(model.parameters(), model.buffers())}
    twin = copy.deepcopy(model, shared).eval()
    twin.set_attn_implementation(_FOR_THE_LAYERS)
    if twin.config._attn_implementation != _FOR_THE_LAYERS:
        raise refusal(f"{name} has attention of its own")
    twin.config = type(config).from_dict(config.to_dict(), attn_implementation=_FOR_THE_SCHEDULER)
    twin.register_forward_pre_hook(_before_a_step, with_kwargs=True)
    return twin
