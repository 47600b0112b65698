"""oprkit as an `attn_implementation` of Transformers: a mask function, an attention function, and a look at the
arguments of each call to a model, which is where packed documents show."""

from transformers import AttentionInterface, AttentionMaskInterface

from .attention import attend_in_model
from .masks import make_mask
from .models import adopt_models_that_ask_for

__all__ = ["attend_in_model", "make_mask", "register"]


def register(name: str) -> None:
    AttentionInterface.register(name, attend_in_model)
    AttentionMaskInterface.register(name, make_mask)
    adopt_models_that_ask_for(name)
