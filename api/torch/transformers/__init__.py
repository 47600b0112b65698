"""oprkit as an `attn_implementation` of Transformers: a mask function, an attention function, and a look at the
arguments of each call to a model, which is where packed documents show. Continuous batching has its own function."""

from transformers import AttentionInterface, AttentionMaskInterface

from .attention import attend_in_model
from .batching import for_continuous_batching
from .masks import make_mask
from .models import adopt_models_that_ask_for
from .paged_attention import attend_in_batch

__all__ = ["attend_in_model", "for_continuous_batching", "make_mask", "register"]


def register(name: str) -> None:
    AttentionInterface.register(name, attend_in_model)
    # Older releases switch to this name for the length of a generate_batch.
    AttentionInterface.register(f"paged|{name}", attend_in_batch)
    AttentionMaskInterface.register(name, make_mask)
    adopt_models_that_ask_for(name)
