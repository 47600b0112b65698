"""The operators as plain functions on NumPy, CuPy and torch arrays.

Each follows the device and the current stream of its first argument, and returns that kind of array. Arguments have the
meanings of the operator's. Nothing here records gradients; `oprkit.torch` does.
"""

from .attention import append_kv, attention, decode_attention, merge_attention, multi_head_attention
from .calls import shared_handle
from .convolution import conv_bias, relayout
from .generic import run

__all__ = [
    "append_kv",
    "attention",
    "conv_bias",
    "decode_attention",
    "merge_attention",
    "multi_head_attention",
    "relayout",
    "run",
    "shared_handle",
]
