"""Attention's algorithms."""

from . import (
    backward,
    block_mask,
    decode,
    forward,
    kv_cache_append,
    kv_cache_read,
    layer,
    layer_backward,
    merge,
    page_scatter,
    sequence_gather,
    sequence_scatter,
    softmax,
    weights,
    window_starts,
)
