"""Values for the structs of sequences.cuh, scores.cuh and cache_scales.cuh."""

import math

from ....handle.cuda.nvrtc import Constant
from ....handle.dtype import bool_, float32
from ....handle.tensor import Tensor
from ....opr.attention.forward import FusedAttnParam
from ....opr.attention.key_windows import WINDOW_FORMS, has_windows_by_token
from ....opr.attention.scores import FUNCTION_PARAMS, Alignment, BiasType, ScoreParam
from ....opr.attention.sequences import MAX_TOKENS, Sequences, Storage
from ....opr.attention.tables import DTABLES, FUNCTION_INPUTS
from ....opr.core.algorithm import Tensors
from ....opr.core.rules import Layouts, layouts_of
from ....opr.core.takes import Takes
from .function_source import mask_mod_constants, mask_mod_fields, score_mod_constants, score_mod_fields
from .product_cap import product_cap_fields

FUNCTION_TAKES = Takes(inputs=(..., *FUNCTION_INPUTS, *WINDOW_FORMS), params=(..., *FUNCTION_PARAMS), outputs=DTABLES)
"""All that FusedAttnBackward offers."""
_UNBOUNDED = 2 * MAX_TOKENS
LARGEST_SOFTCAP = 1e30
"""The reciprocal of a much larger one would be flushed to zero."""


def reach(window: int) -> int:
    """A window's side as kernels take it: large, not -1, when unbounded."""
    return _UNBOUNDED if window < 0 else min(window, _UNBOUNDED)


def with_axes(tensor: Tensor | None, ndim: int) -> Tensor | None:
    """Prepend axes of length 1, which a kernel's TensorRef broadcasts."""
    if tensor is None or tensor.ndim == ndim:
        return tensor
    return tensor.broadcast_to((1,) * (ndim - tensor.ndim) + tensor.shape)


def slice_if_present(tensor: Tensor | None, ndim: int, axis: int, span: slice) -> Tensor | None:
    """A slice of an optional input along an axis on which it may broadcast."""
    tensor = with_axes(tensor, ndim)
    return tensor if tensor is None or tensor.shape[axis] == 1 else tensor[(*[slice(None)] * axis, span)]


def sequences_fields(sequences: Sequences, tensors: Tensors) -> dict[str, object]:
    seqlens, cu_seqlens = (tensors[name] if name else None for name in (sequences.seqlens, sequences.cu_seqlens))
    lengths = seqlens or cu_seqlens
    return {
        "seqlens": seqlens,
        "cu_seqlens": cu_seqlens,
        "stride": lengths and lengths.strides[0],
        "batch": sequences.batch,
        "rows": sequences.rows,
        "bound": sequences.bound,
        "packed": sequences.storage is Storage.PACKED,
        "of_cache": sequences.of_cache,
        "allows_idle": sequences.allows_idle,
    }


def page_table_fields(tensors: Tensors, pool: str, table: str = "page_table") -> dict[str, object] | None:
    if table not in tensors:
        return None
    pages, page_size = tensors[pool].shape[:2]
    return {"entries": tensors[table], "page_size": page_size, "pages": pages}


def has_mask_bias(layouts: Layouts) -> bool:
    return "bias" in layouts and layouts["bias"].dtype == bool_


def score_constants(layouts: Layouts, param: ScoreParam | None = None) -> dict[str, Constant]:
    """Without a Param, the kernel has no function, and looks for a softcap and ALiBi as it runs."""
    return {
        **score_mod_constants(param, layouts),
        **mask_mod_constants(param, layouts),
        "FIXES_RULES": param is not None,
        "HAS_SOFTCAP": param is not None and bool(param.softcap > 0),
        "HAS_ALIBI": param is not None and "alibi_slopes" in layouts,
        **dict.fromkeys(("HAS_BLOCK_MASK", "MAY_LACK_BITS", "LISTS_BIAS", "STAGES_BIAS"), False),
        "HAS_BIAS": "bias" in layouts,
        "BiasElem": layouts["bias"].dtype if "bias" in layouts else float32,
        "HAS_DRAFT_MASK": "draft_mask" in layouts,
    }


def scale_constants(layouts: Layouts) -> dict[str, Constant]:
    """Each is a ScaleKind."""
    names = {"KEY_SCALES": "k_scale", "VALUE_SCALES": "v_scale"}
    return {kind: 0 if name not in layouts else 1 + (layouts[name].ndim == 3) for kind, name in names.items()}


def scale_fields(tensors: Tensors) -> dict[str, object]:
    return {name: with_axes(tensors.get(f"{name}_scale"), 3) for name in "kv"}


def window_fields(param: FusedAttnParam, queries: Sequences, tensors: Tensors) -> dict[str, object]:
    """To add to `score_fields`, where the queries may be packed."""
    is_by_token = "key_windows" in tensors and has_windows_by_token(layouts_of(tensors), queries, param.max_seqlen_q)
    return {"window_starts": tensors["cu_seqlens_q"]} if is_by_token else {}


def score_fields(param: ScoreParam, tensors: Tensors, scale: float, key_scale: float = 1.0) -> dict[str, object]:
    windows = tensors.get("key_windows")
    # A softcap would turn a mask's -inf finite, so a mask acts last whatever the bias type.
    is_mask = "bias" in tensors and tensors["bias"].dtype == bool_
    return {
        "bias": with_axes(tensors.get("bias"), 4),
        "alibi_slopes": with_axes(tensors.get("alibi_slopes"), 2),
        "sinks": tensors.get("sinks"),
        "key_windows": windows.permute(1, 0, 2) if windows and windows.ndim == 3 else with_axes(windows, 3),
        "window_starts": None,
        "draft_mask": (draft := tensors.get("draft_mask")),
        "draft_tokens": draft and draft.shape[1],
        "scale": scale * key_scale,
        "log2_scale": scale * key_scale * math.log2(math.e),
        "pre_bias_scale": scale,
        "softcap": min(param.softcap, LARGEST_SOFTCAP),
        "keys_before": reach(param.window_left),
        "keys_after": reach(0 if draft else param.keys_after),
        "bottom_right": param.alignment is Alignment.BOTTOM_RIGHT,
        "pre_scale_bias": param.bias_type is BiasType.PRE_SCALE_BIAS and not is_mask,
        "stages_bias": False,
        "score_inputs": score_mod_fields(param, tensors),
        "mask_inputs": mask_mod_fields(param, tensors),
        "lists": None,
        "product_cap": product_cap_fields(param.softcap, scale * key_scale),
    }
