"""Helpers for writing algorithms and operators: all that the built-in ones use beside the names in `oprkit`.

docs/guides/extending.md is the guide.
"""

from .algos.toolkit.cudnn_library import (
    BuiltGraph,
    build_plan,
    builds_attention_backward,
    data_type,
    frontend,
    has_cudnn,
    kept_graph,
    library_handle,
)
from .algos.toolkit.devices import has_real_gpu, is_hopper
from .algos.toolkit.divisor import divisor_fields
from .algos.toolkit.dropout import apply_dropout, dropout_factors, dropout_fields
from .algos.toolkit.elementwise import elementwise_constants, prepare_elementwise
from .algos.toolkit.kernel_algorithm import KernelAlgorithm
from .algos.toolkit.naive import NAIVE_PRIORITY, NaiveAlgorithm, real_values, sum_to
from .algos.toolkit.plan_cost import has_unreached_tensor_cores, repays_plan
from .algos.toolkit.quantized import WITH_ZERO_POINTS, steps_fields
from .algos.toolkit.rounding import as_stored, in_float32, round_and_saturate
from .algos.toolkit.strided import THREADS, Walk, grid_for
from .algos.toolkit.vendor import kept_plan, or_unavailable, raising_device_errors, register_library
from .handle.cuda.nvrtc import Constant, GeneratedSource, add_include_folder
from .handle.cuda.stream_state import COUNTERS
from .handle.cuda.tensor_map import TensorMap, encode_im2col, encode_tiled
from .handle.dtype import FLOATS, HALF_FLOATS, QUANTIZED_BYTES, to_float32
from .handle.layout import Shape, alignment_of, ceil_div, place_in_order, round_up
from .handle.symbols import cheapest_first, gcd, lifted, maximum, minimum
from .handle.tensor import Array
from .opr.attention.block_mask import BLOCK_WITHOUT_BITS, FULL_BLOCK, SIDE, WORDS_A_SLOT, Lists, MaskGeometry
from .opr.attention.cache_scales import SCALE_OF, SCALES, is_by_token
from .opr.attention.cache_window import CacheWindow, CacheWindowParam, SeenTokens
from .opr.attention.forward import SERVING_INPUTS, AttnShape, keys_in_use, windows_are_by_token
from .opr.attention.functions import Function, Kind, Program
from .opr.attention.key_slots import locate_key_slots, pool_shape
from .opr.attention.key_windows import WINDOW_FORMS, has_windows_by_token
from .opr.attention.kv_cache import CACHE_OF, KVCache, locate_slots, table_of
from .opr.attention.kv_cache_append import Append, SlotAppend
from .opr.attention.latent import K_ALONE, may_be_latent
from .opr.attention.layer import (
    INPUT_OF,
    in_input_order,
    is_relabelled,
    saved_layouts,
    split_cudnn_mask,
    split_reserve,
    with_keys_and_values,
    with_parts_of_qkv,
)
from .opr.attention.scores import FUNCTION_PARAMS, TABLES, ScoreParam, has_float_bias, tables_of
from .opr.attention.sequence_copy import tokens_in_use
from .opr.attention.sequences import MAX_TOKENS, Sequences, Storage, locate_tokens
from .opr.attention.tables import DTABLES, FUNCTION_INPUTS
from .opr.attention.weights import as_attention
from .opr.attention.window_starts import WindowStarts
from .opr.basic.matrix_mul import transposed
from .opr.basic.random_state import RNG_STATE, NextRngState, recorded_state
from .opr.conv.conv_bias import ConvShape, has_full_bias, stays_integer, sum_scale
from .opr.conv.conv_bias_param import MAX_EXTENT
from .opr.conv.relayout_format import PERMUTATIONS
from .opr.core.algorithm import P, Tensors, in_sequence
from .opr.core.operator import Deduction
from .opr.core.param import INT32_MAX
from .opr.core.rules import Layouts, layouts_of
from .opr.core.selection import availability
from .opr.core.takes import UNQUANTIZED
from .opr.preprocess import PREPROCESSED, store_together, view_stored

__all__ = [  # noqa: RUF022 (by subject)
    # Algorithms and operators
    "KernelAlgorithm", "NaiveAlgorithm", "NAIVE_PRIORITY", "Deduction", "UNQUANTIZED", "in_sequence", "is_hopper",
    "PREPROCESSED", "store_together", "view_stored", "P", "Tensors", "Layouts", "Shape", "Array", "Constant",
    "availability",
    # Kernels
    "add_include_folder", "encode_tiled", "encode_im2col", "TensorMap", "Walk", "THREADS", "grid_for",
    "divisor_fields", "COUNTERS", "elementwise_constants", "prepare_elementwise",
    # Numbers and layouts
    "ceil_div", "round_up", "alignment_of", "place_in_order", "layouts_of", "transposed", "FLOATS", "HALF_FLOATS",
    "INT32_MAX", "minimum", "maximum", "gcd", "cheapest_first", "lifted",
    "real_values", "sum_to", "to_float32",
    # Quantised values
    "QUANTIZED_BYTES", "WITH_ZERO_POINTS", "round_and_saturate", "in_float32", "as_stored", "steps_fields",
    # Dropout
    "NextRngState", "RNG_STATE", "recorded_state", "dropout_fields", "dropout_factors", "apply_dropout",
    # Vendor libraries
    "has_real_gpu", "or_unavailable", "raising_device_errors", "kept_plan", "register_library", "has_cudnn", "frontend",
    "library_handle", "data_type", "build_plan", "BuiltGraph", "kept_graph", "builds_attention_backward",
    "has_unreached_tensor_cores", "repays_plan",
    # Attention
    "AttnShape", "Sequences", "Storage", "MAX_TOKENS", "ScoreParam", "has_float_bias", "as_attention", "KVCache",
    "CacheWindow", "CacheWindowParam", "SeenTokens", "CACHE_OF", "table_of", "locate_slots", "locate_tokens",
    "keys_in_use", "tokens_in_use", "WindowStarts", "Append", "SlotAppend", "SERVING_INPUTS", "SCALES", "SCALE_OF",
    "is_by_token", "WINDOW_FORMS", "windows_are_by_token", "has_windows_by_token", "K_ALONE", "may_be_latent",
    "pool_shape", "locate_key_slots",
    # Score and mask functions
    "Function", "FUNCTION_INPUTS", "FUNCTION_PARAMS", "TABLES", "DTABLES", "tables_of", "Program", "Kind",
    "GeneratedSource",
    # Block masks
    "MaskGeometry", "Lists", "SIDE", "WORDS_A_SLOT", "FULL_BLOCK", "BLOCK_WITHOUT_BITS",
    # The attention layer
    "INPUT_OF", "with_keys_and_values", "in_input_order", "is_relabelled", "split_cudnn_mask", "saved_layouts",
    "split_reserve", "with_parts_of_qkv",
    # Convolution
    "ConvShape", "MAX_EXTENT", "has_full_bias", "stays_integer", "sum_scale", "PERMUTATIONS",
]  # fmt: skip
