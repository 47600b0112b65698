"""oprkit in PyTorch: custom ops with autograd, and drop-ins built on them.

The functions take CPU and CUDA tensors, use torch's current stream and allocator, and work under autocast,
`torch.compile` and CUDA graphs. Second derivatives and forward-mode differentiation raise. On a GPU, a bad length or
page number gives NaN, and a later call raises `ArgumentError`.

The modules `flash_attn`, `flash_attn_3`, `vllm_flash_attn` and `flash_mla` stand in for those packages. `AuxOutput`,
`AuxRequest`, `BlockMask`, `and_masks`, `or_masks`, `create_mask` and `noop_mask` are torch's own, from
`torch.nn.attention.flex_attention`.
"""

from . import flash_attn, flash_attn_3, flash_mla, vllm_flash_attn
from .append_op import append_kv
from .attention_op import attention
from .conv_op import conv_bias
from .decode_op import decode_attention
from .distributed import sequence_parallel_attention
from .flex import (
    AuxOutput,
    AuxRequest,
    BlockMask,
    and_masks,
    create_block_mask,
    create_mask,
    flex_attention,
    noop_mask,
    or_masks,
)
from .layer_op import multi_head_attention
from .merge_op import merge_attention
from .module import MultiheadAttention
from .sdpa import scaled_dot_product_attention
from .weights_op import attention_weights


def register_with_transformers(name: str = "oprkit") -> None:
    """Let Hugging Face Transformers models take `attn_implementation=name`.

    Call it before the model is made or loaded. It also wraps `PreTrainedModel`'s `get_correct_attn_implementation` and
    `post_init`, and the `forward` of each model class that asks for `name`, so that packed batches are seen. Models
    with another attention run as before.

    Args:
        name: The name under which oprkit's attention is registered.

    Raises:
        ImportError: Transformers is not installed.
    """
    from .transformers import register

    register(name)


__all__ = [
    "AuxOutput",
    "AuxRequest",
    "BlockMask",
    "MultiheadAttention",
    "and_masks",
    "append_kv",
    "attention",
    "attention_weights",
    "conv_bias",
    "create_block_mask",
    "create_mask",
    "decode_attention",
    "flash_attn",
    "flash_attn_3",
    "flash_mla",
    "flex_attention",
    "merge_attention",
    "multi_head_attention",
    "noop_mask",
    "or_masks",
    "register_with_transformers",
    "scaled_dot_product_attention",
    "sequence_parallel_attention",
    "vllm_flash_attn",
]
