"""oprkit in PyTorch: custom ops with autograd, and drop-ins built on them.

`oprkit.torch.flash_attn`, `flash_attn_3`, `vllm_flash_attn` and `flash_mla` have the functions of those packages.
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
    """From here on, Transformers takes `attn_implementation=name`."""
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
