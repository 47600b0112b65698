"""How operators are computed: a folder an operator, a file an algorithm. Importing a file registers it."""

from pathlib import Path

from ..handle.cuda.nvrtc import add_include_folder
from . import (
    add,
    attn_softmax,
    attn_weights,
    conv_bias,
    decode_attn,
    dropout,
    fill,
    fused_attn,
    fused_attn_backward,
    kv_cache_append,
    kv_cache_read,
    matrix_mul,
    multi_head_attn,
    multi_head_attn_backward,
    next_rng_state,
    page_scatter,
    reduce_sum,
    relayout,
    relayout_format,
    sequence_gather,
    sequence_scatter,
    softmax,
)

add_include_folder(Path(__file__).with_name("include"))
