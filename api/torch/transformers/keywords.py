"""The keywords that reach an attention function besides those it reads. One that holds a tensor may change the result,
so it must be known not to."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves

from ...handle.errors import UnsupportedError
from .documents import OFFSET_KEYWORDS

_FOR_THE_LOSS = "labels shift_labels num_items_in_batch logits_to_keep label_ids completion_mask assistant_masks"
_FROM_A_PROCESSOR = (
    "input_ids token_type_ids mm_token_type_ids special_tokens_mask offset_mapping length overflow_to_sample_mapping"
)
_ALREADY_APPLIED = "position_ids cache_position position_embeddings"
_NEVER_TENSORS = "use_cache sliding_window output_hidden_states output_router_logits return_dict deterministic"
KNOWN_KEYWORDS = frozenset(
    (*OFFSET_KEYWORDS, *f"{_FOR_THE_LOSS} {_FROM_A_PROCESSOR} {_ALREADY_APPLIED} {_NEVER_TENSORS}".split())
)


def refuse_unknown_tensors(module: Any, keywords: Mapping[str, Any]) -> None:
    for name, value in keywords.items():
        if name not in KNOWN_KEYWORDS and value is not None and any(isinstance(x, Tensor) for x in tree_leaves(value)):
            raise UnsupportedError(
                f"{type(module).__name__} hands its attention the tensor {name}, which oprkit does not know and "
                "cannot ignore. If you passed it to the model, leave it out; if not, use another attn_implementation"
            )
