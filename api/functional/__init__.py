"""The operators as plain functions on NumPy, CuPy and torch arrays.

A function runs on the device and the current stream of its first array, and returns that library's kind of array; other
libraries' arrays give an `oprkit.Tensor`. Arguments mean what the operator's of the same names do.

Nothing here records gradients, so a torch tensor that needs one raises `ArgumentError`. `oprkit.torch` has autograd.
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
