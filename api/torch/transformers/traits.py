"""What a model's structure says about packed documents. Attention is only one of the ways in which they could meet."""

import inspect
import re
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedModel

from .source import source_of

_STATEFUL_LAYERS = ("linear", "mamba", "conv", "hybrid", "recurrent", "compressed")
_MASK_MAKERS = ("causal", "bidirectional", "sliding_window_causal", "bidirectional_sliding_window", "chunked_causal")
_MIX_TOKENS = frozenset(("longformer", "mobilebert", "nystromformer", "csm_depth_decoder_model"))
"""Types that mix tokens, or treat one by its place in the row, in a way that no module's class gives away."""
_HANDS_ON_OFFSETS = re.compile(r"create_compression_mask\([^)]*\*\*kwargs")


class Traits(NamedTuple):
    why_not_packed: str | None = None
    embeds_tokens: bool = False
    """False for a head or a container, whose nested models answer for themselves."""
    counts_from_zero: bool = True
    """Of its default positions. RoBERTa's start after its padding token."""
    reads_offsets: bool = False
    """Whether it builds a sparse mask of its own, in which only `cu_seq_lens_q` separates documents."""
    longest_row: int | None = None
    """Beyond it, a token's place in its row counts whatever its position is, as in Llama 4's temperature."""


def _own_modules(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
    """A nested model is listed but not entered."""
    for child in module.children():
        yield child
        if not isinstance(child, PreTrainedModel):
            yield from _own_modules(child)


def has_stateful_layers(config: Any) -> bool:
    """As far as a config shows, which may be None."""
    kinds = getattr(config, "layer_types", None) or ()
    is_listed = getattr(config, "model_type", None) in _MIX_TOKENS
    return is_listed or any(word in str(kind) for kind in kinds for word in _STATEFUL_LAYERS)


def _mixes_tokens(config: Any, modules: list[torch.nn.Module]) -> bool:
    return has_stateful_layers(config) or any(
        isinstance(each, torch.nn.Conv1d) and each.kernel_size != (1,) for each in modules
    )


def _owns_its_embeddings(model: Any, modules: list[torch.nn.Module]) -> bool:
    if not any(isinstance(each, torch.nn.Embedding) for each in modules):
        return False
    try:
        return model.get_input_embeddings() in modules
    except (NotImplementedError, AttributeError):
        return False


def _find_traits(model: Any) -> Traits:
    name, config, modules = type(model).__name__, model.config, list(_own_modules(model))
    if getattr(config, "is_encoder_decoder", False):
        return Traits(f"{name} has an encoder and a decoder")
    if any(isinstance(each, PreTrainedModel) for each in modules) and not _owns_its_embeddings(model, modules):
        return Traits()
    if _mixes_tokens(config, modules):
        return Traits(f"{name} also mixes tokens outside attention")
    if "position_ids" not in inspect.signature(model.forward).parameters:
        return Traits(f"{name} takes no position_ids")
    home = sys.modules.get(inspect.unwrap(type(model).forward).__module__)
    has_indexer = any(type(each).__name__.endswith("Indexer") for each in modules)
    reads_offsets = has_indexer and hasattr(home, "create_compression_mask")
    if reads_offsets and not _HANDS_ON_OFFSETS.search(source_of(home)):
        return Traits(f"{name} chooses its keys from the whole row")
    if not (reads_offsets or any(hasattr(home, f"create_{kind}_mask") for kind in _MASK_MAKERS)):
        return Traits(f"{name} does not use Transformers' attention masks")
    is_shifted = any(hasattr(each, "create_position_ids_from_inputs_embeds") for each in modules)
    longest_row = config.floor_scale - 1 if getattr(config, "attn_temperature_tuning", False) else None
    return Traits(None, True, not is_shifted, reads_offsets, longest_row)


def compresses_keys(model: Any) -> bool:
    """As DeepSeek-V4 does, in blocks that know nothing of documents."""
    return any("compressed" in str(kind) for kind in getattr(model.config, "layer_types", None) or ())


@torch.compiler.disable
def note_traits(model: Any) -> None:
    """As soon as its layers exist, because torch.compile cannot trace the search."""
    model._oprkit_traits = tuple(_find_traits(model))


def traits_of(model: Any) -> Traits:
    if not hasattr(model, "_oprkit_traits"):
        note_traits(model)
    return Traits(*model._oprkit_traits)
