"""Prepares a model class when an instance first asks for oprkit's attention."""

import functools
import re
import sys
from types import MethodType, ModuleType
from typing import Any

from transformers import PreTrainedModel

from .calls import NAMES, watched
from .masks import CHECK_THEIR_MASK, NEGATE_THEIR_MASK, SKIP_THEIR_MASK, WATCHED
from .source import source_of
from .traits import note_traits

_SIGNS = {
    re.compile(r"isinstance\(\s*\w*mask\w*,[^)]*Tensor|is_tensor\(\w*mask"): CHECK_THEIR_MASK,
    re.compile(r"attention_mask\.logical_not\(\)"): NEGATE_THEIR_MASK,
    re.compile(r"if attention_mask is not None:\s+\w+ = create_\w*causal_mask"): SKIP_THEIR_MASK,
}
"""What in a model's source puts its type in each set. A mask has to be made before the model shows how it uses it."""


@functools.cache
def _sets_for(module: ModuleType) -> list[set[str]]:
    return [model_types for sign, model_types in _SIGNS.items() if sign.search(source_of(module))]


def _adopt(model: Any, name: str) -> None:
    kind = type(model)
    for ancestor in kind.__mro__[: kind.__mro__.index(PreTrainedModel)]:
        if (module := sys.modules.get(ancestor.__module__)) is None:
            continue
        # An older model picks its attention class from a table, which knows only Transformers' names.
        for label, table in vars(module).items():
            if label.endswith("_CLASSES") and isinstance(table, dict) and "eager" in table:
                table.setdefault(name, table["eager"])
        for model_types in _sets_for(module):
            model_types.add(model.config.model_type)
    if not hasattr(kind.forward, "is_watched"):
        kind.forward = watched(kind.forward)
    WATCHED.add(model.config.model_type)
    # A hook, such as Accelerate's, may have kept the method as it was.
    for label, kept in list(vars(model).items()):
        if isinstance(kept, MethodType) and kept.__self__ is model and kept.__func__ is kind.forward.__wrapped__:
            setattr(model, label, MethodType(kind.forward, model))


def adopt_models_that_ask_for(name: str) -> None:
    """A model has its choice checked before it builds its layers, and again in `set_attn_implementation`."""
    check, finish = PreTrainedModel.get_correct_attn_implementation, PreTrainedModel.post_init

    @functools.wraps(check)
    def check_and_adopt(model: Any, requested_attention: str | None, is_init_check: bool = False) -> Any:
        chosen = check(model, requested_attention, is_init_check)
        for each in model.modules() if chosen in NAMES else ():
            if isinstance(each, PreTrainedModel):
                _adopt(each, chosen)
                if not is_init_check:
                    note_traits(each)
        return chosen

    @functools.wraps(finish)
    def finish_and_note(model: Any) -> None:
        finish(model)
        if model.config._attn_implementation in NAMES:
            note_traits(model)

    if not NAMES:
        PreTrainedModel.get_correct_attn_implementation, PreTrainedModel.post_init = check_and_adopt, finish_and_note
    NAMES.add(name)
